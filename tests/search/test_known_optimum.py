"""The search and the sizing, on a server so simple that the right answer can be counted.

A step takes 10 ms and a request 50 steps, so each seat in the batch serves two a second.
"""

import pytest
from pytest import approx
from subjects import CLOCKWORK, evaluation
from support import llama

from vllm_tune.engine.speed import constants
from vllm_tune.hardware.processors import parse_cpu_option
from vllm_tune.search.knobs import Freedom
from vllm_tune.search.sizing import smallest
from vllm_tune.search.tune import tune
from vllm_tune.settings.launch import Origin, Setting
from vllm_tune.settings.ranks import Layout

REQUEST = {"input_tokens": 100, "output_tokens": 50}
SMALL = llama(4, 2048, 8192)
SCHEDULER_ONLY = Freedom(layout=False)


@pytest.fixture(autouse=True)
def world(monkeypatch):
    """The constants, to change. The model's error is a tenth."""
    errors = {name: [0.1, 0.2] for name in constants.held_out_errors("gpu")}
    values = dict(CLOCKWORK)
    factors = {"gpu": values, "cpu": values, "hopper": {}, "granite_rapids": {}}
    file = {"factors": factors, "errors": {"gpu": errors, "cpu": errors}}
    monkeypatch.setattr(constants, "_file", lambda: file)
    return values


def source(words, on="h100", model=SMALL, **load):
    return evaluation(f"--no-async-scheduling {words}", on, model, **REQUEST | load)


def changes(words, freedom=SCHEDULER_ONLY, **subject):
    decisions = tune(source(words, **subject), freedom).evaluation.launch.decisions
    return {key: setting.value for key, setting in decisions.items()}


@pytest.mark.parametrize(("users", "width"), [(43, None), (46, 64), (64, 128), (300, 512)])
def test_a_batch_is_widened_for_a_gain_above_the_error_and_past_the_load(users, width):
    assert changes("--max-num-seqs 40", concurrency=users).get("max-num-seqs") == width


@pytest.mark.parametrize(("request_ms", "servers"), [(4, None), (9, 4), (18, 8), (70, 8)])
def test_api_servers_are_twice_what_the_load_needs_while_there_are_cores(
    world, request_ms, servers
):
    """A hundred users ask for 200 requests a second, of two replicas with an API server each."""
    world["request_ms"] = 2 * request_ms
    found = changes("-dp 2", on="h100:2", concurrency=100)
    assert found.get("api-server-count") == (servers and min(2 * servers, 8))


@pytest.mark.parametrize(("ttft_ms", "budget"), [(700, None), (400, 256), (200, 512), (45, 2048)])
def test_the_budget_grows_until_the_first_token_has_twice_the_room(ttft_ms, budget):
    """Prompts of 4,096 tokens take 32 steps at the source's budget."""
    load = {"concurrency": 1, "input_tokens": 4096, "output_tokens": 4000, "ttft_sla_ms": ttft_ms}
    found = changes("--max-num-batched-tokens 128", **load)
    assert found.get("max-num-batched-tokens") == budget


@pytest.mark.parametrize(("tpot_ms", "width"), [(140, None), (90, 64), (72, 48), (32, 16)])
def test_a_batch_is_narrowed_only_until_its_objective_has_a_fifth_to_spare(world, tpot_ms, width):
    """Each request adds a millisecond to the step."""
    world["sequence_us"] = 1000
    held = Setting("max-num-batched-tokens", 8192, origin=Origin.USER)
    start = source("", concurrency=100, tpot_sla_ms=tpot_ms).changed([held])
    assert tune(start, SCHEDULER_ONLY).evaluation.launch.flags.get("max-num-seqs") == width


def test_a_change_is_explained_by_its_own_gain():
    tuned = tune(source("--max-num-seqs 10", concurrency=30), SCHEDULER_ONLY).evaluation
    # With seats to spare, a request misses a step and so takes 51.
    assert tuned.launch.find("max-num-seqs").reason == "predicted 1,000 → 2,941 tokens/s"


def test_replicas_are_taken_where_a_wider_batch_is_closed():
    found = changes("--max-num-seqs 10", Freedom(scheduler=False), on="h100:8", concurrency=500)
    assert found == {"data-parallel-size": 8}


