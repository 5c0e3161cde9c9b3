"""The requests that a simulation sends, and the scale at which a large load is simulated."""

import functools
import itertools
import math
import random
from typing import NamedTuple

from vllm_tune.engine.speed.replica import Replica
from vllm_tune.engine.speed.screen import Screen

# A simulation keeps about this many requests running, and shortens no reply below as many steps.
DETAIL = 96
# Beyond these, a queue is longer and a finite run lasts longer, but nothing new happens.
MOST_USERS, MOST_REQUESTS = 2 * DETAIL, 4 * DETAIL
DRAWS = 192
# Of the first sixty seeds, the one whose gaps queue most like an endless Poisson stream.
STEADY_SEED = 18
# Of the first 6,000, the one whose first 16 to 192 arrivals bunch most like a median run's.
FINITE_SEED = 1818


class Scale(NamedTuple):
    """One simulated request stands for `cohort * shortening` running ones.

    With `shortening` times fewer decoders, whose replies are as many times shorter, prompts arrive
    as often, so the steps are those of the real load. Where several prompts arrive in every step,
    they also move in cohorts.
    """

    shortening: float = 1
    cohort: float = 1

    @classmethod
    def of(cls, replica: Replica, running: float) -> "Scale":
        weight = max(min(running, replica.seats) / DETAIL, 1)
        shortening = max(min(weight, replica.decode_steps / DETAIL), 1)
        return cls(shortening, weight / shortening)

    @property
    def weight(self) -> float:
        return self.shortening * self.cohort


class Traffic(NamedTuple):
    """In simulated requests, for one replica."""

    scale: Scale
    # The requests that are counted, by their number.
    counted: range
    length_spread: float
    # The most in flight; with no rate, that many are at all times.
    users: float = math.inf
    # The time between arrivals, over and over; none if each user sends when its reply ends.
    gaps_s: tuple[float, ...] = ()
    # A steady state opens with this many requests part way through their replies.
    settled: int = 0
    # A finite run stops sending after its counted requests.
    is_finite: bool = False


@functools.cache
def draws(seed: int) -> list[float]:
    """Shares in a fixed order. Every 32 cover the range, so that a short run has the right mean."""
    generator, shares = random.Random(seed), []
    for _ in range(DRAWS // 32):
        block = [(index + generator.random()) / 32 for index in range(32)]
        shares += sorted(block, key=lambda _: generator.random())
    return shares


@functools.cache
def _exponentials(seed: int) -> list[float]:
    generator = random.Random(seed)
    quantiles = [-math.log((index + 0.5) / DRAWS) for index in range(DRAWS)]
    return sorted(quantiles, key=lambda _: generator.random())


def ages(count: int) -> list[float]:
    """How far through their replies independent users are, oldest first."""
    gaps = itertools.islice(itertools.cycle(_exponentials(STEADY_SEED)), count + 1)
    *times, end = itertools.accumulate(gaps)
    return [1 - time / end for time in times]


def _poisson_gaps(rate: float, count: int, seed: int) -> tuple[float, ...]:
    """Exponential, and scaled to the exact rate, as `vllm bench serve` scales its own."""
    gaps = _exponentials(seed)[:count]
    factor = len(gaps) / sum(gaps) / rate
    return tuple(factor * gap for gap in gaps)


def steady_users(replica: Replica, users: float, spread: float) -> Traffic:
    scale = Scale.of(replica, users)
    most = min(math.ceil(8 * replica.seats), MOST_USERS)
    simulated = min(max(round(users / scale.weight), 1), most)
    counted = min(simulated * (32 if spread else 4), DETAIL)
    decoders = Screen(replica).decoders(users * replica.copies) / replica.copies
    return Traffic(
        scale=scale,
        counted=range(simulated, simulated + counted),
        length_spread=spread,
        users=simulated,
        settled=min(round(decoders / scale.weight), simulated),
    )


def finite_users(replica: Replica, users: float, requests: float, spread: float) -> Traffic:
    steady = steady_users(replica, users, spread)
    rounds = min(requests / users, MOST_REQUESTS // steady.users, 16 if spread else 4)
    return steady._replace(counted=range(round(rounds * steady.users)), settled=0, is_finite=True)


def arrivals(
    replica: Replica, rate: float, most_users: float, requests: float | None, spread: float
) -> Traffic:
    """A finite run that is too long to simulate is a steady state."""
    running = min(Screen(replica).in_flight(rate * replica.copies) / replica.copies, most_users)
    scale = Scale.of(replica, running)
    rate /= scale.cohort
    users = most_users if most_users == math.inf else max(round(most_users / scale.weight), 1)
    if requests and (count := math.ceil(requests / scale.weight)) <= MOST_REQUESTS:
        gaps = _poisson_gaps(rate, max(count - 1, 1), FINITE_SEED)
        return Traffic(scale, range(count), spread, users, gaps, is_finite=True)
    settled = int(running / scale.weight)
    counted = range(settled * 5 // 4, settled * 5 // 4 + 2 * DETAIL)
    gaps = _poisson_gaps(rate, len(counted), STEADY_SEED)
    return Traffic(scale, counted, spread, users, gaps, settled)
