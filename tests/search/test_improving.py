"""How the search turns knobs, on landscapes that are drawn here. The model's error is a tenth."""

import pytest
from subjects import evaluation

from vllm_tune.engine.speed.performance import Latency
from vllm_tune.search import improve
from vllm_tune.search.candidate import Candidate
from vllm_tune.search.knobs import Knob
from vllm_tune.search.objective import Merit
from vllm_tune.settings.launch import Change

# Two flags that bear on nothing stand for the knobs.
X, Y = "seed", "port"


def knob(flag, most, is_lossy=False, **kind):
    def changes(found):
        values = range(found.launch.number(flag) + 1, most + 1)
        return [Change.of({flag: value}, is_lossy=is_lossy) for value in values]

    return Knob(flag, "runtime", changes, **kind)


@pytest.fixture
def search(monkeypatch):
    """`rates` gives the throughput under each load at (x, y), and `room` the objective's room."""
    template = evaluation(concurrency=1).performance._replace(typical_error=0.1)

    def run(knobs, rates, room=lambda x, y: 9, allow_lossy=False, users=9, enough=None):
        class Drawn(Merit):
            rough_gains = Merit.speed_gains

            @property
            def performances(self):
                at = [self.evaluation.launch.number(flag) for flag in (X, Y)]
                first = {"ttft_ms": Latency(*[1 / room(*at)] * 3), "objectives": {"ttft": 1}}
                return [template._replace(requests_per_s=rate, **first) for rate in rates(*at)]

        monkeypatch.setattr(improve, "Merit", Drawn)
        start = Candidate(evaluation(concurrency=users, ttft_sla_ms=1))
        improver = improve.Improver(start, allow_lossy)
        launch = improver.explained(improver.improve(knobs, enough)).evaluation.launch
        return launch.number(X), launch.number(Y)

    return run


@pytest.mark.parametrize(
    ("rates", "kind", "chosen"),
    [
        ([100, 105, 109], {}, 0),
        ([100, 105, 111], {}, 2),
        ([100, 120, 150, 130], {}, 2),
        # Of two that are within a run's noise, the nearer.
        ([100, 150, 154], {}, 1),
        ([100, 150, 156], {}, 2),
        # A loss rules out what lies beyond it, unless the values have no order.
        ([100, 98, 200], {}, 2),
        ([100, 95, 200], {}, 0),
        ([100, 150, 130, 200], {}, 1),
        ([100, 95, 200], {"is_unordered": True}, 2),
        ([100, 120, 90, 115, 130, 300, 125], {"is_unordered": True}, 5),
        ([100, 150, 149, 149], {"takes_a_spare": True}, 2),
        ([100, 150, 140], {"takes_a_spare": True}, 1),
        ([100, 200], {"is_protective": True}, 0),
    ],
)
def test_one_knob_for_throughput(search, rates, kind, chosen):
    assert search([knob(X, len(rates) - 1, **kind)], lambda x, _: [rates[x]])[0] == chosen


@pytest.mark.parametrize(
    ("rooms", "rates", "kind", "chosen"),
    [
        ([0.5, 0.8, 1.1, 1.0], [100, 90, 80, 70], {}, 2),
        ([0.5, 0.4, 2.0], [100, 100, 100], {}, 0),
        ([0.5, 0.49, 2.0], [100, 100, 100], {}, 2),
        ([0.5, 1.3, 2.0], [100, 90, 50], {}, 1),
        ([1.3, 1.3, 2.0], [100, 100, 100], {}, 2),
        ([0.5, 1.1, 1.3, 2.0], [100, 90, 80, 79], {"is_protective": True}, 2),
        ([1.3, 2.0], [100, 100], {"is_protective": True}, 0),
    ],
)
def test_one_knob_for_room(search, rooms, rates, kind, chosen):
    knobs = [knob(X, len(rates) - 1, evens_steps=True, **kind)]
    assert search(knobs, lambda x, _: [rates[x]], lambda x, _: rooms[x])[0] == chosen


@pytest.mark.parametrize(
    ("rates", "chosen"),
    [
        # The first knob gains only once the second is turned.
        ({(0, 0): 100, (1, 0): 100, (0, 1): 120, (1, 1): 200}, (1, 1)),
        # The second makes the first needless.
        ({(0, 0): 100, (1, 0): 120, (0, 1): 200, (1, 1): 202}, (0, 1)),
        ({(0, 0): 100, (1, 0): 120, (0, 1): 200, (1, 1): 210}, (1, 1)),
    ],
)
def test_two_knobs(search, rates, chosen):
    assert search([knob(X, 1), knob(Y, 1)], lambda *at: [rates[at]]) == chosen


@pytest.mark.parametrize("allow_lossy", [False, True])
def test_a_lossy_gain_needs_leave(search, allow_lossy):
    knobs = [knob(X, 1, is_lossy=True)]
    assert search(knobs, lambda x, _: [1 + x], allow_lossy=allow_lossy)[0] == int(allow_lossy)


@pytest.mark.parametrize(("alone", "chosen"), [(98, 1), (95, 0)])
def test_with_no_stated_load_a_gain_for_crowds_may_not_cost_one_user(search, alone, chosen):
    rates = [[100, 100, 100], [alone, 200, 300]]
    assert search([knob(X, 1)], lambda x, _: rates[x], users=None)[0] == chosen


def test_values_that_cost_a_common_load_do_not_crowd_out_one_that_does_not(search):
    rates = [[100, 100, 100], *[[50, 900, 900]] * 4, [100, 200, 200]]
    knobs = [knob(X, 5, is_unordered=True)]
    assert search(knobs, lambda x, _: rates[x], users=None)[0] == 5


@pytest.mark.parametrize(("enough", "chosen"), [(None, (1, 1)), (1, (1, 0)), (1.2, (1, 1))])
def test_sizing_stops_turning_knobs_once_there_is_enough_room(search, enough, chosen):
    knobs = [knob(flag, 1, evens_steps=True) for flag in (X, Y)]
    found = search(knobs, lambda *_: [100], lambda x, y: 0.5 + 0.6 * x + 0.5 * y, enough=enough)
    assert found == chosen
