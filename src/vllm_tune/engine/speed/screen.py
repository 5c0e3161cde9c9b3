"""Closed forms, for ruling a config out before it is worth a simulation."""

import math
from typing import NamedTuple

from vllm_tune.engine.estimate import Estimate
from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.speed.constants import fitted
from vllm_tune.engine.speed.replica import Replica, replica_of
from vllm_tune.engine.speed.step import Batch
from vllm_tune.settings.launch import Launch


class Screen(NamedTuple):
    """For the workload's mean lengths. Counts and rates are of all the replicas together."""

    replica: Replica

    @property
    def width(self) -> float:
        """The requests that can run at once, within max-num-seqs and the cache."""
        return self.replica.seats * self.replica.copies

    @property
    def requests_per_s(self) -> float:
        """With the queue never empty."""
        return self.requests_per_s_at(math.inf)

    @property
    def output_tokens_per_s(self) -> float:
        return self.requests_per_s * self.replica.output_tokens

    @property
    def prompt_ms(self) -> float:
        """The time to the first token on an idle server."""
        replica = self.replica
        new, front_end = replica.new_tokens, replica.front_end
        steps = math.ceil(new / replica.limits.token_budget)
        chunk = Batch(0, 0, 1, new / steps, replica.input_tokens - new / 2)
        engine_s = steps * replica.cost.seconds(chunk)[0]
        return 1e3 * (engine_s + front_end.request_s + front_end.transit_s)

    def decode_ms(self, requests: float) -> float:
        """The time for each token while this many requests decode, and no prompt arrives."""
        replica = self.replica
        batch = Batch(max(requests / replica.copies, 1), self._context)
        return 1e3 * replica.cost.seconds(batch)[0] / replica.limits.stride

    def requests_per_s_at(self, users: float) -> float:
        """With this many users in a steady state."""
        replica, limits, new = self.replica, self.replica.limits, self.replica.new_tokens
        starts = self._starts(users)
        plain = Batch(starts * replica.decode_steps, self._context)
        # Where prompts are rare, a few steps hold whole ones and the rest hold none.
        room = max(limits.token_budget - plain.decoders * limits.decode_tokens, 1)
        tokens = max(starts * new, min(new, room, limits.long_prefill_threshold or new))
        mixed = Batch(*plain[:2], max(starts, 1), tokens, replica.input_tokens - new / 2)
        share = starts * new / tokens
        step_s = share * replica.cost.seconds(mixed)[0]
        step_s += (1 - share) * replica.cost.seconds(plain)[0]
        return replica.copies * min(starts / step_s, 1 / replica.front_end_s)

    def decoders(self, users: float) -> float:
        """How many of these users are past their prompts, in a steady state."""
        return self._starts(users) * self.replica.decode_steps * self.replica.copies

    def in_flight(self, requests_per_s: float) -> float:
        """About the fewest users that reach this rate, or the most that can run."""
        low, high = float(self.replica.copies), max(self.width, self.replica.copies)
        while high > 1.1 * low:
            middle = math.sqrt(low * high)
            is_short = self.requests_per_s_at(middle) < requests_per_s
            low, high = (middle, high) if is_short else (low, middle)
        return high

    def _starts(self, users: float) -> float:
        """The requests that start in a step: as many as leave it, or as the budget can take."""
        replica, limits, new = self.replica, self.replica.limits, self.replica.new_tokens
        running = min(max(users / replica.copies, 1), replica.seats)
        chunk = min(limits.token_budget, limits.long_prefill_threshold or new)
        return min(
            running / (replica.decode_steps + math.ceil(new / chunk)),
            limits.token_budget / (new + replica.decode_steps * limits.decode_tokens),
        )

    @property
    def _context(self) -> float:
        return self.replica.input_tokens + self.replica.output_tokens / 2


def screen(launch: Launch, scenario: Scenario, estimate: Estimate) -> Screen:
    return Screen(replica_of(launch, scenario, estimate, fitted()))