@pytest.mark.parametrize(
    ("load", "gpus", "servers"),
    [
        ({"concurrency": 10}, 1, 1),
        ({"concurrency": 30}, 3, 1),
        ({"concurrency": 100, "ttft_sla_ms": 50}, 10, 2),
        ({"concurrency": 110, "ttft_sla_ms": 50}, 11, 11),
        # Two users may share a seat if the first token can wait for a whole reply.
        ({"concurrency": 120, "ttft_sla_ms": 530}, 6, 1),
        ({"target_qps": 130.0, "ttft_sla_ms": 60_000}, 7, 1),
    ],
)
def test_the_smallest_deployment_has_a_seat_for_each_and_no_more(load, gpus, servers):
    found = smallest(source("--max-num-seqs 10", "h100:8", **load), Freedom(scheduler=False))
    assert (found.units, found.servers) == (gpus, servers)


def test_many_replicas_are_within_a_twentieth_of_the_fewest():
    load = source("--max-num-seqs 10", "h100:8", concurrency=2990, ttft_sla_ms=50)
    assert 299 <= smallest(load, Freedom(scheduler=False)).units <= 299 * 1.05**2


def test_a_replica_is_as_wide_as_its_weights_need_and_the_batch_is_widened_to_spare_gpus():
    found = smallest(
        source("--max-num-seqs 10", "h200:8", llama(120, 8192, 28672, 64), concurrency=30),
        Freedom(),
    )
    assert (found.units, Layout.of(found.server.evaluation.launch)) == (2, (2, 1, 1))


@pytest.mark.parametrize("objective", ["tpot_sla_ms", "ttft_sla_ms"])
def test_what_misses_when_idle_is_ruled_out_by_how_much(objective):
    found = smallest(source("", "h100:8", concurrency=1, **{objective: 4}), Freedom())
    assert ("even when idle" in found.reason, found.miss) == (True, approx(2.5))


def test_a_wider_replica_is_taken_where_only_it_is_quick_enough(world):
    """A step reads 15 GB: 4.5 ms on one H100, and a quarter of that on four."""
    world |= {"step_us": 0, "bandwidth_share": 1}
    found = smallest(source("", "h100:8", llama(), concurrency=1, tpot_sla_ms=1.5), Freedom())
    assert (found.units, Layout.of(found.server.evaluation.launch)) == (4, (4, 1, 1))


@pytest.mark.parametrize(("users", "gpus"), [(19, 1), (57, 3), (100, 5)])
def test_replicas_share_users_until_each_step_is_short_enough(world, users, gpus):
    """Each request adds a millisecond to the step, so twenty meet the objective."""
    world["sequence_us"] = 1000
    load = {"concurrency": users, "tpot_sla_ms": 30.5, "ttft_sla_ms": 200}
    assert smallest(source("", "h100:8", **load), Freedom()).units == gpus


def test_the_layout_that_is_quickest_when_idle_is_tried_though_others_serve_more(world):
    """A step reads 15 GB: 4.5 ms on one H100. Only one replica on all eight takes under 1 ms."""
    world |= {"step_us": 0, "bandwidth_share": 1}
    load = {"on": "h100:8", "model": llama(), "concurrency": 4000, "tpot_sla_ms": 1}
    found = changes("--max-num-seqs 8", Freedom(scheduler=False), **load)
    assert found == {"tensor-parallel-size": 8}


@pytest.mark.parametrize(("layout", "servers"), [(True, 1), (False, 12)])
def test_a_cpu_server_is_filled_with_replicas_before_another_is_bought(world, layout, servers):
    """Six nodes of 32 cores take two replicas each."""
    world |= dict.fromkeys(("core_gb_s", "node_gb_s", "float32_share"), 1e9)
    load = source("--max-num-seqs 10", parse_cpu_option("xeon6"), concurrency=120, ttft_sla_ms=50)
    found = smallest(load, Freedom(layout=layout, scheduler=False))
    assert (found.units, found.servers) == (servers, servers)


def test_replicas_are_spread_evenly_over_servers_of_the_named_size():
    load = source("--max-num-seqs 10 -tp 2", "h100:4", concurrency=90, ttft_sla_ms=50)
    found = smallest(load, Freedom(scheduler=False))
    each = found.server.evaluation
    assert (found.servers, Layout.of(each.launch)) == (3, (1, 1, 3))
    assert each.scenario.workload.concurrency == 30


def test_what_no_number_of_replicas_serves_or_no_server_holds_is_ruled_out():
    slow = smallest(source("--stream-interval 9", concurrency=4, itl_sla_ms=50), Freedom())
    large = smallest(source("", "l4:2", llama(120, 8192, 28672, 64), concurrency=1), Freedom())
    assert ("all but idle" in slow.reason, "for weights" in large.reason) == (True, True)


def test_a_batch_that_the_user_set_is_filled_to_its_last_seat():
    held = Setting("max-num-seqs", 10, origin=Origin.USER)
    load = source("", "h100:8", concurrency=80, ttft_sla_ms=50).changed([held])
    assert smallest(load, Freedom()).units == 8
