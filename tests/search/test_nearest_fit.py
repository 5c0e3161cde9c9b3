"""The config that starts, before any tuning for speed, as docs/fitting.md promises it."""

from dataclasses import replace

import pytest
from subjects import evaluation
from support import GIB, HYBRID, LLAMA_70B, llama

from vllm_tune.errors import CannotEstimateError
from vllm_tune.hardware.accelerators import parse_gpu_option
from vllm_tune.hardware.processors import parse_cpu_option
from vllm_tune.search.candidate import wanted_context
from vllm_tune.search.fit import fit
from vllm_tune.search.fixes import fixes
from vllm_tune.search.knobs import Freedom
from vllm_tune.search.settle import settle
from vllm_tune.settings.launch import Origin, Setting
from vllm_tune.settings.ranks import Layout

FRACTION, LENGTH = "gpu-memory-utilization", "max-model-len"
SEQS, TOKENS = "max-num-seqs", "max-num-batched-tokens"
FULL, NODE = f"--{LENGTH} 131072", parse_cpu_option("xeon6:32")


def nearest(source):
    return Layout.of(fit(source, Freedom()).evaluation.launch)


def settled(source):
    return {key: setting.value for key, setting in settle(source).launch.decisions.items()}


@pytest.mark.parametrize(
    ("words", "on", "model", "layout"),
    [
        ("-pp 2", "h100:8", None, (1, 2, 1)),
        ("-pp 2", "h100:2", None, (1, 2, 1)),
        ("-tp 8", "h100:6", None, (4, 1, 1)),
        ("-tp 2 -dp 4", "h100:4", None, (2, 1, 2)),
        ("-tp 4 -dp 4", "h100:8", None, (4, 1, 2)),
        ("-dp 8", "h100:3", None, (1, 1, 3)),
        # 131 GiB of weights, and 40 GiB of cache for the full context.
        (FULL, "h200:8", LLAMA_70B, (2, 1, 1)),
        (FULL, "h100:3", LLAMA_70B, (1, 3, 1)),
        (FULL, "l40s:7", LLAMA_70B, (2, 3, 1)),
        # Where nothing works, the figures are those of the most ranks in the fewest stages.
        ("-dp 2", "l4:4", LLAMA_70B, (4, 1, 1)),
    ],
)
def test_the_nearest_layout_that_holds_the_context(words, on, model, layout):
    assert nearest(evaluation(words, on, model)) == layout


@pytest.mark.parametrize(
    ("words", "on", "stated_gib", "layout"),
    [
        ("-tp 8", "h100:4", 0, (8, 1, 1)),
        ("-tp 8", "h100:4", 300, (4, 1, 1)),
        ("-tp 8", "h100:4", 330, (8, 1, 1)),
        ("-tp 6", "h100:4", 200, (3, 1, 1)),
        ("-tp 2 -dp 4", "h100:4", 0, (2, 1, 2)),
        ("-tp 2 -pp 2", "h100:2", 0, (2, 2, 1)),
        ("-tp 4", NODE, 0, (1, 1, 1)),
    ],
)
def test_with_the_model_unknown_ranks_merge_only_into_known_memory(words, on, stated_gib, layout):
    source = evaluation(words, on)
    blind = {"model": None, "model_gap": CannotEstimateError("no config.json")}
    scenario = replace(source.scenario, stated_memory_bytes=stated_gib * GIB, **blind)
    assert nearest(replace(source, scenario=scenario)) == layout


@pytest.mark.parametrize(
    ("words", "subject", "context"),
    [
        (FULL, {"input_tokens": 9}, 131072),
        (f"--{LENGTH} 999999", {}, 131072),
        (FULL, {"on": NODE}, 32768),
        (FULL, {"on": NODE, "input_tokens": 9}, 8192),
        (FULL, {"on": NODE, "input_tokens": 9000, "output_tokens": 500}, 19000),
        (f"--{LENGTH} 2000", {"on": NODE}, 2000),
    ],
)
def test_the_context_that_speed_may_not_cost(words, subject, context):
    assert wanted_context(evaluation(words, **subject)) == context


