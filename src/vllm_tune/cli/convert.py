"""Turn a recipe into config.yml and env.sh. With a target, fit it to that hardware.

examples:
  vllm-tune convert smollm2-cpu --detect-hardware
  vllm-tune convert --model Qwen/Qwen3-32B --gpu h100:2 -o deploy/qwen
  vllm-tune convert --manifest vllm-tune.yml --check"""

import argparse
import json
import os
from collections.abc import Sequence
from pathlib import Path

from vllm_tune.cli import console, options, summary
from vllm_tune.cli.deployments import Deployment, plan_deployment, render_deployment
from vllm_tune.cli.inputs import Inputs
from vllm_tune.cli.saving import pending_changes, save
from vllm_tune.errors import CannotRunError, TuneError, UsageError
from vllm_tune.formats.writer import write_all

USAGE = "%(prog)s [SOURCE | --model ID | --manifest FILE] [options]"
# The upstream converter writes sweep scripts from these; we run the sweep itself.
UPSTREAM_SWEEP_FLAGS = (
    "--sweep-stage --sweep-out-dir --generate-sweep --generate-scheduler-sweep "
    "--generate-full-sweep"
    " --generate-parallel-layout-sweep --generate-concurrency-sweep"
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help=options.SOURCE_HELP)
    options.add_options(parser, {**options.DEPLOYMENT, "writing": (options.FORCE,)})
    parser.add_argument("--manifest", metavar="FILE", help="build each deployment that FILE lists")
    parser.add_argument("--check", action="store_true", help="write nothing; exit 1 on drift")
    parser.add_argument(
        "--validation-result-out", metavar="FILE", help="write READY, SKIP or ERROR"
    )
    options.add_format(parser)
    hidden = UPSTREAM_SWEEP_FLAGS.split()
    parser.add_argument(*hidden, dest="sweep", nargs="?", const=True, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    try:
        if args.sweep:
            raise UsageError("convert writes no sweep scripts", "Run `vllm-tune sweep config.yml`.")
        deployments = _from_manifest(args) if args.manifest else [_from_options(args)]
        return _check(deployments, args) if args.check else _write(deployments, args)
    except TuneError as error:
        if error.code != "path-clash":
            outcome = "SKIP" if isinstance(error, CannotRunError) else "ERROR"
            write_all(_result(args, outcome, error.code.upper().replace("-", "_"), error.cause))
        raise


def _from_options(args: argparse.Namespace) -> Deployment:
    deployment = render_deployment(plan_deployment(args, Inputs()), args)
    result = args.validation_result_out
    taken = map(os.path.realpath, [*deployment.files, args.source or ""])
    if result and os.path.realpath(result) in taken:
        raise UsageError(
            f"--validation-result-out {result} is also an input or an output",
            "Give it a path of its own.",
            "path-clash",
        )
    summary.print_notes(deployment.plan)
    return deployment


def _from_manifest(args: argparse.Namespace) -> list[Deployment]:
    from vllm_tune.cli.manifest import OPTIONS, Manifest

    given = (o.name for o in OPTIONS.values() if getattr(args, o.dest) != o.settings.get("default"))
    if stray := "SOURCE" if args.source else next(given, None):
        raise UsageError(f"{stray} does not go with --manifest", "Put it under `defaults:` there.")
    manifest, inputs = Manifest(args.manifest), Inputs()
    deployments, failures = [], []
    owners: dict[str, str] = {}
    for label, entry in manifest.labelled_entries():
        try:
            entry_args = manifest.options(entry)
            deployment = render_deployment(plan_deployment(entry_args, inputs), entry_args)
            for path in deployment.files:
                if (owner := owners.setdefault(os.path.realpath(path), label)) != label:
                    raise TuneError(f"{owner} writes {path} too", "Give each its own output.")
        except TuneError as error:
            failures.append(type(error)(f"{label}: {error.cause}", error.next_step))
            console.report(failures[-1])
        else:
            summary.print_notes(deployment.plan, f"{deployment.folder}: ")
            deployments.append(deployment)
    if failures:
        kind = CannotRunError if all(isinstance(f, CannotRunError) for f in failures) else TuneError
        count = f"{len(failures)} of {len(failures) + len(deployments)} deployments failed"
        raise kind(count, "Nothing was written. Correct those above.", "manifest-failed")
    return deployments


def _check(deployments: Sequence[Deployment], args: argparse.Namespace) -> int:
    changes = [change for _, change in pending_changes(deployments)]
    write_all(_result(args, "READY"))
    if args.format == "json":
        console.print_json({"drift": [{"path": str(c.path), "diff": c.diff()} for c in changes]})
    elif changes:
        print(console.plain("".join(change.diff() for change in changes)), end="")
        console.note(
            f"{len(changes)} file(s) would change. Run again without --check to write them."
        )
    else:
        console.say("Up to date.")
    return 1 if changes else 0


def _write(deployments: Sequence[Deployment], args: argparse.Namespace) -> int:
    changes = save(deployments, args.force, _result(args, "READY"))
    for change in changes:
        if change.new is None:
            console.note(f"Removed {change.path}, which the deployment no longer has.")
    if args.format == "json":
        results = list(map(summary.as_json, deployments))
        console.print_json({"deployments": results} if args.manifest else results[0])
    elif args.manifest:
        console.say(f"{len(deployments)} deployments; {len(changes)} file(s) changed.")
    else:
        summary.print_summary(deployments[0], bool(changes))
    return 0


def _result(
    args: argparse.Namespace, status: str, code: str | None = None, reason: str | None = None
) -> dict[Path, str]:
    """The upstream converter's validation result, if one was asked for."""
    result = {"schema_version": 1, "status": status, "reason_code": code, "reason": reason}
    path = args.validation_result_out
    return {Path(path): json.dumps(result, indent=2) + "\n"} if path else {}
