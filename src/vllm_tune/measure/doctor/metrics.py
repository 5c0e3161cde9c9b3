"""Turn scrapes of `/metrics` into what happened between them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from vllm_tune.errors import TuneError
from vllm_tune.workload import Workload

Series = dict[tuple[tuple[str, str], ...], float]


class Scrape(NamedTuple):
    series: dict[str, Series]
    # When it was taken, if we took it.
    time_s: float | None = None


def parse_scrape(text: str, name: str, time_s: float | None = None) -> Scrape:
    series: dict[str, Series] = defaultdict(dict)
    # Buckets are most of a scrape, and sums and counts say all that we need.
    lines = (line.strip() for line in text.splitlines())
    wanted = [
        line
        for line in lines
        if line.startswith(("vllm", "process_cpu")) and "_bucket{" not in line
    ]
    try:
        for family in text_string_to_metric_families("\n".join(wanted)):
            for sample in family.samples:
                if math.isfinite(sample.value):
                    short = sample.name.removeprefix("vllm:").removeprefix("vllm_")
                    series[short][tuple(sorted(sample.labels.items()))] = sample.value
    except (ValueError, IndexError):
        series.clear()
    if not series.keys() - {"process_cpu_seconds_total"}:
        raise TuneError(f"{name} is not vLLM's metrics", "Use the server's /metrics page, whole.")
    return Scrape(dict(series), time_s)


@dataclass(frozen=True)
class Observation:
    """Gauges are those of the busiest engine; None is a figure that the scrapes lack."""

    samples: int
    engines: int
    running: float
    most_running: float
    waiting: float
    # The share of samples in which requests were waiting.
    queued_share: float
    cache_usage: float
    in_flight: float = 0
    requests: float = 0
    tokens: float = 0
    preemptions: float = 0
    input_tokens: float | None = None
    output_tokens: float | None = None
    step_tokens: float | None = None
    ttft_s: float | None = None
    token_gap_s: float | None = None
    queue_s: float | None = None
    prefill_s: float | None = None
    latency_s: float | None = None
    prefix_hit_rate: float | None = None
    accepted_per_draft: float | None = None
    front_end_cpu: float | None = None
    requests_per_s: float | None = None
    cache_tokens: int | None = None
    cache_bytes: int | None = None

    @property
    def workload(self) -> Workload:
        return Workload(
            round(self.input_tokens or 0) or None,
            round(self.output_tokens or 0) or None,
            round(self.in_flight) or None,
            target_qps=float(f"{self.requests_per_s:.3g}") if self.requests_per_s else None,
        )


class _Window:
    def __init__(self, scrapes: Sequence[Scrape]) -> None:
        self.scrapes = scrapes

    def increase(self, name: str) -> float:
        """Over the window, or since the server started if there is one scrape."""
        values = [scrape.series.get(name, {}) for scrape in self.scrapes]
        if len(values) == 1:
            return sum(values[0].values())
        return sum(
            # A counter that fell was reset, and has counted from zero since.
            value - before.get(labels, 0) if value >= before.get(labels, 0) else value
            for before, after in itertools.pairwise(values)
            for labels, value in after.items()
        )

    def ratio(self, numerator: str, denominator: str) -> float | None:
        total = self.increase(denominator)
        return self.increase(numerator) / total if total else None

    def mean(self, histogram: str) -> float | None:
        return self.ratio(f"{histogram}_sum", f"{histogram}_count")

    def gauge(self, *names: str) -> list[list[float]]:
        """For each scrape, each engine's value."""
        found = (next(filter(None, map(s.series.get, names)), {}) for s in self.scrapes)
        return [list(series.values()) or [0.0] for series in found]

    def cache_setting(self, label: str) -> int | None:
        labels = dict(next(iter(self.scrapes[-1].series.get("cache_config_info", {})), ()))
        return int(labels[label]) if labels.get(label, "").isdecimal() else None


def observe(scrapes: Sequence[Scrape]) -> Observation:
    window = _Window(scrapes)
    running, waiting = window.gauge("num_requests_running"), window.gauge("num_requests_waiting")
    usage = window.gauge("kv_cache_usage_perc", "gpu_cache_usage_perc")
    # A sample of an idle moment says nothing about what binds under load.
    busy = [i for i in range(len(scrapes)) if any(running[i]) or any(waiting[i])] or [0]
    engines, gap = max(map(len, running)), window.mean("inter_token_latency_seconds")
    first, last = scrapes[0].time_s, scrapes[-1].time_s
    timed = last - first if first is not None and last is not None else None
    # Saved scrapes carry no time, but a busy engine takes one step for each gap between tokens.
    seconds = timed or (gap or 0) * window.increase("iteration_tokens_total_count") / engines
    cpu = window.increase("process_cpu_seconds_total") if len(scrapes) > 1 else 0
    requests = window.increase("request_success_total")
    blocks, block_size = window.cache_setting("num_gpu_blocks"), window.cache_setting("block_size")
    return Observation(
        samples=len(scrapes),
        engines=engines,
        running=fmean(max(running[i]) for i in busy),
        most_running=max(max(running[i]) for i in busy),
        waiting=fmean(max(waiting[i]) for i in busy),
        queued_share=fmean(any(waiting[i]) for i in busy),
        cache_usage=fmean(max(usage[i]) for i in busy),
        in_flight=fmean(sum(running[i]) + sum(waiting[i]) for i in busy),
        requests=requests,
        tokens=sum(map(window.increase, ("prompt_tokens_total", "generation_tokens_total"))),
        preemptions=window.increase("num_preemptions_total"),
        input_tokens=window.mean("request_prompt_tokens"),
        output_tokens=window.mean("request_generation_tokens"),
        step_tokens=window.mean("iteration_tokens_total"),
        ttft_s=window.mean("time_to_first_token_seconds"),
        token_gap_s=gap,
        queue_s=window.mean("request_queue_time_seconds"),
        prefill_s=window.mean("request_prefill_time_seconds"),
        latency_s=window.mean("e2e_request_latency_seconds"),
        prefix_hit_rate=window.ratio("prefix_cache_hits_total", "prefix_cache_queries_total"),
        accepted_per_draft=window.ratio(
            "spec_decode_num_accepted_tokens_total", "spec_decode_num_drafts_total"
        ),
        front_end_cpu=cpu / seconds if cpu and seconds else None,
        requests_per_s=requests / timed if timed else None,
        cache_tokens=window.cache_setting("kv_cache_size_tokens")
        or (blocks or 0) * (block_size or 0)
        or None,
        cache_bytes=window.cache_setting("kv_cache_memory_bytes"),
    )
