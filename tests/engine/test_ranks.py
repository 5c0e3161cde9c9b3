"""Several ranks, against what vLLM 0.36's own model construction and cache planner gave."""

import pytest
from support import GIB, MOE, host_file, llama, model_folder

# Each rank had 16 GiB for its cache, and the context was 8,192 tokens.
# The parameter bytes are those of the pipeline stage with the fewest blocks.
PLANNED = [
    (llama(), "dp=2", 16_060_522_496, 131_072),
    (llama(), "tp=8", 2_008_031_232, 1_048_576),
    (llama(), "pp=2", 8_030_257_152, 262_144),
    (llama(), "pp=3", 5_849_137_152, 381_248),
    (llama(), "tp=2 pp=2", 4_015_259_648, 524_288),
    (MOE, "dp=2", 9_210_904_576, 349_504),
    (MOE, "tp=2 dp=2", 4_608_704_512, 699_008),
    (MOE, "dp=4 enable-expert-parallel=true", 5_587_025_920, 349_504),
]


@pytest.fixture
def explain(cli):
    def run(shape, settings, *target):
        sets = (f"--set={setting}" for setting in settings.split())
        command = "explain --no-recipe --max-model-len 8192 --format json --model"
        return cli(command, model_folder(shape), *sets, *target).json

    return run


@pytest.mark.parametrize(("shape", "layout", "parameter_bytes", "tokens"), PLANNED)
def test_weights_and_cache_of_a_rank(explain, shape, layout, parameter_bytes, tokens):
    report = explain(shape, f"{layout} kv-cache-memory-bytes={16 * GIB}", "--gpu=h100:8")
    assert report["weights_bytes"] == pytest.approx(parameter_bytes, rel=0.02)
    assert report["kv_cache_tokens"] == pytest.approx(tokens, abs=64)


@pytest.mark.parametrize(
    ("layout", "seqs", "tokens"),
    [("tp=1", 128, 2048), ("tp=2", 256, 4096), ("tp=2 pp=2", 512, 8192), ("tp=2 dp=2", 256, 4096)],
)
def test_cpu_defaults_grow_with_a_replicas_ranks(explain, layout, seqs, tokens):
    report = explain(llama(), layout, "--host-file", host_file(nodes=4))
    assert (report["max_num_seqs"], report["max_num_batched_tokens"]) == (seqs, tokens)


def test_a_rank_with_peers_holds_buffers_for_them(explain):
    """Public H100 starts log 0.24 to 0.26 GiB outside torch alone, and 2.06 to 2.21 under TP."""
    alone, paired = (
        explain(llama(), f"tp={tp}", "--gpu=h100:2", "--vllm-version=0.19.0")["runtime_bytes"] / GIB
        for tp in (1, 2)
    )
    assert 0.2 < alone < 0.27
    assert 0.8 < paired < 2.25
