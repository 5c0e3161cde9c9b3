"""Name why a server failed to start, or the limit that binds it, and the change that lifts it.

examples:
  kubectl logs deploy/llama | vllm-tune doctor --log -
  vllm-tune doctor --url http://127.0.0.1:8000 --config config.yml --detect-hardware"""

import argparse
import dataclasses
import time
from statistics import fmean
from typing import Any

from vllm_tune.catalogue.sources import read_source
from vllm_tune.cli import console, options
from vllm_tune.cli.findings import print_findings
from vllm_tune.cli.inputs import Inputs
from vllm_tune.deploy.inspect import inspect
from vllm_tune.deploy.request import Changes, Target
from vllm_tune.documents.text import read_text
from vllm_tune.engine.defaults import SEQS, TOKENS, resolve
from vllm_tune.errors import TuneError, UnreachableError, UsageError
from vllm_tune.measure.doctor.advice import advise
from vllm_tune.measure.doctor.limits import Settings, binding_limit
from vllm_tune.measure.doctor.log import Start, read_log
from vllm_tune.measure.doctor.metrics import Observation, Scrape, observe, parse_scrape
from vllm_tune.measure.doctor.start_up import capacity, start_findings
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding, errors
from vllm_tune.settings.secrets import public_url

USAGE = "%(prog)s [--log FILE] [--url URL | --metrics FILE...] [options]"
SAMPLES = 16


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--log", metavar="FILE", help="vLLM's log, or - for standard input")
    source = parser.add_mutually_exclusive_group()
    source.add_argument("--url", help="sample this server's /metrics; sends no inference requests")
    source.add_argument("--metrics", nargs="+", metavar="FILE", help="saved scrapes, oldest first")
    parser.add_argument(
        "--window",
        type=options.duration,
        default=30,
        metavar="TIME",
        help="how long to sample (default: 30s)",
    )
    parser.add_argument("--config", metavar="FILE", help="the server's config.yml")
    options.add_options(parser, {"target": options.TARGET, "workload": options.WORKLOAD})
    options.add_format(parser)


def run(args: argparse.Namespace) -> int:
    if not (args.log or args.url or args.metrics):
        raise UsageError(
            "there is nothing to examine", "Add --log FILE, --url URL or --metrics FILE."
        )
    start, findings = _examine_log(args.log) if args.log else (Start([]), [])
    logged = capacity(start)
    args.vllm_version = args.vllm_version or logged["vllm_version"]
    target = Inputs().target(args)
    evaluation = _subject(args.config, target) if args.config else None
    report: dict[str, Any] = {"log": logged} if args.log else {}
    if found := evaluation and evaluation.estimate:
        report["predicted"] = {
            "kv_cache_tokens": found.kv_cache_tokens,
            "max_concurrency": round(found.max_concurrency, 2),
        }
    if seen := _observation(args, start):
        settings = _settings(evaluation, start, logged)
        limit = binding_limit(seen, settings, target.workload)
        findings += advise(limit, seen, settings, evaluation)
        report |= {"limit": limit.value, "observed": dataclasses.asdict(seen)}
        report["workload"] = " ".join(seen.workload.options())
    if args.format == "json":
        console.print_json({"findings": [finding._asdict() for finding in findings], **report})
    else:
        _print(report, findings)
    return 1 if errors(findings) else 0


def _examine_log(path: str) -> tuple[Start, list[Finding]]:
    *earlier, start = read_log(path)
    findings = list(start_findings(start))
    is_vllms = any(event.kind not in ("exception", "killed", "ready") for event in start.events)
    if not is_vllms and all(finding.code == "unknown-failure" for finding in findings):
        raise TuneError(
            f"{'standard input' if path == '-' else path} does not look like a vLLM log",
            "Give the server's output from its start, with stderr (2>&1).",
        )
    if not (start.all("ready") or start.all("load") or errors(findings)):
        # In a crash loop, the newest attempt has often not failed yet.
        findings += errors(start_findings(earlier[-1])) if earlier else []
        message = "the log ends before the server is ready"
        findings.append(
            Finding("still-starting", "note", None, message, "Wait, or see if it was killed.")
        )
    return start, findings


def _subject(path: str, target: Target) -> Evaluation:
    recipe = read_source(path, (), console.note)
    return inspect(recipe, target, Changes())


def _settings(evaluation: Evaluation | None, start: Start, logged: dict[str, Any]) -> Settings:
    seqs, tokens = start.argument("max_num_seqs"), logged["max_num_batched_tokens"]
    tokens = tokens or start.argument("max_num_batched_tokens")
    if evaluation and evaluation.scenario and evaluation.scenario.platform:
        effective = resolve(evaluation.launch, evaluation.scenario)
        return Settings(seqs or effective.max_num_seqs, tokens or effective.max_num_batched_tokens)
    if evaluation:
        return Settings(
            seqs or evaluation.launch.number(SEQS), tokens or evaluation.launch.number(TOKENS)
        )
    return Settings(seqs, tokens)


def _observation(args: argparse.Namespace, start: Start) -> Observation | None:
    if args.url:
        return observe(_sample(args.url, args.window))
    if args.metrics:
        return observe([parse_scrape(read_text(path), path) for path in args.metrics])
    running, waiting, usage = (start.numbers("load", index) for index in range(3))
    if not (
        usage and any(waiting)
    ):  # the log's periodic line shows a queue, but cannot show health
        return None
    queued = fmean(map(bool, waiting))
    return Observation(
        len(usage), 1, fmean(running), max(running), fmean(waiting), queued, fmean(usage) / 100
    )


def _sample(address: str, window_s: float) -> list[Scrape]:
    from vllm_tune.catalogue.http import get

    base = (address if "://" in address else f"http://{address}").rstrip("/").removesuffix("/v1")
    url = base if base.endswith("/metrics") else f"{base}/metrics"
    scrapes: list[Scrape] = []
    began = time.monotonic()
    with console.progress("Sampling /metrics") as update:
        for index in range(SAMPLES):
            time.sleep(max(began + window_s * index / (SAMPLES - 1) - time.monotonic(), 0))
            try:
                scrapes.append(parse_scrape(get(url)[1], public_url(url), time.monotonic()))
            except UnreachableError:
                if not scrapes:  # later on, the server may only be restarting
                    raise
            update(index + 1, SAMPLES)
    return scrapes


def _print(report: dict[str, Any], findings: list[Finding]) -> None:
    if logged := report.get("log"):
        predicted = report.get("predicted", {})
        labels = {
            "weights_gib": "Weights (GiB a rank)",
            "kv_cache_gib": "KV cache (GiB a rank)",
            "kv_cache_tokens": "KV tokens",
            "max_model_len": "Context",
            "max_concurrency": "Maximum concurrency",
            "max_num_batched_tokens": "Token budget",
        }
        console.say(
            "The server started." if logged["started"] else "The log shows no finished start."
        )
        rows = [
            (
                label,
                f"{logged[key]:,}",
                f"predicted: {predicted[key]:,}" if key in predicted else "",
            )
            for key, label in labels.items()
            if logged[key] is not None
        ]
        if rows:
            console.table(rows)
    print_findings(findings, "text")
    if report.get("workload"):
        console.say(f"Observed workload: {report['workload']}")
