"""The root cause of a failed start, and the capacity of a good one."""

import re
from collections.abc import Iterator
from typing import Any

from vllm_tune.engine.scenario import Scenario
from vllm_tune.errors import TuneError
from vllm_tune.measure.doctor.causes import Cause, change_for, known_causes, out_of_memory
from vllm_tune.measure.doctor.log import (
    DEATHS,
    ERRORS,
    EXCEPTIONS,
    Event,
    Start,
    is_fatal,
    read_log,
)
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding, errors
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch, Origin
from vllm_tune.settings.secrets import redact

LONGEST_QUOTE = 300
# These only pass on a failure that was logged before them.
WRAPPERS = re.compile(
    r"initialization failed|(?:See|for the) root cause|EngineDeadError|ValidationError|Cancelled"
    r"|Connection|BrokenPipe|EOFError|Traceback \(most"
)
# Any program's log may hold these.
COMMON_KINDS = (*ERRORS, *DEATHS, "ready", "request", "exited")
NUMA_FIXES = {
    "policy_denied": "Add the SYS_NICE capability.",
    "numa_denied": "Add the SYS_NICE capability, and allow migrate_pages in the seccomp profile; "
    "seccomp=unconfined does, but drops the whole filter.",
}


def examine_log(path: str) -> tuple[Start, list[Finding]]:
    """The last start in the log, and what is wrong with it."""
    *earlier, start = read_log(path)
    findings = list(start_findings(start))
    is_vllms = any(event.kind not in COMMON_KINDS for event in start.events)
    if not is_vllms and all(finding.code == "unknown-failure" for finding in findings):
        raise TuneError(
            f"{'standard input' if path == '-' else path} does not look like a vLLM log",
            "Give the server's output from its start, with stderr (2>&1).",
        )
    if not (start.ready or errors(findings)):
        # In a crash loop, the newest attempt has often not failed yet.
        findings += errors(start_findings(earlier[-1])) if earlier else []
        findings.append(_unfinished(start, was_restarted=bool(earlier)))
    return start, findings


def _unfinished(start: Start, was_restarted: bool) -> Finding:
    if start.all("kv_cache_tokens") or start.all("weights_gib"):
        stage = "Compiling and capturing graphs take minutes on a first start"
    elif start.all("nccl"):
        stage = "If it stays here with busy GPUs, the ranks hang in NCCL: try NCCL_P2P_DISABLE=1"
    else:
        stage = "Downloading or reading the weights can take long"
    gone = "If the process is gone, a kill left no line here: see its exit code, and dmesg."
    message = f"the log ends before the {'restarted ' if was_restarted else ''}server is ready"
    return Finding("still-starting", "note", None, message, f"{stage}. {gone}")


def start_findings(start: Start) -> Iterator[Finding]:
    if failure := _root_cause(start):
        yield failure
    kind = next((kind for kind in reversed(NUMA_FIXES) if start.all(kind)), None)
    if kind and not (failure and failure.code == "numa-not-permitted"):
        message = "the container may not bind memory to NUMA nodes, which costs speed"
        yield Finding("numa-not-permitted", "warning", None, message, NUMA_FIXES[kind])


def _suspects(start: Start) -> list[Event]:
    """The lines that may say why the server is down; none if it is up, or was stopped."""
    suspects = [e for e in start.events if e.kind in (*ERRORS, *DEATHS) and is_fatal(e)]
    stops = start.all("stopping") + start.all("stopped")
    if not (ready := start.ready):
        return sorted(suspects + stops + start.all("exited"))
    # It survived whatever came before, and an orderly stop logs errors of its own.
    stop = min((event for event in stops if event > ready), default=None)
    serving = [event for event in suspects if event > ready and not (stop and event > stop)]
    if not any(event.kind in DEATHS or "EngineDeadError" in event.line for event in serving):
        return []  # only requests failed
    # Of an exception that each rank raises we keep the last, which may follow the stop it caused.
    return serving + [e for e in suspects if stop and e > stop and e.kind in EXCEPTIONS]


