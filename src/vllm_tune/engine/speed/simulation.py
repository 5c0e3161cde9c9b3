"""Run traffic through a replica's API server and scheduler, and keep what its clients saw."""

import math
from collections import defaultdict, deque

from vllm_tune.engine.speed.performance import Limit
from vllm_tune.engine.speed.replica import Replica
from vllm_tune.engine.speed.scheduler import Request, Scheduler
from vllm_tune.engine.speed.step import Batch
from vllm_tune.engine.speed.traffic import DRAWS, Traffic, draws, poisson_gaps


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
        self.now_s = self.front_end_free_s = self.delivered_s = self.next_send_s = 0.0
        # The engine has planned its next step by this time, so later requests miss it.
        self.planned_s = 0.0
        self.sent = self.in_flight = 0
        self.arriving: deque[Request] = deque()
        self.done: list[Request] = []
        # For each run of like steps: its batch, its steps, its time, and the gap between tokens.
        self.runs: list[tuple[Batch, int, float, float]] = []
        # Request-seconds in the queue, by why they were kept there.
        self.queued: defaultdict[Limit, float] = defaultdict(float)
        self.running_s = self.first_s = 0.0
        self.preemptions_before = 0

    def run(self) -> "Simulation":
        scheduler, arriving = self.scheduler, self.arriving
        while len(self.done) < len(self.traffic.counted):
            is_idle = not (scheduler.running or scheduler.waiting)
            if is_idle:
                self._send_until(self.now_s if arriving else max(self.next_send_s, self.now_s))
                self.now_s = self.planned_s = max(self.now_s, arriving[0].ready_s)
            while arriving and arriving[0].ready_s <= self.planned_s:
                scheduler.waiting.append(arriving.popleft())
            self._step()
        return self

    def _send_until(self, time_s: float) -> None:
        traffic = self.traffic
        last = traffic.counted.stop if traffic.is_finite else math.inf
        while self.next_send_s <= time_s and self.in_flight < traffic.users and self.sent < last:
            # A client that is held back sends when a reply reaches it.
            is_prompt = traffic.requests_per_s and traffic.users == math.inf
            self._send(self.next_send_s if is_prompt else max(self.next_send_s, self.delivered_s))
            if traffic.requests_per_s:
                self.next_send_s += poisson_gaps()[self.sent % DRAWS] / traffic.requests_per_s

    def _send(self, sent_s: float) -> None:
        replica, traffic, number = self.replica, self.traffic, self.sent
        prompt, steps = float(replica.input_tokens), replica.decode_steps / traffic.scale.shortening
        if spread := traffic.length_spread:
            prompt *= 1 + spread * (2 * draws(1)[number % DRAWS] - 1)
            steps *= 1 + spread * (2 * draws(2)[number % DRAWS] - 1)
        if number < traffic.users and not (traffic.is_finite or traffic.requests_per_s):
            steps *= (number + 1) / traffic.users
        prompt = max(prompt, replica.limits.shared_tokens + 1)
        request = Request(number, prompt, max(round(steps), 1) if steps else 0, sent_s)
        work_s = replica.front_end.request_s * traffic.scale.cohort
        request.ready_s = self.front_end_free_s = max(self.front_end_free_s, sent_s) + work_s
        self.arriving.append(request)
        self.sent, self.in_flight = number + 1, self.in_flight + 1

    def _step(self) -> None:
        scheduler, replica, scale = self.scheduler, self.replica, self.traffic.scale
        batch, steps = scheduler.plan(self.now_s)
        decoders = batch.decoders
        if scale.weight > 1:
            batch = Batch(
                decoders * scale.weight,
                batch.context,
                batch.prompts * scale.cohort,
                batch.prompt_tokens * scale.cohort,
                batch.prompt_context,
            )
        step_s, host_s = replica.cost.seconds(batch)
        lead_s = max(step_s - host_s, 0) if replica.plans_ahead else 0
        if steps > 1 and not scheduler.waiting:
            ready_s = self.arriving[0].ready_s if self.arriving else self._next_ready_s()
            if ready_s < math.inf:
                steps = min(steps, max(math.ceil((ready_s + lead_s - self.now_s) / step_s), 1))
        start_s, run_s = self.now_s, steps * step_s
        self.now_s += run_s
        self.planned_s = self.now_s - lead_s
        self._send_until(self.now_s)
        output_s = replica.front_end.output_s * (batch.decoders + batch.prompts)
        delivered_s = max(self.front_end_free_s + steps * output_s, self.now_s + output_s)
        gap_s = (delivered_s - max(self.delivered_s, start_s)) / steps
        self.delivered_s = self.front_end_free_s = delivered_s
        if self.sent > self.traffic.counted.start:
            self._record(batch, steps, run_s, gap_s)
        started, finished = scheduler.advance(steps)
        for request in started:
            if request.first_s < 0:
                request.first_s = delivered_s
        for request in finished:
            request.last_s = delivered_s
            if request.number in self.traffic.counted:
                self.done.append(request)
        if finished:
            self.in_flight -= len(finished)
            self._send_until(self.now_s)

    def _next_ready_s(self) -> float:
        traffic = self.traffic
        is_over = traffic.is_finite and self.sent >= traffic.counted.stop
        if is_over or self.in_flight >= traffic.users:
            return math.inf
        return self.next_send_s + self.replica.front_end.request_s

    def _record(self, batch: Batch, steps: int, run_s: float, gap_s: float) -> None:
        scheduler = self.scheduler
        if not self.runs:
            self.preemptions_before, self.first_s = scheduler.preemptions, self.now_s - run_s
        self.runs.append((batch, steps, run_s, gap_s))
        self.running_s += run_s * scheduler.running
        if scheduler.waiting:
            is_wide = scheduler.running >= scheduler.limits.width
            why = Limit.CACHE if scheduler.is_cache_full else Limit.BUDGET
            self.queued[Limit.BATCH if is_wide else why] += run_s * len(scheduler.waiting)