@pytest.mark.parametrize(
    ("words", "subject", "changes"),
    [
        (FULL, {}, {}),
        (f"--{LENGTH} 131073", {}, {LENGTH: 131072}),
        (f"--{LENGTH} 131073", {"env": {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1"}}, {}),
        ("", {"input_tokens": 131000, "output_tokens": 72}, {LENGTH: 131072}),
        ("", {"input_tokens": 131073}, {}),
        ("", {"input_tokens": 100}, {}),
        # 100 blocks of 64 tokens, of which one is the null block.
        ("--num-gpu-blocks-override 100", {}, {LENGTH: 6144}),
        ("--num-gpu-blocks-override 100", {"input_tokens": 6336}, {LENGTH: 6336}),
        ("--num-gpu-blocks-override 100", {"input_tokens": 6337}, {}),
        (f"--{LENGTH} auto --num-gpu-blocks-override 100", {}, {}),
        ("--num-gpu-blocks-override 100", {"model": HYBRID, "on": "h200"}, {SEQS: 64}),
        (f"--{SEQS} 300 --{TOKENS} 299", {}, {TOKENS: 300}),
        (f"--{SEQS} 300 --{TOKENS} 300", {}, {}),
        (f"--{TOKENS} 2048 --no-enable-chunked-prefill", {}, {TOKENS: 8192}),
        ("--dtype bfloat16", {"on": "t4", "model": llama(4)}, {"dtype": None}),
        ("--dtype float32", {"on": "t4", "model": llama(4)}, {}),
        (f"--{FRACTION} 0.5", {"release": "0.32.0"}, {}),
        (f"--{FRACTION} 0.2", {"release": "0.32.0"}, {FRACTION: None}),
        (f"--{FRACTION} 0.999", {"release": "0.32.0"}, {FRACTION: None}),
    ],
)
def test_only_what_would_not_start_or_serve_is_changed(words, subject, changes):
    assert settled(evaluation(words, **subject)) == changes


def test_a_budget_that_the_user_set_narrows_the_batch_instead():
    source = evaluation(f"--{SEQS} 300").changed([Setting(TOKENS, 200, origin=Origin.USER)])
    assert settled(source) == {TOKENS: 200, SEQS: 200}


@pytest.mark.parametrize(
    ("words", "used_gib", "fraction"),
    [("", 1.5, 0.9), ("", 17.9, 0.75), ("", 18.1, 0.7), (f"--{FRACTION} 0.5", 9, None)],
)
def test_a_gpus_other_tenant_keeps_its_memory_and_two_gibibytes_more(words, used_gib, fraction):
    gpu = replace(*parse_gpu_option("h100"), memory_bytes=80 * GIB, used_bytes=int(used_gib * GIB))
    source = evaluation(words, replace(NODE, accelerators=(gpu,)))
    assert settled(source).get(FRACTION) == fraction


@pytest.mark.parametrize(
    ("words", "on", "model", "last"),
    [
        ("-tp 3", "h100:4", None, "--set tensor-parallel-size=2"),
        ("-tp 6", "h100:8", None, "--set tensor-parallel-size=4"),
        ("", "h200:4", LLAMA_70B, "--set tensor-parallel-size=2"),
        ("", "h200", llama(120, 8192, 28672, 64), "--gpu h200:2 --set tensor-parallel-size=2"),
    ],
)
def test_a_fix_takes_the_fewest_gpus_and_the_nearest_layout(words, on, model, last):
    assert fixes(evaluation(words, on, model))[-1].options == last


def test_a_budget_that_is_too_small_for_another_reason_leaves_the_batch_alone():
    source = evaluation(f"--{SEQS} 30 --no-enable-chunked-prefill")
    assert settled(source.changed([Setting(TOKENS, 200, origin=Origin.USER)])) == {TOKENS: 200}
