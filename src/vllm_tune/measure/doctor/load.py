"""The workload that a server was seen to carry."""

import math
from collections.abc import Mapping
from typing import Any

from vllm_tune.measure.doctor.metrics import Observation
from vllm_tune.workload import Workload

SPREADS = [tenths / 10 for tenths in range(11)]
# Among random arrivals, the most in flight is about one root of it above the upper quartile.
# A fixed number of users is a ceiling, which the quartile comes within this many roots of.
NEAR_A_CEILING = 0.4


def observed_workload(seen: Observation) -> Workload:
    """A rate if requests seem to arrive at random, and else a number of users.

    With a standing queue the rate is only what the server could manage, so users say more.
    """
    users = seen.high_in_flight
    is_capped = seen.most_in_flight - users <= NEAR_A_CEILING * math.sqrt(users * seen.engines)
    has_users = (is_capped and users > seen.engines) or seen.queued_share >= 0.5
    rate = None if has_users else seen.requests_per_s
    prompt = round(seen.input_tokens or 0)
    return Workload(
        input_tokens=prompt or None,
        output_tokens=round(seen.output_tokens or 0) or None,
        concurrency=None if rate else round(users) or None,
        target_qps=float(f"{rate:.3g}") if rate else None,
        length_spread=_spread(seen) or None,
        shared_prefix_tokens=min(round(prompt * (seen.prefix_hit_rate or 0)), max(prompt - 1, 0))
        or None,
        acceptance_rate=None if seen.acceptance_rate is None else round(seen.acceptance_rate, 2),
    )


def _spread(seen: Observation) -> float:
    """The narrowest uniform spread that best matches both histograms."""
    lengths = ((seen.input_tokens, seen.input_shares), (seen.output_tokens, seen.output_shares))

    def mismatch(spread: float) -> float:
        return sum(
            (_share_below(bound, mean, spread) - share) ** 2
            for mean, shares in lengths
            if mean
            for bound, share in shares.items()
        )

    return min(SPREADS, key=mismatch)


def _share_below(bound: float, mean: float, spread: float) -> float:
    if not spread:
        return 1 if bound >= mean else 0
    return min(max((bound - mean * (1 - spread)) / (2 * spread * mean), 0), 1)


def provenance(seen: Observation) -> dict[str, Any]:
    """What a workload file rests on, for its reader."""
    facts = {
        "servers": seen.servers,
        "seconds": round(seen.seconds or 0, 1),
        "requests": round(seen.requests),
        "requests_per_s": float(f"{seen.requests_per_s or 0:.3g}"),
        "in_flight": round(seen.in_flight),
        "prefix_hit_rate": round(seen.prefix_hit_rate or 0, 3),
        "share_of_prompts_up_to": _occupied(seen.input_shares),
        "share_of_answers_up_to": _occupied(seen.output_shares),
    }
    return {name: fact for name, fact in facts.items() if fact}


def _occupied(shares: Mapping[float, float]) -> dict[int, float]:
    first_bounds = {
        round(share, 3): round(bound) for bound, share in reversed(list(shares.items()))
    }
    return {bound: share for share, bound in sorted(first_bounds.items()) if share}
