"""Choose the next trial, as a pure function of the trials so far."""

import json
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from vllm_tune.measure.sweep.load import Measurement
from vllm_tune.measure.sweep.trial import Candidate, Step, Trial, score_of
from vllm_tune.measure.sweep.verdict import LEAST_GAIN, Verdict, judge
from vllm_tune.workload import Workload

FEWEST_WAVES, SHORTEST_LOAD_S = 2, 10
MOST_REQUESTS = 2000
# A confirming start repeats a load that is shorter than this.
LONG_LOAD_S = 60
# A lead this large is proven in one round; a smaller one needs time kept for more.
CLEAR_LEAD = 1.5
# After a result this far behind, the same knob is not turned further.
CLEAR_LOSS = 0.85
GIVE_UP_FACTOR, GIVE_UP_SLACK_S = 2.5, 20
MOST_CONCURRENCY = 4096
# A trial says this much less about a candidate for each setting in which they differ.
LIKENESS = 0.2


class Moves(NamedTuple):
    """The values of one knob."""

    name: str
    # Nearest first, so that a clear loss can rule out the rest.
    moves: Sequence[Candidate]
    # The limit that it lifts. It goes first when that limit binds.
    lifts: str | None = None
    only_if_binding: bool = False
    is_ordered: bool = True
    # Whether each move is a whole candidate, and not a change to the leader.
    is_whole: bool = False


@dataclass(frozen=True)
class Space:
    workload: Workload
    knobs: Sequence[Moves]
    # The candidate without changes that change nothing; None if it cannot start.
    normalise: Callable[[Candidate], Candidate | None] = dict
    # By a candidate's name and a count of requests; None where there is no figure.
    predict: Callable[[str, int], Measurement | None] = lambda *_: None
    finds_concurrency: bool = False
    # Lengths to try, longest first, each with the changes that it needs.
    contexts: Sequence[tuple[int, Candidate]] = ()
    most_requests: int = MOST_REQUESTS


def move_name(move: Candidate) -> str:
    return json.dumps(move, sort_keys=True)


def _differences(one: Candidate, other: Candidate) -> int:
    return sum(one.get(key, ...) != other.get(key, ...) for key in {*one, *other})


def _confirming_loads(screened: Trial) -> int:
    return 2 if screened.load_s < LONG_LOAD_S else 1


