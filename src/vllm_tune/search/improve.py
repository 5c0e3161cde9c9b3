"""Turn one knob at a time, while that gains more than the model's error."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from vllm_tune.engine.speed.performance import Limit
from vllm_tune.search.candidate import Candidate, wanted_context
from vllm_tune.search.knobs import LAYOUT, Knob, is_open
from vllm_tune.search.objective import AMPLE_ROOM, NOISE, SAFE_ROOM, Merit, mean_gain
from vllm_tune.settings.launch import Change

# One knob's best value can depend on a later one's.
ROUNDS = 2
# Of many layouts, these few of the fastest by closed form are simulated.
SHORTLIST = 3
# No assumed load may be slower than in the source, or give up more than this of an earlier gain.
BEARABLE_LOSS = 1 / 8
# A batch that is less full than this on average does not fill in a burst either.
BURST_SHARE = 1 / 8


class Move(NamedTuple):
    change: Change
    candidate: Candidate
    merit: Merit


class Improver:
    def __init__(self, start: Candidate, allow_lossy: bool) -> None:
        self.start = start
        self.allow_lossy = allow_lossy
        self.least_context = min(start.context, wanted_context(start.source))
        # The source, with only the layout that it needs.
        self.unsettled = Merit(start.chosen)
        self.merits: dict[tuple[Change, ...], Merit] = {}

    def merit(self, candidate: Candidate) -> Merit:
        if candidate.changes not in self.merits:
            self.merits[candidate.changes] = Merit(candidate.evaluation)
        return self.merits[candidate.changes]

    def improve(self, knobs: Sequence[Knob], enough_room: float | None = None) -> Candidate:
        best, unmoved = self.start, 0
        for knob in (*knobs,) * ROUNDS:
            if unmoved == len(knobs) or (enough_room and self.merit(best).room >= enough_room):
                break
            if move := self.best_move(best, knob, self.allowed(knob, best)):
                best, unmoved = _superseding(best, move, self.start), 0
                self.merits[best.changes] = move.merit
            unmoved += 1
        return best

    def allowed(self, knob: Knob, best: Candidate) -> list[Change]:
        return [c for c in knob.changes(best.evaluation) if self.allow_lossy or not c.is_lossy]

    def best_move(self, best: Candidate, knob: Knob, changes: Sequence[Change]) -> Move | None:
        held = self.merit(best)
        needs_protection = held.room < SAFE_ROOM and not held.is_overloaded
        if knob.is_protective and not (needs_protection or _may_preempt(held)):
            return None
        leader = None
        for move in self._worth_simulating(best, knob, changes):
            if move.merit.beats(held) and not self._loses_a_common_load(move.merit, held, knob):
                if not leader or _clearly_ahead(move.merit, leader.merit, held):
                    leader = move
                if knob.is_protective and move.merit.room >= SAFE_ROOM:
                    break
            peak = leader.merit if leader else held
            if not knob.is_unordered and _is_past_the_peak(move.merit, peak):
                break
        if leader and knob.takes_a_spare:
            further = changes[changes.index(leader.change) + 1 :][:1]
            spare = next(self.working(best, further), None)
            if spare and min(spare.merit.rough_gains(leader.merit)) > 1 - NOISE:
                return spare
        return leader

    def _worth_simulating(
        self, best: Candidate, knob: Knob, changes: Sequence[Change]
    ) -> Iterator[Move]:
        held = self.merit(best)
        moves = self.working(best, changes)
        if knob.is_unordered and len(changes) > SHORTLIST:
            moves = _shortlist(list(moves), held)
        # An overload needs only capacity.
        has_tails_to_mend = held.room < AMPLE_ROOM and not held.is_overloaded
        # Closed forms know nothing of uneven steps, of preemptions, or of a finite run's waves.
        is_beyond_them = (
            (has_tails_to_mend and _may_mend_tails(knob, held))
            or knob.is_protective
            or held.evaluation.scenario.workload.requests
        )
        for move in moves:
            promise = mean_gain(move.merit.rough_gains(held))
            if has_tails_to_mend:
                promise = max(promise, held.idle_ttft_ms / move.merit.idle_ttft_ms)
            if is_beyond_them or promise > 1 + NOISE:
                yield move
            elif promise < 1 - NOISE and not knob.is_unordered:
                return

    def working(self, best: Candidate, changes: Sequence[Change]) -> Iterator[Move]:
        for change in changes:
            if is_open(best.evaluation, change):
                candidate = best.plus(change)
                merit = self.merit(candidate)
                doubts = set(candidate.evaluation.unmodelled).difference(best.evaluation.unmodelled)
                if candidate.context >= self.least_context and merit.screens and not doubts:
                    yield Move(change, candidate, merit)

    def _loses_a_common_load(self, merit: Merit, held: Merit, knob: Knob) -> bool:
        if len(merit.loaded) == 1 or merit.room < AMPLE_ROOM:
            return False
        if self.start.changes and knob is LAYOUT and merit.evaluation.scenario.cpu_host:
            return False  # a layout that we had to choose sets no standard
        source = self.unsettled if self.unsettled.screens else self.merit(self.start)
        return merit.loses_to(source) or merit.loses_to(held, by=BEARABLE_LOSS)

    def explained(self, best: Candidate) -> Candidate:
        """Each change with its predicted effect; one that others made needless is dropped."""
        for change in best.changes[len(self.start.changes) :]:
            others = replace(best, changes=tuple(c for c in best.changes if c is not change))
            merit, without = self.merit(best), self.merit(others)
            if others.context < self.least_context or not without.screens:
                reason = change.reason or "the other changes need it"
            elif merit.beats(without, 1 + NOISE):
                reason = ": ".join(filter(None, [change.reason, merit.effect(without)]))
            else:
                best = others
                continue
            told = tuple(c._replace(reason=reason) if c is change else c for c in best.changes)
            best = replace(best, changes=told)
            self.merits[told] = merit
        return best


def _superseding(best: Candidate, move: Move, start: Candidate) -> Candidate:
    keys = {setting.key for setting in move.change.settings}
    turned = best.changes[len(start.changes) :]
    kept = (change for change in turned if not {s.key for s in change.settings} <= keys)
    return replace(best, changes=(*start.changes, *kept, move.change))


def _may_mend_tails(knob: Knob, merit: Merit) -> bool:
    if knob.lifts is Limit.BATCH and merit.screens:
        return merit.performances[0].running > BURST_SHARE * merit.screens[0].width
    return knob.evens_steps or knob.is_unordered


def _may_preempt(merit: Merit) -> bool:
    load, screens = merit.evaluation.scenario.workload, merit.screens
    if not load.has_load or not screens or screens[0].width > 2 * (load.in_flight or 0):
        return False
    return merit.performances[0].limit is Limit.CACHE


def _shortlist(moves: list[Move], held: Merit) -> Iterator[Move]:
    """The fastest under load and, where an objective is at stake, the quickest when idle."""
    chosen = sorted(moves, key=lambda move: -mean_gain(move.merit.rough_gains(held)))
    if len(held.loaded) > 1:
        chosen.sort(key=lambda move: min(move.merit.rough_gains(held)) < 1 - NOISE)
    chosen = chosen[:SHORTLIST]
    if moves and held.room < AMPLE_ROOM:
        chosen.append(min(moves, key=lambda move: move.merit.idle_ttft_ms))
        chosen.append(min(moves, key=lambda move: move.merit.idle_tpot_ms))
    # In the knob's own order, so that the simpler of two equals wins.
    return (move for move in moves if any(move is other for other in chosen))


def _clearly_ahead(merit: Merit, leader: Merit, held: Merit) -> bool:
    (safety, worth), (leaders_safety, leaders_worth) = merit.rank(held), leader.rank(held)
    return (safety, worth) > (leaders_safety, leaders_worth * (1 + NOISE))


def _is_past_the_peak(merit: Merit, peak: Merit) -> bool:
    if merit.room < (1 - NOISE) * peak.room:
        return True
    return peak.room >= SAFE_ROOM and merit.room <= peak.room and merit.loses_to(peak)
