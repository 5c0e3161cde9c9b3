"""The root cause of a failed start, and the capacity of a good one."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from vllm_tune.engine.remedies import round_lengths
from vllm_tune.measure.doctor.log import DEATHS, Event, Start, is_fatal
from vllm_tune.rules.finding import Finding
from vllm_tune.settings.secrets import redact
from vllm_tune.units import power_of_two_above

LONGEST_QUOTE = 300
LESS_MEMORY = "--set max-num-seqs=256 --set max-num-batched-tokens=2048"
# These only pass on a failure that was logged before them.
WRAPPERS = re.compile(
    r"initialization failed|See root cause|EngineDeadError|ValidationError|Cancelled|Connection"
)


class Cause(NamedTuple):
    """`fix` may name the pattern's groups. Codes are those of `check` where it has the rule."""

    code: str
    key: str | None
    pattern: str
    fix: str


CAUSES = (
    Cause(
        "context-exceeds-cache",
        "max-model-len",
        r"serve at least one request with the model\S* max seq len|larger than the maximum number"
        r" of tokens that can be stored in KV cache",
        "Use --set max-model-len={length}, or give the cache more memory.",
    ),
    Cause(
        "no-memory-for-cache",
        "gpu-memory-utilization",
        r"No available memory for the cache blocks|leaving none for the KV cache",
        f"Raise or unset the fraction, add ranks, or use {LESS_MEMORY}. A shorter context "
        "barely helps.",
    ),
    Cause(
        "device-occupied",
        "gpu-memory-utilization",
        r"Free memory on device.*less than",
        "Free the GPU, or use --set gpu-memory-utilization={fraction}",
    ),
    Cause(
        "node-overcommitted",
        "gpu-memory-utilization",
        r"Available memory on node.*less than",
        "Lower the cache size or the fraction, which apply to each rank; {fraction} fits now.",
    ),
    Cause(
        "too-few-mamba-blocks",
        "max-num-seqs",
        r"exceeds available Mamba cache blocks",
        "Use --set max-num-seqs={seqs}",
    ),
    Cause(
        "tp-heads",
        "tensor-parallel-size",
        r"attention heads \(\d+\) must be divisible",
        "Use a tensor-parallel-size that divides the heads; PP and DP can use the other devices.",
    ),
    Cause(
        "tp-quantization-blocks",
        "tensor-parallel-size",
        r"not divisible by weight quantization block",
        "Use a smaller tensor-parallel-size, or --set enable-expert-parallel=true",
    ),
    Cause(
        "context-exceeds-model",
        "max-model-len",
        r"greater than the derived max_model_len",
        "Use --unset max-model-len",
    ),
    Cause(
        "budget-below-item",
        "max-num-batched-tokens",
        r"max_tokens_per_mm_item",
        "Raise max-num-batched-tokens to the item's size, or unset it.",
    ),
    Cause(
        "auto-binding-misplaces",
        "tensor-parallel-size",
        r"Not enough allowed NUMA nodes",
        "Use fewer ranks; `vllm-tune convert --detect-hardware` fits them.",
    ),
    Cause(
        "shm-too-small",
        None,
        r"/dev/shm|Bus error|(?:exit ?code:?|':) -7\b",
        "Give /dev/shm more: --shm-size 4g, or an emptyDir with medium: Memory.",
    ),
    Cause("out-of-memory", None, r"[Oo]ut of memory|OutOfMemoryError", ""),
    Cause(
        "unknown-flag",
        None,
        r"unrecognized arguments|Unexpected keyword argument",
        "Remove or rename it; `vllm-tune check` says which releases take it.",
    ),
    Cause(
        "invalid-value",
        None,
        r"error: argument ",
        "Correct it; `vllm-tune check` names the choices.",
    ),
    Cause(
        "worker-killed",
        "gpu-memory-utilization",
        r"(?:exit ?code:?|':) -9\b|Killed|died unexpectedly(?! \(exit)",
        "The kernel probably ran out of memory. A CPU rank's weights and cache must fit its own "
        "NUMA node, and all ranks the container's limit; `vllm-tune check "
        "--detect-hardware` tests both.",
    ),
)


def start_findings(start: Start) -> Iterator[Finding]:
    if failure := _root_cause(start):
        yield failure
    if start.all("numa_denied") or start.all("policy_denied"):
        message = (
            "the container may not bind memory to NUMA nodes, which costs speed but is not fatal"
        )
        yield Finding(
            "numa-not-permitted", "warning", None, message, "Add the SYS_NICE capability."
        )


