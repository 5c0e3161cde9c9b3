"""Latency against load, from one user up to saturation."""

import math
from dataclasses import replace
from typing import NamedTuple

from vllm_tune.engine.estimate import Estimate
from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.speed.performance import Latency, Limit
from vllm_tune.engine.speed.predict import predict
from vllm_tune.engine.speed.screen import screen
from vllm_tune.settings.launch import Launch

RATE_SHARES = (0.1, 0.3, 0.5, 0.7, 0.85, 0.95)
USER_STEPS = 6
# Saturation is where this share of the most that the server can do is reached.
SATURATED_SHARE = 0.97


class LoadPoint(NamedTuple):
    """A steady state, under as many users or at such a rate."""

    concurrency: int | None
    target_qps: float | None
    output_tokens_per_s: float
    ttft_ms: Latency
    tpot_ms: Latency
    itl_ms: Latency
    limit: Limit
    meets_objectives: bool | None

    @property
    def load(self) -> float:
        return self.target_qps or self.concurrency or 0


def load_curve(launch: Launch, scenario: Scenario, estimate: Estimate) -> tuple[LoadPoint, ...]:
    """By rate if the workload states one, and otherwise by users."""
    closed_form = screen(launch, scenario, estimate)

    def point(users: int | None, rate: float | None) -> LoadPoint:
        workload = scenario.workload._replace(concurrency=users, target_qps=rate, requests=None)
        found = predict(launch, replace(scenario, workload=workload), estimate)
        return LoadPoint(users, rate, *(getattr(found, name) for name in LoadPoint._fields[2:]))

    if scenario.workload.target_qps:
        full = point(math.ceil(1.25 * closed_form.width), None)
        capacity = full.output_tokens_per_s / closed_form.replica.output_tokens
        return tuple(point(None, _round_down(share * capacity)) for share in RATE_SHARES)
    # One step beyond saturation shows the queue beginning to grow.
    most = 1.5 * closed_form.in_flight(SATURATED_SHARE * closed_form.requests_per_s) + 1
    shares = (2 ** -(USER_STEPS - 1 - step) for step in range(USER_STEPS))
    users = {1, *(max(int(_round_down(share * most)), 1) for share in shares)}
    return tuple(point(count, None) for count in sorted(users))


def _round_down(value: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 1)
    return float(f"{value // unit * unit:.2g}")
