"""Predictions beside measurements: this project's own H100 runs, and the shared ones."""

import gzip
import json
import sys
from statistics import median

import pytest
from support import ROOT, SHARED, needs_shared

from vllm_tune.engine.speed.constants import fitted
from vllm_tune.engine.speed.predict import predict
from vllm_tune.engine.speed.replica import replica_of
from vllm_tune.engine.speed.scheduler import Request, Scheduler

sys.path.append(str(ROOT / "benchmarks"))
from speed_points import FIGURES, load_points, own_h100_points

OWN_ROWS = json.loads((ROOT / "benchmarks/results/h100_serving.json").read_text())["points"]


def performance(point):
    return predict(point.launch, point.scenario, point.estimate)


def errors(points, figure):
    scored = (point for point in points if figure in point.measured)
    return sorted(abs(FIGURES[figure](performance(p)) / p.measured[figure] - 1) for p in scored)


@pytest.fixture(scope="module")
def shared_points():
    return list(load_points(SHARED))


@pytest.mark.parametrize("server", sorted({row["id"].split(".")[0] for row in OWN_ROWS}))
def test_each_kind_of_server_is_near_its_h100_runs(server):
    points = [point for point in own_h100_points() if point.id.startswith(f"{server}.")]
    assert median(errors(points, "tokens")) < 0.1
    assert median(errors(points, "tpot")) < 0.1
    assert median(errors(points, "ttft")) < 0.25


def test_an_overloaded_cache_preempts_as_often_as_vllm_counted():
    burst = "h100-llama8b-small-cache.500x500.c96"
    (row,) = (row for row in OWN_ROWS if row["id"] == burst)
    (point,) = (point for point in own_h100_points() if point.id == burst)
    preemptions = performance(point).preemptions_per_request * row["requests"]
    assert preemptions == pytest.approx(row["preemptions"], rel=0.2)


@needs_shared
@pytest.mark.parametrize(("kind", "most"), [("hopper", 0.06), ("gpu", 0.1), ("cpu", 0.14)])
def test_the_shipped_constants_still_fit(shared_points, kind, most):
    """A change to the step's formulas needs benchmarks/fit_speed.py to be run again."""
    points = [point for point in shared_points if point.kind == kind]
    assert median(errors(points[:: len(points) // 60], "tpot")) < most


@needs_shared
def test_batches_are_those_of_the_recorded_bursts(shared_points):
    """Each request is given to the scheduler at the step where the trace first has it."""
    traces = json.loads(gzip.decompress((SHARED / "speed/hopper/steps.json.gz").read_bytes()))
    checked = 0
    for point in shared_points:
        workload = point.scenario.workload
        if point.source != "hopper" or not workload.concurrency == workload.requests != 1:
            continue
        scheduler = Scheduler(
            replica_of(point.launch, point.scenario, point.estimate, fitted()).limits
        )
        sent = 0
        for _, decoders, _, chunks in traces[point.id]:
            for _ in [chunk for chunk in chunks if chunk[1] == 0]:
                request = Request(sent, workload.input_tokens, workload.output_tokens - 1, 0)
                scheduler.waiting.append(request)
                sent += 1
            batch, _ = scheduler.plan(0)
            assert batch.decoders == decoders, point.id
            assert sorted(r.chunk for r in scheduler.prefilling) == sorted(c[0] for c in chunks)
            scheduler.advance(1)
            checked += 1
    assert checked > 3000
