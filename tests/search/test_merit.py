"""When one launch counts as better than another, on figures that are given and not predicted."""

import functools

import pytest
from pytest import approx
from subjects import evaluation

from vllm_tune.engine.speed.performance import Latency
from vllm_tune.hardware.processors import parse_cpu_option
from vllm_tune.search.objective import Merit, judged_loads, mean_gain


@functools.cache
def template():
    return evaluation(concurrency=1, output_tokens=11).performance


def figures(rate=10.0, ttft=100.0, tpot=10.0, **more):
    latencies = {"ttft_ms": Latency(*[ttft] * 3), "tpot_ms": Latency(*[tpot] * 3)}
    speeds = {"requests_per_s": rate, "output_tokens_per_s": 11 * rate, "typical_error": 0.1}
    return template()._replace(**latencies | speeds | more)


def merit(*performances, **load):
    found = Merit(evaluation(**load))
    objectives = found.evaluation.scenario.workload.objectives
    vars(found)["performances"] = [each._replace(objectives=objectives) for each in performances]
    return found


def with_room(room, rate):
    return merit(figures(rate, 1000 / room), concurrency=9, ttft_sla_ms=1000)


@pytest.mark.parametrize(
    ("old", "new", "is_better"),
    # Each is (room, throughput), and the model's error is a tenth.
    [
        ((1.5, 10), (1.5, 11.1), True),
        ((1.5, 10), (1.5, 10.9), False),
        ((1.5, 10), (1.7, 10), True),
        ((1.5, 10), (1.6, 10), False),
        # Room is sought up to twice the objective, and no further.
        ((2, 10), (9, 10), False),
        ((9, 10), (2, 12), True),
        # With a fifth to spare, no throughput is given up for more, beyond a run's noise.
        ((1.19, 10), (2, 5), True),
        ((1.21, 10), (2, 9.6), False),
        ((1.21, 10), (2, 9.8), True),
        ((1.5, 10), (1.47, 12), True),
        ((1.5, 10), (1.44, 12), False),
        # However small, a step across an objective decides.
        ((0.99, 10), (1, 5), True),
        ((1, 10), (0.99, 20), False),
        ((1, 10), (1.01, 10), False),
        ((0.5, 10), (0.51, 10), False),
        ((0.5, 10), (0.5, 12), True),
    ],
)
def test_room_comes_first_and_then_throughput(old, new, is_better):
    assert with_room(*new).beats(with_room(*old)) is is_better


def test_among_gains_safety_ranks_first_and_then_room_with_throughput():
    held = with_room(0.5, 10)
    ordered = [(1.0, 50), (1.1, 5), (1.3, 10), (2.0, 7), (1.25, 12)]
    assert sorted(set(ordered), key=lambda each: with_room(*each).rank(held)) == ordered


@pytest.mark.parametrize(
    ("sustained", "rate", "room"), [(True, 20, 2), (False, 5, 0.25), (False, 20, 0.97)]
)
def test_a_rate_that_is_not_kept_up_never_has_room(sustained, rate, room):
    found = merit(figures(rate, sustained=sustained), target_qps=20)
    assert (found.room, found.is_overloaded) == (approx(room), not sustained)


@pytest.mark.parametrize(
    ("new", "gain"),
    [
        ({"ttft": 60, "tpot": 4}, 2),
        ({"ttft": 108, "tpot": 5.2}, 1.25),
        ({"ttft": 112, "tpot": 1}, 1),
        ({"ttft": 300}, 0.5),
        ({"rate": 3, "sustained": False}, 1),
    ],
)
def test_at_a_given_rate_a_quicker_reply_gains_unless_its_first_token_pays(new, gain):
    old, new = (merit(figures(**{"sustained": True} | each), target_qps=10) for each in ({}, new))
    assert new.speed_gains(old) == [approx(gain)]


def test_common_loads_gain_on_the_whole_and_none_may_lose():
    old, close, worse = (
        merit(*map(figures, rates)) for rates in ((10, 20, 30), (9.8, 20, 90), (10, 19, 90))
    )
    assert (close.loses_to(old), worse.loses_to(old)) == (False, True)
    assert mean_gain([0.5, 2, 27]) == approx(3)
    assert close.effect(old) == "predicted 330 → 990 tokens/s for 512 users"
    assert old.effect(close) == "predicted 108 → 110 tokens/s for 1 user"


@pytest.mark.parametrize(
    ("load", "old", "new", "effect"),
    [
        ({"ttft_sla_ms": 50, "tpot_sla_ms": 9}, {}, {"ttft": 40}, "100 → 40 ms"),
        ({"ttft_sla_ms": 200, "tpot_sla_ms": 9}, {"tpot": 30}, {"tpot": 12}, "30 → 12 ms"),
        ({"ttft_sla_ms": 150}, {}, {"rate": 30}, "110 → 330 tokens/s"),
        ({}, {"sustained": True}, {"sustained": True, "tpot": 4}, "mean reply 200 → 140 ms"),
    ],
)
def test_a_comment_names_the_figure_that_gains(load, old, new, effect):
    old, new = (merit(figures(**each), concurrency=9, **load) for each in (old, new))
    assert new.effect(old).endswith(effect)


def test_without_a_load_one_user_carries_the_objectives_and_crowds_the_lengths():
    def loads(**subject):
        return [load[:4] for load in judged_loads(evaluation(**subject).scenario)]

    crowds = [(None, None, 32, None), (None, None, 512, None)]
    (prompt, reply, users, _), *others = loads()
    assert (prompt + reply < 256, users, others) == (True, 1, crowds)
    stated = {"input_tokens": 9, "ttft_sla_ms": 5}
    assert loads(on=parse_cpu_option("xeon6"), **stated) == [(9, None, 1, 5), (9, None, 32, None)]
