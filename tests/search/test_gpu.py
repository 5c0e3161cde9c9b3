import json
from pathlib import Path

import pytest
from support import (
    GIB,
    HYBRID,
    LLAMA_70B,
    host_file,
    llama,
    model_folder,
    read_config,
    rendering,
    write,
)

FRACTION = "gpu-memory-utilization"


@pytest.fixture
def convert(cli):
    def run(options, words="", shape=LLAMA_70B, hardware="h100"):
        write("r.json", rendering(words, hardware))
        return cli(
            f"convert r.json --model-config {model_folder(shape, f'm{id(shape)}')} {options}"
        )

    return run


@pytest.mark.parametrize(
    ("options", "words", "shape", "tp", "dp"),
    [
        ("--gpu h100:4", "-tp 8", LLAMA_70B, 4, None),
        ("--gpu h100", "-tp 8", llama(), 1, None),
        ("--gpu h100:8", "-tp 1", LLAMA_70B, 4, None),
        ("--gpu h100:8", "-tp 1", llama(), 1, None),
        ("--gpu h100:8 --concurrency 500 --input-tokens 2000", "-tp 1", llama(), 1, 8),
    ],
)
def test_the_layout_is_refitted(convert, options, words, shape, tp, dp):
    assert convert(options, words, shape).status == 0
    assert (read_config()["tensor-parallel-size"], read_config().get("data-parallel-size")) == (
        tp,
        dp,
    )


@pytest.mark.parametrize(
    "options",
    [
        "--gpu h100",
        "--gpu h100:4 --no-auto-fit-parallelism",
        "--gpu h100:4 --set tp=8",
        "--gpu h100:2 --max-model-len 131072",
        "--gpu h100:2 --input-tokens 100000",
        "--gpu mi300x:8",
    ],
)
def test_what_cannot_run_exits_3_and_writes_nothing(convert, options):
    assert convert(options, "-tp 8").status == 3
    assert not Path("config.yml").exists()


def test_a_context_that_does_not_fit_is_lowered_aloud_and_quality_is_left_alone(convert):
    result = convert("--gpu h100:2", "-tp 8")
    assert "warning: max-model-len" in result.err
    assert read_config()["max-model-len"] % 1024 == 0
    assert "kv-cache-dtype" not in read_config()


def test_the_fraction_is_written_only_where_it_helps(convert):
    words = f"--{FRACTION} 0.9"
    convert("--gpu h100", words, llama())
    assert FRACTION not in read_config()
    convert("--gpu h100 --vllm-version 0.32.0", words, llama())
    assert read_config()[FRACTION] == 0.9
    convert("--gpu gb10", "", llama())
    assert read_config()[FRACTION] == 0.8
    host = json.loads(Path(host_file(nodes=1)).read_text())
    gpu = {
        "id": "h100",
        "name": "H100",
        "platform": "cuda",
        "memory_bytes": 80 * GIB,
        "used_bytes": 30 * GIB,
    }
    convert(f"--host-file {write('host.json', {**host, 'accelerators': [gpu]})}", words, llama())
    assert read_config()[FRACTION] == 0.6


def test_the_batch_is_bounded_by_mamba_blocks(convert):
    convert("--gpu h100 --vllm-version 0.26.0 --max-model-len 32768", shape=HYBRID)
    assert read_config()["max-num-seqs"] == 256


def test_a_tpu_recipe_converts_unchanged_and_says_so(convert):
    assert (
        "not tuned"
        in convert("--detect-hardware --concurrency 4", "-tp 8", hardware="trillium").err
    )
    assert read_config() == {"model": "org/Model", "tensor-parallel-size": 8}


def test_a_borrowed_recipe_is_sized_from_the_new_model(cli):
    result = cli("convert qwen3-8b-h100 --gpu h100:4 --set", f"model={model_folder(LLAMA_70B)}")
    assert (result.status, read_config()["tensor-parallel-size"]) == (0, 4)


def test_without_the_models_config_the_catalogues_minimum_still_guards_the_fit(cli):
    page = {
        "recommended_command": rendering("-tp 8"),
        "variants": {"default": {"vram_minimum_gb": 400}},
    }
    assert cli("convert --gpu h100:2", write("r.json", page)).status == 3
    assert "unverified" in cli("convert r.json --gpu h200:4").err
    assert read_config()["tensor-parallel-size"] == 4


def test_more_requests_than_the_gpu_can_batch_still_give_a_config(cli):
    result = cli("convert qwen3-8b-h100 --gpu l4 --concurrency 5000")
    assert (result.status, "[requests-queue]" in result.err) == (0, True)


def test_the_fraction_stays_beside_a_kv_connector(convert):
    connector = """--kv-transfer-config '{"kv_connector": "LMCacheConnectorV1"}'"""
    convert("--gpu h100", f"--{FRACTION} 0.8 {connector}", llama())
    assert read_config()[FRACTION] == 0.8


@pytest.mark.parametrize(
    "name", ["VLLM_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_ENABLE_RESPONSES_API_STORE"]
)
def test_replicas_get_one_api_server_where_several_would_break(convert, name):
    convert(f"--gpu l4:4 --concurrency 64 --env {name}=1", shape=llama(16, 2048, 8192))
    assert read_config()["data-parallel-size"] > read_config()["api-server-count"] == 1
