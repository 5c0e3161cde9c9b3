"""The traffic that a server is planned for."""

import math
from typing import NamedTuple

# Stand in for a length that the user left out while giving the rest of a workload.
TYPICAL_INPUT_TOKENS = 1024
TYPICAL_OUTPUT_TOKENS = 256
# A comfortable reading speed; turns a request rate into requests in flight.
TYPICAL_TPOT_MS = 50.0


class Workload(NamedTuple):
    input_tokens: int | None = None
    output_tokens: int | None = None
    concurrency: int | None = None
    ttft_sla_ms: float | None = None
    tpot_sla_ms: float | None = None
    target_qps: float | None = None

    def __bool__(self) -> bool:
        return any(value is not None for value in self)

    @property
    def request_tokens(self) -> int:
        """The length of a whole request, as far as it was stated."""
        return (self.input_tokens or 0) + (self.output_tokens or 0)

    @property
    def in_flight(self) -> int | None:
        """Requests in the server at once: as stated, or from the rate by Little's law."""
        if self.concurrency or not self.target_qps:
            return self.concurrency
        tokens = self.output_tokens or TYPICAL_OUTPUT_TOKENS
        latency_ms = (self.ttft_sla_ms or 0) + tokens * (self.tpot_sla_ms or TYPICAL_TPOT_MS)
        return math.ceil(self.target_qps * latency_ms / 1000)

    def step_tokens(self, replicas: int) -> float:
        """The average tokens in one step of a replica: its decodes, and the prompts that arrive."""
        if not self.in_flight:
            return math.inf
        prompt_share = (self.input_tokens or TYPICAL_INPUT_TOKENS) / (
            self.output_tokens or TYPICAL_OUTPUT_TOKENS
        )
        return max(self.in_flight / replicas, 1) * (1 + prompt_share)

    def options(self) -> list[str]:
        """The command-line options that state this workload."""
        stated = {name: value for name, value in self._asdict().items() if value is not None}
        return [f"--{name.replace('_', '-')} {value:.10g}" for name, value in stated.items()]
