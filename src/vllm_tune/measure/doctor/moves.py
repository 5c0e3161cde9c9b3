"""The change that lifts a limit, and what it is predicted to gain and cost."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from vllm_tune.measure.doctor.limits import Limit
from vllm_tune.measure.doctor.metrics import Observation
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search.knobs import KNOBS, applied
from vllm_tune.settings.launch import Change, Origin
from vllm_tune.workload import TYPICAL_INPUT_TOKENS, TYPICAL_OUTPUT_TOKENS

# A preferred change wins if it gets this share of the best one's throughput.
NEARLY_AS_GOOD = 0.97
# A second knob is turned with the first if it adds this much.
WORTH_A_SECOND_KNOB = 1.1
LIFTED = {limit.value for limit in (Limit.CACHE, Limit.BATCH, Limit.BUDGET, Limit.FRONT_END)}


class Move(NamedTuple):
    """Figures after the change, as multiples of those before. None is unknown."""

    change: Change
    throughput: float | None
    ttft: float | None = None
    tpot: float | None = None
    # True when the model of the hardware was missing, and `throughput` is only the most to expect.
    is_ceiling: bool = False

    @property
    def score(self) -> float:
        return self.throughput or 1


def best_move(limit: Limit, server: Evaluation, seen: Observation) -> Move | None:
    """`server` carries the observed load. None when no change to the limit's knobs would start."""
    first = _best(limit.value, server, server, Change(()), seen)
    if first and first.is_ceiling and limit is Limit.BUDGET:
        return first._replace(throughput=None)  # steps of one size say nothing of larger ones
    if not first or not (after := _applied(server, first.change)).performance:
        return first
    second = _best(after.performance.limit.value, server, after, first.change, seen)
    return second if second and second.score >= WORTH_A_SECOND_KNOB * first.score else first


def _best(
    limit: str, before: Evaluation, start: Evaluation, made: Change, seen: Observation
) -> Move | None:
    moves = []
    for change in _changes(limit, start):
        after = _applied(start, change)
        if {finding.code for finding in after.errors} <= {
            finding.code for finding in before.errors
        }:
            settings = {s.key: s for s in (*made.settings, *change.settings)}
            moves.append(_priced(Change(tuple(settings.values())), before, after, seen))
    most = max((move.score for move in moves), default=0)
    return next((move for move in moves if move.score >= NEARLY_AS_GOOD * most), None)


def _changes(limit: str, server: Evaluation) -> Iterator[Change]:
    """The preferred first. None is lossy, or names a value that the server has already."""
    for knob in KNOBS:
        if knob.lifts and knob.lifts.value == limit and knob.lifts.value in LIFTED:
            changes = list(knob.changes(server))
            # Memory is spared, but the load that was seen is no cap: a batch gets room to grow.
            is_largest_first = knob.is_unordered and limit != Limit.BATCH.value
            for change in reversed(changes) if is_largest_first else changes:
                real = change.applied_to(server.launch)
                if real.settings and not change.is_lossy:
                    yield real


def _applied(server: Evaluation, change: Change) -> Evaluation:
    return applied(server, change.made_by(Origin.USER))


def _priced(change: Change, before: Evaluation, after: Evaluation, seen: Observation) -> Move:
    """Only ratios are used, so a server that is evenly slower than predicted does not matter."""
    if not (before.performance and after.performance):
        return Move(change, _ceiling(before, after, seen), is_ceiling=True)
    old, new = before.performance, after.performance
    return Move(
        change,
        throughput=new.output_tokens_per_s / old.output_tokens_per_s,
        ttft=new.ttft_ms.mean / old.ttft_ms.mean,
        tpot=new.tpot_ms.mean / old.tpot_ms.mean if old.tpot_ms.mean else None,
    )


def _ceiling(before: Evaluation, after: Evaluation, seen: Observation) -> float | None:
    """From the metrics alone: a change saves steps, and each token still costs its arithmetic."""
    old, new = before.effective, after.effective
    users, running = seen.running + seen.waiting, max(seen.running, 1)
    prompt = (seen.input_tokens or TYPICAL_INPUT_TOKENS) * (1 - (seen.prefix_hit_rate or 0))
    answer = seen.output_tokens or TYPICAL_OUTPUT_TOKENS
    growth = new.cache_bytes / old.cache_bytes if old.cache_bytes and new.cache_bytes else 1
    held = growth * running / seen.cache_usage if seen.cache_usage else math.inf

    def steps(width: float, budget: int) -> float:
        return max((answer + prompt / budget) / width, (prompt + answer) / budget)

    saved = 1 - (
        steps(max(min(users, held, new.max_num_seqs), 1), new.max_num_batched_tokens)
        / steps(running, old.max_num_batched_tokens)
    )
    return 1 / (1 - saved * _fixed_share(seen, prompt)) if saved > 0 else None


def _fixed_share(seen: Observation, prompt: float) -> float:
    """How much of a step does not grow with its tokens, going by how long a prompt takes."""
    if not (seen.prefill_s and seen.token_gap_s and seen.step_tokens):
        return 1
    # A prompt also waits for the step that is under way.
    steps_for_prompt = seen.prefill_s / seen.token_gap_s - 2
    is_one_step = steps_for_prompt * seen.step_tokens < prompt / 2
    return 1 - max(steps_for_prompt, 0) * seen.step_tokens / prompt if is_one_step else 1
