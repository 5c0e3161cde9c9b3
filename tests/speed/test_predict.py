"""How predictions answer to each knob and each kind of load. Figures are in test_recorded.py."""

import json
import math
from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import HYBRID, LLAMA_70B, MOE, llama

from vllm_tune.documents.records import as_json
from vllm_tune.engine.estimate import estimate
from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.speed import traffic
from vllm_tune.engine.speed.performance import Limit
from vllm_tune.engine.speed.predict import predict
from vllm_tune.engine.speed.screen import screen
from vllm_tune.engine.speed.simulation import Simulation
from vllm_tune.errors import CannotEstimateError
from vllm_tune.hardware.accelerators import parse_gpu_option
from vllm_tune.hardware.host import Accelerator, Host
from vllm_tune.hardware.processors import parse_cpu_option
from vllm_tune.models.locate import from_folder
from vllm_tune.models.reader import ModelFiles, read_shape
from vllm_tune.settings.argv import parse_argv
from vllm_tune.settings.flags import load_table
from vllm_tune.settings.launch import variable
from vllm_tune.workload import Workload

LLAMA_1B = llama(16, 2048, 8192, tie_word_embeddings=True)
BERT = llama(
    12, 768, 3072, 12, 12, architectures=["BertModel"], model_type="bert", vocab_size=30522
)
BIND, RESERVED = "VLLM_CPU_OMP_THREADS_BIND", "VLLM_CPU_NUM_OF_RESERVED_CPU"
CROWD = {"concurrency": 512, "requests": 1024, "model": LLAMA_1B, "tokens": (128, 128)}
XEON6 = parse_cpu_option("xeon6")


def subject(words="", on="h100", model=None, env=None, tokens=(1000, 200), **load):
    table = load_table("0.36.0")
    launch = parse_argv(["--max-model-len", "16384", *words.split()], table)
    launch = launch.apply(variable(*item) for item in (env or {}).items())
    host = on if isinstance(on, Host) else None
    gpus = () if host else parse_gpu_option(on) if isinstance(on, str) else on
    scenario = Scenario(
        release=table,
        platform="cpu" if host else gpus[0].platform,
        host=host,
        gpus=gpus,
        model=read_shape(ModelFiles(model or llama())),
        workload=Workload(*tokens, **load),
        has_target=True,
    )
    return launch, scenario, estimate(launch, scenario)


def speed(*args, **load):
    return predict(*subject(*args, **load))


def gain(words, before="", **load):
    """In output tokens a second."""
    after, base = speed(f"{before} {words}", **load), speed(before, **load)
    return after.output_tokens_per_s / base.output_tokens_per_s


def test_tensor_parallelism_is_for_latency_and_replicas_are_for_throughput():
    layouts = ("-tp 4", "-dp 4", "-pp 4")
    alone, crowded = (
        {words: speed(words, "h100:4", concurrency=users) for words in layouts}
        for users in (1, 800)
    )
    assert sorted(layouts, key=lambda words: alone[words].tpot_ms.p50) == list(layouts)
    assert max(layouts, key=lambda words: crowded[words].requests_per_s) == "-dp 4"


def test_pipelines_beat_tensor_parallelism_on_long_prompts_over_pcie():
    load = {"on": "l40s:4", "tokens": (8000, 100), "concurrency": 32}
    tp, pp = speed("-tp 4", **load), speed("-pp 4", **load)
    assert (tp.limit, pp.requests_per_s > 2 * tp.requests_per_s) == (Limit.LINKS, True)


def test_a_step_reads_only_the_experts_that_it_touches():
    steps = screen(*subject(model=MOE))
    dense = screen(*subject())
    assert steps.decode_ms(64) / steps.decode_ms(1) > dense.decode_ms(64) / dense.decode_ms(1)


