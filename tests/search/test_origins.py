"""Whose value it is decides whether a search may change it."""

from pathlib import Path

import pytest
from support import (
    LLAMA_70B,
    host_file,
    llama,
    model_folder,
    read_config,
    rendering,
    sourced,
    write,
)


@pytest.fixture
def convert(cli):
    def run(command, options, shape=None):
        write("run.sh", command.replace("SERVE", f"vllm serve {model_folder(shape or llama())}"))
        return cli(f"convert run.sh {options}")

    return run


def test_the_users_fraction_stays_and_the_context_gives_way(convert):
    convert("SERVE --gpu-memory-utilization 0.25", "--gpu h100")
    assert read_config()["gpu-memory-utilization"] == 0.25
    assert read_config()["max-model-len"] < 131072


def test_only_the_users_value_that_cannot_work_changes(convert):
    result = convert(
        "SERVE -tp 8 --gpu-memory-utilization 0.9 --enforce-eager", "--gpu h100:4", LLAMA_70B
    )
    assert "tensor-parallel-size" in result.out
    assert read_config()["tensor-parallel-size"] == 4
    assert (read_config()["gpu-memory-utilization"], read_config()["enforce-eager"]) == (0.9, True)


def test_a_mere_gain_is_suggested_and_a_missed_objective_is_mended(convert):
    result = convert("SERVE --enforce-eager", "--gpu h100 --concurrency 1")
    assert (read_config()["enforce-eager"], "--unset enforce-eager" in result.err) == (True, True)
    convert("SERVE --enforce-eager", "--gpu h100 --concurrency 1 --tpot-sla-ms 9")
    assert "enforce-eager" not in read_config()


def test_the_users_numa_nodes_stay(convert):
    convert("CPU_VISIBLE_MEMORY_NODES=3,4,5 SERVE", f"--host-file {host_file()} --concurrency 48")
    assert sourced()["CPU_VISIBLE_MEMORY_NODES"] == "3,4,5"
    assert (
        read_config().get("tensor-parallel-size", 1) * read_config().get("data-parallel-size", 1)
        == 3
    )


def test_named_gpus_are_the_visible_ones_whatever_their_numbers(convert):
    assert convert("CUDA_VISIBLE_DEVICES=4,5 SERVE -tp 2", "--gpu h100:2").status == 0
    assert (read_config()["tensor-parallel-size"], sourced()["CUDA_VISIBLE_DEVICES"]) == (2, "4,5")


def test_a_variable_set_to_zero_is_off(convert):
    convert("VLLM_ALLOW_LONG_MAX_MODEL_LEN=0 SERVE --max-model-len 200000", "--gpu h100")
    assert read_config()["max-model-len"] == 131072


def test_reread_a_users_value_stays_the_users(cli):
    cli("convert qwen3-8b-h100 --gpu h100 --max-model-len 40960 --unset reasoning-parser -o a")
    assert cli("convert a/config.yml -o b").status == 0
    assert "# user: --set\nmax-model-len" in Path("b/config.yml").read_text()
    assert cli("convert b/config.yml --gpu l4 -o c").status == 3


def test_reread_a_policys_value_is_decided_again_unless_it_was_edited(cli):
    host = host_file(nodes=1, flags="avx2")
    cli(f"convert smollm2-cpu --host-file {host} --concurrency 8 -o cpu")
    assert read_config("cpu/config.yml")["dtype"] == "float32"
    assert cli("convert cpu/config.yml --gpu h100 -o gpu").status == 0
    assert not {"dtype", "gpu-memory-utilization"} & read_config("gpu/config.yml").keys()
    assert "LD_PRELOAD" not in Path("gpu/env.sh").read_text()
    write("cpu/config.yml", Path("cpu/config.yml").read_text().replace("float32", "float16"))
    cli("convert cpu/config.yml --gpu h100 -o gpu")
    assert read_config("gpu/config.yml")["dtype"] == "float16"


def test_a_lowered_context_returns_on_a_larger_target(cli):
    cli("convert qwen3-8b-h100 --gpu l4 -o small")
    assert read_config("small/config.yml")["max-model-len"] < 40960
    cli("convert small/config.yml --gpu h100 -o large")
    assert "max-model-len" not in read_config("large/config.yml")


def test_a_layout_is_never_changed_on_what_is_unknown(cli):
    result = cli("convert --gpu l4", write("r.json", rendering("-tp 8")))
    assert (result.status, "config.json" in result.err) == (3, True)
    page = {
        "recommended_command": rendering("-tp 1"),
        "variants": {"default": {"vram_minimum_gb": 79}},
    }
    result = cli("convert --gpu l40s:4", write("r.json", page))
    assert (result.status, "--model-config" in result.err) == (1, True)
