"""On ideal hardware, a step takes what its bytes and its arithmetic do. No fitted value is used.

Sizes are those of vLLM 0.36's own models and caches. A weight costs two operations a token.
"""

from dataclasses import replace

import pytest
from families import FAMILIES, config_of
from pytest import approx
from subjects import (
    BYTES_PER_S,
    FLOPS,
    FP8_FLOPS,
    HALF_FLOPS,
    OWN_FLOPS,
    evaluation,
    ideal_device,
)
from support import HYBRID, MOE, llama

from vllm_tune.engine.speed.step import PIPELINE_BUBBLE, STAGE_HOP_S, Batch, StepCost
from vllm_tune.hardware.gpu_speeds import Link

# Llama 3.1 8B. Its embedding is looked up, and not read whole.
HEAD, LAYERS, STATE_BYTES = 128256 * 4096, 32, 4096 * 2
BODY = 16_060_522_496 // 2 - 2 * HEAD
TOKEN_BYTES = (16 << 30) // 131_072
# Each of MOE's 24 layers has 64 experts of three matrices, and a token takes four.
EXPERTS = 24 * 64 * 3 * 2048 * 768
# 48 of HYBRID's 64 layers keep a float32 matrix for each of 48 heads.
RECURRENT_BYTES = 48 * 48 * 128 * 128 * 4
ONE, DECODING = Batch(1, 700), Batch(24, 700)
PROMPT, MIXED = Batch(0, 0, 1, 3000, 1500), Batch(24, 700, 3, 200, 90)
NGRAM, EAGER = "--spec-method ngram --spec-tokens 3", "--enforce-eager"


def cost(words="", model=None, draft=None, **device):
    found = evaluation(f"--no-async-scheduling {words}", "h200:8", model)
    scenario = replace(found.scenario, draft=draft and evaluation(model=draft).scenario.model)
    return StepCost(found.launch, scenario, found.effective, ideal_device(**device))


def parts(batch, *args, **device):
    return cost(*args, **device).parts(batch)


def added_by(constants, batch, *args, part=None, **device):
    after, before = (parts(batch, *args, **device | more) for more in (constants, {}))
    return getattr(after, part) - getattr(before, part) if part else sum(after) - sum(before)


@pytest.mark.parametrize("tp", [1, 4])
def test_a_dense_step_is_its_bytes_and_its_arithmetic(tp):
    found = parts(MIXED, f"-tp {tp} {EAGER}")
    # Reading the weights hides the first token's arithmetic. Only sampled tokens reach the head.
    assert found.weight_reads * BYTES_PER_S * tp == approx(2 * (BODY + HEAD), rel=1e-3)
    assert found.matrix_arithmetic * FLOPS * tp == approx(2 * (223 * BODY + 26 * HEAD), rel=1e-3)
    assert found.cache_reads * BYTES_PER_S * tp == approx(24 * 700 * TOKEN_BYTES)
    # For each pair of tokens and each head, two products: the score, and the weighted value.
    assert found.attention_arithmetic * OWN_FLOPS * tp == approx(200 * 90 * LAYERS * 4 * 4096)
    assert found.overhead == 0


@pytest.mark.parametrize(
    ("words", "bytes_each"),
    [
        ("--kv-cache-dtype fp8", TOKEN_BYTES / 2),
        ("--dtype float32", TOKEN_BYTES * 2),
        ("--decode-context-parallel-size 4", TOKEN_BYTES / 4),
    ],
)
def test_cache_reads_follow_what_a_rank_stores(words, bytes_each):
    assert parts(DECODING, words).cache_reads * BYTES_PER_S == approx(24 * 700 * bytes_each)


def test_a_kv_head_is_read_whole_however_many_ranks_share_it():
    model = llama(kv_heads=2)
    assert parts(ONE, "-tp 8", model).cache_reads * BYTES_PER_S == approx(700 * TOKEN_BYTES / 8)


def test_a_window_bounds_what_attention_sees():
    far, edge = (Batch(3, n, 1, 64, n) for n in (7000, 4096))
    windowed, full = FAMILIES["windowed"], FAMILIES["dense"]
    assert parts(far, "", windowed) == approx(parts(edge, "", full))


def test_latent_attention_reads_one_latent_and_expands_it_for_prompts():
    """As in DeepSeek-V3: a latent of 512 + 64, keys of 192 and values of 128, for 64 heads."""
    found = parts(MIXED, "-tp 4", FAMILIES["mla"])
    assert found.cache_reads * BYTES_PER_S == approx(24 * 700 * 4 * 576 * 2)
    assert found.attention_arithmetic * OWN_FLOPS == approx(200 * 90 * 4 * 16 * 2 * (192 + 128))
    verifying = parts(DECODING, NGRAM, FAMILIES["mla"]).cache_reads * OWN_FLOPS
    assert verifying == approx(24 * 4 * 700 * 4 * 64 * 2 * (576 + 512), rel=0.07)


