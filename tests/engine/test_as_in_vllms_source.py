"""Figures that vLLM 0.36's source fixes exactly. Each test names the function that it follows."""

import math

import pytest
from families import FAMILIES, config_of
from pytest import approx
from subjects import evaluation
from support import GIB, HYBRID, MOE, llama

from vllm_tune.engine import cpu_backend
from vllm_tune.engine.defaults import model_lengths
from vllm_tune.engine.pages import pages_of, storage_of
from vllm_tune.hardware.processors import parse_cpu_option

MIB, XEON6 = 1 << 20, parse_cpu_option("xeon6")
NGRAM = "--spec-method ngram --spec-tokens"
GRID = [1, 2, 4, *range(8, 256, 8), *range(256, 1025, 16)]


def up_to(largest, sizes=GRID):
    return {size for size in sizes if size <= largest}


@pytest.mark.parametrize(
    ("words", "sizes"),
    [
        ("", up_to(512)),
        ("--max-num-seqs 21", up_to(42) | {21}),
        ("--max-num-batched-tokens 320 --max-num-seqs 256", up_to(320)),
        ("--max-cudagraph-capture-size 1000", up_to(1000)),
        ("""-cc '{"max_cudagraph_capture_size": 64}'""", up_to(64)),
        ("--cudagraph-capture-sizes 1 3 512 513 --max-num-batched-tokens 512", {1, 3, 512}),
        ("--performance-mode interactivity --max-num-seqs 32", up_to(64) | set(range(1, 33))),
        ("""-cc '{"cudagraph_mode": "NONE"}'""", set()),
    ],
)
def test_graph_sizes(words, sizes):
    """VllmConfig._set_cudagraph_sizes"""
    assert set(evaluation(words).effective.capture_sizes) == sizes


@pytest.mark.parametrize(("drafts", "seqs", "largest"), [(2, 40, 240), (4, 256, 512)])
def test_graphs_hold_whole_numbers_of_requests_with_their_drafts(drafts, seqs, largest):
    graphs = evaluation(f"{NGRAM} {drafts} --max-num-seqs {seqs}").effective.graphs
    assert set(graphs.mixed) == up_to(largest)
    assert up_to(largest, [n * (1 + drafts) for n in up_to(seqs)]) <= set(graphs.decode)
    assert all(size % (1 + drafts) == 0 and size <= largest for size in graphs.decode)


@pytest.mark.parametrize(
    ("rope", "minor", "lengths"),
    [
        ({"rope_type": "linear"}, 36, (12000, 12000)),
        ({"rope_type": "llama3"}, 36, (4000, 4000)),
        ({"rope_type": "yarn"}, 36, (4000, 4000)),
        ({"rope_type": "yarn"}, 30, (4000, 4000)),
        ({"rope_type": "yarn"}, 29, (3000, 3000)),
        ({"rope_type": "longrope", "long_factor": [1]}, 36, (1000, 4000)),
    ],
)
def test_default_and_longest_context(rope, minor, lengths):
    """_get_and_verify_max_len, whose YaRN rule changed in 0.30."""
    original = {"original_max_position_embeddings": 1000}
    scaling = {"factor": 3.0, **original, **rope}
    config = llama(max_position_embeddings=4000, rope_scaling=scaling, **original)
    assert model_lengths(evaluation(model=config).scenario.model, (0, minor, 0)) == lengths


@pytest.mark.parametrize(
    ("model", "words", "conv_shape", "state_shape", "state_element"),
    [
        (FAMILIES["mamba"], "--mamba-ssm-cache-dtype float32", (6144, 3), (64, 64, 128), 4),
        (FAMILIES["mamba"], "--mamba-ssm-cache-dtype float16 -tp 4", (1536, 3), (16, 64, 128), 2),
        # The one group is repeated on every rank.
        (FAMILIES["parallel-mamba"], "-tp 4", (768 + 512, 3), (6, 128, 256), 2),
        (HYBRID, f"-tp 2 {NGRAM} 2", (5120, 5), (24, 128, 128), 4),
    ],
)
def test_a_recurrent_state(model, words, conv_shape, state_shape, state_element):
    """MambaStateShapeCalculator"""
    found = evaluation(words, "h100:4", model)
    storage = storage_of(found.launch, found.scenario, found.effective)
    pages = pages_of([found.scenario.model.layers[0].caches], storage)
    (size,) = (page.size_bytes for page in pages if page.group.kind == "state")
    assert size == 2 * math.prod(conv_shape) + state_element * math.prod(state_shape)