def _root_cause(start: Start) -> Finding | None:
    kinds = ("exception", "invalid", "usage_error", *DEATHS)
    ready = start.all("ready")
    suspects = [event for event in start.events if event.kind in kinds and is_fatal(event)]
    if ready:
        # It survived whatever came before, and an orderly stop logs errors of its own.
        stop = next((event for event in start.all("stopping") if event > ready[-1]), None)
        suspects = [
            event for event in suspects if event > ready[-1] and not (stop and event > stop)
        ]
        if not any(e.kind in DEATHS or "EngineDeadError" in e.line for e in suspects):
            return None  # only requests failed
    for cause in CAUSES:
        for event in suspects:
            if re.search(cause.pattern, event.line):
                return _finding(cause, event, start)
    if not (suspects or start.all("engine_failed")):
        return None
    unexplained = [event for event in suspects if not WRAPPERS.search(event.line)] or suspects
    message = _quote(unexplained[0]) if unexplained else "the engine failed to start"
    fix = "We do not know this failure; its traceback is just above it in the log."
    return Finding("unknown-failure", "error", None, message, fix)


def _quote(event: Event) -> str:
    """The line's first sentences, without vLLM's general advice."""
    text = re.split(
        r" (?:Try increasing|Please |Decrease |See https|Including non-)", event.figures[0]
    )
    return redact(text[0])[:LONGEST_QUOTE].rstrip(". ")


def _finding(cause: Cause, event: Event, start: Start) -> Finding:
    if cause.code == "out-of-memory":
        cause = _out_of_memory(start)
    longest = re.search(r"maximum model length is (\d+)|stored in KV cache \((\d+)", event.line)
    lengths = round_lengths(int(longest[1] or longest[2]) * 97 // 100) if longest else []
    memory = re.search(r"\((\d+\.?\d*)/([1-9]\d*\.?\d*) GiB\)", event.line)
    blocks = re.search(r"cache blocks \((\d+)\)", event.line)
    fix = cause.fix.format(
        length=lengths[0] if lengths else "auto",
        fraction=max(int(100 * float(memory[1]) / float(memory[2])) - 5, 1) / 100
        if memory
        else 0.5,
        seqs=power_of_two_above(int(blocks[1]) + 1) // 2 if blocks else 64,
    )
    flag = re.search(r"error: (?:unrecognized arguments:|argument) --([\w-]+)", event.line)
    return Finding(cause.code, "error", flag[1] if flag else cause.key, _quote(event), fix)


def _out_of_memory(start: Start) -> Cause:
    """What to change depends on how far the start had come."""
    if start.all("ready"):
        fix = "Memory ran out while serving. Lower the fraction by 0.05, or the token budget."
        return Cause("serving-out-of-memory", "gpu-memory-utilization", "", fix)
    if start.all("kv_cache_tokens") or start.all("kv_cache_gib"):
        fix = (
            "Graph capture or warm-up had no room: --set gpu-memory-utilization=0.9, or fewer "
            "max-num-seqs."
        )
        return Cause("warm-up-out-of-memory", "gpu-memory-utilization", "", fix)
    if start.all("weights_gib"):
        return Cause("no-memory-for-cache", "max-num-batched-tokens", "", f"Use {LESS_MEMORY}")
    fix = (
        "The weights do not fit while loading. Raise tensor-parallel-size, or use a quantized "
        "checkpoint."
    )
    return Cause("weights-out-of-memory", "tensor-parallel-size", "", fix)


def capacity(start: Start) -> dict[str, Any]:
    """The figures that the log states. Of several ranks, the tightest counts."""
    lengths = start.numbers("concurrency") or start.numbers("max_model_len")
    sizes = start.numbers("kv_cache_gib") or start.numbers("cpu_kv_cache_gib")
    counts = {
        "kv_cache_tokens": start.numbers("kv_cache_tokens"),
        "max_model_len": lengths,
        "max_num_batched_tokens": start.numbers("max_num_batched_tokens"),
    }
    return {
        "started": bool(start.all("ready")),
        "vllm_version": next((event.figures[0] for event in start.all("version")), None),
        **{name: int(found[-1]) if found else None for name, found in counts.items()},
        "max_concurrency": next(reversed(start.numbers("concurrency", 1)), None),
        "kv_cache_gib": min(sizes, default=None),
        "weights_gib": max(start.numbers("weights_gib"), default=None),
    }
