"""What `explain` reports, as JSON and as one screen."""

from typing import Any

from vllm_tune.cli import console
from vllm_tune.engine.defaults import FRACTION, LENGTH, SEQS, TOKENS, prefill_steps, resolve
from vllm_tune.engine.estimate import Estimate
from vllm_tune.engine.gpu_memory import is_measured
from vllm_tune.engine.remedies import Remedy
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding, errors
from vllm_tune.settings.launch import Origin, show
from vllm_tune.units import gib

BAR_WIDTH = 60
GPU_BASIS = "Overheads were measured on one H100 with vLLM 0.26.0"
CPU_BASIS = "Overheads were measured on an AVX2 CPU with vLLM 0.32.0"


def _settings(evaluation: Evaluation, found: Estimate) -> dict[str, Any]:
    launch, effective = evaluation.launch, found.effective
    blocks = [group.block_size for group in found.cache.groups if group.block_size]
    return {
        LENGTH: effective.max_model_len,
        SEQS: effective.max_num_seqs,
        TOKENS: effective.max_num_batched_tokens,
        FRACTION: effective.fraction,
        "dtype": effective.dtype,
        "kv-cache-dtype": effective.cache_dtype,
        "block-size": min(blocks, default=effective.block_size),
        "enable-prefix-caching": effective.prefix_caching,
        "enable-chunked-prefill": effective.chunked_prefill,
        "async-scheduling": effective.async_scheduling,
        "optimization-level": effective.optimization_level,
        "max-cudagraph-capture-size": max(effective.capture_sizes, default=0),
        "api-server-count": effective.api_servers,
        "renderer-num-workers": launch.number("renderer-num-workers", 1),
        "stream-interval": launch.number("stream-interval", 1),
        "scheduling-policy": launch.text("scheduling-policy", "fcfs"),
    }


def _origin(evaluation: Evaluation, key: str) -> str:
    if key not in evaluation.launch.flags:
        return "default"
    return "--set" if evaluation.launch.origin(key) is Origin.USER else "config"


def known_facts(evaluation: Evaluation) -> dict[str, Any]:
    """What needs no memory estimate."""
    model = evaluation.scenario.model
    effective = (
        evaluation.estimate.effective
        if evaluation.estimate
        else resolve(evaluation.launch, evaluation.scenario)
    )
    return {
        "max_model_len": effective.max_model_len,
        "max_num_seqs": effective.max_num_seqs,
        "max_num_batched_tokens": effective.max_num_batched_tokens,
        "layout": effective.layout._asdict(),
        "cudagraph_capture_sizes": effective.capture_sizes,
        "speculative_tokens": effective.speculative_tokens,
        "model": model
        and {
            "layers": len(model.layers),
            "attention_heads": model.attention_heads,
            "kv_heads": model.kv_heads,
            "head_size": model.head_size,
        },
    }


def full_report(
    evaluation: Evaluation, found: Estimate, findings: list[Finding], fixes: list[Remedy]
) -> dict[str, Any]:
    scenario, effective, budget = evaluation.scenario, found.effective, found.budget
    workload = scenario.workload
    fits = not errors(findings)
    held = found.requests_held(workload.request_tokens) if workload.request_tokens else None
    steps = prefill_steps(evaluation.launch, effective, workload.input_tokens or 0)
    is_calibrated = scenario.on_gpus and is_measured(scenario, effective)
    basis = GPU_BASIS + ("" if is_calibrated else "; the margin is wider here")
    return {
        "fits": fits,
        "verdict": found.verdict if fits else "does not fit",
        "predicted": True,
        "basis": basis if scenario.on_gpus else CPU_BASIS,
        "vllm_version": evaluation.scenario.release.label,
        "kv_cache_tokens": found.kv_cache_tokens,
        "max_concurrency": found.max_concurrency,
        "kv_cache_blocks": found.blocks,
        "longest_context": found.longest_context,
        "spare_bytes": found.spare_bytes,
        **{name: size for name, size in budget._asdict().items() if name.endswith("_bytes")},
        **known_facts(evaluation),
        "workload": {
            "requests_at_once": held and held * effective.layout.dp,
            "prefill_steps": steps[0],
            "prefill_steps_under_load": steps[1],
        },
        "settings": {
            key: {"value": value, "origin": _origin(evaluation, key)}
            for key, value in _settings(evaluation, found).items()
        },
        "fixes": [fix._asdict() for fix in fixes],
        "findings": [finding._asdict() for finding in findings],
    }