def _root_cause(start: Start) -> Finding | None:
    suspects = _suspects(start)
    raised = [e for e in suspects if e.kind in ERRORS and not WRAPPERS.search(e.line)]
    # NCCL warns of much that it survives, so its lines only explain an error of its own.
    details = start.all("nccl_warning") if any("nccl" in e.line.lower() for e in raised) else []
    details += start.all("no_platform") if suspects else []
    for cause in known_causes():
        for event in suspects + details:
            is_outranked = cause.is_last_resort and raised and raised[0] < event
            if cause.shows_in(event.line) and not is_outranked:
                return _finding(cause, event, start)
    if not suspects and (start.ready or not start.all("engine_failed")):
        return None
    for frame in raised[0].frames if raised else ():
        if place := next((cause for cause in known_causes() if cause.arises_in(frame)), None):
            likely = place._replace(fix=f"Going only by where it was raised: {place.fix}")
            return _finding(likely, raised[0], start)
    message = _quote(raised[0] if raised else suspects[-1]) if suspects else "the engine failed"
    fix = "We do not know this failure; its traceback is just above it in the log."
    return Finding("unknown-failure", "error", None, message, fix)


def _quote(event: Event) -> str:
    """The line's first sentences, without vLLM's general advice."""
    advice = r" (?:Try increasing|Please |Decrease |See https|Including non-|Supported archit)"
    return redact(re.split(advice, event.figures[0])[0])[:LONGEST_QUOTE].rstrip(". ")


def _finding(cause: Cause, event: Event, start: Start) -> Finding:
    cause = out_of_memory(event, start) if cause.code == "out-of-memory" else cause
    flag = re.search(r"error: (?:unrecognized arguments:|argument) --([\w-]+)", event.line)
    key, change = flag[1] if flag else cause.key, change_for(cause, event.line, start)
    return Finding(cause.code, "error", key, _quote(event), cause.fix, change=change)


def as_logged(start: Start, release: FlagTable) -> Evaluation:
    """The launch as far as the log shows it, for when its config is not at hand."""
    flags = {flag: value for flag, value in start.flags().items() if flag in release.flags}
    return Evaluation(Launch.of(flags), Scenario(release))


def with_evaluated_change(finding: Finding, evaluation: Evaluation) -> Finding:
    """The finding, with its change in its advice unless that would bring a new error."""
    if not finding.change:
        return finding
    is_news = finding.change.applied_to(evaluation.launch).settings
    # A log lists only some flags, so one that it lacks may still need unsetting.
    if not is_news and all(setting.value is not None for setting in finding.change.settings):
        fix = f"{finding.fix} It has {finding.change.options()} already; try another release."
        return finding._replace(fix=fix, change=None)
    trial = evaluation.changed(finding.change.made_by(Origin.USER))
    others = {error.code for error in evaluation.errors} - {finding.code}
    if new := [error for error in trial.errors if error.code not in others]:
        fix = f"{finding.fix} {finding.change.options()} is not enough: {new[0].message}."
        return finding._replace(fix=fix, change=None)
    tokens = trial.estimate.kv_cache_tokens if trial.fits and trial.estimate else 0
    outcome = f" ({tokens:,} KV tokens, predicted)" if tokens else ""
    return finding._replace(fix=f"{finding.fix} Use {finding.change.options()}{outcome}")


def capacity(start: Start) -> dict[str, Any]:
    """The figures that the log states. Of several ranks, the tightest counts."""
    lengths = start.numbers("concurrency") or start.numbers("max_model_len")
    # An extensible cache is sized twice, and only its extension says what it really holds.
    kinds = ("extended_cache_gib", "kv_cache_gib", "cpu_kv_cache_gib")
    sizes = next(filter(None, map(start.numbers, kinds)), [])
    counts = {
        "kv_cache_tokens": start.numbers("kv_cache_tokens"),
        "max_model_len": lengths,
        "max_num_batched_tokens": start.numbers("max_num_batched_tokens"),
    }
    return {
        "started": bool(start.ready),
        "vllm_version": next((event.figures[0] for event in start.all("version")), None),
        **{name: int(found[-1]) if found else None for name, found in counts.items()},
        "max_concurrency": next(reversed(start.numbers("concurrency", 1)), None),
        "kv_cache_gib": min(sizes, default=None),
        "weights_gib": max(start.numbers("weights_gib"), default=None),
    }