@pytest.mark.parametrize(
    ("family", "bytes_each"),
    # An index key is 128 bytes and a scale. A quarter of the tokens have one in three layers;
    # in two more, every 128th token is read in full.
    [("sparse-mla", 4 * 132), ("compressed", 3 * 132 / 4 + 2 * 512 * 2 / 128)],
)
def test_beyond_its_top_tokens_sparse_attention_reads_only_an_index(family, bytes_each):
    steps = cost("-tp 8 --kv-cache-dtype bfloat16", FAMILIES[family])
    near, far = (steps.parts(Batch(1, n)).cache_reads for n in (3000, 8000))
    assert (far - near) * BYTES_PER_S == approx(5000 * bytes_each)


@pytest.mark.parametrize(("words", "passes"), [("", 2), ("-tp 4", 2 / 4), (NGRAM, 5)])
def test_a_recurrent_state_is_read_once_and_written_for_each_token(words, passes):
    found = parts(Batch(24, 0), words, HYBRID)
    assert found.cache_reads * BYTES_PER_S == approx(24 * passes * RECURRENT_BYTES)


@pytest.mark.parametrize(
    ("batch", "words", "share"),
    [
        (ONE, "", 4 / 64),
        (Batch(24, 700), "", 1 - (60 / 64) ** 24),
        (PROMPT, "", 1),
        (PROMPT, "-tp 4", 1 / 4),
        (Batch(3, 700), "-dp 4", (1 - (60 / 64) ** 12) / 4),
        (PROMPT, "-tp 2 -dp 4 --enable-expert-parallel", 1 / 8),
    ],
)
def test_a_rank_reads_its_part_of_the_experts_that_tokens_choose(batch, words, share):
    slower = added_by({"expert_read_speed": 1 / 3}, batch, words, MOE)
    assert slower * BYTES_PER_S == approx(2 * share * 2 * EXPERTS)


@pytest.mark.parametrize(("words", "tp"), [("", 1), ("-tp 4", 4), ("-tp 2 -dp 4", 2)])
def test_a_token_is_multiplied_by_its_own_experts_alone(words, tp):
    slower = added_by({"expert_matmul_speed": 1 / 3}, PROMPT, words, MOE)
    assert slower * OWN_FLOPS == approx(2 * 3000 * 2 * EXPERTS * 4 / 64 / tp, rel=1e-3)


@pytest.mark.parametrize(
    ("scheme", "bits", "flops"),
    [("fp8-channel", 8, FP8_FLOPS), ("int8", 8, HALF_FLOPS), ("awq", 4.16, HALF_FLOPS)],
)
def test_narrow_weights_are_read_narrow_and_unpacked_unless_the_device_takes_them(
    scheme, bits, flops
):
    plain, narrow = (
        parts(PROMPT, "--runner pooling", config_of(name)) for name in ("dense", f"dense+{scheme}")
    )
    assert narrow.weight_reads / plain.weight_reads == approx(bits / 16, rel=0.01)
    assert narrow.matrix_arithmetic * flops == approx(plain.matrix_arithmetic * FLOPS, rel=1e-3)


@pytest.mark.parametrize(
    ("words", "model", "count", "tensor_bytes"),
    [
        ("-tp 2", None, 2 * LAYERS, 3000 * STATE_BYTES),
        ("-tp 4", HYBRID, 2 * 64, 3000 * 5120 * 2),
        # A gather and a scatter of every replica's tokens, each half an all-reduce.
        ("-dp 4", MOE, 2 * 24, 4 * 3000 * 2048 * 2 / 2),
        ("-dp 2", MOE, 2 * 24, 2 * 3000 * 2048 * 2 / 2),
        ("-dp 4", None, 0, 0),
    ],
)
def test_ranks_exchange_states_twice_a_layer(words, model, count, tensor_bytes):
    def seconds(link, **constants):
        return parts(PROMPT, words, model, link=link, **constants).collectives

    waiting = seconds(Link(7e-6, 1e99), link_latency_slowdown=3)
    moving = seconds(Link(0, 1e11), link_transfer_slowdown=5)
    assert (waiting, moving) == approx((count * 21e-6, 5 * count * tensor_bytes / 1e11))
    both = seconds(Link(21e-6, 1e11 / 5))
    assert waiting + moving <= both <= 1.5 * (waiting + moving)


