"""The best launch for a scenario, within what the user leaves open."""

from collections.abc import Collection, Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_tune.engine.scenario import GPU_PLATFORMS
from vllm_tune.engine.speed.performance import Limit
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search.candidate import Candidate, wanted_context
from vllm_tune.search.fit import fit
from vllm_tune.search.improve import Improver
from vllm_tune.search.knobs import KNOBS, LAYOUT, LEANER_STEPS, Knob, is_open
from vllm_tune.search.objective import Merit
from vllm_tune.search.settle import SETTLED
from vllm_tune.settings.launch import Launch, Origin

TUNED_PLATFORMS = (None, "cpu", *GPU_PLATFORMS)
SLIVER_OF_CONTEXT = 1024


class Freedom(NamedTuple):
    layout: bool = True
    scheduler: bool = True
    lossy: bool = False
    speed: bool = True

    @property
    def knobs(self) -> list[Knob]:
        closed = {LAYOUT.stage: not self.layout, "scheduler": not self.scheduler}
        return [
            knob
            for knob in KNOBS
            if knob.is_automatic and self.speed and not closed.get(knob.stage)
        ]


class Tuning(NamedTuple):
    evaluation: Evaluation
    # Gains that were not taken, since they are lossy or would change the user's own values.
    suggestions: tuple[str, ...] = ()


def tune(source: Evaluation, freedom: Freedom) -> Tuning:
    """A value in the user's own file gives way only if it cannot work or misses an objective."""
    if source.scenario.platform not in TUNED_PLATFORMS:
        return Tuning(source)
    own = {s.key for s in source.launch.settings if s.origin is Origin.OWN and s.value is not None}
    best = _search(_holding(source, own), freedom)
    if (
        own
        and _standing(best) < 2
        and _standing(free := _search(source, freedom)) > _standing(best)
    ):
        best = _least_undone(free, own)
    evaluation = best.evaluation
    released = replace(evaluation, launch=_released(evaluation.launch, source.launch))
    return Tuning(released, tuple(_suggestions(best, source, own, freedom)))


def _search(source: Evaluation, freedom: Freedom) -> Candidate:
    start = _fit_leaner(fit(source, freedom.layout), freedom)
    improver = Improver(start, freedom.lossy)
    if not start.context or not improver.merit(start).screens:
        return start
    return improver.explained(improver.improve(freedom.knobs))


def _fit_leaner(nearest: Candidate, freedom: Freedom) -> Candidate:
    """Free memory by other means too, where no layout holds the context."""
    source, evaluation = nearest.source, nearest.evaluation
    if not evaluation.estimate or nearest.context >= wanted_context(source):
        return nearest
    # Most of these cost much speed or some quality, so they are for a launch that is of no use.
    knobs = [LEANER_STEPS]
    if nearest.context < min(wanted_context(source), SLIVER_OF_CONTEXT):
        knobs += (knob for knob in KNOBS if knob.lifts is Limit.CACHE and knob is not LEANER_STEPS)
    changes = [c for knob in knobs for c in knob.changes(evaluation) if is_open(evaluation, c)]
    for change in sorted(changes, key=lambda change: change.is_lossy):
        if freedom.lossy or not change.is_lossy:
            needed = change._replace(reason="frees memory that the context needs")
            leaner = fit(Candidate(source, (needed,)).chosen, freedom.layout)
            stages = (candidate.evaluation.effective.layout.pp for candidate in (leaner, nearest))
            if leaner.context > (0 if next(stages) < next(stages) else 2 * nearest.context):
                return leaner
    return nearest


def _standing(candidate: Candidate) -> int:
    """0 if it does not start, 1 if it misses an objective, else 2."""
    if not candidate.context:
        return 0
    merit = Merit(candidate.evaluation)
    return 1 if merit.screens and merit.room < 1 else 2


def _holding(source: Evaluation, keys: Collection[str]) -> Evaluation:
    held = (s._replace(origin=Origin.USER) for s in source.launch.settings if s.key in keys)
    return source.changed(held) if keys else source


def _released(launch: Launch, source: Launch) -> Launch:
    own = {s.key: s for s in source.settings if s.origin is Origin.OWN}
    settings = (own.get(s.key, s) if s.origin is Origin.USER else s for s in launch.settings)
    return replace(launch, settings=tuple(settings))


def _least_undone(free: Candidate, own: set[str]) -> Candidate:
    """Hold each of the user's values again, if the launch does as well with it."""
    source, best = free.source, free
    changed = [key for key in free.evaluation.launch.decisions if key in own]
    held = own.difference(changed)
    for key in changed:
        trial = replace(free, source=_holding(source, held | {key}))
        if _standing(trial) >= _standing(free):
            best, held = trial, held | {key}
    return best


def _suggestions(
    best: Candidate, source: Evaluation, own: set[str], freedom: Freedom
) -> Iterator[str]:
    if not best.context or not Merit(best.evaluation).screens:
        return
    # Only a knob may move one of the user's values here, or its gain would not be its own.
    start = replace(best, source=_holding(source, own.intersection(SETTLED))) if own else best
    improver, launch = Improver(start, allow_lossy=True), start.evaluation.launch
    for knob in freedom.knobs:
        barred = (
            [
                change
                for change in knob.changes(start.evaluation)
                if (change.is_lossy and not freedom.lossy)
                or own.intersection(setting.key for setting in change.applied_to(launch).settings)
            ]
            if own or knob is not LAYOUT
            else []
        )
        if barred and (move := improver.best_move(start, knob, barred)):
            options = move.change.applied_to(launch).options()
            gain = f"{options} ({move.merit.effect(improver.merit(start))})"
            if move.change.is_lossy:
                yield f"Faster with --allow-lossy, but it can alter the output: {gain}."
            else:
                yield f"Your own value is kept, though this would gain: {gain}."
