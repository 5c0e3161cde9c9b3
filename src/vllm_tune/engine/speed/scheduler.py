"""vLLM's scheduler: which requests each step serves, and with how many tokens.

Decoders are not visited at each step. They are counted, and wait in a heap for the step at which
they finish, so a run of like steps costs as much as one.
"""

import heapq
import math
from collections import deque
from typing import NamedTuple

from vllm_tune.engine.speed.step import Batch

NEVER = 1 << 30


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
        self.step = self.running = self.preemptions = 0
        self.own_blocks = limits.request_blocks - limits.token_blocks * limits.shared_tokens
        # Tokens in the cache: of the decoders, of the prompts so far, and that it ever gained.
        self.context = self.prefilled = self.grown = 0.0
        self.cached_tokens = 0
        self.is_cache_full = False

    def _free_blocks(self) -> float:
        tokens = self.context + self.prefilled + self.limits.shared_tokens
        return (
            self.limits.blocks - self.own_blocks * self.running - self.limits.token_blocks * tokens
        )

    def plan(self, now_s: float, weight: float = 1, cohort: float = 1) -> tuple[Batch, int]:
        """The next batch, and for how many steps it stays the same if no request arrives.

        In the batch, a decoder counts `weight` times, and a prompt `cohort` times.
        """
        self.is_cache_full, prefilling = False, self.prefilling
        repeats = self._plan_decoders() if self.decoding else NEVER
        decoders, prompts, tokens, depth = len(self.decoding), 0, 0.0, 0.0
        if prefilling or self.waiting:
            repeats = min(repeats, self._plan_prompts(now_s))
            # Each context is that of the middle of the run.
            for request in prefilling:
                prompts, tokens = prompts + 1, tokens + request.chunk
                depth += request.chunk * (request.computed + request.chunk * repeats / 2)
        growth = self.limits.stride * (repeats - 1) / 2
        context = self.context / decoders + growth if decoders else 0
        depth = depth / tokens if tokens else 0
        return Batch(decoders * weight, context, prompts * cohort, tokens * cohort, depth), repeats

    def _plan_decoders(self) -> int:
        """Make room for their next tokens. Gives the steps until one ends or the room does."""
        decoding, growth = self.decoding, self.limits.token_blocks * self.limits.stride
        while (free := self._free_blocks()) < growth * len(decoding) and self.running > 1:
            self._preempt()
        if not decoding:
            return NEVER
        steps, each_step = self.finishes[0][0] - self.step, growth * len(decoding)
        return int(free / each_step) or 1 if 0 < free < each_step * steps else steps

    def _plan_prompts(self, now_s: float) -> int:
        """Share out what is left of the budget. Gives the steps until a chunk would differ."""
        limits, prefilling, decoders = self.limits, self.prefilling, len(self.decoding)
        budget = limits.token_budget - limits.decode_tokens * decoders
        is_alone = self.running + len(self.waiting) == 1
        most = NEVER if is_alone else limits.long_prefill_threshold or NEVER
        index, repeats, taken = 0, NEVER, limits.token_blocks * limits.stride * decoders
        while index < len(prefilling) or (self.waiting and self._admit(budget, taken, now_s)):
            request = prefilling[index]
            left = request.length - request.computed
            request.chunk = min(left, most, max(budget, 1)) if limits.chunked_prefill else left
            needed = taken + limits.token_blocks * request.chunk
            if needed > self._free_blocks() and self.running > 1:
                self._preempt()
                continue
            index, budget, taken = index + 1, budget - request.chunk, needed
            repeats = min(repeats, int(left / request.chunk))
        if index and repeats > 1 and taken * repeats > (free := self._free_blocks()) > 0:
            return int(free / taken) or 1
        return repeats

    def _admit(self, budget: float, taken_blocks: float, now_s: float) -> bool:
        """Start the first in the queue, if there is room now for its whole prompt."""
        limits, request, running = self.limits, self.waiting[0], self.running
        own_tokens = request.length - limits.shared_tokens
        if running >= limits.width or budget < 1 or self.is_cache_full:
            return False
        if self.prefilling and not limits.chunked_prefill and own_tokens > budget:
            return False
        needed = limits.request_blocks + limits.token_blocks * own_tokens
        if running and taken_blocks + needed > self._free_blocks():
            self.is_cache_full = True
            return False
        cached = request.length if limits.received_prompts else request.computed
        if request.evicted_at is None:
            request.queued_s = now_s - request.ready_s
        else:  # its blocks stay cached until the others need them
            cached = cached - (self.grown - request.evicted_at) if limits.prefix_caching else 0
        request.computed = min(max(cached, self.cached_tokens), request.length - 1)
        self.prefilled += request.computed
        self.running += 1
        self.prefilling.append(self.waiting.popleft())
        return True

    def _preempt(self) -> None:
        if self.prefilling:
            request = self.prefilling.pop()
            self.prefilled -= request.computed
        else:
            _, request = self.decoding.popitem()
            self.finishes.remove((request.last_step, request.number))
            heapq.heapify(self.finishes)
            request.steps_left = request.last_step - self.step
            request.length -= request.steps_left * self.limits.stride
            request.computed = request.length
            self.context -= request.length
        request.evicted_at = self.grown
        self.waiting.appendleft(request)
        self.running, self.preemptions = self.running - 1, self.preemptions + 1
        self.is_cache_full = True

    def advance(self, steps: int) -> tuple[list[Request], list[Request]]:
        """Run the planned batch. Gives the requests that ended a prompt, and those now done."""
        decoding, finishes = self.decoding, self.finishes
        growth = steps * self.limits.stride * len(decoding)
        self.step += steps
        self.context += growth
        self.grown += growth
        started, finished = [], []
        while finishes and finishes[0][0] <= self.step:
            request = decoding.pop(heapq.heappop(finishes)[1])
            self.context -= request.length
            finished.append(request)
        for request in self.prefilling:
            growth = request.chunk * steps
            request.computed += growth
            self.prefilled += growth
            self.grown += growth
            if request.length - request.computed < 0.5:
                started.append(request)
        for request in started:
            self.prefilling.remove(request)
            self.prefilled -= request.computed
            self.cached_tokens = self.limits.shared_tokens
            if request.steps_left:
                self._start_decoding(request)
            else:
                finished.append(request)
        self.running -= len(finished)
        return started, finished

    def _start_decoding(self, request: Request) -> None:
        self.context += request.length
        request.length += request.steps_left * self.limits.stride
        request.last_step = self.step + request.steps_left
        self.decoding[request.number] = request
        heapq.heappush(self.finishes, (request.last_step, request.number))
