"""Name why a server failed to start, or the limit that binds it, from its log and metrics."""

import dataclasses
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tune.catalogue.sources import read_source
from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.inspect import inspect
from vllm_tune.commands.option import duration, group, number, several
from vllm_tune.commands.options import AnyPath, TargetOptions
from vllm_tune.commands.translate import Overrides
from vllm_tune.commands.workload_file import HEADING, render_workload
from vllm_tune.documents.text import read_text
from vllm_tune.engine.defaults import SEQS, TOKENS
from vllm_tune.engine.scenario import Scenario
from vllm_tune.errors import TuneError, UsageError
from vllm_tune.formats.writer import write_all
from vllm_tune.measure.doctor.advice import examine, under_load
from vllm_tune.measure.doctor.limits import Settings
from vllm_tune.measure.doctor.load import observed_workload, provenance
from vllm_tune.measure.doctor.log import Start
from vllm_tune.measure.doctor.metrics import Gauges, Observation, observe, observe_servers
from vllm_tune.measure.doctor.moves import Move
from vllm_tune.measure.doctor.scrape import Scrape, by_replica, parse_scrape
from vllm_tune.measure.doctor.start_up import (
    as_logged,
    capacity,
    examine_log,
    with_evaluated_change,
)
from vllm_tune.measure.doctor.symptoms import Figure, compare, symptoms
from vllm_tune.rules.evaluation import Evaluation, evaluate
from vllm_tune.rules.finding import Finding
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.secrets import public_url
from vllm_tune.workload import Workload

SAMPLES = 16
Progress = Callable[[float, float], None]
evidence = group("evidence")


@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class DiagnoseOptions(TargetOptions):
    log: AnyPath | None = evidence("FILE", "vLLM's log, or - for standard input")
    url: Sequence[str] = evidence(
        "URL...",
        "sample /metrics of a server, or of each replica; sends no inference requests",
        several,
        (),
    )
    metrics: Sequence[AnyPath] = evidence("FILE...", "saved scrapes, oldest first", several, ())
    window: float = evidence("TIME", "how long to sample (default: 30s)", duration, 30)
    config: AnyPath | None = evidence("FILE", "its config.yml, or the file that launches it")
    launch: int | None = evidence(
        "N", "which launch, if that file has several", number(int, 10_000)
    )
    workload_out: AnyPath | None = evidence("FILE", "write the observed load, for --workload")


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
    # The change that lifts the limit, with its predicted effect.
    advice: Move | None = None
    # Observed means beside our predictions for the same load.
    speed: Mapping[str, Figure] | None = None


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
        source = read_source(str(options.config), (), notes.append)
        evaluation = inspect(source, target, Overrides(launch=options.launch))
        if gap := evaluation.scenario.model_gap:
            notes.append(f"No prediction. {gap.cause}.")
        elif found := evaluation.estimate:
            concurrency = round(found.max_concurrency, 2)
            predicted = {"kv_cache_tokens": found.kv_cache_tokens, "max_concurrency": concurrency}
    failed = evaluation or as_logged(start, target.table)
    findings = [with_evaluated_change(finding, failed) for finding in findings]
    seen = _observation(options, start, progress, notes)
    result = Diagnosis(tuple(findings), tuple(notes), logged if options.log else None, predicted)
    if options.workload_out:
        _write_workload(Path(options.workload_out), seen, target.workload)
    if not seen:
        return result
    server = evaluation or evaluate(Launch(), Scenario(target.table, workload=target.workload))
    verdict = examine(seen, _settings(evaluation, start, logged), server)
    loaded = under_load(server, seen)
    return result._replace(
        findings=(*findings, verdict.finding, *symptoms(seen, loaded)),
        limit=verdict.limit.value,
        observed=seen,
        workload=" ".join(observed_workload(seen).options()),
        advice=verdict.move,
        speed=compare(seen, loaded) if seen.input_tokens else None,
    )


def _write_workload(path: Path, seen: Observation | None, stated: Workload) -> None:
    """With the objectives that were stated, so that the file is all that a plan needs."""
    if not (seen and seen.input_tokens):
        raise TuneError(
            "no request was seen to finish, so there is no workload to write",
            "Sample under load with --url, and a longer --window.",
        )
    if path.is_file() and path.stat().st_size and not read_text(path).startswith(HEADING):
        raise TuneError(f"{path} is not a workload file of ours", "Name another, or remove it.")
    objectives: dict[str, Any] = {f"{name}_sla_ms": ms for name, ms in stated.objectives.items()}
    workload = observed_workload(seen)._replace(**objectives)
    write_all({path: render_workload(workload, provenance(seen))})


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


def _observation(
    options: DiagnoseOptions, start: Start, progress: Progress, notes: list[str]
) -> Observation | None:
    if options.url:
        seen = observe_servers(_replicas(_sample(options.url, options.window, progress), notes))
        if seen.most_running and not seen.steps + seen.tokens:
            notes.append("No step ended in the window: the engine is hung, or in a very long step.")
        return seen
    if options.metrics:
        return observe([parse_scrape(read_text(path), path) for path in several(options.metrics)])
    running, waiting, usage = (start.numbers("load", index) for index in range(3))
    if not any(waiting):  # the log's periodic line shows a queue, but cannot show health
        return None
    gauges = Gauges.of(running, waiting, [percent / 100 for percent in usage])
    return Observation(samples=len(usage), **vars(gauges))


def _replicas(sampled: Mapping[str, list[Scrape]], notes: list[str]) -> dict[str, list[Scrape]]:
    replicas: dict[str, list[Scrape]] = {}
    for address, scrapes in sampled.items():
        replicas |= (behind := by_replica(address, scrapes))
        if len(behind) > 1:
            notes.append(
                f"{address} answered from {len(behind)} servers. It may have more, so give each "
                "one's own URL."
            )
        if len(scrapes) < SAMPLES:
            notes.append(f"{address} answered only {len(scrapes)} of {SAMPLES} times.")
    # One scrape's counters are of a server's whole life, and would swamp the others' window.
    return {name: scrapes for name, scrapes in replicas.items() if len(scrapes) > 1} or replicas


def _metrics_url(address: str) -> str:
    base = (address if "://" in address else f"http://{address}").rstrip("/").removesuffix("/v1")
    return base if base.endswith("/metrics") else f"{base}/metrics"


def _sample(
    addresses: Sequence[str], window_s: float, progress: Progress
) -> dict[str, list[Scrape]]:
    from vllm_tune.catalogue.http import get

    scrapes: dict[str, list[Scrape]] = {_metrics_url(address): [] for address in addresses}

    def scrape(url: str) -> None:
        try:
            scrapes[url].append(parse_scrape(get(url)[1], public_url(url), time.monotonic()))
        except TuneError:
            if not scrapes[url]:  # later on, the server may only be restarting
                raise

    began = time.monotonic()
    with ThreadPoolExecutor() as pool:
        for index in range(SAMPLES):
            time.sleep(max(began + window_s * index / (SAMPLES - 1) - time.monotonic(), 0))
            list(pool.map(scrape, scrapes))
            progress(index + 1, SAMPLES)
    return {public_url(url).removesuffix("/metrics"): taken for url, taken in scrapes.items()}
