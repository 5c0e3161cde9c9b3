"""Run traffic through a replica's API server and scheduler, and keep what its clients saw."""

import math
from collections import defaultdict, deque

from vllm_tune.engine.speed.performance import Limit
from vllm_tune.engine.speed.replica import Replica
from vllm_tune.engine.speed.scheduler import Request, Scheduler
from vllm_tune.engine.speed.step import Batch
from vllm_tune.engine.speed.traffic import DRAWS, Traffic, ages, draws

PROMPT_DRAWS, REPLY_DRAWS = draws(1), draws(2)


class Simulation:
    """Times are in seconds, and counts in simulated requests."""

    def __init__(self, replica: Replica, traffic: Traffic) -> None:
        self.replica, self.traffic = replica, traffic
        scale, limits = traffic.scale, replica.limits
        self.scheduler = Scheduler(
            limits._replace(
                token_budget=limits.token_budget / scale.cohort,
                width=max(round(limits.width / scale.weight), 1),
                blocks=limits.blocks / scale.weight,
                decode_tokens=limits.decode_tokens * scale.shortening,
                stride=limits.stride * scale.shortening,
            )
        )
        self.weight, self.reply_steps = scale.weight, replica.decode_steps / scale.shortening
        self.most_sent = traffic.counted.stop if traffic.is_finite else math.inf
        self.now_s = self.front_end_free_s = self.delivered_s = self.next_send_s = 0.0
        # The engine has planned its next step by this time, so later requests miss it.
        self.planned_s = 0.0
        self.sent = self.in_flight = 0
        self.arriving: deque[Request] = deque()
        self.done: list[Request] = []
        # For each run of like steps: its batch, its steps, its time, and the gap between tokens.
        self.runs: list[tuple[Batch, int, float, float]] = []
        # Request-seconds in the batch, and in the queue by why they were kept there.
        self.running_s = 0.0
        self.queued_s: defaultdict[Limit, float] = defaultdict(float)
        self.recorded_from_s = 0.0

    def run(self) -> "Simulation":
        scheduler, arriving, goal = self.scheduler, self.arriving, len(self.traffic.counted)
        scheduler.waiting.extend(map(self._settled_request, ages(self.traffic.settled)))
        self._send_due(0)
        while len(self.done) < goal:
            if not (scheduler.running or scheduler.waiting):
                self._send_due(self.now_s if arriving else max(self.next_send_s, self.now_s))
                self.now_s = self.planned_s = max(self.now_s, arriving[0].ready_s)
            while arriving and arriving[0].ready_s <= self.planned_s:
                scheduler.waiting.append(arriving.popleft())
            self._step()
        return self

    def _request(self, sent_s: float) -> Request:
        number, prompt, steps = self.sent, float(self.replica.input_tokens), self.reply_steps
        if spread := self.traffic.length_spread:
            prompt *= 1 + spread * (2 * PROMPT_DRAWS[number % DRAWS] - 1)
            prompt = max(prompt, self.replica.limits.shared_tokens + 1)
            steps *= 1 + spread * (2 * REPLY_DRAWS[number % DRAWS] - 1)
        self.sent, self.in_flight = number + 1, self.in_flight + 1
        return Request(number, prompt, round(steps) or math.ceil(steps), sent_s)

    def _settled_request(self, age: float) -> Request:
        request = self._request(0)
        request.steps_left -= (past := int(age * request.steps))
        request.computed = request.length = request.length + past * self.scheduler.limits.stride
        return request

    def _can_send(self) -> bool:
        return self.in_flight < self.traffic.users and self.sent < self.most_sent

    def _send_due(self, time_s: float, earliest_s: float = 0) -> None:
        work_s = self.replica.front_end.request_s * self.traffic.scale.cohort
        while self.next_send_s <= time_s and self._can_send():
            if gaps := self.traffic.gaps_s:
                request = self._request(max(self.next_send_s, earliest_s))
                self.next_send_s += gaps[request.number % len(gaps)]
            else:
                request = self._request(earliest_s)
            request.ready_s = max(self.front_end_free_s, request.sent_s) + work_s
            self.front_end_free_s = request.ready_s
            self.arriving.append(request)

    def _step(self) -> None:
        """Run like steps until the batch changes, and stream their tokens."""
        scheduler, replica, start_s = self.scheduler, self.replica, self.now_s
        batch, steps = scheduler.plan(start_s, self.weight, self.traffic.scale.cohort)
        step_s, host_s = replica.cost.seconds(batch)
        lead_s = step_s - host_s if replica.plans_ahead and step_s > host_s else 0
        if steps > 1 and not scheduler.waiting:
            until_s = self._next_ready_s() + lead_s - start_s
            if until_s < steps * step_s:
                steps = max(math.ceil(until_s / step_s), 1)
        self.now_s = end_s = start_s + steps * step_s
        self.planned_s = end_s - lead_s
        delivered_s = self._stream(batch, steps, start_s)
        if self.sent > self.traffic.counted.start:
            self._record(batch, steps, start_s, delivered_s)
        self.delivered_s = delivered_s
        started, finished = scheduler.advance(steps)
        for request in started:
            if request.first_s < 0:
                request.first_s = self.front_end_free_s
        for request in finished:
            request.last_s = max(delivered_s, request.first_s)
            if request.number in self.traffic.counted:
                self.done.append(request)
        if finished:
            self.in_flight -= len(finished)
            self._send_due(end_s, finished[0].last_s)

    def _stream(self, batch: Batch, steps: int, start_s: float) -> float:
        """When the run's last tokens reach their clients.

        An API server keeps its open streams flowing. New requests, and their first tokens, wait
        until it has done all its earlier work.
        """
        front_end, end_s = self.replica.front_end, self.now_s
        free_s, sent = self.front_end_free_s, self.sent
        if self.traffic.gaps_s:
            self._send_due(end_s)
        step_s = front_end.output_s * (batch.decoders + batch.prompts)
        intake_s = (self.sent - sent) * front_end.request_s * self.traffic.scale.cohort
        self.front_end_free_s = max(
            max(free_s, start_s) + intake_s + steps * step_s,
            max(self.front_end_free_s, end_s) + step_s,
        )
        return max(self.delivered_s + steps * step_s, end_s + step_s)

    def _next_ready_s(self) -> float:
        if self.arriving:
            return self.arriving[0].ready_s
        return self.next_send_s + self.replica.front_end.request_s if self._can_send() else math.inf

    def _record(self, batch: Batch, steps: int, start_s: float, delivered_s: float) -> None:
        scheduler, run_s = self.scheduler, self.now_s - start_s
        if not self.runs:
            scheduler.preemptions, self.recorded_from_s = 0, start_s
        gap_s = (delivered_s - max(self.delivered_s, start_s)) / steps
        self.runs.append((batch, steps, run_s, gap_s))
        self.running_s += run_s * scheduler.running
        if scheduler.waiting:
            is_wide = scheduler.running >= scheduler.limits.width
            why = Limit.CACHE if scheduler.is_cache_full else Limit.BUDGET
            self.queued_s[Limit.BATCH if is_wide else why] += run_s * len(scheduler.waiting)
