"""Read scrapes of `/metrics`, and the changes between them."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from vllm_tune.errors import TuneError

Labels = tuple[tuple[str, str], ...]
# Buckets are most of a scrape, and of most histograms the sum and the count are enough.
BUCKETED = ("request_prompt_tokens", "request_generation_tokens", "inter_token_latency_seconds")
PROCESS = ("process_cpu_seconds_total", "process_start_time_seconds")


class Scrape(NamedTuple):
    series: dict[str, dict[Labels, float]]
    # When it was taken, if we took it.
    time_s: float | None = None

    def total(self, name: str) -> float:
        return sum(self.series.get(name, {}).values())

    @property
    def process(self) -> float:
        """When the server started, which tells it from any other. 0 if the page does not say."""
        return self.total("process_start_time_seconds")

    def engines(self) -> set[Labels]:
        """Data-parallel engines, and the pods of a page that Prometheus has federated."""
        return set(self.series.get("num_requests_running", ()))

    def of_engine(self, engine: Labels) -> "Scrape":
        """Without the series whose labels are another engine's."""
        own = dict(engine)
        return self._replace(
            series={
                name: {
                    labels: value
                    for labels, value in values.items()
                    if all(own.get(key, text) == text for key, text in labels)
                }
                for name, values in self.series.items()
            }
        )


def parse_scrape(text: str, name: str, time_s: float | None = None) -> Scrape:
    series: dict[str, dict[Labels, float]] = defaultdict(dict)
    wanted = [
        line
        for line in map(str.strip, text.splitlines())
        if line.startswith(("vllm", *PROCESS))
        and ("_bucket{" not in line or line[len("vllm:") :].startswith(BUCKETED))
    ]
    try:
        for family in text_string_to_metric_families("\n".join(wanted)):
            for sample in family.samples:
                if math.isfinite(sample.value):
                    short = sample.name.removeprefix("vllm:").removeprefix("vllm_")
                    series[short][tuple(sorted(sample.labels.items()))] = sample.value
    except (ValueError, IndexError):
        series.clear()
    if not series.keys() - PROCESS:
        raise TuneError(f"{name} is not vLLM's metrics", "Use the server's /metrics page, whole.")
    return Scrape(dict(series), time_s)


def by_replica(address: str, scrapes: Sequence[Scrape]) -> dict[str, list[Scrape]]:
    """A load balancer's address answers from several servers in turn; a restart never goes back."""
    turns = [process for process, _ in itertools.groupby(scrape.process for scrape in scrapes)]
    if len(turns) == len(set(turns)):
        return {address: list(scrapes)}
    return {
        f"{address} #{number}": [scrape for scrape in scrapes if scrape.process == process]
        for number, process in enumerate(sorted(set(turns)), 1)
    }


class Window:
    """The scrapes of one engine. A single scrape covers the time since the server started."""

    def __init__(self, name: str, scrapes: Sequence[Scrape]) -> None:
        self.name, self.scrapes = name, scrapes
        self.has_restarted = len({scrape.process for scrape in scrapes}) > 1
        if scrapes[0].process and not self.has_restarted:  # so counters give the true order
            self.scrapes = sorted(scrapes, key=lambda s: s.total("iteration_tokens_total_count"))

    def _increases(self, name: str) -> Iterator[tuple[Labels, float]]:
        values = [scrape.series.get(name, {}) for scrape in self.scrapes]
        for before, after in itertools.pairwise(values if len(values) > 1 else [{}, *values]):
            for labels, value in after.items():
                earlier = before.get(labels, 0)
                # A counter that fell was reset, and has counted from zero since.
                yield labels, value - earlier if value >= earlier else value

    def increase(self, name: str) -> float:
        return sum(value for _, value in self._increases(name))

    def buckets(self, histogram: str) -> Iterator[tuple[float, float]]:
        """Upper bounds, each with a count of what fell under it."""
        for labels, value in self._increases(f"{histogram}_bucket"):
            if (bound := dict(labels).get("le", "")).replace(".", "", 1).isdecimal():
                yield float(bound), value

    def gauge(self, *names: str) -> list[float]:
        """Under the first of its names that each scrape has."""
        return [next((s.total(n) for n in names if n in s.series), 0.0) for s in self.scrapes]

    @property
    def timed_seconds(self) -> float | None:
        times = [scrape.time_s for scrape in self.scrapes if scrape.time_s is not None]
        return max(times) - min(times) if len(times) > 1 else None

    def cache_setting(self, label: str) -> int | None:
        labels = dict(next(iter(self.scrapes[-1].series.get("cache_config_info", {})), ()))
        return int(labels[label]) if labels.get(label, "").isdecimal() else None
