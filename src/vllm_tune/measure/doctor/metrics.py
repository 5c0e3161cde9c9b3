"""What a server did between scrapes.

Counters and histograms miss nothing, so they are the evidence wherever they can be. A gauge shows
one instant, and no verdict rests on one reading of it.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from statistics import fmean, median, median_high
from typing import NamedTuple

from vllm_tune.measure.doctor.scrape import Labels, Scrape, Window

# A full batch loses a few requests at each step, and takes others in at the next.
NEAR_THE_MOST = 0.97
FULL = 0.9


@dataclass(frozen=True, kw_only=True)
class Gauges:
    """Of one engine, over the samples in which it had work."""

    running: float
    most_running: float
    waiting: float
    cache_usage: float
    # The share of samples with a queue; and of those, the share with `most_running` running.
    queued_share: float
    at_most_share: float
    # The share of samples with no room in the cache for one more request like those running.
    full_cache_share: float
    # The median, the upper quartile and the most.
    in_flight: float
    high_in_flight: float
    most_in_flight: float

    @classmethod
    def of(
        cls, running: Sequence[float], waiting: Sequence[float], usage: Sequence[float]
    ) -> "Gauges":
        busy = [sample for sample in zip(running, waiting, usage, strict=True) if any(sample[:2])]
        # Between one batch and the next, nothing is running for a moment.
        working = [sample for sample in busy if sample[0]] or busy or [(0.0, 0.0, max(usage))]
        running, waiting, usage = zip(*working, strict=True)
        queued = [r >= NEAR_THE_MOST * max(running) for r, w, _ in working if w]
        full = sum(u >= FULL or u + u / max(r, 1) > 1 for r, _, u in working)
        is_stray = full == 1 and len(working) > 2
        totals = sorted(r + w for r, w, _ in working)
        return cls(
            running=median_high(running),
            most_running=max(running),
            waiting=median(waiting),
            cache_usage=median_high(usage),
            queued_share=fmean(map(bool, waiting)),
            at_most_share=fmean(queued or [0]),
            in_flight=median_high(totals),
            high_in_flight=totals[3 * (len(totals) - 1) // 4],
            most_in_flight=totals[-1],
            full_cache_share=0 if is_stray else full / len(working),
        )


class EngineLoad(NamedTuple):
    name: str
    requests: float
    tokens: float
    in_flight: float
    waiting: float
    seconds: float | None


@dataclass(frozen=True, kw_only=True)
class Observation(Gauges):
    """Requests in flight, totals and means are over every engine; other gauges are the busiest's.

    None is a figure that the scrapes lack.
    """

    samples: int
    servers: int = 1
    engines: int = 1
    loads: tuple[EngineLoad, ...] = ()
    seconds: float | None = None
    requests: float = 0
    tokens: float = 0
    steps: float = 0
    preemptions: float = 0
    requests_per_s: float | None = None
    output_tokens_per_s: float | None = None
    input_tokens: float | None = None
    output_tokens: float | None = None
    # The share of the requests that were no longer than each length.
    input_shares: Mapping[float, float] = field(default_factory=dict)
    output_shares: Mapping[float, float] = field(default_factory=dict)
    step_tokens: float | None = None
    # The requests that decode in a step.
    step_requests: float | None = None
    ttft_s: float | None = None
    token_gap_s: float | None = None
    # Half of the gaps were no longer than this.
    usual_gap_s: float | None = None
    tpot_s: float | None = None
    queue_s: float | None = None
    prefill_s: float | None = None
    latency_s: float | None = None
    # The part of it that is spent outside the engine.
    front_end_s: float | None = None
    prefix_hit_rate: float | None = None
    accepted_per_draft: float | None = None
    acceptance_rate: float | None = None
    front_end_cpu: float | None = None
    cache_tokens: int | None = None
    cache_bytes: int | None = None
    block_size: int | None = None

    def copies(self, engines_each: int) -> int:
        """How many servers with that many data-parallel engines were seen."""
        return max(self.engines // engines_each, 1)


class _Fleet(NamedTuple):
    windows: Sequence[Window]

    def increase(self, *names: str) -> float:
        return sum(window.increase(name) for window in self.windows for name in names)

    def rate(self, name: str) -> float | None:
        rates = [w.increase(name) / w.timed_seconds for w in self.windows if w.timed_seconds]
        return sum(rates) if rates else None

    def ratio(self, numerator: str, denominator: str) -> float | None:
        total = self.increase(denominator)
        return self.increase(numerator) / total if total else None

    def mean(self, histogram: str) -> float | None:
        return self.ratio(f"{histogram}_sum", f"{histogram}_count")

    def shares(self, histogram: str) -> dict[float, float]:
        below: Counter[float] = Counter()
        for bound, count in (b for window in self.windows for b in window.buckets(histogram)):
            below[bound] += round(count)
        total = self.increase(f"{histogram}_count")
        return {bound: below[bound] / total for bound in sorted(below)} if total else {}


TOKENS = ("prompt_tokens_total", "generation_tokens_total")
REQUESTS, STEPS = "request_success_total", "iteration_tokens_total_count"
SUMMED = ("in_flight", "high_in_flight", "most_in_flight")
GAPS = "inter_token_latency_seconds"


def observe(scrapes: Sequence[Scrape]) -> Observation:
    return observe_servers({"": scrapes})


def observe_servers(servers: Mapping[str, Sequence[Scrape]]) -> Observation:
    """The replicas of one deployment, by name."""
    windows = [window for name, scrapes in servers.items() for window in _engines(name, scrapes)]
    fleet, gauges = _Fleet(windows), list(map(_gauges, windows))
    busiest = max(gauges, key=lambda engine: (engine.waiting, engine.in_flight))
    gaps = fleet.shares(GAPS)
    blocks, block_size = map(windows[0].cache_setting, ("num_gpu_blocks", "block_size"))
    return Observation(
        **vars(busiest)
        | {name: sum(getattr(engine, name) for engine in gauges) for name in SUMMED},
        samples=min(map(len, servers.values())),
        servers=len(servers),
        engines=len(windows),
        loads=tuple(map(_load, windows, gauges)),
        seconds=max(window.timed_seconds or 0 for window in windows) or None,
        requests=fleet.increase(REQUESTS),
        tokens=fleet.increase(*TOKENS),
        steps=fleet.increase(STEPS),
        preemptions=fleet.increase("num_preemptions_total"),
        requests_per_s=fleet.rate(REQUESTS),
        output_tokens_per_s=fleet.rate("generation_tokens_total"),
        input_tokens=fleet.mean("request_prompt_tokens"),
        output_tokens=fleet.mean("request_generation_tokens"),
        input_shares=fleet.shares("request_prompt_tokens"),
        output_shares=fleet.shares("request_generation_tokens"),
        step_tokens=fleet.mean("iteration_tokens_total"),
        step_requests=fleet.ratio(f"{GAPS}_count", STEPS),
        ttft_s=fleet.mean("time_to_first_token_seconds"),
        token_gap_s=fleet.mean(GAPS),
        usual_gap_s=next((bound for bound, share in gaps.items() if share >= 0.5), None),
        tpot_s=fleet.mean("request_time_per_output_token_seconds") or fleet.mean(GAPS),
        queue_s=fleet.mean("request_queue_time_seconds"),
        prefill_s=fleet.mean("request_prefill_time_seconds"),
        latency_s=fleet.mean("e2e_request_latency_seconds"),
        front_end_s=_front_end_seconds(fleet),
        prefix_hit_rate=fleet.ratio("prefix_cache_hits_total", "prefix_cache_queries_total"),
        accepted_per_draft=fleet.ratio(
            "spec_decode_num_accepted_tokens_total", "spec_decode_num_drafts_total"
        ),
        acceptance_rate=fleet.ratio(
            "spec_decode_num_accepted_tokens_total", "spec_decode_num_draft_tokens_total"
        ),
        front_end_cpu=max(map(_front_end_cpu, windows)) or None,
        cache_tokens=windows[0].cache_setting("kv_cache_size_tokens")
        or (blocks or 0) * (block_size or 0)
        or None,
        cache_bytes=windows[0].cache_setting("kv_cache_memory_bytes"),
        block_size=block_size,
    )


def _engines(server: str, scrapes: Sequence[Scrape]) -> list[Window]:
    engines = sorted(set().union(*(scrape.engines() for scrape in scrapes)))
    if len(engines) <= 1:
        return [Window(server, scrapes)]
    shared = set(engines[0]).intersection(*engines)

    def name(engine: Labels) -> str:
        return " ".join(
            [server, *(" ".join(pair) for pair in engine if pair not in shared)]
        ).strip()

    return [Window(name(e), [scrape.of_engine(e) for scrape in scrapes]) for e in engines]


def _gauges(window: Window) -> Gauges:
    return Gauges.of(
        window.gauge("num_requests_running"),
        window.gauge("num_requests_waiting"),
        window.gauge("kv_cache_usage_perc", "gpu_cache_usage_perc"),
    )


def _load(window: Window, gauges: Gauges) -> EngineLoad:
    return EngineLoad(
        name=window.name,
        requests=window.increase(REQUESTS),
        tokens=sum(map(window.increase, TOKENS)),
        in_flight=gauges.in_flight,
        waiting=gauges.waiting,
        seconds=window.timed_seconds,
    )


def _front_end_cpu(window: Window) -> float:
    # Saved scrapes carry no time, but a busy engine takes one step for each gap between tokens.
    seconds = window.timed_seconds or (_Fleet([window]).mean(GAPS) or 0) * window.increase(STEPS)
    # Starting takes CPU time that serving does not.
    is_known = seconds and len(window.scrapes) > 1 and not window.has_restarted
    return window.increase("process_cpu_seconds_total") / seconds if is_known else 0


def _front_end_seconds(fleet: _Fleet) -> float | None:
    stages = ("e2e_request_latency", "request_queue_time", "request_inference_time")
    whole, queued, served = (fleet.mean(f"{stage}_seconds") for stage in stages)
    return max(whole - (queued or 0) - served, 0) if whole and served else None
