"""Recipe in, files out."""

import json
import os
import shlex
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from vllm_tune.commands.deployments import Deployment, plan_deployment, render_deployment
from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.option import switch
from vllm_tune.commands.options import FORCE_HELP, AnyPath, DeploymentOptions, writing
from vllm_tune.commands.planning import describe
from vllm_tune.commands.saving import pending_changes, save
from vllm_tune.deploy.files import CONFIG, ENV, SERVE
from vllm_tune.deploy.plan import Plan, Process
from vllm_tune.errors import CannotRunError, TuneError, UsageError
from vllm_tune.formats.sets import text_of
from vllm_tune.formats.writer import write_all
from vllm_tune.rules.finding import Finding
from vllm_tune.settings.launch import Value
from vllm_tune.settings.placeholders import map_text, unmark
from vllm_tune.settings.withholding import secret_decisions

if TYPE_CHECKING:
    from vllm_tune.engine.speed.performance import Performance


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ConvertOptions(DeploymentOptions):
    """A deployment, and how its files are written."""

    force: bool = writing("", FORCE_HELP, switch, False)
    check: bool = writing("", "write nothing; exit 1 on drift", switch, False)
    in_place: bool = writing("", "fit the launches in SOURCE, and edit that file", switch, False)
    validation_result_out: AnyPath | None = writing("FILE", "write READY, SKIP or ERROR")


class Decision(NamedTuple):
    key: str
    # None for a setting that was removed.
    value: Value
    origin: str
    reason: str


class Prediction(NamedTuple):
    """Of one replica."""

    kv_cache_tokens: int
    max_concurrency: float
    max_model_len: int


class ProcessSummary(NamedTuple):
    name: str
    config: Mapping[str, Value]
    env: Mapping[str, str]
    changes: tuple[Decision, ...]
    predicted: Prediction | None
    # Under the stated load, or this server's share of it.
    performance: "Performance | None"
    fits: bool | None
    unmodelled: tuple[str, ...]


class Drift(NamedTuple):
    """A file that differed from what the options give."""

    path: Path
    diff: str
    is_removed: bool


class Conversion(NamedTuple):
    recipe: str
    # The model on its target, or the recipe if there is no target.
    title: str
    vllm_version: str
    folder: Path
    files: tuple[Path, ...]
    processes: tuple[ProcessSummary, ...]
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]
    # The shell command that starts it; None for several processes, which have a README.md.
    start: str | None
    drift: tuple[Drift, ...] = ()


def convert(options: ConvertOptions, inputs: Inputs | None = None) -> Conversion:
    """Write a launch's config.yml and env.sh, fitted to the target if one is named."""
    (conversion,) = convert_all(options, inputs or Inputs())
    return conversion


def convert_all(
    options: ConvertOptions, inputs: Inputs, manifest: str | None = None
) -> list[Conversion]:
    _require_own_path(options)
    try:
        if options.in_place and not manifest:
            return [_in_place(options, inputs)]
        deployments = (
            _from_manifest(manifest, options, inputs) if manifest else [_one(options, inputs)]
        )
        ready = _validation_result(options, "READY")
        if options.check:
            pending = pending_changes(deployments)
            write_all(ready)
        else:
            pending = save(deployments, options.force, ready)
    except TuneError as error:
        if error.code != "path-clash":
            status = "SKIP" if isinstance(error, CannotRunError) else "ERROR"
            code = error.code.upper().replace("-", "_")
            write_all(_validation_result(options, status, code, error.cause))
        raise
    drift: dict[int, list[Drift]] = {id(deployment): [] for deployment in deployments}
    for deployment, change in pending:
        is_new = change.old is None and not options.check  # its diff would be the whole file
        diff = "" if is_new else change.diff()
        drift[id(deployment)].append(Drift(change.path, diff, change.new is None))
    return [summarise(d)._replace(drift=tuple(drift[id(d)])) for d in deployments]


def _require_own_path(options: ConvertOptions) -> None:
    """The validation result replaces only an earlier one."""
    old = text_of(Path(options.validation_result_out or os.devnull)) or ""
    if old.strip() and not ('"schema_version"' in old and '"status"' in old):
        raise UsageError(
            f"--validation-result-out {options.validation_result_out} holds something else",
            "Give it a path of its own.",
            "path-clash",
        )