@pytest.mark.parametrize(
    ("name", "batch", "words", "model", "times"),
    [
        ("layer_us", ONE, "", None, LAYERS),
        ("expert_layer_us", ONE, "", FAMILIES["mla"], 3),
        ("recurrent_layer_us", ONE, "", HYBRID, 48),
        ("quantized_layer_us", ONE, "", config_of("dense+awq"), 4),
        ("quantized_expert_layer_us", ONE, "", config_of("mla+fp8"), 3),
        ("quantized_expert_layer_us", ONE, "", config_of("dense+fp8"), 0),
        ("block_scaled_layer_us", ONE, "", config_of("dense+fp8"), 4),
        ("block_scaled_layer_us", ONE, "", config_of("dense+fp8-channel"), 0),
        ("block_scaled_layer_us", ONE, "", config_of("dense+awq"), 0),
        ("batched_layer_us", Batch(8, 700), "", None, LAYERS / 2),
        ("batched_layer_us", Batch(24, 700), "", None, LAYERS * 3 / 4),
        ("step_us", MIXED, "", None, 1),
        ("sequence_us", MIXED, "", None, 27),
        ("draft_step_us", ONE, NGRAM, None, 1),
        ("draft_step_us", ONE, "--spec-method mtp --spec-tokens 3", None, 3),
        ("draft_step_us", ONE, "", None, 0),
        ("logit_ns", MIXED, "", None, 27 * 128256 / 1000),
        ("logit_ns", MIXED, NGRAM, None, (4 * 24 + 3) * 128256 / 1000),
        ("logit_ns", MIXED, "--runner pooling", None, 0),
        ("logit_passes", MIXED, "", None, 27 * 128256 * 4e6 / BYTES_PER_S),
        ("state_passes", PROMPT, "", None, 3000 * LAYERS * STATE_BYTES * 1e6 / BYTES_PER_S),
        ("expert_state_passes", PROMPT, "-dp 3", MOE, 3000 * 12 * 24 * 4096e6 / BYTES_PER_S),
        (
            "expert_state_passes",
            PROMPT,
            "-tp 2 -dp 4 --enable-expert-parallel",
            MOE,
            3000 * 2 * 24 * 4096e6 / BYTES_PER_S,
        ),
    ],
)
def test_a_fixed_cost_is_paid_as_often_as_its_name_says(name, batch, words, model, times):
    assert added_by({name: 7}, batch, words, model) * 1e6 == approx(7 * times, abs=1e-6)


@pytest.mark.parametrize(
    ("constants", "words", "model", "part"),
    [
        ({"cache_read_speed": 1 / 3}, "", None, "cache_reads"),
        ({"byte_cache_read_speed": 1 / 3}, "--kv-cache-dtype fp8", None, "cache_reads"),
        ({"attention_speed": 1 / 3}, "", None, "attention_arithmetic"),
        ({"attention_speed": 1 / 3, "scan_speed": 1 / 3}, "", HYBRID, "attention_arithmetic"),
        ({"unpacking_read_speed": 1 / 3}, "--runner pooling", "dense+awq", "weight_reads"),
        ({"unpacking_matmul_speed": 1 / 3}, "--runner pooling", "dense+awq", "matrix_arithmetic"),
        ({"eager_slowdown": 3}, EAGER, None, "overhead"),
    ],
)
def test_a_third_of_the_speed_takes_three_times_as_long(constants, words, model, part):
    model = config_of(model) if isinstance(model, str) else model
    slow, fast = (parts(MIXED, words, model, layer_us=5, **more) for more in (constants, {}))
    assert getattr(slow, part) == approx(3 * getattr(fast, part), rel=1e-3)


def test_overlap_runs_from_the_sum_of_reading_and_arithmetic_to_the_longer():
    def seconds(overlap):
        return parts(Batch(0, 0, 1, 401, 0), f"--runner pooling {EAGER}", overlap=overlap)

    read, compute = 2 * BODY / BYTES_PER_S, 400 * 2 * BODY / FLOPS
    found = [sum(seconds(overlap)) for overlap in (1, 2, 30)]
    assert found == approx([read + compute, abs(complex(read, compute)), compute], rel=1e-3)


@pytest.mark.parametrize(
    ("batch", "padded", "launch_us"),
    # vLLM captures 1, 2, 4, every eighth size to 256 and every sixteenth to 512.
    [
        (Batch(17, 9), 24, 0),
        (Batch(512, 9), 512, 0),
        (Batch(513, 9), 513, 11),
        (Batch(3, 9, 1, 254), 272, 7),
        (Batch(3, 9, 1, 509), 512, 7),
        (Batch(3, 9, 1, 510), 513, 11),
    ],
)
def test_a_graph_pads_the_batch_and_spares_its_launches(batch, padded, launch_us):
    _, host_s = cost(piecewise_launch_us=7, launch_us=11).seconds(batch)
    assert host_s * 1e6 == approx(LAYERS * launch_us)
    passes_s = added_by({"state_passes": 1}, batch)
    assert passes_s * BYTES_PER_S == approx(padded * LAYERS * STATE_BYTES)


