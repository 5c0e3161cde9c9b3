"""Turn a model or recipe into config.yml and env.sh. With a target, fit it to that hardware.

examples:
  vllm-tune convert smollm2-cpu --detect-hardware
  vllm-tune convert Qwen/Qwen3-32B --gpu h100:2 -o deploy/qwen
  vllm-tune convert deployment.yaml --in-place --gpu h100:2 --concurrency 64
  vllm-tune convert --manifest vllm-tune.yml --check"""

import argparse
from collections.abc import Sequence

from vllm_tune.cli import console, options, summary
from vllm_tune.commands.convert import Conversion, ConvertOptions, convert_all
from vllm_tune.commands.inputs import Inputs
from vllm_tune.errors import UsageError

USAGE = "%(prog)s [SOURCE | --manifest FILE] [options]"
# The upstream converter writes sweep scripts from these; we run the sweep itself.
UPSTREAM_SWEEP_FLAGS = (
    "--sweep-stage --sweep-out-dir --generate-sweep --generate-scheduler-sweep "
    "--generate-full-sweep --generate-parallel-layout-sweep --generate-concurrency-sweep"
)


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_options(parser, ConvertOptions.declared())
    parser.add_argument("--manifest", metavar="FILE", help="build each deployment that FILE lists")
    options.add_format(parser)
    hidden = UPSTREAM_SWEEP_FLAGS.split()
    parser.add_argument(*hidden, dest="sweep", nargs="?", const=True, help=argparse.SUPPRESS)


def run(args: argparse.Namespace) -> int:
    if args.sweep:
        raise UsageError("convert writes no sweep scripts", "Run `vllm-tune sweep config.yml`.")
    results = convert_all(options.read(ConvertOptions, args), Inputs(console.choose), args.manifest)
    for result in results:
        summary.print_notes(result, f"{result.folder}: " if args.manifest else "")
    if args.check:
        return _report_drift(results, args.format)
    changed = [file for result in results for file in result.drift]
    for file in changed:
        if file.is_removed:
            console.note(f"Removed {file.path}, which the deployment no longer has.")
    if args.format == "json":
        console.print_json({"deployments": results} if args.manifest else results[0])
    elif args.manifest:
        console.say(f"{len(results)} deployments; {len(changed)} file(s) changed.")
    elif args.in_place:
        summary.print_changes(results[0])
        print(console.plain("".join(file.diff for file in changed)), end="")
        console.say(
            f"{'Edited' if changed else 'Unchanged:'} {', '.join(map(str, results[0].files))}"
        )
    else:
        summary.print_summary(results[0])
    return 0


def _report_drift(results: Sequence[Conversion], format_name: str) -> int:
    drift = [file for result in results for file in result.drift]
    if format_name == "json":
        console.print_json({"drift": drift})
    elif drift:
        print(console.plain("".join(file.diff for file in drift)), end="")
        console.note(f"{len(drift)} file(s) would change. Run again without --check to write them.")
    else:
        console.say("Up to date.")
    return 1 if drift else 0
