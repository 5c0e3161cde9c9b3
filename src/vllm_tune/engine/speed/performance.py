"""What a server achieves under a workload."""

import enum
from collections.abc import Mapping
from typing import NamedTuple


class Limit(enum.Enum):
    """What holds the server back. The first four are settings, and the rest are the hardware."""

    CACHE = "kv-cache-bound"
    BATCH = "batch-width-bound"
    BUDGET = "token-budget-bound"
    FRONT_END = "front-end-bound"
    BANDWIDTH = "memory-bandwidth-bound"
    COMPUTE = "compute-bound"
    LINKS = "interconnect-bound"
    OVERHEAD = "overhead-bound"


class Latency(NamedTuple):
    mean: float
    p50: float
    p99: float


class ErrorBand(NamedTuple):
    """Nine in ten measurements outside the fit were within this share of their prediction."""

    output_tokens_per_s: float
    ttft: float
    tpot: float
    itl: float


class Performance(NamedTuple):
    """Rates and counts are of all the replicas together."""

    output_tokens_per_s: float
    requests_per_s: float
    ttft_ms: Latency
    tpot_ms: Latency
    # Between the chunks of a stream, which may hold several tokens.
    itl_ms: Latency
    limit: Limit
    # The mean lengths that it is for: as stated, or else typical ones.
    input_tokens: int
    output_tokens: int
    # The p99 limits that were asked for, by latency: ttft, tpot or itl.
    objectives: Mapping[str, float]
    # The stated rate, and whether the server keeps up with it.
    target_qps: float | None
    sustained: bool | None
    # Requests in the batch and in the queue, on average.
    running: float
    waiting: float
    preemptions_per_request: float
    # Where the engine's time goes, by the fields of `step.Parts`.
    step_shares: Mapping[str, float]
    error: ErrorBand
    # The median error of the predicted ratio between two configs on one machine.
    typical_error: float
    # What the prediction assumes, or has never been checked on.
    caveats: tuple[str, ...] = ()
    # None when there are no objectives.
    meets_objectives: bool | None = None
    predicted: bool = True

    def latency(self, name: str) -> Latency:
        return {"ttft": self.ttft_ms, "tpot": self.tpot_ms, "itl": self.itl_ms}[name]

    @property
    def reply_ms(self) -> float:
        """The mean time from a request to its last token."""
        return self.ttft_ms.mean + (self.output_tokens - 1) * self.tpot_ms.mean

    @property
    def missed(self) -> tuple[str, ...]:
        return tuple(name for name, ms in self.objectives.items() if self.latency(name).p99 > ms)

    @property
    def headroom(self) -> float | None:
        """The tightest objective over its p99: below 1, it is missed."""
        ratios = (ms / max(self.latency(name).p99, 1e-3) for name, ms in self.objectives.items())
        return min(ratios, default=None)

    def judged(self) -> "Performance":
        """A rate that is not kept up is a miss, but keeping up alone gives no verdict."""
        verdict = not self.missed if self.objectives else None
        return self._replace(meets_objectives=False if self.sustained is False else verdict)