@pytest.mark.parametrize(
    ("cache", "bytes_each"), [("auto", 40 * 132), ("fp8", 40 * 132 + 5 * 1152)]
)
def test_sparse_attentions_workspaces_grow_with_the_context(cache, bytes_each):
    """get_max_prefill_buffer_size and get_prefill_workspace_size"""
    short, long = (
        evaluation(f"--kv-cache-dtype {cache} --max-model-len {n}", model=FAMILIES["sparse-mla"])
        for n in (10_000, 30_000)
    )
    grown = long.estimate.budget.activation_bytes - short.estimate.budget.activation_bytes
    assert grown == approx(20_000 * bytes_each)


def test_before_0_33_runner_v2_profiles_the_logits_and_not_the_sampler():
    words = "--enforce-eager --max-num-batched-tokens 2048 --max-num-seqs"
    narrow, wide = (
        evaluation(f"{words} {seqs}", release="0.32.0").estimate.budget.activation_bytes
        for seqs in (1500, 2000)
    )
    assert wide - narrow == 500 * 128256 * 2
    assert 0 < wide - 2000 * 128256 * 2 < 64 * MIB


def weights(*args, **subject):
    return evaluation(*args, **subject).estimate.budget.weights_bytes


@pytest.mark.parametrize("tp", [1, 4])
def test_an_eagle_head_whose_config_is_missing(tp):
    """llama_eagle3.py, for Llama 3.1 8B and a draft vocabulary of 32,000."""
    attention = 8192 * (4096 + 2 * 1024) + 4096 * 4096
    parameters = attention + 3 * 4096 * 14336 + 3 * 4096 * 4096 + 32000 * 4096
    head = "--spec-model org/eagle3 --spec-tokens 3"
    added = weights(f"-tp {tp} {head}", "h100:4") - weights(f"-tp {tp}", "h100:4")
    assert added == approx(2 * parameters / tp, rel=0.01)


@pytest.mark.parametrize(("layers", "tokens", "heads"), [(1, 3, 1), (3, 2, 2), (2, 5, 2)])
def test_each_mtp_head_is_a_layer_behind_a_projection_with_a_cache(layers, tokens, heads):
    """deepseek_mtp.py; a layer of Llama 3.1 8B has 218,112,000 parameters."""
    model, words = (
        llama(num_nextn_predict_layers=layers),
        f"--spec-method mtp --spec-tokens {tokens}",
    )
    plain, drafted = (evaluation(each, model=model).estimate for each in ("", words))
    added = drafted.budget.weights_bytes - plain.budget.weights_bytes
    assert added == approx(heads * 2 * (218_112_000 + 8192 * 4096), rel=1e-3)
    assert drafted.cache.block_bytes * 32 == plain.cache.block_bytes * (32 + heads)


@pytest.mark.parametrize(
    ("words", "rank", "tp", "whole"),
    [
        ("--max-lora-rank 64 --max-loras 3", 192, 1, 1),
        ("-tp 4", 16, 4, 1),
        ("-tp 4 --fully-sharded-loras", 16, 4, 4),
    ],
)
def test_lora_slots_hold_both_sides_of_each_matrix(words, rank, tp, whole):
    """TP cuts one side of each of a layer's seven matrices, or both if they are fully sharded."""
    cut = 2 * 4096 + 2 * 1024 + 3 * 14336
    elements = 32 * (7 * 4096 / whole + cut / tp) + 2 * (128256 + 4096)
    budget = evaluation(f"--enable-lora {words}", "h100:4").estimate.budget
    assert budget.lora_bytes == approx(2 * rank * elements, rel=1e-3)


@pytest.mark.parametrize(
    ("rope", "positions"),
    [
        (None, 131072),
        ({"rope_type": "linear", "factor": 3.0}, 3 * 131072),
        ({"rope_type": "yarn", "factor": 3.0, "original_max_position_embeddings": 9000}, 27000),
    ],
)
def test_the_table_of_angles(rope, positions):
    """get_rope: a cosine or a sine for each position and each of a head's 128 columns."""
    one_position = weights(model=llama(max_position_embeddings=1))
    assert weights(model=llama(rope_scaling=rope)) - one_position == (positions - 1) * 128 * 2


