import random

import pytest

from vllm_tune.measure.sweep.load import Measurement
from vllm_tune.measure.sweep.report import conclusions
from vllm_tune.measure.sweep.search import Moves, Search, Space
from vllm_tune.measure.sweep.trial import Trial
from vllm_tune.workload import Workload

KNOBS = [Moves(name, [{name: 1}, {name: 2}], lifts=name) for name in "abcd"]


def simulate(speed, budget_s=1e9, limit=None):
    space, trials = Space(Workload(concurrency=8), KNOBS), []
    while step := (search := Search(space, trials, budget_s)).next_step():
        runs = tuple(Measurement(rate, 1, None, 1, 1) for rate in speed(step))
        trials.append(Trial(step, runs, 60, 20 * step.repeats, limit=limit))
    return search


def noisy(seed, start_noise, load_noise, gain=1):
    draw = random.Random(seed).gauss

    def speed(step):
        start = draw(0, start_noise)
        mean = 100 * (gain if step.candidate.get("c") == 1 else 1)
        return [mean * (1 + start + draw(0, load_noise)) for _ in range(step.repeats)]

    return speed


@pytest.mark.parametrize("noise", [(0, 0.05), (0.05, 0.01), (0.1, 0.1), (0.01, 0.01)])
def test_equal_candidates_rarely_give_a_claimed_gain(noise):
    assert sum(bool(simulate(noisy(seed, *noise)).winner) for seed in range(400)) <= 20


def test_a_real_gain_is_found_through_noise():
    assert (
        sum(simulate(noisy(seed, 0.02, 0.02, 1.2)).winner.get("c") == 1 for seed in range(100))
        >= 95
    )


@pytest.mark.parametrize("budget_s", [100, 400, 600, 900])
def test_the_budget_is_kept(budget_s):
    search = simulate(lambda step: [100 + 30 * len(step.candidate)] * step.repeats, budget_s)
    assert sum(trial.seconds for trial in search.trials) <= budget_s


def test_the_binding_limit_goes_first_and_a_clear_loser_is_dropped():
    search = simulate(lambda step: [50 if step.candidate else 100], limit="d")
    assert [trial.step.candidate for trial in search.trials] == [
        {},
        {"a": 1},
        {"d": 1},
        {"b": 1},
        {"c": 1},
    ]


def test_a_budget_too_small_for_any_move_does_not_praise_the_input():
    search = simulate(lambda step: [100], budget_s=100)
    assert conclusions(search) == [
        "Only the input was measured.",
        "8 move(s) did not fit the budget.",
    ]


@pytest.mark.parametrize("budget_s", [1200, 1800])
def test_a_slow_input_still_leaves_time_to_try_and_confirm_a_move(budget_s):
    """The upstream converter's SmolLM2 config on two cores: a cold compile, then a slow load."""
    space, trials = Space(Workload(concurrency=8), KNOBS), []
    while step := (search := Search(space, trials, budget_s)).next_step():
        rate, load_s = (70, 30) if step.candidate else (8, 160)
        trials.append(
            Trial(step, (Measurement(rate, 0.1, None, 1, 1),), 220, load_s * step.repeats)
        )
    assert search.winner == {"a": 1}


def test_a_measurement_corrects_the_model():
    """The model favours every value of `a`; once one has lost, `b` goes next."""

    def predict(name, _):
        return Measurement(300 if '"a"' in name else 200 if '"b"' in name else 100, 1, None, 1, 1)

    knobs = [Moves(name, [{name: 1}, {name: 1, "x": 1}], is_ordered=False) for name in "ba"]
    space, trials = Space(Workload(concurrency=8), knobs, predict=predict), []
    for _ in range(3):
        step = Search(space, trials, 1e9).next_step()
        trials.append(Trial(step, (Measurement(100, 1, None, 1, 1),), 1, 1))
    assert [trial.step.candidate for trial in trials] == [{}, {"a": 1}, {"b": 1}]
