"""vLLM's scheduler: which requests each step serves, and with how many tokens.

Decoders are not visited at each step. They are counted, and wait in a heap for the step at which
they finish, so a run of like steps costs as much as one.
"""

import heapq
import math
from collections import deque
from typing import NamedTuple

from vllm_tune.engine.speed.step import Batch


class Limits(NamedTuple):
    token_budget: float
    width: int
    # The most that one prompt gets of a step that others want; 0 for no limit.
    long_prefill_threshold: int = 0
    chunked_prefill: bool = True
    # The cache, and what one request takes of it: a fixed part and a part for each token.
    blocks: float = math.inf
    request_blocks: float = 0
    token_blocks: float = 0
    prefix_caching: bool = False
    # Leading tokens that are cached once any request has computed them.
    shared_tokens: int = 0
    # What a decoder takes from the budget at each step, and the tokens that it gains.
    decode_tokens: float = 1
    stride: float = 1
    # Whether another server has computed each prompt.
    received_prompts: bool = False


class Request:
    __slots__ = (
        "chunk", "computed", "evicted_at", "first_s", "last_s", "last_step", "length", "number",
        "queued_s", "ready_s", "sent_s", "steps", "steps_left",
    )  # fmt: skip

    def __init__(self, number: int, prompt_tokens: float, steps: int, sent_s: float) -> None:
        self.number = number
        # Its tokens: now while it is a prompt, and at its last step while it decodes.
        self.length = prompt_tokens
        self.computed = self.chunk = 0.0
        # Decode steps, after the one that ends the prompt and gives the first token.
        self.steps = self.steps_left = steps
        self.last_step = -1
        self.evicted_at: float | None = None
        self.sent_s = self.ready_s = sent_s
        self.first_s = self.last_s = self.queued_s = -1.0


class Scheduler:
    def __init__(self, limits: Limits) -> None:
        self.limits = limits
        self.waiting: deque[Request] = deque()
        self.prefilling: list[Request] = []
        # In the order of admission, since the newest is the one to be preempted.
        self.decoding: dict[int, Request] = {}
        self.finishes: list[tuple[int, int]] = []
        self.step = self.preemptions = 0
        # Tokens of the decoders, of the admitted prompts, and that decoding has ever added.
        self.context = self.reserved = self.grown = 0.0
        self.cached_tokens = 0
        self.is_cache_full = False

    @property
    def running(self) -> int:
        return len(self.decoding) + len(self.prefilling)

    def _free_blocks(self) -> float:
        limits = self.limits
        each = limits.request_blocks - limits.token_blocks * limits.shared_tokens
        tokens = self.context + self.reserved + limits.shared_tokens
        return limits.blocks - each * self.running - limits.token_blocks * tokens

    def plan(self, now_s: float) -> tuple[Batch, int]:
        """The next batch, and for how many steps it stays the same if no request arrives."""
        limits, decoding = self.limits, self.decoding
        growth, free = limits.token_blocks * limits.stride, self._free_blocks()
        preempted = False
        while free < growth * len(decoding) and self.running > 1:
            self._preempt()
            preempted, free = True, self._free_blocks()
        decoders, repeats = len(decoding), 1 << 30
        if decoders:
            repeats = self._next_finish() - self.step
            if growth and 0 < free < growth * decoders * repeats:
                repeats = max(int(free / (growth * decoders)), 1)
        prompts, tokens, depth = 0, 0.0, 0.0
        budget = limits.token_budget - limits.decode_tokens * decoders
        is_alone = self.running + len(self.waiting) == 1
        most = math.inf if is_alone else limits.long_prefill_threshold or math.inf
        self.is_cache_full = preempted
        while prompts < len(self.prefilling) or (
            budget >= 1 and not preempted and self.waiting and self._admit(budget, now_s)
        ):
            request = self.prefilling[prompts]
            left = request.length - request.computed
            chunk = min(left, most, max(budget, 1)) if limits.chunked_prefill else left
            repeats = min(repeats, int(left / chunk))
            request.chunk, budget = chunk, budget - chunk
            prompts, tokens = prompts + 1, tokens + chunk
            depth += chunk * request.computed
        # Each figure is that of the middle of the run.
        for request in self.prefilling:
            depth += request.chunk * request.chunk * repeats / 2
        context = self.context / decoders + limits.stride * (repeats - 1) / 2 if decoders else 0
        return Batch(decoders, context, prompts, tokens, depth / (tokens or 1)), repeats

    def _next_finish(self) -> int:
        while True:
            step, number = self.finishes[0]
            if (request := self.decoding.get(number)) and request.last_step == step:
                return step
            heapq.heappop(self.finishes)  # it was preempted

    def _admit(self, budget: float, now_s: float) -> bool:
        """Start the first in the queue, if there is room for its whole prompt."""
        limits, request, running = self.limits, self.waiting[0], self.running
        own_tokens = request.length - limits.shared_tokens
        if running >= limits.width:
            return False
        if self.prefilling and not limits.chunked_prefill and own_tokens > budget:
            return False
        needed = limits.request_blocks + limits.token_blocks * own_tokens
        if running and needed > self._free_blocks():
            self.is_cache_full = True
            return False
        cached = request.length if limits.received_prompts else self.cached_tokens
        if request.evicted_at is None:
            request.queued_s = now_s - request.ready_s
        elif limits.prefix_caching:  # its blocks stay cached until the others need them
            cached = max(cached, request.length - (self.grown - request.evicted_at))
        request.computed = max(min(cached, request.length - 1), 0)
        self.reserved += request.length
        self.prefilling.append(self.waiting.popleft())
        return True

    def _preempt(self) -> None:
        if self.prefilling:
            request = self.prefilling.pop()
            self.reserved -= request.length
            request.evicted_at = self.grown - (request.length - request.computed)
        else:
            _, request = self.decoding.popitem()
            request.steps_left = request.last_step - self.step
            request.length -= request.steps_left * self.limits.stride
            request.last_step, request.evicted_at = -1, self.grown
            self.context -= request.length
        self.waiting.appendleft(request)
        self.preemptions += 1

    def advance(self, steps: int) -> tuple[list[Request], list[Request]]:
        """Run the planned batch. Gives the requests that ended a prompt, and those now done."""
        stride, decoding = self.limits.stride, self.decoding
        growth = steps * stride * len(decoding)
        self.step += steps
        self.context += growth
        self.grown += growth
        started, finished = [], []
        while decoding and self._next_finish() <= self.step:
            request = decoding.pop(heapq.heappop(self.finishes)[1])
            self.context -= request.length
            finished.append(request)
        for request in self.prefilling:
            request.computed += request.chunk * steps
            if request.length - request.computed >= 0.5:
                continue
            started.append(request)
            self.reserved -= request.length
            if not request.steps_left:
                finished.append(request)
                continue
            self.context += request.length
            request.length += request.steps_left * stride
            request.last_step = self.step + request.steps_left
            decoding[request.number] = request
            heapq.heappush(self.finishes, (request.last_step, request.number))
        if started:
            self.cached_tokens = self.limits.shared_tokens
            self.prefilling = [r for r in self.prefilling if r not in started]
        return started, finished
