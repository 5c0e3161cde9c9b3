"""The moves worth trying for a config: the model's best candidates, and the knob table's."""

import functools
import json
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace

from vllm_tune.engine.defaults import FRACTION, LENGTH, model_lengths
from vllm_tune.engine.speed.performance import Limit
from vllm_tune.measure.sweep.load import Measurement
from vllm_tune.measure.sweep.search import FEWEST_WAVES, Moves, Space, move_name
from vllm_tune.measure.sweep.trial import Candidate
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search import candidate as chosen
from vllm_tune.search.improve import Improver
from vllm_tune.search.knobs import KNOBS, LAYOUT, Knob, is_open
from vllm_tune.search.settle import longest_safe_length
from vllm_tune.settings.launch import Launch, Origin, Setting
from vllm_tune.settings.ranks import BIND, DP, PP, TP

STAGES = ("parallel-layout", "scheduler", "runtime", "concurrency", "context")
# Stands for env.sh's search for Intel OpenMP and tcmalloc.
PRELOAD = "preload"
# Of each knob, no more than this many values are tried.
MOST_MOVES = 3


def decisions(candidate: Candidate, reason: str = "") -> list[Setting]:
    """A journal tells variables from flags by their capitals."""
    return [
        Setting(key, value, reason, Origin.MEASURED, is_variable=key.isupper())
        for key, value in candidate.items()
        if key != PRELOAD
    ]


def configured(launch: Launch, candidate: Candidate, reason: str = "") -> Launch:
    changed = launch.apply(decisions(candidate, reason))
    return replace(changed, preloads=candidate.get(PRELOAD, launch.preloads))


def _values(launch: Launch) -> Candidate:
    return {**launch.flags, **launch.env, PRELOAD: launch.preloads}


def _difference(launch: Launch, other: Launch) -> Candidate:
    before, after = _values(launch), _values(other)
    return {key: after.get(key) for key in {**before, **after} if before.get(key) != after.get(key)}


def build_space(evaluation: Evaluation, stages: Collection[str], allow_lossy: bool) -> Space:
    launch, workload = evaluation.launch, evaluation.scenario.workload
    known_errors = {finding.code for finding in evaluation.errors}

    @functools.cache
    def evaluated(name: str) -> Evaluation:
        return replace(evaluation, launch=configured(launch, json.loads(name)))

    def normalise(candidate: Candidate) -> Candidate | None:
        trial = evaluated(move_name(candidate))
        is_broken = {finding.code for finding in trial.errors} - known_errors
        return None if is_broken else _difference(launch, trial.launch)

    def predict(candidate: Candidate, requests: int) -> Measurement | None:
        found = (
            evaluated(move_name(candidate)).under(workload._replace(requests=requests)).performance
        )
        return found and Measurement(
            output_tokens_per_s=found.output_tokens_per_s,
            requests_per_s=found.requests_per_s,
            # A rough share: it need only order the candidates.
            good_requests_per_s=found.headroom
            and found.requests_per_s * min(found.headroom, 1) ** 2,
            ttft_p99_ms=found.ttft_ms.p99,
            tpot_p99_ms=found.tpot_ms.p99,
            itl_p99_ms=found.itl_ms.p99,
        )

    # A sweep is about speed, so the context stays what the user has.
    source = evaluation.changed([Setting(LENGTH, launch.flags.get(LENGTH), origin=Origin.USER)])
    knobs = [knob for knob in KNOBS if knob.stage in stages]
    as_measured = source.under(workload._replace(requests=FEWEST_WAVES * (workload.in_flight or 1)))
    leaps = Moves(
        "the model's best",
        _leaps(as_measured, knobs, allow_lossy)[:MOST_MOVES],
        is_ordered=False,
        is_whole=True,
    )
    turns = [leaps, *(_moves(source, knob, allow_lossy) for knob in knobs)]
    return Space(
        workload,
        [turn._replace(moves=list(filter(normalise, turn.moves))) for turn in turns],
        normalise,
        functools.cache(lambda name, requests: predict(json.loads(name), requests)),
        finds_concurrency="concurrency" in stages and bool(workload.objectives),
        contexts=list(_contexts(evaluation)) if "context" in stages else (),
    )


def _leaps(source: Evaluation, knobs: Sequence[Knob], allow_lossy: bool) -> list[Candidate]:
    """All that the search would change, and then that without each of its choices."""
    start = chosen.Candidate(source)
    improver = Improver(start, allow_lossy)
    if not knobs or not start.context or not improver.merit(start).screens:
        return []
    best = improver.improve(knobs)
    fewer = (tuple(c for c in best.changes if c is not change) for change in best.changes)
    candidates = (best, *(replace(best, changes=changes) for changes in fewer))
    return [_difference(source.launch, candidate.evaluation.launch) for candidate in candidates]


def _moves(source: Evaluation, knob: Knob, allow_lossy: bool) -> Moves:
    moves = []
    for change in knob.changes(source):
        if (allow_lossy or not change.is_lossy) and is_open(source, change, Origin.MEASURED):
            move = {setting.key: setting.value for setting in change.settings}
            if knob is LAYOUT:  # every key that another layout may have set, to replace it whole
                placed = _values(chosen.Candidate(source, (change,)).evaluation.launch)
                move |= {key: placed.get(key) for key in (TP, PP, DP, BIND, FRACTION)}
            moves.append(move)
    limit = knob.lifts.value if knob.lifts else None
    # These cost a start each, and can only gain where their limit binds.
    is_situational = not knob.is_automatic or knob.lifts is Limit.FRONT_END
    if knob.is_protective and not source.scenario.workload.objectives:
        limit, is_situational = Limit.CACHE.value, True
    return Moves(
        knob.name,
        moves if knob is LAYOUT else moves[:MOST_MOVES],
        limit,
        is_situational,
        is_ordered=not knob.is_unordered,
    )


def _contexts(evaluation: Evaluation) -> Iterator[tuple[int, Candidate]]:
    scenario, current = evaluation.scenario, evaluation.effective.max_model_len
    longest = model_lengths(scenario.model, scenario.version)[1] if scenario.model else current
    most = max(longest_safe_length(evaluation, longest) or 0, current)
    for length in filter(None, (most, most // 2, most // 4)):
        yield length, {} if length <= current else {LENGTH: length}
