"""The evidence for a limit, and the change that lifts it."""

import math
from collections.abc import Iterable, Iterator, Mapping

from vllm_tune.engine.defaults import (
    CACHE_BYTES,
    CPU_CACHE_GIB,
    FRACTION,
    LARGEST_BUDGET,
    SEQS,
    TOKENS,
)
from vllm_tune.measure.doctor.limits import Limit, Settings
from vllm_tune.measure.doctor.metrics import Observation
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding, Severity
from vllm_tune.search.cpu_memory import memory as cpu_memory
from vllm_tune.settings.launch import Origin, Setting, Value
from vllm_tune.units import MIB, power_of_two_above, round_up

Change = Mapping[str, Value]
# Room for rounding to whole blocks, and for requests above the mean.
CACHE_HEADROOM = 1.5
POOR_ACCEPTANCE = 0.3
UNVERIFIED = " (Add --config and a target to have the fit checked.)"
VERDICTS = {
    Limit.IDLE: ("the server is idle", "Run this again under load."),
    Limit.UNKNOWN: (
        "there is too little evidence to name a limit",
        "Sample for longer, or give several scrapes taken under load.",
    ),
    Limit.NONE: ("nothing binds: requests do not queue", "No change is needed."),
    Limit.HARDWARE: (
        "the hardware is saturated, and no knob helps",
        "Add replicas, or use faster hardware or a smaller model.",
    ),
}


def evidence(seen: Observation) -> str:
    figures = {
        "{:.0f} running": seen.running,
        "{:.0f} waiting": seen.waiting,
        "cache {:.0%} full": seen.cache_usage,
        "{:.0f} preemptions": seen.preemptions or None,
        "{:.0f} tokens a step": seen.step_tokens,
        "{:.2f} s in the queue": seen.queue_s,
        "{:.2f} s to the first token": seen.ttft_s,
        "{:.0f} ms between tokens": seen.token_gap_s and 1000 * seen.token_gap_s,
        "{:.0%} prefix hits": seen.prefix_hit_rate,
        "API server at {:.0%} of a core": seen.front_end_cpu,
    }
    return ", ".join(text.format(value) for text, value in figures.items() if value is not None)


def advise(
    limit: Limit, seen: Observation, settings: Settings, evaluation: Evaluation | None
) -> Iterator[Finding]:
    if limit in VERDICTS:
        message, fix = VERDICTS[limit]
        key = None
    else:
        lift = {
            Limit.CACHE: _cache,
            Limit.BATCH: _batch,
            Limit.BUDGET: _budget,
            Limit.FRONT_END: _front_end,
        }
        key, message, fix = lift[limit](seen, settings, evaluation)
    severity: Severity = "warning" if key or limit is Limit.HARDWARE else "note"
    shown = "" if limit is Limit.IDLE else f" ({evidence(seen)})"
    yield Finding(limit.value, severity, key, message + shown, fix)
    if seen.accepted_per_draft is not None and seen.accepted_per_draft < POOR_ACCEPTANCE:
        message = (
            f"a draft gains only {seen.accepted_per_draft:.2f} tokens, which does not repay it"
        )
        yield Finding(
            "drafts-rejected",
            "warning",
            "speculative-config",
            message,
            "Use --unset speculative-config",
        )


def _decisions(change: Change) -> list[Setting]:
    return [Setting(key, value, "", Origin.USER, key.isupper()) for key, value in change.items()]


def _first_that_fits(changes: Iterable[Change], evaluation: Evaluation | None) -> str | None:
    """As options. Without a config and a target, the first change is taken on trust."""
    for change in changes:
        options = " ".join(decision.option() for decision in _decisions(change))
        if not evaluation or not evaluation.estimate:
            return f"Use {options}{UNVERIFIED}"
        if not evaluation.changed(_decisions(change)).errors:
            return f"Use {options}"
    return None


def _halves(start: int, above: float) -> Iterator[int]:
    while start > above:
        yield start
        start //= 2


def _cache(seen: Observation, _: Settings, evaluation: Evaluation | None) -> tuple[str, str, str]:
    held = max(int(seen.running), 1)
    fix = _first_that_fits(_larger_caches(seen, evaluation), evaluation)
    if not fix:
        fix = f"Use --set {SEQS}={held}, which is what the cache holds; or add memory or replicas."
    if seen.preemptions and (not evaluation or evaluation.scenario.release.takes("watermark")):
        fix += " A watermark of 0.05 cuts preemptions, at the cost of a later first token."
    return CACHE_BYTES if CACHE_BYTES in fix else FRACTION, "the KV cache is full", fix


def _larger_caches(seen: Observation, evaluation: Evaluation | None) -> Iterator[Change]:
    growth = CACHE_HEADROOM * (seen.running + seen.waiting) / max(seen.running, 1)
    found = evaluation and evaluation.estimate
    size = seen.cache_bytes or (found.effective.cache_bytes if found else 0)
    legacy: Change = (
        {CPU_CACHE_GIB: None} if evaluation and CPU_CACHE_GIB in evaluation.launch.env else {}
    )
    for larger in _halves(round_up(int(size * growth), MIB), 1.2 * size):
        yield {CACHE_BYTES: larger, **legacy}
    if not evaluation or not evaluation.scenario or not found:
        return
    uncapped: dict[str, Value] = dict.fromkeys(
        {FRACTION, "num-gpu-blocks-override"} & evaluation.launch.flags.keys()
    )
    if host := evaluation.scenario.cpu_host:
        unlimited = evaluation.launch.what_if(uncapped)
        uncapped |= {d.key: d.value for d in cpu_memory(unlimited, host, evaluation.scenario)}
    grown = evaluation.changed(_decisions(uncapped)).estimate
    if grown and grown.blocks > 1.02 * found.blocks:
        yield uncapped


def _batch(
    seen: Observation, settings: Settings, evaluation: Evaluation | None
) -> tuple[str, str, str]:
    wanted = power_of_two_above(math.ceil(seen.running + seen.waiting))
    if seen.cache_usage:  # no wider than the cache can hold
        wanted = min(wanted, int(seen.running / seen.cache_usage))
    budget = settings.max_num_batched_tokens
    changes = (
        {SEQS: seqs, **({TOKENS: 2 * seqs} if budget and seqs > budget else {})}
        for seqs in _halves(wanted, seen.most_running)
    )
    fix = _first_that_fits(changes, evaluation) or "A wider batch does not fit; add replicas."
    return SEQS, "the batch is at its widest", fix


def _budget(
    seen: Observation, settings: Settings, evaluation: Evaluation | None
) -> tuple[str, str, str]:
    current = settings.max_num_batched_tokens or math.ceil(seen.step_tokens or 2048)
    prompt = math.ceil((seen.input_tokens or 0) + seen.running + seen.waiting)
    wanted = min(power_of_two_above(max(4 * current, prompt, 2048)), LARGEST_BUDGET)
    changes = ({TOKENS: tokens} for tokens in _halves(wanted, current))
    fix = _first_that_fits(changes, evaluation) or "A larger budget does not fit; add replicas."
    return TOKENS, "every step uses its whole token budget", fix


def _front_end(
    seen: Observation, _: Settings, evaluation: Evaluation | None
) -> tuple[str, str, str]:
    servers = 2 * (
        evaluation.launch.number("api-server-count", seen.engines) if evaluation else seen.engines
    )
    fix = (
        f"Use --set api-server-count={servers}, with a core for each, beside one for each "
        "engine and GPU. If the work is streaming, a stream-interval of 4 helps too."
    )
    return "api-server-count", "the API server is out of CPU", fix