class Search:
    def __init__(self, space: Space, trials: Sequence[Trial], budget_s: float) -> None:
        self.space = space
        self.trials = trials
        self.concurrency = space.workload.in_flight or 1
        # The input's failures end a run, so a rerun is not charged for them.
        self.left_s = budget_s - sum(t.seconds for t in trials if t.step.candidate or not t.failure)
        self.requests = self._requests()
        self.screened = [t for t in self._phase("screen") if t.step.requests == self.requests]
        self.confirmed = self._phase("confirm")

    def _phase(self, phase: str) -> list[Trial]:
        return [trial for trial in self.trials if trial.step.phase == phase]

    def _requests(self) -> int:
        """Two waves of requests, or more if the first trial shows those to be over too soon."""
        waves = FEWEST_WAVES
        if pilot := next((trial for trial in self.trials if not trial.failure), None):
            needed = pilot.mean("requests_per_s") * SHORTEST_LOAD_S / self.concurrency
            waves = math.ceil(needed) if needed > 2 * waves else waves
        return min(waves * self.concurrency, max(self.space.most_requests, self.concurrency))

    @property
    def baseline(self) -> Trial | None:
        return next((t for t in self.screened if not t.step.candidate and not t.failure), None)

    @property
    def leader(self) -> Trial:
        leader = self.baseline
        assert leader
        for trial in self.screened:
            leader = trial if trial.score > leader.score * (1 + LEAST_GAIN) else leader
        return leader

    @property
    def verdict(self) -> Verdict:
        if not (challenger := self.leader.step.candidate):
            return Verdict(is_proven=False, is_open=False)
        return judge(challenger, [t for t in self.screened if not t.failure], self.confirmed)

    @property
    def winner(self) -> Candidate:
        return self.leader.step.candidate if self.verdict.is_proven else {}

    def next_step(self) -> Step | None:
        if not self.baseline:
            return Step("screen", {}, self.concurrency, self.requests)
        is_screening = all(trial.step.phase == "screen" for trial in self.trials)
        # A sweep that tries nothing is wasted, so the first move may overrun by its own rerun.
        reserved_s = self._confirmation_s() / (1 if len(self.screened) > 1 else 2)
        has_time = self.left_s >= self.leader.seconds + reserved_s
        move = next(self._moves(), None) if is_screening and has_time else None
        return move or self._confirmation() or self._concurrency() or self._context()

    def _start_s(self, candidate: Candidate) -> float:
        starts = [t.start_s for t in self.trials if t.step.candidate == candidate and t.start_s]
        return starts[-1] if starts else max(trial.start_s for trial in self.trials)

    def _fresh_run_s(self, trial: Trial) -> float:
        return self._start_s(trial.step.candidate) + _confirming_loads(trial) * trial.load_s

    def _confirmation_s(self) -> float:
        assert self.baseline
        is_close = (
            self.leader.step.candidate and self.leader.score < CLEAR_LEAD * self.baseline.score
        )
        return (2 if is_close else 1) * sum(map(self._fresh_run_s, (self.baseline, self.leader)))

    def predicted(self, step: Step) -> Measurement | None:
        """The model's own figures, which no measurement has corrected."""
        is_stated_load = step.phase in ("screen", "confirm")
        return (
            self.space.predict(move_name(step.candidate), step.requests) if is_stated_load else None
        )

    def _expected(self, step: Step) -> float | None:
        """The predicted score, corrected by how wrong that was for the trials most like it."""
        if not (own := self.predicted(step)):
            return None
        errors, weights = [], []
        for trial in self.screened:
            if trial.score and (predicted := self.predicted(trial.step)):
                errors.append(math.log(trial.score / score_of(predicted)))
                weights.append(LIKENESS ** _differences(step.candidate, trial.step.candidate))
        error = sum(map(operator.mul, errors, weights)) / (sum(weights) or 1)
        return score_of(own) * math.exp(error)

    def _moves(self) -> Iterator[Step]:
        """The most promising first, and none that the model expects to lose clearly."""
        expected = [(self._expected(step), step) for step in self._untried()]
        floor = CLEAR_LOSS * self.leader.score
        hopeful = [pair for pair in expected if pair[0] is None or pair[0] > floor]
        return (step for _, step in sorted(hopeful, key=lambda pair: -(pair[0] or 0)))

    def _untried(self) -> Iterator[Step]:
        leader = self.leader
        tried = {trial.step.move: trial for trial in self.screened}
        candidates = [trial.step.candidate for trial in self.screened]
        first, *others = self.space.knobs or [Moves("", ())]
        for knob in (first, *sorted(others, key=lambda knob: knob.lifts != leader.limit)):
            for move in () if knob.only_if_binding and knob.lifts != leader.limit else knob.moves:
                if earlier := tried.get(move_name(move)):
                    is_built_on = earlier.step.candidate.items() <= leader.step.candidate.items()
                    is_lost = earlier.score < CLEAR_LOSS * leader.score and not is_built_on
                    if is_lost and knob.is_ordered:
                        break
                    continue
                base = {} if knob.is_whole else leader.step.candidate
                candidate = self.space.normalise({**base, **move})
                if candidate is not None and candidate not in candidates:
                    give_up_s = GIVE_UP_FACTOR * leader.load_s + GIVE_UP_SLACK_S
                    yield Step(
                        "screen",
                        candidate,
                        self.concurrency,
                        self.requests,
                        move_name(move),
                        give_up_s=give_up_s,
                    )

    def untried_moves(self) -> int:
        return sum(1 for _ in self._moves())

    def _confirmation(self) -> Step | None:
        assert self.baseline
        if not self.verdict.is_open:
            return None
        done = [
            sum(not t.failure and bool(t.step.candidate) == side for t in self.confirmed)
            for side in (False, True)
        ]
        # The challenger runs last in each round, so that the next stage can reuse its server.
        remaining = (self.baseline, self.leader) if done[0] == done[1] else (self.leader,)
        # The first round was planned for, and without it the whole sweep would be wasted.
        if (
            min(done)
            and len(remaining) == 2
            and self.left_s < sum(map(self._fresh_run_s, remaining))
        ):
            return None
        return Step(
            "confirm",
            remaining[0].step.candidate,
            self.concurrency,
            self.requests,
            repeats=_confirming_loads(remaining[0]),
        )

    def meets_objectives(self, trial: Trial) -> bool:
        limits = self.space.workload.objectives.items()
        return not trial.failure and all(trial.mean(f"{name}_p99_ms") <= ms for name, ms in limits)

    def concurrency_bounds(self) -> tuple[int, int | None]:
        """The winner's highest concurrency that met the objectives, and its lowest that did not."""
        own = [
            t for t in self.trials if t.step.candidate == self.winner and t.step.phase != "context"
        ]
        latest = {trial.step.concurrency: self.meets_objectives(trial) for trial in own}
        missed = min((level for level, met in latest.items() if not met), default=None)
        met = (level for level, met in latest.items() if met and level < (missed or math.inf))
        return max(met, default=0), missed

    def _concurrency(self) -> Step | None:
        if not self.space.finds_concurrency:
            return None
        met, missed = self.concurrency_bounds()
        level = (met + missed) // 2 if missed else min(2 * met, MOST_CONCURRENCY)
        step = Step("concurrency", self.winner, level, 2 * level)
        cost_s = self._own_trial().load_s * max(step.requests / self.requests, 1)
        return self._if_affordable(step, cost_s) if level > met * 1.1 else None

    def longest_context(self) -> int | None:
        served = (t.step.input_tokens for t in self._phase("context") if not t.failure)
        return next((tokens + 1 for tokens in served if tokens), None)

    def _context(self) -> Step | None:
        tried = len(self._phase("context"))
        if self.longest_context() or tried >= len(self.space.contexts):
            return None
        length, changes = self.space.contexts[tried]
        step = Step("context", {**self.winner, **changes}, 1, 1, input_tokens=length - 1)
        return self._if_affordable(replace(step, give_up_s=self.left_s), self._own_trial().load_s)

    def _own_trial(self) -> Trial:
        assert self.baseline
        return self.leader if self.winner else self.baseline

    def _if_affordable(self, step: Step, load_s: float) -> Step | None:
        is_running = (
            self.trials[-1].step.candidate == step.candidate and not self.trials[-1].failure
        )
        start_s = 0 if is_running else self._start_s(step.candidate)
        return step if start_s + load_s <= self.left_s else None
