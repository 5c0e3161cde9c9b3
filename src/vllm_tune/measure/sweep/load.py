"""Drive a server with `vllm bench serve` and read its result."""

import json
import subprocess
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from vllm_tune.measure.sweep.process import guarded
from vllm_tune.measure.sweep.server import Server, TrialError
from vllm_tune.workload import TYPICAL_INPUT_TOKENS, TYPICAL_OUTPUT_TOKENS, Workload

WATCH_SECONDS = 1.0


@dataclass(frozen=True)
class Load:
    model: str
    tokenizer: str
    workload: Workload
    requests: int
    # A new seed gives new prompts, which the prefix cache has not seen.
    seed: int
    dataset: Path | None = None
    trust_remote_code: bool = False


@dataclass(frozen=True)
class Measurement:
    output_tokens_per_s: float
    requests_per_s: float
    good_requests_per_s: float | None
    ttft_p99_ms: float
    tpot_p99_ms: float
    itl_p99_ms: float | None = None


def bench_arguments(load: Load) -> list[str]:
    workload = load.workload
    output_tokens = workload.output_tokens or TYPICAL_OUTPUT_TOKENS
    options: dict[str, object] = {
        "model": load.tokenizer,
        "served-model-name": load.model,
        "num-prompts": load.requests,
        "num-warmups": 1,
        "max-concurrency": workload.concurrency,
        "request-rate": workload.target_qps,
        "seed": load.seed,
        "temperature": 0,
        "percentile-metrics": "ttft,tpot,itl",
        "metric-percentiles": 99,
    }
    if load.dataset:
        options["dataset-name"] = "custom"
        options["dataset-path"] = load.dataset
        options["custom-output-len"] = output_tokens
        # The prompts are the same in every run, so each run gets a prefix cache of its own.
        options["extra-body"] = json.dumps({"cache_salt": f"run-{load.seed}"})
    else:
        options["dataset-name"] = "random"
        shared = workload.shared_prefix_tokens
        options["random-prefix-len"] = shared
        options["random-input-len"] = max(
            (workload.input_tokens or TYPICAL_INPUT_TOKENS) - (shared or 0), 1
        )
        options["random-range-ratio"] = workload.length_spread and min(workload.length_spread, 0.99)
        options["random-output-len"] = output_tokens
    given = {name: value for name, value in options.items() if value is not None}
    words = [word for name, value in given.items() for word in (f"--{name}", str(value))]
    objectives = {"ttft": workload.ttft_sla_ms, "tpot": workload.tpot_sla_ms}
    if goodput := [f"{name}:{limit:g}" for name, limit in objectives.items() if limit]:
        words += ["--goodput", *goodput]
    if load.trust_remote_code:
        words.append("--trust-remote-code")
    return [*words, "--ignore-eos", "--disable-tqdm"]


def measure(
    vllm: str,
    server: Server,
    load: Load,
    timeout_s: float,
    watch: Callable[[], None] = lambda: None,
) -> Measurement:
    """Run the load to its end, calling `watch` about once a second."""
    result, log = server.log.with_name("bench.json"), server.log.with_name("bench.log")
    result.unlink(missing_ok=True)
    command = [vllm, "bench", "serve", "--base-url", server.url, *bench_arguments(load)]
    command += ["--save-result", "--result-filename", str(result.absolute())]
    deadline = time.monotonic() + timeout_s
    with guarded(command, log) as process:
        while process.returncode is None:
            try:
                process.wait(WATCH_SECONDS)
            except subprocess.TimeoutExpired:
                if time.monotonic() > deadline:
                    raise TrialError(f"the load did not end within {timeout_s:.0f} s") from None
                watch()
    try:
        return _read_result(json.loads(result.read_bytes()), load)
    except (OSError, ValueError, KeyError):
        raise TrialError(f"`vllm bench serve` gave no result; see {log}") from None


def _read_result(figures: dict[str, Any], load: Load) -> Measurement:
    # The benchmark exits 0 and reports p99 = 0 even when every request fails.
    if failed := load.requests - figures["completed"]:
        raise TrialError(f"{failed} of {load.requests} requests failed")
    good, gap_ms = figures.get("request_goodput"), figures.get("p99_itl_ms")
    if (objective := load.workload.itl_sla_ms) and gap_ms:  # the benchmark's goodput knows no gaps
        good = (
            (figures["request_throughput"] if good is None else good) if gap_ms <= objective else 0
        )
    return Measurement(
        output_tokens_per_s=figures["output_throughput"],
        requests_per_s=figures["request_throughput"],
        good_requests_per_s=good,
        ttft_p99_ms=figures["p99_ttft_ms"],
        tpot_p99_ms=figures.get("p99_tpot_ms", 0),
        itl_p99_ms=gap_ms,
    )
