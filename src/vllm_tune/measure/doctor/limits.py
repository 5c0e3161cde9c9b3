"""Which of the scheduler's limits the evidence shows to be reached."""

import enum
import math
from typing import NamedTuple

from vllm_tune.engine.defaults import LARGEST_BUDGET
from vllm_tune.engine.speed.figures import PREEMPTIONS_PER_REQUEST, QUEUE_SHARE
from vllm_tune.measure.doctor.metrics import FULL, NEAR_THE_MOST, Observation
from vllm_tune.workload import Workload

# vLLM reads its gauges just after requests have left, so a full cache seldom looks full.
OFTEN = 0.25
# When prompts are what fills the steps, one is under way for at least this share of the time.
MOST = 0.8
# Even an idle API server takes much of a very short request's time.
FRONT_END_SHARE, NOTICEABLE_S = 0.3, 0.05
# A wait this long is evidence even from one request.
UNMISTAKABLE_S = 5
FEWEST_REQUESTS, FEWEST_STEPS = 3, 10
# A prompt that takes this many steps' time is being cut into chunks.
CHUNKS_PER_PROMPT = 2.5
# With this many tokens a step for each running request, the steps are all prompts.
PROMPT_HEAVY = 256
# Full steps are all as long, so the usual gap between tokens is at least this share of the mean.
EVEN_GAPS = 0.7
# A budget that holds this many prompts, and vLLM's smallest default, keeps a device busy.
AMPLE_PROMPTS, AMPLE_BUDGET = 4, 2048


class Limit(enum.Enum):
    IDLE = "idle"
    UNKNOWN = "too-little-evidence"
    CACHE = "kv-cache-bound"
    BATCH = "batch-width-bound"
    BUDGET = "token-budget-bound"
    FRONT_END = "front-end-bound"
    HARDWARE = "hardware-saturated"
    NONE = "healthy"


class Settings(NamedTuple):
    """What a config or a log says of the scheduler; metrics do not."""

    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None


def binding_limit(seen: Observation, settings: Settings, objectives: Workload) -> Limit:
    """On the evidence alone. `advice.examine` also asks which change would help most."""
    return limits_reached(seen, settings, objectives)[0]


def limits_reached(seen: Observation, settings: Settings, objectives: Workload) -> list[Limit]:
    """Never empty. Of several, the one that holds the others back comes first."""
    if not (seen.tokens or seen.most_running or seen.waiting):
        return [Limit.IDLE]
    is_queued = _is_queued(seen)
    tests = {
        Limit.CACHE: _is_preempting(seen) or (is_queued and seen.full_cache_share >= OFTEN),
        Limit.FRONT_END: (seen.front_end_cpu or 0) >= FULL or _waits_for_front_end(seen),
    }
    reached = [limit for limit, is_reached in tests.items() if is_reached]
    if is_queued and not reached:
        return _why_queued(seen, settings)
    if is_queued and _fills_batch(seen, settings.max_num_seqs or math.inf):
        reached.append(Limit.BATCH)
    return reached or [_without_a_queue(seen, objectives)]


def _is_queued(seen: Observation) -> bool:
    is_standing = seen.queued_share >= 0.5 and seen.waiting >= QUEUE_SHARE * (
        seen.running + seen.waiting
    )
    # One scrape's counters are of the server's whole life, not of its present load.
    if seen.samples == 1 or seen.requests < FEWEST_REQUESTS:
        return is_standing
    # Requests that still wait are in no histogram yet.
    return is_standing or _have_waited(seen)


def _have_waited(seen: Observation) -> bool:
    return (seen.queue_s or 0) >= QUEUE_SHARE * (seen.latency_s or math.inf)


def _waits_for_front_end(seen: Observation) -> bool:
    """This shows where CPU time cannot: under a quota, or with several API servers."""
    waited_s = seen.front_end_s or 0
    is_long = waited_s >= max(FRONT_END_SHARE * (seen.latency_s or 0), NOTICEABLE_S)
    return is_long and (seen.requests >= FEWEST_REQUESTS or waited_s >= UNMISTAKABLE_S)


