"""Predictions against what real vLLMs logged: H100 starts, model configs and public reports."""

import shlex
import statistics

import pytest
from support import SHARED, llama, model_folder, needs_shared, shared_cases, write

from vllm_tune.engine.defaults import model_lengths
from vllm_tune.engine.weights import checkpoint_bytes
from vllm_tune.models.locate import from_folder
from vllm_tune.models.reader import read_shape

RUNS, MODELS = shared_cases("h100/runs.json"), shared_cases("models.json")


def on_h100(cli, command, run):
    words = [
        *(f"{k}={v}" for k, v in run["env"].items()),
        "vllm",
        "serve",
        run["model"],
        *run["args"],
    ]
    options = "--gpu h100 --vllm-version 0.26.0 --format json --model-config"
    return cli(
        f"{command} {write('run.sh', shlex.join(words))} {options}",
        SHARED / "h100" / run["model_config"],
    )


@pytest.mark.parametrize("run", RUNS)
def test_h100_defaults_are_exact_and_only_real_starts_fit(cli, run):
    report, figures = on_h100(cli, "explain", run).json, run["figures"]
    assert report["fits"] == (run["outcome"] == "started")
    for key in ("max_num_seqs", "max_num_batched_tokens"):
        assert report[key] == figures[key]
    tolerance = 0.01 if "auto" in run["args"] else 0  # then the length is itself a prediction
    assert report["max_model_len"] == pytest.approx(figures["max_model_len"], rel=tolerance)
    assert len(report["cudagraph_capture_sizes"]) == figures["cudagraph_sizes"]
    assert (on_h100(cli, "check", run).status == 0) == (run["outcome"] == "started")


@needs_shared
def test_h100_kv_tokens(cli):
    runs = [case.values[0] for case in RUNS if case.values[0]["figures"].get("kv_cache_tokens")]
    ratios = [
        on_h100(cli, "explain", r).json["kv_cache_tokens"] / r["figures"]["kv_cache_tokens"]
        for r in runs
    ]
    errors = [abs(ratio - 1) for ratio in ratios]
    assert statistics.median(errors) <= 0.01
    assert max(errors) <= 0.05


@pytest.mark.parametrize("run", [case for case in RUNS if case.values[0]["outcome"] != "started"])
def test_each_failed_h100_start_is_repaired_or_refused(cli, run):
    status = on_h100(cli, "convert", run).status
    assert status == (3 if "bf16" in run["id"] else 0)
    if status == 0:
        command = "explain config.yml --gpu h100 --vllm-version 0.26.0 --format json --model-config"
        assert cli(command, SHARED / "h100" / run["model_config"]).json["verdict"] == "fits"


@pytest.mark.parametrize("case", [case for case in MODELS if case.values[0].get("vllm_view")])
def test_shapes_agree_with_vllm(case):
    shape = read_shape(from_folder(SHARED / "models" / case["id"]))
    ours = {**vars(shape), "layers": len(shape.layers)}
    ours["max_model_len"] = model_lengths(shape, (0, 36, 0))[0]
    assert {key: ours[key] for key in case["vllm_view"]} == case["vllm_view"]


@needs_shared
def test_every_model_gets_an_estimate(cli):
    command = "explain --no-recipe --gpu h200 --format json --model"
    reports = [cli(command, SHARED / "models" / case.values[0]["id"]).json for case in MODELS]
    assert all(report["kv_cache_tokens"] is not None for report in reports)


@pytest.mark.parametrize("case", [case for case in MODELS if case.values[0]["checkpoint_bytes"]])
def test_weights_from_the_shape_match_the_checkpoint(case):
    shape = read_shape(from_folder(SHARED / "models" / case["id"]))
    assert checkpoint_bytes(shape) == pytest.approx(case["checkpoint_bytes"], rel=0.02)


@pytest.mark.parametrize(
    ("shape", "tp", "cache_gib", "logged_tokens", "tolerance"),
    [
        (llama(28, 3584, 18944, 28, 4), 1, 16, 299_584, 0),  # Qwen2.5-7B
        (llama(94, 4096, 1536, 64, 4, head_dim=128), 4, 8.11, 178_880, 0.02),  # Qwen3-235B
        (llama(), 1, 3.81, 1952 * 16, 0.005),  # Llama 3.1 8B
        (llama(62, 3072, 1536, 48, 8, head_dim=128), 2, 58.84, 497_600, 0.001),  # MiniMax-M2
    ],
)
def test_cache_sizes_from_public_reports(cli, shape, tp, cache_gib, logged_tokens, tolerance):
    options = f"--gpu h200:{tp} --set tp={tp} --set kv-cache-memory-bytes={int(cache_gib * 2**30)}"
    result = cli(
        f"explain --no-recipe --format json --max-model-len 8192 {options} --model",
        model_folder(shape),
    )
    assert result.json["kv_cache_tokens"] == pytest.approx(logged_tokens, rel=tolerance)


@needs_shared
@pytest.mark.parametrize(
    ("model", "options", "weights_gib", "cache_gib"),
    [
        ("openai/gpt-oss-20b", "--set gpu-memory-utilization=0.65", 13.72, 36.56),
        (
            "google/gemma-4-26B-A4B-it",
            "--set gpu-memory-utilization=0.9 --set enforce-eager=1",
            48.5,
            21.5,
        ),
    ],
)
def test_a100_figures_from_a_public_report(cli, model, options, weights_gib, cache_gib):
    command = (
        f"explain --no-recipe --gpu a100 --vllm-version 0.19.0 --max-model-len 131072 {options}"
    )
    report = cli(f"{command} --format json --model", SHARED / "models" / model).json
    assert report["weights_bytes"] / 2**30 == pytest.approx(weights_gib, rel=0.06)
    assert report["kv_cache_bytes"] / 2**30 == pytest.approx(cache_gib, rel=0.04)
