"""One diagnosis of a running server: its limit, the evidence, and the change to make."""

from dataclasses import replace
from typing import NamedTuple

from vllm_tune.engine.defaults import CACHE_BYTES, FRACTION, SEQS, TOKENS
from vllm_tune.measure.doctor.limits import Limit, Settings, apparent_budget, limits_reached
from vllm_tune.measure.doctor.load import observed_workload
from vllm_tune.measure.doctor.metrics import Observation
from vllm_tune.measure.doctor.moves import Move, best_move
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding
from vllm_tune.settings.launch import Change

# Below this gain, a fuller step only takes as much longer.
WORTH_A_CHANGE = 1.05
NO_TARGET = "Add --config and a target for a prediction, and to have the fit checked."
VERDICTS = {
    Limit.IDLE: ("the server is idle", "Run this again under load."),
    Limit.UNKNOWN: (
        "there is too little evidence to name a limit",
        "Sample for longer under load, and add --config or --log.",
    ),
    Limit.NONE: ("nothing binds: requests do not queue", "No change is needed."),
    Limit.HARDWARE: (
        "the hardware is saturated, and no knob helps",
        "Add replicas, or use faster hardware or a smaller model.",
    ),
}
# The key, the message, and what lifting the limit costs.
KNOB_LIMITS = {
    Limit.CACHE: (FRACTION, "the KV cache is full", "more memory, and slower tokens"),
    Limit.BATCH: (SEQS, "the batch is at its widest", "slower tokens"),
    Limit.BUDGET: (TOKENS, "steps use their whole token budget", "longer pauses between tokens"),
    Limit.FRONT_END: (
        "api-server-count",
        "the API server is out of CPU",
        "a core for each API server",
    ),
}


class Verdict(NamedTuple):
    limit: Limit
    finding: Finding
    move: Move | None = None


def under_load(server: Evaluation, seen: Observation) -> Evaluation:
    """One server with its share of the observed load, as users: a queue makes it a closed loop."""
    load = observed_workload(seen)
    users = load.concurrency or max(round(seen.in_flight), 1)
    copies = seen.copies(server.effective.layout.dp)
    return server.under(load._replace(concurrency=users, target_qps=None).divided_by(copies))


def examine(seen: Observation, settings: Settings, server: Evaluation) -> Verdict:
    """Of the limits that were reached, the one whose lifting helps most. `server` may be blank."""
    reached = limits_reached(seen, settings, server.scenario.workload)
    loaded = under_load(server, seen)
    moves = {
        limit: best_move(limit, _as_it_runs(loaded, limit, seen, settings), seen)
        for limit in reached
        if limit in KNOB_LIMITS
    }
    limit = max(
        moves, key=lambda limit: move.score if (move := moves[limit]) else 1, default=reached[0]
    )
    move = moves.get(limit)
    if move and not move.is_ceiling and move.score < WORTH_A_CHANGE:
        limit, move = Limit.HARDWARE if limit in (Limit.BATCH, Limit.BUDGET) else limit, None
    shown = "" if limit is Limit.IDLE else f" ({evidence(seen)})"
    if limit in VERDICTS:
        message, fix = VERDICTS[limit]
        if limit is Limit.HARDWARE:
            return Verdict(limit, Finding(limit.value, "warning", None, message + shown, fix))
        return Verdict(limit, Finding(limit.value, "note", None, message + shown, fix))
    key, message, cost = KNOB_LIMITS[limit]
    if limit is Limit.CACHE and seen.most_running <= 1:
        message = "one request fills the KV cache"
    if limit is Limit.CACHE and move and not move.throughput:
        move = None  # nothing says that it would enlarge the cache
    fix = _advice(move, cost, seen) if move else _without_a_move(limit, seen, settings, server)
    key, change = (move.change.settings[0].key, move.change) if move else (key, None)
    return Verdict(
        limit, Finding(limit.value, "warning", key, message + shown, fix, change=change), move
    )


def _as_it_runs(
    server: Evaluation, limit: Limit, seen: Observation, settings: Settings
) -> Evaluation:
    """With what the log and the metrics say of its settings, since a config may be missing."""
    seqs, budget = settings
    facts = {
        SEQS: seqs or (round(seen.most_running) if limit is Limit.BATCH else None),
        TOKENS: budget or (apparent_budget(seen) if limit is Limit.BUDGET else None),
        CACHE_BYTES: seen.cache_bytes,
    }
    effective = server.effective
    known = {
        SEQS: effective.max_num_seqs,
        TOKENS: effective.max_num_batched_tokens,
        CACHE_BYTES: effective.cache_bytes,
    }
    news = {key: value for key, value in facts.items() if value and value != known[key]}
    return replace(server, launch=server.launch.what_if(news)) if news else server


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
        "{:.2f} s in the API server": seen.front_end_s,
        "API server at {:.0%} of a core": seen.front_end_cpu,
    }
    return ", ".join(text.format(value) for text, value in figures.items() if value is not None)


def _advice(move: Move, cost: str, seen: Observation) -> str:
    use = f"Use {move.change.options()}"
    if move.is_ceiling:
        gain = (
            f"at most {move.throughput:.1f}x the throughput"
            if move.throughput
            else "a shorter queue"
        )
        return f"{use} for {gain}. It costs {cost}. {NO_TARGET}"
    gains = [f"{move.throughput:.2f}x the throughput"]
    costs: list[str] = []
    for name, ratio, now_s in (("TTFT", move.ttft, seen.ttft_s), ("TPOT", move.tpot, seen.tpot_s)):
        if ratio and now_s:
            shift = f"{name} {1e3 * now_s:,.0f} → {1e3 * now_s * ratio:,.0f} ms"
            (costs if ratio > 1 else gains).append(shift)
    return f"{use}. Predicted gain: {', '.join(gains)}. Cost: {', '.join(costs) or cost}."


def _without_a_move(limit: Limit, seen: Observation, settings: Settings, server: Evaluation) -> str:
    if limit is Limit.FRONT_END:
        return "Give it more cores, so that it can have more API servers; or add replicas."
    if limit is not Limit.CACHE:
        return "A larger value does not fit; add replicas."
    room = (
        "Add memory or replicas"
        if server.estimate
        else f"Raise {FRACTION}, or add memory or replicas"
    )
    held = int(seen.running)
    if held <= 1:
        return f"{room}; or cap the length of answers, with max_tokens or a shorter max-model-len."
    if not seen.preemptions or held >= (settings.max_num_seqs or held + 1):
        return f"{room}."
    narrower = Change.of({SEQS: held}).options()
    fix = f"{room}. Until then, {narrower} is what the cache holds, and cuts the preemptions."
    if server.scenario.release.takes("watermark") and "watermark" not in server.launch.flags:
        fix += " A watermark of 0.05 also cuts them, at the cost of a later first token."
    return fix
