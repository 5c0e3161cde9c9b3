"""Scrapes from our own scheduler model, for the limits that need a GPU to show."""

from collections import Counter

from vllm_tune.engine.speed.constants import fitted
from vllm_tune.engine.speed.replica import replica_of
from vllm_tune.engine.speed.simulation import Simulation
from vllm_tune.engine.speed.traffic import Scale, Traffic

GAP_BOUNDS = (0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.4, 0.5, 0.75, 1.0, 2.5)


class Scraped(Simulation):
    """Counts as vLLM's metrics do, and takes a scrape at each interval."""

    def __init__(self, evaluation, interval_s, count):
        replica = replica_of(evaluation.launch, evaluation.scenario, evaluation.estimate, fitted())
        workload = evaluation.scenario.workload
        load = Traffic(Scale(), range(10**9), workload.length_spread, users=workload.concurrency)
        super().__init__(replica, load)
        self.interval_s, self.count = interval_s, count
        self.totals, self.scrapes = Counter(), []

    def take(self):
        try:
            self.run()
        except StopIteration:
            return self.scrapes

    def observe(self, name, value, times=1):
        self.totals[f"vllm:{name}_count"] += times
        self.totals[f"vllm:{name}_sum"] += times * value

    def _step(self):
        super()._step()
        totals, front_end = self.totals, self.replica.front_end
        for batch, steps, run_s, _ in self.runs[-1:]:
            outputs, gap_s = steps * batch.decoders, run_s / steps
            self.observe("iteration_tokens_total", batch.decoders + batch.prompt_tokens, steps)
            self.observe("inter_token_latency_seconds", gap_s, outputs)
            for bound in GAP_BOUNDS:
                bucket = f'vllm:inter_token_latency_seconds_bucket{{le="{bound}"}}'
                totals[bucket] += outputs if gap_s <= bound else 0
            totals["vllm:generation_tokens_total"] += outputs
            totals["vllm:prompt_tokens_total"] += steps * batch.prompt_tokens
            totals["process_cpu_seconds_total"] += outputs * front_end.output_s
        for request in self.done:
            self.finish(request)
        self.done.clear()
        while self.now_s >= self.interval_s * len(self.scrapes):
            self.scrape()

    def finish(self, request):
        self.totals["vllm:request_success_total"] += 1
        self.totals["process_cpu_seconds_total"] += self.replica.front_end.request_s
        for name, value in {
            "request_prompt_tokens": request.length - request.steps,
            "request_generation_tokens": request.steps + 1,
            "request_queue_time_seconds": request.queued_s,
            "request_prefill_time_seconds": request.first_s - request.ready_s - request.queued_s,
            "time_to_first_token_seconds": request.first_s - request.sent_s,
            "e2e_request_latency_seconds": request.last_s - request.sent_s,
        }.items():
            self.observe(name, value)

    def scrape(self):
        scheduler = self.scheduler
        series = {
            **self.totals,
            "vllm:num_requests_running": scheduler.running,
            "vllm:num_requests_waiting": len(scheduler.waiting),
            "vllm:kv_cache_usage_perc": 1 - scheduler._free_blocks() / scheduler.limits.blocks,
            "vllm:num_preemptions_total": scheduler.preemptions,
        }
        text = "".join(f"{name} {value}\n" for name, value in series.items())
        self.scrapes.append((self.interval_s * len(self.scrapes), text))
        if len(self.scrapes) >= self.count:
            raise StopIteration