def _is_preempting(seen: Observation) -> bool:
    is_often = seen.preemptions > PREEMPTIONS_PER_REQUEST * max(seen.requests, 1)
    return is_often and (seen.samples > 1 or seen.full_cache_share > 0)


def _without_a_queue(seen: Observation, objectives: Workload) -> Limit:
    # Only a request that has ended shows where its time went.
    has_stepped = seen.requests > 0 and seen.steps >= FEWEST_STEPS * seen.engines
    has_worked = seen.requests >= FEWEST_REQUESTS or has_stepped
    is_in_doubt = _have_waited(seen) if seen.samples > 1 else not seen.most_running
    if not has_worked or is_in_doubt:
        return Limit.UNKNOWN
    means = {"ttft": seen.ttft_s, "tpot": seen.tpot_s, "itl": seen.token_gap_s}
    is_late = any(1e3 * (means[name] or 0) > ms for name, ms in objectives.objectives.items())
    return Limit.HARDWARE if is_late else Limit.NONE


def _why_queued(seen: Observation, settings: Settings) -> list[Limit]:
    """Requests wait though the cache has room, so the batch or the step is full."""
    seqs, budget = settings
    fills_steps = (seen.step_tokens or 0) >= FULL * budget if budget else _seems_chunked(seen)
    if seqs:
        fills_batch = _fills_batch(seen, seqs)
        # A burst of prompts fills steps for a moment, which their mean does not show.
        is_burst = seen.queued_share < 0.5 or not seen.steps or _seems_chunked(seen)
        fills_steps = (fills_steps and bool(budget)) or (is_burst and not fills_batch)
    else:
        is_level = (
            seen.at_most_share >= 0.5 or (seen.step_requests or 0) >= FULL * seen.most_running
        )
        fills_batch = is_level and seen.most_running > 0 and not fills_steps
    reached = [_budget_or_hardware(seen, budget)] if fills_steps else []
    return [*reached, Limit.BATCH] if fills_batch else reached or [Limit.UNKNOWN]


def _fills_batch(seen: Observation, seqs: float) -> bool:
    return seen.most_running >= NEAR_THE_MOST * seqs or (seen.step_requests or 0) >= FULL * seqs


def _seems_chunked(seen: Observation) -> bool:
    """Whether every step is full, when nothing states the budget.

    vLLM counts a prompt's tokens in the step that ends it, so no histogram shows a step's size.
    """
    if (seen.step_tokens or 0) >= PROMPT_HEAVY * max(seen.running, 1):
        return True
    if not (seen.prefill_s and seen.latency_s and seen.token_gap_s and seen.step_tokens):
        return False
    seated_s = max(seen.latency_s - (seen.queue_s or 0), 1e-9)
    decode_s = max(seated_s - seen.prefill_s, 1e-9)
    # By Little's law, the prompts that are under way at any moment.
    prefilling = seen.prefill_s * max((seen.step_requests or 0) / decode_s, seen.running / seated_s)
    is_even = (seen.usual_gap_s or math.inf) >= EVEN_GAPS * seen.token_gap_s
    is_chunked = seen.prefill_s >= CHUNKS_PER_PROMPT * seen.token_gap_s
    is_round = abs(seen.step_tokens / apparent_budget(seen) - 1) <= 1 - NEAR_THE_MOST
    return prefilling >= MOST and is_even and (is_chunked or is_round or seen.at_most_share < 0.5)


def apparent_budget(seen: Observation) -> int:
    """The power of two nearest to a step's tokens."""
    return 1 << round(math.log2(max(seen.step_tokens or AMPLE_BUDGET, 1)))


def _budget_or_hardware(seen: Observation, budget: int | None) -> Limit:
    """Steps this large already keep the device busy, so a larger one would only take longer."""
    ample = max(AMPLE_BUDGET, AMPLE_PROMPTS * (seen.input_tokens or LARGEST_BUDGET))
    is_ample = (budget or apparent_budget(seen)) >= min(ample, LARGEST_BUDGET)
    return Limit.HARDWARE if is_ample else Limit.BUDGET