def test_only_mxfp4_experts_are_padded_on_hopper():
    model = config_of("moe+nvfp4") | {"moe_intermediate_size": 800}
    assert weights(model=model) == weights("", "a100-80", model)


@pytest.mark.parametrize(
    ("words", "processes"),
    [("-tp 4", 2), ("--api-server-count 3", 4), ("-tp 2 -dp 3", 7), ("-dp 2 --headless", 3)],
)
def test_the_processes_beside_the_workers(words, processes):
    """The API servers, an engine for each replica, and VllmConfig.needs_dp_coordinator."""
    found = evaluation(words, XEON6)
    size = cpu_backend.front_end_bytes(found.launch, found.effective)
    assert size == processes * cpu_backend.HELPER_PROCESS_BYTES


@pytest.mark.parametrize(
    ("words", "engines", "workers", "buffers"),
    [("", 1, 1, 0), ("-dp 3", 3, 3, 0), ("-tp 2 -dp 3", 3, 6, 186), ("-tp 2 -pp 2", 1, 4, 248)],
)
def test_shared_memory(words, engines, workers, buffers):
    """MessageQueue's rings, and shm.cpp's 4 MiB for each of a rank's 31 threads in each group."""
    found = evaluation(words, XEON6)
    least, full = cpu_backend.shared_memory_bytes(found.launch, XEON6, found.scenario.version)
    assert least == max(240, 4 * buffers) * MIB
    assert full == (160 * engines + 240 * workers + 4 * buffers) * MIB


@pytest.mark.parametrize(
    ("words", "model", "length", "blocks"),
    [
        ("", None, 6401, 101),
        # SlidingWindowSpec: the window and two steps' tokens, and a block for its ragged start.
        ("--max-num-batched-tokens 512", FAMILIES["windowed"], 8192, 81),
        ("--max-num-batched-tokens 512 --no-async-scheduling", FAMILIES["windowed"], 8192, 73),
        ("--max-num-batched-tokens 512 -pp 2", FAMILIES["windowed"], 8192, 89),
        ("--max-num-batched-tokens 512", FAMILIES["windowed"], 640, 11),
        ("-tp 4 --decode-context-parallel-size 4", llama(kv_heads=1), 6401, 26),
    ],
)
def test_the_blocks_of_a_request(words, model, length, blocks):
    assert evaluation(words, "h100:4", model).estimate.cache.request_blocks(length) == blocks


@pytest.mark.parametrize(("blocks", "code"), [(129, None), (128, "context-exceeds-cache")])
def test_the_null_block_holds_no_tokens(blocks, code):
    found = evaluation(f"--num-gpu-blocks-override {blocks}").estimate
    assert (found.failure and found.failure.code) == code
    assert found.spare_bytes == (blocks - 129) * 64 * 131072
    assert (found.longest_context, found.requests_held(64)) == (64 * (blocks - 1), blocks - 1)


@pytest.mark.parametrize("words", ["", "-tp 2", "-dp 2", "--enforce-eager"])
@pytest.mark.parametrize("model", [None, MOE])
def test_the_cache_is_what_the_fraction_leaves(words, model):
    """Worker.determine_available_memory, without an extensible cache."""
    words += " --no-enable-extensible-kv-cache --gpu-memory-utilization 0.7"
    budget = evaluation(words, "h100:2", model).estimate.budget
    rest = (
        budget.weights_bytes + budget.activation_bytes + budget.runtime_bytes + budget.graph_bytes
    )
    assert budget.kv_cache_bytes + rest == math.ceil(0.7 * budget.total_bytes)


def test_offloaded_weights_leave_the_gpu():
    assert weights() - weights("--cpu-offload-gb 2.5") == 2.5 * GIB


@pytest.mark.parametrize(("dp", "tokens"), [(1, 8192), (2, 256)])
def test_batched_expert_exchanges_default_to_a_small_budget(dp, tokens):
    """SchedulerConfig.DEFAULT_MAX_NUM_BATCHED_TOKENS_FOR_BATCHED_DP"""
    words = f"-dp {dp} --enable-expert-parallel --all2all-backend deepep_low_latency"
    assert evaluation(words, "h100:2", MOE).effective.max_num_batched_tokens == tokens


def test_modelopts_fp8_cache_is_e4m3():
    """MODELOPT_TO_VLLM_KV_CACHE_DTYPE_MAP"""
    assert evaluation(model=config_of("dense+fp8-cache")).effective.cache_dtype == "fp8_e4m3"