@pytest.mark.parametrize("knob", ["--max-num-batched-tokens", "--long-prefill-token-threshold"])
def test_smaller_chunks_trade_the_first_token_for_the_gap(knob):
    load = {"tokens": (8000, 200), "target_qps": 2.0}
    whole, cut = speed(**load), speed(f"{knob} 512", **load)
    assert cut.itl_ms.p99 < whole.itl_ms.p99 / 3
    assert cut.ttft_ms.p50 > whole.ttft_ms.p50


@pytest.mark.parametrize(
    ("words", "load", "limit"),
    [
        ("", {"concurrency": 1}, Limit.BANDWIDTH),
        ("", {"concurrency": 64, "tokens": (8000, 20)}, Limit.COMPUTE),
        ("--enforce-eager", {"concurrency": 1}, Limit.OVERHEAD),
        ("--max-num-seqs 8", {"concurrency": 32}, Limit.BATCH),
        ("--max-num-batched-tokens 128", {"concurrency": 64}, Limit.BUDGET),
        ("--num-gpu-blocks-override 300", {"concurrency": 64}, Limit.CACHE),
        ("", {"concurrency": 512, "model": LLAMA_1B, "tokens": (128, 128)}, Limit.FRONT_END),
    ],
)
def test_the_limit_that_binds_is_named(words, load, limit):
    assert speed(words, **load).limit is limit


@pytest.mark.parametrize(
    ("words", "load"),
    [
        ("--quantization fp8", {"concurrency": 1}),
        ("--kv-cache-dtype fp8", {"concurrency": 48, "tokens": (4000, 4000)}),
        ("--api-server-count 4", CROWD),
        ("--stream-interval 8", CROWD),
        (
            "--max-cudagraph-capture-size 2048",
            {"concurrency": 32, "model": MOE, "tokens": (800, 40)},
        ),
        ("--spec-method ngram --spec-tokens 3", {"concurrency": 1, "acceptance_rate": 0.7}),
    ],
)
def test_a_knob_pays_where_its_limit_binds(words, load):
    assert gain(words, **load) > 1.1


def test_speculation_costs_when_nothing_is_accepted_and_says_what_it_assumes():
    words = "--spec-method ngram --spec-tokens 3"
    assert gain(words, concurrency=64, acceptance_rate=0.0) < 1
    assert "accepted" in speed(words, concurrency=1).caveats[-1]


def test_a_shared_prefix_is_computed_once_if_prefixes_are_cached():
    load = {"tokens": (8000, 50), "concurrency": 16, "shared_prefix_tokens": 7500}
    assert gain("--no-enable-prefix-caching", **load) < 0.4


def test_a_hybrid_slows_less_with_context_than_full_attention():
    def slowing(model):
        short, long = (screen(*subject("", "h200", model, tokens=(n, 10))) for n in (100, 16000))
        return long.decode_ms(32) / short.decode_ms(32)

    assert 1 < slowing(HYBRID) < slowing(llama(64, 5120, 17408, 24, 4, head_dim=256))


def test_a_pooling_model_gets_requests_a_second():
    found = speed("--max-model-len 512", model=BERT, tokens=(256, None), concurrency=64)
    assert (found.output_tokens, found.tpot_ms.p99, found.requests_per_s > 50) == (1, 0, True)


def test_prefill_and_decode_are_predicted_by_role():
    def role(name):
        words = "--kv-transfer-config " + json.dumps({"kv_role": name}).replace(" ", "")
        return speed(words, tokens=(8000, 200), concurrency=8)

    prefill, decode = role("kv_producer"), role("kv_consumer")
    both = speed(tokens=(8000, 200), concurrency=8)
    assert prefill.output_tokens == 1
    assert decode.itl_ms.p99 < both.itl_ms.p99 / 5
    assert decode.caveats
    assert decode.error.tpot > both.error.tpot


def test_a_group_that_spans_machines_pays_for_the_network():
    load = {"on": "h100:8", "model": LLAMA_70B, "concurrency": 64}
    spanning = speed("-tp 8 --nnodes 2", **load)
    assert spanning.tpot_ms.p50 > 1.5 * speed("-tp 8", **load).tpot_ms.p50
    assert "400 Gb/s" in spanning.caveats[0]


