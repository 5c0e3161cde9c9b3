"""The requests that a simulation sends, and the scale at which a large load is simulated."""

import functools
import math
import random
from typing import NamedTuple

from vllm_tune.engine.speed.replica import Replica

# A simulation keeps about this many requests running, and shortens no reply below as many steps.
DETAIL = 96
# Beyond these, a queue is longer and a finite run lasts longer, but nothing new happens.
MOST_USERS, MOST_REQUESTS = 2 * DETAIL, 7 * DETAIL
DRAWS = 256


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
    # The most in flight; with no rate, that many are at all times.
    users: float = math.inf
    requests_per_s: float | None = None
    length_spread: float = 0
    # A finite run stops sending. In a steady one, the first replies end evenly apart.
    is_finite: bool = False


@functools.cache
def draws(seed: int) -> list[float]:
    """Evenly spaced shares in a fixed, shuffled order, so that a short run has the right mean."""
    generator, shares = random.Random(seed), []
    for _ in range(DRAWS // 32):
        block = [(index + generator.random()) / 32 for index in range(32)]
        shares += sorted(block, key=lambda _: generator.random())
    return shares


@functools.cache
def poisson_gaps() -> list[float]:
    """Exponential, with a mean of 1, and free to bunch up over many requests."""
    generator = random.Random(0)
    gaps = [-math.log((index + 0.5) / DRAWS) for index in range(DRAWS)]
    return sorted(gaps, key=lambda _: generator.random())


def steady_users(replica: Replica, users: float, spread: float) -> Traffic:
    scale = Scale.of(replica, users)
    simulated = min(max(round(users / scale.weight), 1), MOST_USERS)
    counted = max(min(simulated * (32 if spread else 3), DETAIL), simulated)
    return Traffic(scale, range(simulated, simulated + counted), simulated, None, spread)


def finite_users(replica: Replica, users: float, requests: float, spread: float) -> Traffic:
    steady = steady_users(replica, users, spread)
    rounds = min(requests / users, MOST_REQUESTS // steady.users, 32 if spread else 4)
    return steady._replace(counted=range(round(rounds * steady.users)), is_finite=True)


def steady_arrivals(replica: Replica, rate: float, running: float, spread: float) -> Traffic:
    scale = Scale.of(replica, running)
    warm_up = math.ceil(1.5 * running / scale.weight)
    counted = range(warm_up, warm_up + DRAWS)
    return Traffic(scale, counted, math.inf, rate / scale.cohort, spread)
