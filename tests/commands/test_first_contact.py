"""A model's name, as a newcomer types it, is a source."""

from pathlib import Path

import pytest
from support import catalogue, host_file, llama, model_folder, read_config, write


@pytest.fixture(autouse=True)
def local_catalogue(monkeypatch):
    monkeypatch.setenv("VLLM_TUNE_API_BASE", catalogue())
    for name in ("Model", "Other"):
        write(f"hub/models--org--{name}/refs/main", "0")
        write(f"hub/models--org--{name}/snapshots/0/config.json", llama())


@pytest.mark.parametrize(
    "source",
    [
        "org/Model",
        "ORG/model",
        "https://huggingface.co/org/Model/",
        "hf://org/Model",
        "hf.co/org/Model/blob/main/config.json",
    ],
)
@pytest.mark.parametrize("target", ["", "--gpu l40s"])
def test_a_model_gets_its_recipe(cli, source, target):
    assert cli(f"convert {source} {target}").status == 0
    assert read_config()["trust-remote-code"] is True
    assert cli(f"explain {source} --gpu h100:8").status == 0


def test_an_edit_makes_only_its_own_value_the_users(cli):
    cli(
        f"convert smollm2-cpu --host-file {host_file(nodes=1, flags='avx2')} --concurrency 8 -o cpu"
    )
    path = Path("cpu/config.yml")
    written = path.read_text()
    for added, dtype in (("port: 1\n", None), ("dtype: float16\n", "float16")):
        path.write_text(written + added)
        assert cli("convert cpu/config.yml --gpu h100 -o gpu").status == 0
        assert read_config("gpu/config.yml").get("dtype") == dtype


def test_a_hub_url_keeps_its_revision(cli):
    cli("convert https://huggingface.co/org/Model/tree/v2")
    assert read_config()["revision"] == "v2"


@pytest.mark.parametrize("source", ["org/Other", "--model org/Other", "./model"])
def test_a_model_with_no_recipe_starts_from_its_config(cli, source):
    model_folder(llama())
    result = cli(f"convert {source} --gpu l4")
    assert "config.json" in result.err
    assert read_config()["max-model-len"] < 131072


def test_hardware_of_another_kind_starts_from_the_config_too(cli):
    assert "no recipe for this kind" in cli("convert org/Model --gpu mi300x").err
    assert read_config() == {"model": "org/Model"}


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("orgs/Modle", "org/Model"),
        ("org/Model-Instruct-2507-Chat", "org/Model"),
        ("smolm2-cpu", "smollm2-cpu"),
        ("Model", "org/Model"),
    ],
)
def test_a_near_miss_is_offered_the_obvious_name(cli, typed, meant):
    result = cli(f"convert {typed}")
    assert (result.status, meant in result.err, Path("config.yml").exists()) == (1, True, False)


def test_the_summary_names_the_target(cli):
    assert cli("convert org/Model --gpu l40s:2").out.startswith("org/Model on 2 x NVIDIA L40S,")


def test_no_more_hardware_is_used_than_the_target_has(cli, real_catalogue):
    result = cli("convert Qwen/Qwen3-Coder-480B-A35B-Instruct --gpu h200:8 --format json")
    (process,) = result.json["processes"]
    assert process["config"]["tensor-parallel-size"] == 8


def test_a_recipe_with_no_entry_for_the_target_is_refitted(cli, real_catalogue):
    result = cli("convert nvidia/gemma-4-31B-it-NVFP4 --gpu l40s --format json")
    assert result.json["processes"][0]["predicted"]["kv_cache_tokens"] > 0