def test_a_rate_beyond_capacity_is_not_sustained():
    capacity = speed(concurrency=1024).requests_per_s
    under, over = speed(target_qps=0.9 * capacity), speed(target_qps=1.1 * capacity)
    assert (under.sustained, under.meets_objectives) == (True, None)
    assert (over.sustained, over.meets_objectives) == (False, False)
    assert over.requests_per_s == pytest.approx(capacity, rel=0.06)


def test_one_api_server_limits_a_steady_state_as_it_did_on_an_h100():
    found = speed(**CROWD | {"requests": None})
    # It streamed 13,082 tokens/s to 512 users, and at best 19,284.
    assert 13_000 < found.output_tokens_per_s < 19_500


def test_a_burst_waits_longer_than_a_steady_state():
    burst, steady = speed(concurrency=64, requests=64), speed(concurrency=64)
    assert burst.ttft_ms.p50 > 5 * steady.ttft_ms.p50


def test_a_device_without_figures_gets_none():
    unknown = Accelerator("", "NVIDIA Z9", "cuda", 80 << 30, capability=9.0)
    with pytest.raises(CannotEstimateError, match="Z9"):
        speed(on=(unknown,), concurrency=1)
    with pytest.raises(CannotEstimateError, match="POWER9"):
        speed(on=replace(XEON6, cpu_model="POWER9", instruction_sets=()), concurrency=1)


def test_float32_pays_only_without_bfloat16_instructions_and_in_a_batch():
    milan, load = parse_cpu_option("epyc-milan:4", 64 << 30), {"model": LLAMA_1B}
    assert gain("--dtype float32", on=milan, concurrency=8, **load) > 2
    assert gain("--dtype float32", on=milan, concurrency=1, tokens=(4, 200), **load) < 1
    assert gain("--dtype float32", on=XEON6, concurrency=8, **load) < 0.6


def test_a_rank_is_worth_the_cores_that_it_really_gets():
    def rate(host, words="", **env):
        return speed(words, host, LLAMA_1B, env, concurrency=16).requests_per_s

    small = parse_cpu_option("xeon6:2", 32 << 30)
    assert rate(small, **{RESERVED: 0}) > 1.4 * rate(small)
    unpinned = {BIND: "nobind", "OMP_NUM_THREADS": 8}
    limited = replace(parse_cpu_option("xeon6:32"), cpu_quota=8.0)
    assert rate(limited, **unpinned) > 1.3 * rate(limited)
    siblings = tuple((core, core + 16) for core in range(16))
    threaded = replace(limited, cpu_quota=None, smt_siblings=siblings)
    assert rate(threaded, **{BIND: "0-31"}) < rate(threaded, **{BIND: "0-15"})
    crowded = rate(XEON6, "-dp 2", **{BIND: "0-15|16-31"}, CPU_VISIBLE_MEMORY_NODES="0,0")
    assert crowded < rate(XEON6, "-dp 2", **{BIND: "0-15|32-47"})


def test_a_tensor_parallel_group_is_faster_within_a_socket():
    def first_token_ms(binding, nodes):
        env = {BIND: binding, "CPU_VISIBLE_MEMORY_NODES": nodes}
        return speed("-tp 2", XEON6, env=env, concurrency=1).ttft_ms.p50

    assert first_token_ms("32-62|64-94", "1,2") < first_token_ms("64-94|96-126", "2,3")


