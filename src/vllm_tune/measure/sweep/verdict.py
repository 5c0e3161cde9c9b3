"""Whether a challenger's gain over the input is more than noise."""

import math
from collections.abc import Sequence
from statistics import fmean, variance
from typing import NamedTuple

from vllm_tune.measure.sweep.trial import Candidate, Trial

# Below this, a gain is not worth a changed file.
LEAST_GAIN = 0.03
# Student's t at a one-sided 1%, after each round of confirmation (2, 4, 6, 8 degrees of
# freedom). Four looks at 1% keep false claims under 5%.
CRITICAL_T = (6.965, 3.747, 3.143, 2.896)


class Verdict(NamedTuple):
    is_proven: bool
    # Whether more rounds could still change the answer.
    is_open: bool
    rounds: int = 0
    input_score: float = 0.0
    challenger_score: float = 0.0
    # The gain that chance could explain.
    noise: float = 0.0


def judge(challenger: Candidate, screened: Sequence[Trial], confirmed: Sequence[Trial]) -> Verdict:
    """The gain comes from fresh runs alone, since screening picked its luckiest result.

    Each server start counts as one observation, because starts differ more than loads do.
    """
    if any(trial.failure and trial.step.candidate == challenger for trial in confirmed):
        return Verdict(is_proven=False, is_open=False)
    sides: tuple[Candidate, ...] = ({}, challenger)
    fresh = [
        [t.score for t in confirmed if t.step.candidate == side and not t.failure] for side in sides
    ]
    rounds = min(*map(len, fresh), len(CRITICAL_T))
    has_rounds_left = len(confirmed) < 2 * len(CRITICAL_T)
    if not rounds:
        return Verdict(is_proven=False, is_open=has_rounds_left)
    first = [[t.score for t in screened if t.step.candidate == side][-1] for side in sides]
    pooled = fmean(
        variance([once, *again[:rounds]]) for once, again in zip(first, fresh, strict=True)
    )
    noise = CRITICAL_T[rounds - 1] * math.sqrt(2 * pooled / rounds)
    before, after = (fmean(scores[:rounds]) for scores in fresh)
    is_ahead = after > before * (1 + LEAST_GAIN)
    is_proven = is_ahead and after - before > noise
    is_open = is_ahead and not is_proven and has_rounds_left
    return Verdict(is_proven, is_open, rounds, before, after, noise)
