"""Name why a server failed to start, or the limit that binds it, from its log and metrics."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from vllm_tune.catalogue.sources import read_source
from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.inspect import inspect
from vllm_tune.commands.option import duration, group, several
from vllm_tune.commands.options import AnyPath, TargetOptions
from vllm_tune.documents.text import read_text
from vllm_tune.engine.defaults import SEQS, TOKENS
from vllm_tune.errors import UnreachableError, UsageError
from vllm_tune.measure.doctor.advice import advise
from vllm_tune.measure.doctor.limits import Settings, binding_limit
from vllm_tune.measure.doctor.log import Start
from vllm_tune.measure.doctor.metrics import Observation, Scrape, observe, parse_scrape
from vllm_tune.measure.doctor.start_up import (
    as_logged,
    capacity,
    examine_log,
    with_evaluated_change,
)
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding
from vllm_tune.settings.secrets import public_url

SAMPLES = 16
Progress = Callable[[float, float], None]
evidence = group("evidence")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DiagnoseOptions(TargetOptions):
    log: AnyPath | None = evidence("FILE", "vLLM's log, or - for standard input")
    url: str | None = evidence("URL", "sample this server's /metrics; sends no inference requests")
    metrics: Sequence[AnyPath] = evidence("FILE...", "saved scrapes, oldest first", several, ())
    window: float = evidence("TIME", "how long to sample (default: 30s)", duration, 30)
    config: AnyPath | None = evidence("FILE", "the server's config.yml")


class Diagnosis(NamedTuple):
    findings: tuple[Finding, ...]
    notes: tuple[str, ...] = ()
    # The figures that the log states, and ours for the same config.
    log: Mapping[str, Any] | None = None
    predicted: Mapping[str, Any] | None = None
    limit: str | None = None
    observed: Observation | None = None
    # The options that state the observed load.
    workload: str | None = None


def diagnose(options: DiagnoseOptions, progress: Progress = lambda *_: None) -> Diagnosis:
    """Name why a server failed to start, or the limit that binds it, and the change to make."""
    if not (options.log or options.url or options.metrics):
        raise UsageError(
            "there is nothing to examine", "Add --log FILE, --url URL or --metrics FILE."
        )
    if options.url and options.metrics:
        raise UsageError("--url and --metrics are two sources of metrics", "Give one of them.")
    start, findings = examine_log(str(options.log)) if options.log else (Start([]), [])
    logged = capacity(start)
    release = options.vllm_version or logged["vllm_version"]
    target = Inputs().target(dataclasses.replace(options, vllm_version=release))
    notes: list[str] = []
    evaluation = predicted = None
    if options.config:
        evaluation = inspect(read_source(str(options.config), (), notes.append), target)
        if gap := evaluation.scenario.model_gap:
            notes.append(f"No prediction. {gap.cause}.")
        elif found := evaluation.estimate:
            concurrency = round(found.max_concurrency, 2)
            predicted = {"kv_cache_tokens": found.kv_cache_tokens, "max_concurrency": concurrency}
    failed = evaluation or as_logged(start, target.table)
    findings = [with_evaluated_change(finding, failed) for finding in findings]
    result = Diagnosis(tuple(findings), tuple(notes), logged if options.log else None, predicted)
    if not (seen := _observation(options, start, progress)):
        return result
    settings = _settings(evaluation, start, logged)
    limit = binding_limit(seen, settings, target.workload)
    return result._replace(
        findings=(*findings, *advise(limit, seen, settings, evaluation)),
        limit=limit.value,
        observed=seen,
        workload=" ".join(seen.workload.options()),
    )


def _settings(evaluation: Evaluation | None, start: Start, logged: dict[str, Any]) -> Settings:
    seqs, tokens = start.argument("max_num_seqs"), logged["max_num_batched_tokens"]
    tokens = tokens or start.argument("max_num_batched_tokens")
    if evaluation and evaluation.scenario.platform:
        effective = evaluation.effective
        return Settings(seqs or effective.max_num_seqs, tokens or effective.max_num_batched_tokens)
    if evaluation:
        return Settings(
            seqs or evaluation.launch.number(SEQS), tokens or evaluation.launch.number(TOKENS)
        )
    return Settings(seqs, tokens)


def _observation(options: DiagnoseOptions, start: Start, progress: Progress) -> Observation | None:
    if options.url:
        return observe(_sample(options.url, options.window, progress))
    if options.metrics:
        return observe([parse_scrape(read_text(path), path) for path in several(options.metrics)])
    running, waiting, usage = (start.numbers("load", index) for index in range(3))
    if not (
        usage and any(waiting)
    ):  # the log's periodic line shows a queue, but cannot show health
        return None
    queued = fmean(map(bool, waiting))
    return Observation(
        len(usage), 1, fmean(running), max(running), fmean(waiting), queued, fmean(usage) / 100
    )


def _sample(address: str, window_s: float, progress: Progress) -> list[Scrape]:
    from vllm_tune.catalogue.http import get

    base = (address if "://" in address else f"http://{address}").rstrip("/").removesuffix("/v1")
    url = base if base.endswith("/metrics") else f"{base}/metrics"
    scrapes: list[Scrape] = []
    began = time.monotonic()
    for index in range(SAMPLES):
        time.sleep(max(began + window_s * index / (SAMPLES - 1) - time.monotonic(), 0))
        try:
            scrapes.append(parse_scrape(get(url)[1], public_url(url), time.monotonic()))
        except UnreachableError:
            if not scrapes:  # later on, the server may only be restarting
                raise
        progress(index + 1, SAMPLES)
    return scrapes