@pytest.mark.parametrize(
    "load",
    [
        {"concurrency": 400, "tokens": (500, 1500)},
        {"concurrency": 600, "tokens": (200, 100)},
        {"concurrency": 2000, "tokens": (2000, 300)},
        {"concurrency": 400, "tokens": (500, 1500), "requests": 800},
        {"target_qps": 8.0, "tokens": (500, 1500)},
    ],
)
def test_a_scaled_simulation_agrees_with_a_full_one(monkeypatch, load):
    case = subject("--api-server-count 4", "h200", length_spread=0.2, **load)
    scaled = predict(*case)
    for name in ("DETAIL", "MOST_USERS", "MOST_REQUESTS"):
        monkeypatch.setattr(traffic, name, 2000)
    full = predict(*case)
    assert scaled.requests_per_s == pytest.approx(full.requests_per_s, rel=0.12)
    assert scaled.tpot_ms.p50 == pytest.approx(full.tpot_ms.p50, rel=0.12)
    assert scaled.ttft_ms.mean == pytest.approx(full.ttft_ms.mean, rel=0.35)


LOADS = st.fixed_dictionaries(
    {"tokens": st.tuples(st.integers(1, 8000), st.integers(1, 8000))},
    optional={
        "concurrency": st.sampled_from([1, 3, 50, 700, 100_000]),
        "target_qps": st.sampled_from([0.001, 0.7, 15.0, 1e5]),
        "requests": st.sampled_from([1, 7, 500, 10**7]),
        "length_spread": st.sampled_from([0.0, 0.3, 0.99]),
        "shared_prefix_tokens": st.integers(0, 9000),
    },
)
CONFIGS = st.sampled_from(
    [
        "",
        "-dp 2 --stream-interval 7",
        "-pp 2 --max-num-seqs 3",
        "-tp 2 --no-enable-chunked-prefill",
        "--num-gpu-blocks-override 260",
        "--max-num-batched-tokens 64 --max-num-seqs 64 --long-prefill-token-threshold 16",
        "--spec-method ngram --spec-tokens 4",
    ]
)


@settings(max_examples=60)
@given(CONFIGS, LOADS)
def test_any_load_gets_sound_figures_for_bounded_work(words, load):
    case, steps, run = subject(words, "h100:2", **load), [], Simulation._step
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Simulation, "_step", lambda self: steps.append(run(self)))
        found = predict(*case)
    assert len(steps) < 6000
    json.dumps(as_json(found), allow_nan=False)
    assert 0 < found.ttft_ms.p50 <= found.ttft_ms.p99
    assert 0 <= found.tpot_ms.p50 <= found.tpot_ms.p99
    assert 0 < found.requests_per_s < 1.6 * screen(*case).requests_per_s
    assert found.running + found.waiting <= 1.1 * load.get("concurrency", math.inf) + 1
    assert sum(found.step_shares.values()) == pytest.approx(1)


def test_the_same_inputs_give_the_same_figures():
    load = {"target_qps": 9.0, "length_spread": 0.5}
    assert speed(**load) == speed(**load)


def test_a_short_poisson_run_bunches_no_more_than_a_real_one():
    """An H200 had a p99 TTFT of 941 ms here, and at a third of the rate a p99 gap of 15 ms."""
    load = {"on": "h200", "tokens": (6000, 256), "requests": 48}
    busy = speed("--max-num-batched-tokens 512", target_qps=3.8, **load)
    assert busy.ttft_ms.p99 == pytest.approx(941, rel=0.3)
    assert speed(target_qps=1.2, **load).itl_ms.p99 < 30


@pytest.mark.parametrize(("release", "sorts"), [("0.22.1", True), ("0.36.0", False)])
def test_top_p_slows_only_an_older_release_on_a_cpu(tmp_path, release, sorts):
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_1B))
    launch, scenario, found = subject(on=XEON6, model=LLAMA_1B)
    times = []
    for text in ('{"top_p": 1.0}', "not JSON", '{"top_p": 0.9}'):
        (tmp_path / "generation_config.json").write_text(text)
        own = replace(
            scenario, release=load_table(release), model=read_shape(from_folder(tmp_path))
        )
        times.append(predict(launch, own, found).tpot_ms.p50)
    assert times == sorted(times)
    assert len(set(times)) == (3 if sorts else 1)