def test_experts_and_recurrence_take_more_launches():
    slowdowns = {"expert_launch_slowdown": 4, "recurrent_launch_slowdown": 6, "launch_us": 1}
    found = [cost(EAGER, model, **slowdowns).seconds(ONE)[1] * 1e6 for model in (MOE, HYBRID)]
    assert found == approx([24 * 4, 48 * 6 + 16])


@pytest.mark.parametrize("engine_s", [0.001, 0.1])
@pytest.mark.parametrize("launch_s", [0.002, 0.2])
def test_launches_overlap_the_device_and_async_scheduling_hides_the_engine_too(engine_s, launch_s):
    device = {"link": Link(1e-5, 1e11), "layer_us": 30}
    host = {"step_us": engine_s * 1e6, "launch_us": launch_s * 1e6 / LAYERS}
    words = f"{EAGER} -tp 2"
    device_s = sum(parts(MIXED, words, **device))
    plain, ahead = (cost(w, **device, **host) for w in (words, f"{words} --async-scheduling"))
    assert plain.seconds(MIXED) == approx((engine_s + max(launch_s, device_s), engine_s + launch_s))
    assert ahead.seconds(MIXED)[0] == approx(max(engine_s + launch_s, device_s))


@pytest.mark.parametrize(
    ("stages", "batch", "each", "stretch"),
    [
        (4, ONE, ONE, 1),
        (3, Batch(2, 700), ONE, (1 + 33 / 32 / (1 - PIPELINE_BUBBLE)) / 2),
        (4, DECODING, Batch(6, 700), 1 / (1 - PIPELINE_BUBBLE)),
        # The longest of three stages has 11 of the 32 layers.
        (3, DECODING, Batch(8, 700), 33 / 32 / (1 - PIPELINE_BUBBLE)),
        (4, Batch(0, 0, 8, 4000, 250), Batch(0, 0, 2, 1000, 250), 1 / (1 - PIPELINE_BUBBLE)),
        (2, Batch(0, 0, 1, 16000, 9), Batch(0, 0, 1, 8000, 9), 1 / (1 - PIPELINE_BUBBLE)),
    ],
)
def test_a_pipeline_takes_each_part_of_a_batch_through_every_stage(stages, batch, each, stretch):
    alone_s, _ = cost(layer_us=30).seconds(each)
    piped_s, _ = cost(f"-pp {stages}", layer_us=30).seconds(batch)
    assert piped_s == approx(alone_s * stretch + (stages - 1) * STAGE_HOP_S)


def test_a_draft_is_read_for_each_drafted_token():
    small, words = llama(4, 2048, 8192), f"{EAGER} --spec-model d --spec-tokens 3"
    alone = parts(ONE, EAGER, small, layer_us=30)
    drafted, plain = parts(ONE, words, None, small, layer_us=30), parts(ONE, EAGER, layer_us=30)
    passes = 3 * (alone.weight_reads + alone.overhead)
    assert drafted.weight_reads - plain.weight_reads == approx(passes)
    assert drafted.cache_reads - plain.cache_reads == approx(3 * alone.cache_reads)


def test_a_checkpoints_own_draft_is_one_more_layer_and_the_head():
    drafted, plain = parts(ONE, "--spec-method mtp --spec-tokens 3"), parts(ONE)
    read_bytes = (drafted.weight_reads - plain.weight_reads) * BYTES_PER_S
    assert read_bytes == approx(3 * 2 * (BODY / LAYERS + HEAD), rel=1e-3)
    prompt, looked_up = (parts(PROMPT, w) for w in ("--spec-method mtp --spec-tokens 3", NGRAM))
    arithmetic = (prompt.matrix_arithmetic - looked_up.matrix_arithmetic) * FLOPS
    assert arithmetic == approx(3000 * 2 * BODY / LAYERS, rel=1e-3)


def test_int8_weights_use_int8_instructions_where_there_are_any():
    found = evaluation("--runner pooling", model=config_of("dense+int8"))
    devices = (ideal_device()._replace(narrow_flops={"int8": n * HALF_FLOPS}) for n in (1, 3))
    slow, fast = (StepCost(found.launch, found.scenario, found.effective, d) for d in devices)
    assert slow.parts(PROMPT).matrix_arithmetic == approx(3 * fast.parts(PROMPT).matrix_arithmetic)
