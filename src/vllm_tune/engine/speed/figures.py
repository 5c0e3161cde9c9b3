"""From a simulation to the figures of the real load."""

import bisect
import itertools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vllm_tune.engine.speed.performance import Latency, Limit
from vllm_tune.engine.speed.scheduler import Request
from vllm_tune.engine.speed.simulation import Simulation
from vllm_tune.engine.speed.step import Parts

# A queue binds when it holds this share of the requests, and an API server when it is this busy.
QUEUE_SHARE, BUSY_SHARE = 0.15, 0.9
PREEMPTIONS_PER_REQUEST = 0.02
FIXED_SHARE = 0.2
SAMPLED_STEPS = 16


class Figures(NamedTuple):
    """Of one replica."""

    requests_per_s: float
    ttft_ms: Latency
    tpot_ms: Latency
    itl_ms: Latency
    limit: Limit
    running: float
    waiting: float
    preemptions_per_request: float
    step_shares: dict[str, float]


def latency(samples: Iterable[tuple[float, float]]) -> Latency:
    """From seconds, each with its weight."""
    ordered = sorted(samples)
    below = list(itertools.accumulate(weight for _, weight in ordered))
    if not below or not below[-1]:
        return Latency(0.0, 0.0, 0.0)
    mean = sum(seconds * weight for seconds, weight in ordered) / below[-1]
    p50, p99 = (ordered[bisect.bisect_left(below, q * below[-1])][0] for q in (0.5, 0.99))
    return Latency(1e3 * mean, 1e3 * p50, 1e3 * p99)


def _chunk_gaps(simulation: Simulation) -> Iterator[tuple[float, float]]:
    size, held, held_s = simulation.replica.front_end.chunk_steps, 0, 0.0
    if size == 1:
        yield from ((gap_s, steps * batch.decoders) for batch, steps, _, gap_s in simulation.runs)
        return
    for batch, steps, _, gap_s in simulation.runs:
        if held and held + steps >= size:
            yield held_s + (size - held) * gap_s, batch.decoders
            steps, held, held_s = steps - (size - held), 0, 0.0
        whole, rest = divmod(steps, size)
        if whole:
            yield size * gap_s, whole * batch.decoders
        held, held_s = held + rest, held_s + rest * gap_s


def _step_shares(simulation: Simulation) -> Parts:
    """From the steps that were running at evenly spaced moments."""
    ends = list(itertools.accumulate(run[2] for run in simulation.runs))
    moments = (ends[-1] * (index + 0.5) / SAMPLED_STEPS for index in range(SAMPLED_STEPS))
    batches = (simulation.runs[bisect.bisect_left(ends, moment)][0] for moment in moments)
    steps = map(simulation.replica.cost.parts, batches)
    shares = [[part / sum(parts) for part in parts] for parts in steps]
    return Parts(*(sum(column) / SAMPLED_STEPS for column in zip(*shares, strict=True)))


def _limit(simulation: Simulation, figures: Figures, shares: Parts) -> Limit:
    if figures.requests_per_s * simulation.replica.front_end_s >= BUSY_SHARE:
        return Limit.FRONT_END
    if figures.preemptions_per_request > PREEMPTIONS_PER_REQUEST:
        return Limit.CACHE
    hardware = {
        Limit.BANDWIDTH: shares.weight_reads + shares.cache_reads,
        Limit.COMPUTE: shares.matrix_arithmetic + shares.attention_arithmetic,
        Limit.LINKS: shares.collectives,
        Limit.OVERHEAD: shares.overhead,
    }
    busiest = max(hardware, key=hardware.__getitem__)
    if (
        figures.waiting < QUEUE_SHARE * (figures.running + figures.waiting)
        or not simulation.queued_s
    ):
        return busiest
    why = max(simulation.queued_s, key=simulation.queued_s.__getitem__)
    # A larger step would gain only by sharing out what every step pays once.
    is_efficient = shares.weight_reads + shares.overhead < FIXED_SHARE
    return busiest if why is Limit.BUDGET and is_efficient else why


