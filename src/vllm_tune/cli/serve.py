"""Convert, then become `vllm serve` on the files just written. Fit for a container's entry point.

example:
  vllm-tune serve smollm2-cpu --detect-hardware --set host=127.0.0.1"""

import argparse
import os
import shutil
import signal
import sys

from vllm_tune.cli import console, options, summary
from vllm_tune.cli.deployments import plan_deployment, render_deployment
from vllm_tune.cli.inputs import Inputs
from vllm_tune.cli.saving import save
from vllm_tune.deploy.files import CONFIG, ENV, SERVE
from vllm_tune.deploy.notices import locate_files
from vllm_tune.deploy.plan import Plan
from vllm_tune.errors import TuneError, UsageError

USAGE = "%(prog)s [SOURCE | --model ID] [options]"
LAUNCH = '. "$1" && exec vllm serve --config "$2"'


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("source", nargs="?", metavar="SOURCE", help=options.SOURCE_HELP)
    options.add_options(parser, {**options.DEPLOYMENT, "writing": (options.FORCE,)})
    parser.add_argument("--process", metavar="NAME", help="which one, if the recipe has several")
    options.add_format(parser)


def run(args: argparse.Namespace) -> int:
    plan = plan_deployment(args, Inputs())
    names = [process.server.name for process in plan.processes]
    if not plan.is_single and args.process not in names:
        raise UsageError(
            "this recipe has several processes", f"Add --process {' or '.join(names)}."
        )
    plan = _with_files_located(plan, [args.output, os.path.dirname(args.source or "")])
    if not shutil.which("vllm"):
        raise TuneError("`vllm` is not on PATH", "Install vLLM, or activate its environment.")
    deployment = render_deployment(plan, args)
    summary.print_notes(plan)
    save([deployment], args.force)
    if args.format == "json":
        console.print_json(summary.as_json(deployment))
    paths = {name: str(path.absolute()) for name, path in deployment.paths.items()}
    script = paths.get(SERVE if plan.is_single else f"{args.process}/{SERVE}")
    command = [script] if script else ["-c", LAUNCH, "sh", paths[ENV], paths[CONFIG]]
    sys.stdout.flush()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    os.execvp("sh", ["sh", *command])


def _with_files_located(plan: Plan, folders: list[str]) -> Plan:
    processes = (
        process._replace(
            evaluation=process.evaluation.changed(locate_files(process.launch, folders))
        )
        for process in plan.processes
    )
    return plan._replace(processes=tuple(processes))
