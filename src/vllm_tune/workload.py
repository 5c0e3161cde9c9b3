"""The traffic that a server is planned for."""

import math
from typing import NamedTuple

# Stand in for a length that the user left out while giving the rest of a workload.
TYPICAL_INPUT_TOKENS = 1024
TYPICAL_OUTPUT_TOKENS = 256
# A comfortable reading speed; turns a request rate into requests in flight.
TYPICAL_TPOT_MS = 50.0
# Stored records name these even when they are unset.
ALWAYS_RECORDED = 6


class Workload(NamedTuple):
    input_tokens: int | None = None
    output_tokens: int | None = None
    concurrency: int | None = None
    ttft_sla_ms: float | None = None
    tpot_sla_ms: float | None = None
    target_qps: float | None = None
    itl_sla_ms: float | None = None
    # Lengths are uniform within this share of their mean, on either side.
    length_spread: float | None = None
    shared_prefix_tokens: int | None = None
    # A finite run: its users start together, and its drain counts.
    requests: int | None = None
    # The share of a draft's tokens that the model accepts, as vLLM's metrics count it.
    acceptance_rate: float | None = None

    def __bool__(self) -> bool:
        return any(value is not None for value in self)

    @property
    def objectives(self) -> dict[str, float]:
        """The p99 limits that were stated, by latency: ttft, tpot or itl."""
        limits = {"ttft": self.ttft_sla_ms, "tpot": self.tpot_sla_ms, "itl": self.itl_sla_ms}
        return {name: limit for name, limit in limits.items() if limit}

    @property
    def request_tokens(self) -> int:
        """The length of a whole request, as far as it was stated."""
        return (self.input_tokens or 0) + (self.output_tokens or 0)

    @property
    def longest_request(self) -> int:
        return math.ceil(self.request_tokens * (1 + (self.length_spread or 0)))

    @property
    def has_load(self) -> bool:
        """Whether it says how much traffic there is, and not only what kind."""
        return bool(self.concurrency or self.target_qps or self.requests)

    @property
    def in_flight(self) -> int | None:
        """Requests in the server at once: as stated, or from the rate by Little's law."""
        if self.concurrency or not self.target_qps:
            return self.concurrency
        tokens = self.output_tokens or TYPICAL_OUTPUT_TOKENS
        latency_ms = (self.ttft_sla_ms or 0) + tokens * (self.tpot_sla_ms or TYPICAL_TPOT_MS)
        return math.ceil(self.target_qps * latency_ms / 1000)

    def divided_by(self, servers: int) -> "Workload":
        """The share of each of several servers behind a balancer."""
        return self._replace(
            concurrency=self.concurrency and math.ceil(self.concurrency / servers),
            target_qps=self.target_qps and self.target_qps / servers,
            requests=self.requests and math.ceil(self.requests / servers),
        )

    def record(self) -> dict[str, float | None]:
        """For stored files. An unset later field is left out, so older records still match."""
        return {
            name: value
            for index, (name, value) in enumerate(self._asdict().items())
            if index < ALWAYS_RECORDED or value is not None
        }

    def options(self) -> list[str]:
        """The command-line options that state this workload."""
        stated = {name: value for name, value in self._asdict().items() if value is not None}
        return [f"--{name.replace('_', '-')} {value:.10g}" for name, value in stated.items()]
