import json
import os
import shutil
import tarfile
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, Phase, settings
from support import SHARED, write

from vllm_tune.cli.main import main
from vllm_tune.commands import gather
from vllm_tune.settings import release

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
    # Shrinking a failed search takes minutes, and the seed already makes it repeatable.
    phases=(Phase.explicit, Phase.generate),
)
settings.load_profile("seeded")


class Result(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)

    @property
    def codes(self):
        return {finding["code"] for finding in self.json["findings"]}


@pytest.fixture(autouse=True)
def isolated(request, tmp_path, tmp_path_factory, monkeypatch):
    """Each test runs in an empty folder, with no Hub and no vLLM of the machine's own."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("VLLM_TUNE_API_BASE", "http://127.0.0.1:9")  # never the public one
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setattr(release, "installed_metadata", lambda: None)
    gather._load.cache_clear()
    if not request.node.get_closest_marker("vllm"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.getbasetemp() / "cache"))
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "1")


@pytest.fixture
def cli(capsys):
    """Run a command: words in the first argument are split, the others are kept whole."""

    def run(words, *more):
        capsys.readouterr()
        try:
            status = main([*words.split(), *map(os.fspath, more)])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture(scope="session")
def captures(tmp_path_factory):
    folder = tmp_path_factory.mktemp("captures")
    with tarfile.open(SHARED / "hosts.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "tar_filter", None)
        archive.extractall(folder)
    return folder


@pytest.fixture(scope="session")
def mirror(tmp_path_factory):
    """Some publishers' part of the real catalogue, and a Hub cache of the real model configs."""
    if not SHARED.is_dir():
        pytest.skip("../shared is absent")
    folder = tmp_path_factory.mktemp("mirror")
    wanted = (
        "models.json",
        "Qwen/Qwen3-",
        "meta-llama/",
        "deepseek-ai/DeepSeek-V3",
        "nvidia/gemma",
    )
    with tarfile.open(SHARED / "catalog.tar.xz") as archive:
        for member in archive:
            if member.isfile() and member.name.startswith(wanted):
                write(
                    folder / "catalogue" / member.name, archive.extractfile(member).read().decode()
                )
    for config in SHARED.glob("models/*/*/config.json"):
        repository = folder / f"hub/models--{config.parts[-3]}--{config.parts[-2]}"
        write(repository / "refs/main", "0")
        shutil.copytree(config.parent, repository / "snapshots/0", copy_function=shutil.copyfile)
    return folder


@pytest.fixture
def real_catalogue(mirror, monkeypatch):
    monkeypatch.setenv("VLLM_TUNE_API_BASE", str(mirror / "catalogue"))
    monkeypatch.setenv("HF_HUB_CACHE", str(mirror / "hub"))