def _print_memory(found: Estimate) -> None:
    budget = found.budget
    overhead = budget.activation_bytes + budget.runtime_bytes + budget.graph_bytes
    cache = max(budget.kv_cache_bytes, 0)
    unused = max(budget.total_bytes - budget.weights_bytes - overhead - cache, 0)
    detail = f"activations {gib(budget.activation_bytes)}, graphs {gib(budget.graph_bytes)}"
    parts = [
        ("#", "blue", "weights", budget.weights_bytes, ""),
        ("+", "yellow", "overhead", overhead, detail if budget.activation_bytes else ""),
        ("=", "green", "KV cache", cache, f"{found.blocks:,} blocks"),
        (".", "dim", "left free", unused, ""),
    ]
    whole = sum(part[3] for part in parts)
    bar = (
        console.paint(mark * round(BAR_WIDTH * size / whole), style)
        for mark, style, _, size, _ in parts
    )
    print(f"  [{''.join(bar)}]")
    console.table(
        [(f"{mark} {name}", gib(size).rjust(11), text) for mark, _, name, size, text in parts]
    )


def print_report(
    report: dict[str, Any],
    evaluation: Evaluation,
    found: Estimate,
    findings: list[Finding],
    fixes: list[Remedy],
) -> None:
    scenario, effective = evaluation.scenario, found.effective
    device = scenario.gpus[0].name if scenario.gpus else "CPU"
    console.say(
        f"{evaluation.launch.text('model')} on {device}, {effective.layout}, vLLM "
        f"{evaluation.scenario.release.label}"
    )
    console.say(f"\nMemory of each rank, predicted, of {gib(found.budget.total_bytes)}:")
    _print_memory(found)
    style = {"fits": "green", "tight": "yellow"}.get(report["verdict"], "red")
    margin = f"{gib(abs(found.spare_bytes))} {'to spare' if found.spare_bytes >= 0 else 'short'}"
    error = f"give or take {gib(found.budget.uncertainty_bytes)}"
    print(f"\n{console.paint(report['verdict'].capitalize(), style)}: cache {margin}, {error}.")
    if found.kv_cache_tokens:
        console.say(
            f"  {found.kv_cache_tokens:,} KV tokens; maximum concurrency for "
            f"{effective.max_model_len:,} tokens per request: {found.max_concurrency:.2f}x"
        )
    if (load := report["workload"])["requests_at_once"] is not None:
        console.say(
            f"  {load['requests_at_once']:,} requests of {scenario.workload.request_tokens:,} "
            "tokens fit "
            f"at once; a prompt takes {load['prefill_steps_under_load']} step(s)."
        )
    for finding in findings:
        is_listed = bool(fixes and found.failure and finding.code == found.failure.code)
        console.say(
            f"  {finding.severity}: {finding.message}. {'' if is_listed else finding.fix}", "    "
        )
    if fixes:
        console.say("\nNearest fixes:")
        for fix in fixes:
            console.say(f"  {fix}", "    ")
    console.say("\nEffective settings (* from the config or --set; the rest are vLLM's defaults):")
    cells = [
        f"{key} {show(entry['value'])}{'*' * (entry['origin'] != 'default')}"
        for key, entry in report["settings"].items()
    ]
    console.table(list(zip(cells[: len(cells) // 2], cells[len(cells) // 2 :], strict=True)))
    console.say(f"\n{report['basis']}.", "")
