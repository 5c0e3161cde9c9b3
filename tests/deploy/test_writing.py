import errno
import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from support import (
    catalogue,
    host_file,
    llama,
    model_folder,
    read_config,
    rendering,
    snapshot,
    write,
)

FIRST, SECOND = "convert smollm2-cpu", "convert smollm2-cpu --set port=1 --env A=1"


def test_the_header_regenerates_the_same_bytes_wherever_the_repository_moves(cli, monkeypatch):
    catalogue("repo/catalogue"), host_file("repo/host.json"), model_folder(llama(), "repo/model")
    cli(
        "convert --model ORG/model --api-base repo/catalogue --host-file repo/host.json -o repo/a/b"
        " --model-config repo/model --set api-key=k --env HF_TOKEN=t --ttft-sla-ms 5e4 "
        "--no-tune-scheduler"
    )
    monkeypatch.chdir(shutil.move("repo", "elsewhere") + "/a/b")
    words = shlex.split(re.search(r"#   vllm-tune (.*)", Path("config.yml").read_text())[1])
    assert cli("", *words, "--check")[:2] == (0, "Up to date.\n")


def test_check_shows_drift_and_writes_nothing(cli):
    cli(FIRST)
    before = snapshot()
    result = cli(f"{SECOND} --check")
    assert (result.status, "+port: 1" in result.out, snapshot()) == (1, True, before)


def test_an_edit_is_kept_and_the_options_that_keep_it_are_shown(cli):
    cli(FIRST)
    write("config.yml", Path("config.yml").read_text() + "max-num-seqs: 7\napi-key: hunter2\n")
    before = snapshot()
    result = cli(SECOND)
    assert (result.status, snapshot()) == (1, before)
    assert "--set max-num-seqs=7" in result.err
    assert "hunter2" not in result.err
    assert cli(f"{SECOND} --force").status == 0


def test_a_foreign_file_is_kept_but_a_windows_checkout_is_no_edit(cli):
    write("env.sh", "mine")
    assert "not written by vllm-tune" in cli(FIRST).err
    cli(f"{FIRST} --force")
    Path("config.yml").write_bytes(Path("config.yml").read_bytes().replace(b"\n", b"\r\n"))
    assert cli(f"{FIRST} --check").status == cli(SECOND).status == 0


def test_symbolic_links_and_modes_survive(cli):
    cli(f"{FIRST} -o real")
    Path("real/env.sh").chmod(0o600)
    for name in ("config.yml", "env.sh"):
        Path(name).symlink_to(f"real/{name}")
    cli(SECOND)
    assert Path("config.yml").is_symlink()
    assert read_config("real/config.yml")["port"] == 1
    assert Path("env.sh").stat().st_mode & 0o777 == 0o600


@pytest.mark.parametrize("call", ["fchmod", "replace"])
def test_a_failure_on_the_second_file_leaves_both_as_they_were(cli, monkeypatch, call):
    cli(FIRST)
    before, calls, owner = snapshot(), [], Path if call == "replace" else os
    real = getattr(owner, call)

    def fail_second(*args):
        calls.append(args)
        if len(calls) == 2:
            raise OSError(errno.ENOSPC, "No space left on device")
        return real(*args)

    monkeypatch.setattr(owner, call, fail_second)
    assert "No space left" in cli(SECOND).err
    assert snapshot() == before


def test_a_kill_between_the_two_files_is_noticed_and_then_healed(cli):
    cli(FIRST)
    script = (
        "import os, pathlib, sys; from vllm_tune.cli.main import main\n"
        "pathlib.Path.replace = lambda old, new: (os.replace(old, new), os.kill(os.getpid(), 9))\n"
        "main(sys.argv[1:])"
    )
    assert subprocess.run([sys.executable, "-c", script, *SECOND.split()]).returncode == -9
    assert "mismatched-pair" in cli("check . --format json").codes
    assert cli(SECOND).status == cli("check .").status == 0
    assert sorted(os.listdir()) == ["config.yml", "env.sh"]


def test_runs_at_once_leave_a_matching_pair(cli):
    command = [sys.executable, "-m", "vllm_tune", *FIRST.split(), "-o", "new/out"]
    runs = [
        subprocess.Popen([*command, f"--set=port={n}"], stdout=subprocess.DEVNULL) for n in range(6)
    ]
    assert [run.wait() for run in runs] == [0] * 6
    assert cli("check new").status == 0


@pytest.mark.parametrize(
    ("options", "status"),
    [
        ("--config-out a.yml --env-out ./a.yml", 2),
        ("--config-out a.txt", 2),
        ("--validation-result-out config.yml", 2),
        ("--validation-result-out r.json", 2),
        ("--validation-result-out r.json/v.json", 1),
        ("-o r.json/below", 1),
        ("--gpu h100:0", 2),
        ("--cpu xeon6 --hardware xeon6 --set data-parallel-size=100000000", 1),
        ("--concurrency 0", 2),
        ("--sweep-stage all", 2),
    ],
)
def test_bad_options_change_nothing(cli, options, status):
    write("r.json", rendering())
    before = snapshot()
    assert (cli(f"convert r.json {options}").status, snapshot()) == (status, before)


def test_upstreams_command_line(cli):
    result = cli(
        "convert --config-out a/c.yaml --env-out b/e.sh --validation-result-out v.json "
        "--tune-scheduler"
        " --auto-fit-parallelism --concurrency 4 --max-model-len 99",
        write("r.json", rendering(hardware="xeon6")),
    )
    assert result.status == 0
    assert read_config("a/c.yaml") == {"model": "org/Model", "max-model-len": 99}
    assert read_config("v.json")["status"] == "READY"


def test_a_translation_loads_nothing_heavy():
    script = (
        "import sys; from vllm_tune.cli.main import main; main(sys.argv[1:]); print(*sys.modules)"
    )
    modules = subprocess.check_output(
        [sys.executable, "-c", script, *FIRST.split()], text=True
    ).split()
    assert not {"requests", "rich", "huggingface_hub", "psutil", "vllm_tune.search"} & set(modules)


def test_a_variable_added_below_the_preload_block_is_seen(cli):
    command = f"{FIRST} --host-file {host_file(nodes=1)}"
    cli(command)
    write("env.sh", Path("env.sh").read_text() + "export MINE=1\n")
    assert "add: --env MINE=1" in cli(command).err