def _first_token_s(simulation: Simulation, request: Request, stretch: float) -> float:
    """Waits that a crowd causes shrink with the simulated crowd. A prompt's own steps do not."""
    traffic = simulation.traffic
    ttft_s = request.first_s - request.sent_s
    served_s = request.first_s - request.ready_s - request.queued_s
    # Outside the opening burst, waiting for one other prompt is chance, and no sign of a crowd.
    is_in_burst = traffic.is_finite and request.number < traffic.users
    crowd_s = max(ttft_s - served_s * (1 if is_in_burst else 2), 0)
    return ttft_s + (stretch - 1) * crowd_s + simulation.replica.front_end.transit_s


def figures_of(simulation: Simulation, users: float = 0, requests: float = 0) -> Figures:
    """`users` and `requests` are the real load's, which the simulation may have cut short."""
    replica, traffic = simulation.replica, simulation.traffic
    scale, elapsed_s = traffic.scale, simulation.now_s - simulation.recorded_from_s
    waiting = scale.weight * sum(simulation.queued_s.values()) / elapsed_s
    # The users left out would only have queued.
    left_out = max(users - scale.weight * traffic.users, 0)
    if traffic.is_finite and requests:  # through its last round, the queue drains
        left_out *= 1 - users / requests / 2
    longer = 1 + left_out / waiting if left_out > scale.weight and waiting else 1
    stretch = scale.shortening * longer if traffic.is_finite or not traffic.gaps_s else 1
    weights, rate = _weights_and_rate(simulation, users, requests)
    # An API server's backlog builds slowly. Little's law gives the wait that it settles at.
    backlog_s = users * max(replica.front_end_s - 1 / rate, 0)
    ttfts, tpots = [], []
    for request, weight in zip(simulation.done, weights, strict=True):
        ttfts.append((_first_token_s(simulation, request, stretch) + backlog_s, weight))
        if request.steps:
            tokens = request.steps * replica.limits.stride
            tpots.append(((request.last_s - request.first_s) / tokens, weight))
    shares, gaps = _step_shares(simulation), latency(_chunk_gaps(simulation))
    sent = simulation.sent - traffic.counted.start
    figures = Figures(
        requests_per_s=min(rate, 1 / replica.front_end_s),
        ttft_ms=latency(ttfts),
        tpot_ms=latency(tpots),
        itl_ms=gaps._replace(p99=gaps.p99 and gaps.p99 + replica.device.constants.jitter_ms),
        limit=Limit.OVERHEAD,
        running=scale.weight * simulation.running_s / elapsed_s,
        waiting=waiting * longer,
        preemptions_per_request=simulation.scheduler.preemptions / sent,
        step_shares=shares._asdict(),
    )
    return figures._replace(limit=_limit(simulation, figures, shares))


def _weights_and_rate(
    simulation: Simulation, users: float, requests: float
) -> tuple[list[float], float]:
    """How many requests each simulated one counts for, and the real requests a second."""
    traffic, done = simulation.traffic, simulation.done
    cohort, transit_s = traffic.scale.cohort, simulation.replica.front_end.transit_s
    if traffic.gaps_s and not traffic.is_finite:
        return [1.0] * len(done), cohort * len(traffic.gaps_s) / sum(traffic.gaps_s)
    later = [r.last_s - r.sent_s + transit_s for r in done if r.number >= traffic.users]
    if not traffic.is_finite:  # by Little's law
        return [1.0] * len(done), cohort * traffic.users * len(later) / sum(later)
    duration_s, extra = simulation.front_end_free_s + transit_s, 0.0
    if later and not traffic.gaps_s:  # the rounds left out are like the later ones
        extra = max(requests / users * traffic.users - len(done), 0)
        duration_s += extra * sum(later) / len(later) / traffic.users
    weights = [1 + extra / len(later) if r.number >= traffic.users else 1.0 for r in done]
    return weights, cohort * (len(done) + extra) / duration_s
