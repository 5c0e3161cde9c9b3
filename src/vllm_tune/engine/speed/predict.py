"""Predict what a config achieves under the scenario's workload."""

import math

from vllm_tune.engine.estimate import Estimate
from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.speed import traffic
from vllm_tune.engine.speed.constants import Factors, fitted, held_out_errors
from vllm_tune.engine.speed.figures import Figures, figures_of
from vllm_tune.engine.speed.performance import ErrorBand, Performance
from vllm_tune.engine.speed.replica import Replica, replica_of
from vllm_tune.engine.speed.screen import Screen
from vllm_tune.engine.speed.simulation import Simulation
from vllm_tune.settings.launch import Launch
from vllm_tune.workload import Workload

# Above this share of the closed form's capacity, only a simulation can tell if a rate is kept up.
NEAR_SATURATION = 0.8
# A rate that is not kept up has no steady state, so its figures are those after this long.
OVERLOAD_S = 60
# Assumed: how much wider the error is where nothing like the config was measured.
UNVALIDATED_WIDENING = 1.5


def predict(
    launch: Launch, scenario: Scenario, estimate: Estimate, fit: Factors | None = None
) -> Performance:
    """A workload with neither users nor a rate is one user's. Raises CannotEstimateError."""
    workload = scenario.workload
    replica = replica_of(launch, scenario, estimate, fit or fitted())
    if workload.target_qps:
        figures, replicas, sustained = _at_a_rate(replica, workload, workload.target_qps)
    else:
        figures, replicas = _with_users(replica, workload, workload.concurrency)
        sustained = None
    errors = held_out_errors(replica.device.groups[0])
    widening = UNVALIDATED_WIDENING if replica.unvalidated else 1
    overload = f"The rate is not kept up, so these are the figures after {OVERLOAD_S} s of it"
    has_no_steady_state = sustained is False and not (workload.requests or workload.concurrency)
    return Performance(
        output_tokens_per_s=figures.requests_per_s * replicas * replica.output_tokens,
        requests_per_s=figures.requests_per_s * replicas,
        ttft_ms=figures.ttft_ms,
        tpot_ms=figures.tpot_ms,
        itl_ms=figures.itl_ms,
        limit=figures.limit,
        input_tokens=replica.input_tokens,
        output_tokens=replica.output_tokens,
        objectives=workload.objectives,
        target_qps=workload.target_qps,
        sustained=sustained,
        running=figures.running * replicas,
        waiting=figures.waiting * replicas,
        preemptions_per_request=figures.preemptions_per_request,
        step_shares=figures.step_shares,
        error=ErrorBand(*(errors[name][1] * widening for name in ErrorBand._fields)),
        typical_error=errors["gain"][0] * widening,
        caveats=(*replica.unvalidated, *([overload] if has_no_steady_state else [])),
    ).judged()


def _with_users(replica: Replica, workload: Workload, users: float | None) -> tuple[Figures, float]:
    """The figures of the busiest replica, and how many such the whole load amounts to."""
    requests, spread = workload.requests, workload.length_spread or 0
    # As in `vllm bench serve`, a finite run with no limit sends everything at once.
    users = min(users or requests or 1, requests or math.inf)
    own = math.ceil(users / replica.copies)
    replicas = users / own
    if requests:
        load = traffic.finite_users(replica, own, requests / replicas, spread)
    else:
        load = traffic.steady_users(replica, own, spread)
    figures = figures_of(Simulation(replica, load).run(), own, (requests or 0) / replicas)
    return figures, replicas


def _at_a_rate(replica: Replica, workload: Workload, rate: float) -> tuple[Figures, float, bool]:
    screen, count = Screen(replica), replica.copies
    cap = workload.concurrency or math.inf
    capacity = screen.requests_per_s_at(cap)
    steady = workload._replace(requests=None)
    if NEAR_SATURATION * capacity < rate < capacity / NEAR_SATURATION:
        full, replicas = _with_users(replica, steady, min(cap, 1.25 * screen.width + count))
        capacity = full.requests_per_s * replicas
    requests = workload.requests / count if workload.requests else None
    spread = workload.length_spread or 0
    load = traffic.arrivals(replica, rate / count, cap / count, requests, spread)
    if rate >= capacity and not load.is_finite:
        lasts_s = workload.requests / rate / 2 if workload.requests else OVERLOAD_S
        backlog = screen.in_flight(capacity) + (rate - capacity) * lasts_s
        return *_with_users(replica, steady, min(cap, backlog + count)), False
    return figures_of(Simulation(replica, load).run()), count, rate < capacity
