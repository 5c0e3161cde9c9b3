"""Name the one limit that binds a running server."""

import enum
from typing import NamedTuple

from vllm_tune.engine.defaults import LARGEST_BUDGET
from vllm_tune.measure.doctor.metrics import Observation
from vllm_tune.workload import Workload

FULL = 0.9
# A queue binds when it is there most of the time, or takes this share of the latency.
QUEUE_SHARE = 0.2
PREEMPTIONS_PER_REQUEST = 0.02
# A prompt that needs this many steps is held back by the token budget.
CHUNKS_PER_PROMPT = 2.5
# With this many tokens a step for each running request, the steps are all prompts.
PROMPT_HEAVY = 256
FEWEST_REQUESTS = 3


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
    if not (seen.tokens or seen.most_running or seen.waiting):
        return Limit.IDLE
    is_queued = seen.queued_share >= 0.5 and _queue_costs_time(seen)
    has_no_room = seen.cache_usage * (1 + 1 / max(seen.running, 1)) > 1 or seen.cache_usage >= FULL
    is_preempting = seen.preemptions > PREEMPTIONS_PER_REQUEST * max(seen.requests, 1)
    if (is_queued and has_no_room) or (is_preempting and (seen.samples > 1 or has_no_room)):
        return Limit.CACHE
    if (seen.front_end_cpu or 0) >= FULL:
        return Limit.FRONT_END
    if is_queued:
        return _why_queued(seen, settings)
    if seen.requests < FEWEST_REQUESTS or (seen.samples == 1 and not seen.most_running):
        return Limit.UNKNOWN
    latencies = ((seen.ttft_s, objectives.ttft_sla_ms), (seen.token_gap_s, objectives.tpot_sla_ms))
    is_late = any(mean and limit and mean * 1000 > limit for mean, limit in latencies)
    return Limit.HARDWARE if is_late else Limit.NONE


def _queue_costs_time(seen: Observation) -> bool:
    if seen.queue_s is not None and seen.latency_s and seen.queue_s >= QUEUE_SHARE * seen.latency_s:
        return True
    return seen.waiting >= QUEUE_SHARE * (seen.running + seen.waiting)


def _why_queued(seen: Observation, settings: Settings) -> Limit:
    """Requests wait though the cache has room, so either the batch or the step is full."""
    seqs, budget = settings
    if seqs and seen.running >= FULL * seqs:
        return Limit.BATCH
    if not seqs:
        prefill_steps = (seen.prefill_s or 0) / (seen.token_gap_s or 1)
        prefilling = (
            seen.running
            * (seen.prefill_s or 0)
            / max((seen.latency_s or 1) - (seen.queue_s or 0), 1e-9)
        )
        is_always_chunking = prefill_steps >= CHUNKS_PER_PROMPT and prefilling >= FULL
        is_all_prompts = (seen.step_tokens or 0) >= min(
            PROMPT_HEAVY * seen.running, FULL * (budget or 1e9)
        )
        if not (is_always_chunking or is_all_prompts) and seen.running >= FULL * seen.most_running:
            return Limit.BATCH
    # Steps this large already keep the device busy, so a larger one would only take longer.
    is_large = (budget or seen.step_tokens or 0) >= FULL * LARGEST_BUDGET
    holds_prompts = (budget or 0) >= max(2048, 4 * (seen.input_tokens or LARGEST_BUDGET))
    return Limit.HARDWARE if is_large or holds_prompts else Limit.BUDGET