def _in_place(options: ConvertOptions, inputs: Inputs) -> Conversion:
    from vllm_tune.commands.in_place import edit_in_place  # this loads every reader and editor

    plan, path, diffs = edit_in_place(options, inputs, is_dry_run=options.check)
    write_all(_validation_result(options, "READY"))
    drift = tuple(Drift(changed, diff, is_removed=False) for changed, diff in diffs.items())
    return _summarise_plan(plan, path.parent, tuple(diffs) or (path,), None)._replace(drift=drift)


def _one(options: ConvertOptions, inputs: Inputs) -> Deployment:
    deployment = render_deployment(plan_deployment(options, inputs), options)
    result = options.validation_result_out
    taken = map(os.path.realpath, [*deployment.files, options.source or ""])
    if result and os.path.realpath(result) in taken:
        raise UsageError(
            f"--validation-result-out {result} is also an input or an output",
            "Give it a path of its own.",
            "path-clash",
        )
    return deployment


def _from_manifest(path: str, options: ConvertOptions, inputs: Inputs) -> list[Deployment]:
    from vllm_tune.commands.manifest import OPTIONS, build_manifest

    # With --check, another release previews an upgrade.
    refused = OPTIONS.keys() - (["vllm_version"] if options.check else [])
    if stray := next((option for option, _ in options.given() if option.field in refused), None):
        raise UsageError(f"{stray.name} does not go with --manifest", "Put it under `defaults:`.")
    return build_manifest(path, inputs, options.vllm_version)


def _validation_result(
    options: ConvertOptions, status: str, code: str | None = None, reason: str | None = None
) -> dict[Path, str]:
    """The upstream converter's validation result, if one was asked for."""
    result = {"schema_version": 1, "status": status, "reason_code": code, "reason": reason}
    path = options.validation_result_out
    return {Path(path): json.dumps(result, indent=2) + "\n"} if path else {}


def summarise(deployment: Deployment) -> Conversion:
    start = _start_command(deployment.paths) if deployment.plan.is_single else None
    return _summarise_plan(deployment.plan, deployment.folder, tuple(deployment.files), start)


def _summarise_plan(
    plan: Plan, folder: Path, files: tuple[Path, ...], start: str | None
) -> Conversion:
    return Conversion(
        recipe=plan.recipe.label,
        title=unmark(describe(plan.processes[0].evaluation, plan.recipe)),
        vllm_version=plan.table.label,
        folder=folder,
        files=files,
        processes=tuple(map(_summarise_process, plan.processes)),
        findings=plan.findings,
        notes=tuple(map(unmark, plan.notes)),
        start=start,
    )


def _summarise_process(process: Process) -> ProcessSummary:
    launch, evaluation = process.launch, process.evaluation
    decisions = launch.decisions.values()
    predicted = None
    if found := evaluation.estimate:
        length = found.effective.max_model_len
        predicted = Prediction(found.kv_cache_tokens, found.max_concurrency, length)
    # A launch that is edited in place still has its secrets.
    shown = launch.apply(secret_decisions(launch)) if process.server.stays_in_place else launch
    return ProcessSummary(
        name=process.server.name,
        config=map_text(unmark, dict(shown.flags)),
        env=map_text(unmark, dict(shown.env)),
        changes=tuple(
            Decision(d.key, map_text(unmark, d.value), d.origin.label, d.reason) for d in decisions
        ),
        predicted=predicted,
        performance=evaluation.performance,
        fits=evaluation.fits,
        unmodelled=evaluation.unmodelled,
    )


def _start_command(paths: Mapping[str, Path]) -> str:
    quoted = {name: shlex.quote(str(path)) for name, path in paths.items()}
    if "kubernetes.yml" in paths:
        return f"kubectl apply -k {shlex.quote(str(paths['kubernetes.yml'].parent))}"
    if "compose.yml" in quoted:
        return f"docker compose -f {quoted['compose.yml']} up"
    if SERVE in quoted:
        return f"sh {quoted[SERVE]}"
    return f"source {quoted[ENV]} && vllm serve --config {quoted[CONFIG]}"
