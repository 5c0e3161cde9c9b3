"""The best launch for a scenario, within what the user leaves open."""

import enum
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_tune.engine.scenario import GPU_PLATFORMS
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search.candidate import Candidate
from vllm_tune.search.fit import fit
from vllm_tune.search.improve import Improver
from vllm_tune.search.knobs import DTYPE, LAYOUT, Freedom
from vllm_tune.search.objective import Merit, judged_loads
from vllm_tune.search.own_values import holding, open_to_knobs, own_keys, released
from vllm_tune.settings.launch import Change

TUNED_PLATFORMS = (None, "cpu", *GPU_PLATFORMS)
# With no load stated, a gain on one of the assumed ones is mentioned from this size.
NOTABLE_GAIN = 1.3


class Tuning(NamedTuple):
    evaluation: Evaluation
    # Gains that were not taken: they are lossy, undo the user's own values, or suit one load only.
    suggestions: tuple[str, ...] = ()


class Standing(enum.IntEnum):
    DOES_NOT_START = 0
    MISSES_AN_OBJECTIVE = 1
    WORKS = 2

    @classmethod
    def of(cls, candidate: Candidate) -> "Standing":
        found = candidate.evaluation.estimate
        # Real starts with so little room for warm-up have run out of memory.
        if not candidate.context or (found and found.budget.warm_up_is_tight):
            return cls.DOES_NOT_START
        merit = Merit(candidate.evaluation)
        return cls.MISSES_AN_OBJECTIVE if merit.screens and merit.room < 1 else cls.WORKS


def tune(source: Evaluation, freedom: Freedom) -> Tuning:
    """A value in the user's own file gives way only if it cannot work or misses an objective."""
    if source.scenario.platform not in TUNED_PLATFORMS:
        return Tuning(source)
    own = own_keys(source)
    best = _search(holding(source, own), freedom)
    if own and Standing.of(best) < Standing.WORKS:
        free = _search(source, freedom)
        if Standing.of(free) > Standing.of(best):
            best = _least_undone(free, own)
    suggestions = (*_suggestions(best, source, freedom), *_trades(best, freedom))
    return Tuning(released(best.evaluation, source), suggestions)


def _search(source: Evaluation, freedom: Freedom) -> Candidate:
    start = fit(source, freedom)
    improver = Improver(start, freedom.lossy)
    if not start.context or not improver.merit(start).screens:
        return start
    return improver.explained(improver.improve(freedom.knobs))


def _least_undone(free: Candidate, own: set[str]) -> Candidate:
    """Hold each of the user's values again, if the launch does as well with it."""
    changed = [key for key in free.evaluation.launch.decisions if key in own]
    best, held = free, own.difference(changed)
    for key in changed:
        trial = replace(free, source=holding(free.source, held | {key}))
        if Standing.of(trial) >= Standing.of(free):
            best, held = trial, held | {key}
    return best


def _suggestions(best: Candidate, source: Evaluation, freedom: Freedom) -> Iterator[str]:
    if not best.context or not Merit(best.evaluation).screens:
        return
    own = own_keys(source)
    launch = released(best.evaluation, source).launch
    start = Candidate(open_to_knobs(replace(best.evaluation, launch=launch))) if own else best
    improver = Improver(start, allow_lossy=True)
    for knob in freedom.knobs:
        barred = [
            change
            for change in knob.changes(start.evaluation)
            if (change.is_lossy and not freedom.lossy)
            or own.intersection(setting.key for setting in change.applied_to(launch).settings)
        ]
        if barred and (move := improver.best_move(start, knob, barred)):
            effect = move.merit.effect(improver.merit(start))
            gain = f"{move.change.applied_to(launch).options()} ({effect})"
            if move.change.is_lossy:
                yield f"Faster with --allow-lossy, but it can alter the output: {gain}."
            else:
                yield f"Your own value is kept, though this would gain: {gain}."


def _trades(best: Candidate, freedom: Freedom) -> Iterator[str]:
    """On a CPU, the dtype and the layout that suit one user seldom suit many."""
    scenario = best.source.scenario
    if not (scenario.cpu_host and best.context) or scenario.workload.has_load:
        return
    for load in judged_loads(scenario):
        start = replace(best, source=best.source.under(load))
        improver = Improver(start, freedom.lossy)
        if not (held := improver.merit(start)).screens:
            return
        knobs = [knob for knob in (DTYPE, LAYOUT) if knob in freedom.knobs]
        other = improver.improve(knobs)
        if (merit := improver.merit(other)).beats(held, NOTABLE_GAIN):
            turned = (s for change in other.changes[len(best.changes) :] for s in change.settings)
            words = Change(tuple(turned)).applied_to(best.evaluation.launch).options()
            gain = f"{words} ({merit.effect(held)})"
            yield f"Faster with --concurrency {load.concurrency}, at a cost to other loads: {gain}."
