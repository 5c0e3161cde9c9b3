"""Find a faster config by measuring real servers, and keep it only if the gain is proven.

example:
  vllm-tune sweep config.yml --detect-hardware --input-tokens 256 \\
      --output-tokens 64 --concurrency 8 --budget 30m"""

import argparse
import contextlib
import json
import os
import shutil
import signal
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_tune.catalogue.sources import read_source
from vllm_tune.cli import console, options
from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.inspect import inspect
from vllm_tune.commands.option import duration
from vllm_tune.commands.options import FORCE_HELP, TargetOptions
from vllm_tune.documents.text import read_text
from vllm_tune.errors import TuneError, UsageError
from vllm_tune.formats.config_yml import launch_flags
from vllm_tune.formats.seal import checksum
from vllm_tune.formats.writer import write_all
from vllm_tune.measure.sweep import report
from vllm_tune.measure.sweep.journal import Journal
from vllm_tune.measure.sweep.runner import Runner
from vllm_tune.measure.sweep.search import Search, Space
from vllm_tune.measure.sweep.space import STAGES, build_space
from vllm_tune.measure.sweep.tuned_files import tuned_files
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.settings.placeholders import names_in
from vllm_tune.settings.ranks import spans_machines
from vllm_tune.settings.release import metadata_beside, version_of

USAGE = "%(prog)s CONFIG --concurrency N [options]"
# A cold start with compilation, and one load. Only --dry-run needs the guess.
TYPICAL_TRIAL_S = 180
INPUT_ATTEMPTS = 2


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("config", metavar="CONFIG", help="a config.yml; the env.sh beside it is used too")
    add("--budget", type=duration, default=1800, metavar="TIME", help="default: 30m")
    add("--stage", action="append", choices=(*STAGES, "all"), metavar="STAGE",
        help=f"{', '.join(STAGES)} or all (default: all but context)")  # fmt: skip
    add(
        "--dataset",
        metavar="FILE",
        help='JSON lines with a "prompt" each (default: random prompts)',
    )
    add("--allow-lossy", action="store_true", help="also try knobs that can change output quality")
    add("--vllm", metavar="PATH", default="vllm", help="the vLLM executable")
    add("--timeout", type=duration, default=1200, metavar="TIME",
        help="when a start or a load counts as hung (default: 20m)")  # fmt: skip
    add("--dry-run", action="store_true", help="show the plan, and start nothing")
    add(
        "-o",
        "--output",
        metavar="DIR",
        help="for the journal and report (default: sweep/ beside CONFIG)",
    )
    add("--force", action="store_true", help=FORCE_HELP)
    options.add_options(parser, TargetOptions.declared())
    options.add_format(parser)


def run(args: argparse.Namespace) -> int:
    vllm = shutil.which(args.vllm)
    if not (vllm or args.dry_run):
        raise TuneError(
            f"cannot find the executable {args.vllm}", "Install vLLM, or name it with --vllm PATH."
        )
    evaluation = _subject(args, vllm)
    stages = STAGES if "all" in (args.stage or ()) else args.stage or STAGES[:-1]
    space = build_space(evaluation, stages, args.allow_lossy)
    if args.stage == ["concurrency"] and not space.finds_concurrency:
        raise UsageError("this stage needs an objective", "Add --ttft-sla-ms or --tpot-sla-ms.")
    prompts = read_text(args.dataset) if args.dataset else ""
    if args.dataset:  # a prompt that came twice would be served from the prefix cache
        space = replace(space, most_requests=sum(map(bool, prompts.splitlines())))
    if not vllm or args.dry_run:
        return _dry_run(space, args)
    folder = Path(args.output or Path(args.config).with_name("sweep"))
    tuned_files(
        Path(args.config), evaluation, {}, "", args.force
    )  # refuse now, not after half an hour
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with Journal(
            folder / "journal.jsonl", _inputs(evaluation, stages, args, prompts)
        ) as journal:
            dataset = Path(args.dataset).absolute() if args.dataset else None
            runner = Runner(evaluation, os.path.abspath(vllm), folder, dataset, args.timeout)
            with contextlib.closing(runner):
                search = _search(space, journal, runner, args.budget)
    except OSError as error:
        raise TuneError(
            f"cannot write in {folder}: {error.strerror}",
            "Make room, and run this again to resume.",
        ) from None
    except KeyboardInterrupt:
        console.note("Stopped. Run the same command again to resume.")
        raise
    _finish(search, evaluation, folder, args)
    return 0


def _subject(args: argparse.Namespace, vllm: str | None) -> Evaluation:
    if not os.path.isfile(args.config):
        raise TuneError(f"{args.config} is not a file", "Make one with `vllm-tune convert`.")
    metadata = metadata_beside(vllm) if vllm else None
    args.vllm_version = args.vllm_version or (metadata and version_of(metadata))
    args.detect_hardware = args.detect_hardware or not (
        args.host_file or args.gpu
    )  # the servers run here
    target = Inputs().target(options.read(TargetOptions, args))
    if not target.workload.in_flight:
        raise UsageError("a sweep needs a load", "Add --concurrency N or --target-qps RATE.")
    recipe = read_source(args.config, (), console.note)
    for text in recipe.notes:
        console.note(text)
    evaluation = inspect(recipe, target)
    launch = evaluation.launch
    if (
        len(recipe.servers) > 1
        or spans_machines(launch)
        or launch_flags(launch)
        or not launch.text("model")
    ):
        raise TuneError(
            "a sweep needs one whole server on this machine",
            "Give a config with a model and no $NAME.",
        )
    if unset := sorted(set(names_in(dict(launch.env))) - os.environ.keys()):
        raise TuneError(f"the config needs ${unset[0]}, which is not set", "Export it first.")
    return evaluation


def _inputs(
    evaluation: Evaluation, stages: Sequence[str], args: argparse.Namespace, prompts: str
) -> dict[str, Any]:
    """What a journal's results hold for. The budget is left out, so that it can be extended."""
    scenario, launch = evaluation.scenario, evaluation.launch
    host = scenario.host and (
        scenario.host.cpu_model,
        len(scenario.host.allowed_cpus),
        scenario.host.cpu_quota,
    )
    return {
        "config": [launch.flags, launch.env, launch.preloads],
        "workload": [scenario.workload.record(), checksum(prompts)],
        "stages": [sorted(stages), args.allow_lossy],
        "hardware": [host, [gpu.name for gpu in scenario.gpus]],
        "vLLM version": evaluation.scenario.release.label,
    }


def _dry_run(space: Space, args: argparse.Namespace) -> int:
    moves = [(knob, move) for knob in space.knobs for move in knob.moves]
    starts = 1 + sum(not knob.only_if_binding for knob, _ in moves) + 2 * bool(moves)
    seconds = min(starts * TYPICAL_TRIAL_S, args.budget)
    if args.format == "json":
        listed = [{"knob": knob.name, "changes": move} for knob, move in moves]
        console.print_json({"moves": listed, "server_starts": starts, "estimated_seconds": seconds})
        return 0
    rows = [
        (k.name, report.describe(m) + (f" (if {k.lifts})" if k.only_if_binding else ""))
        for k, m in moves
    ]
    rows += (
        [("concurrency", "the highest that meets the objectives")]
        if space.finds_concurrency
        else []
    )
    rows += [("context", f"up to {length:,} tokens") for length, _ in space.contexts[:1]]
    console.table([("the input", "as it is"), *rows], indent="")
    console.say(
        f"At most {starts} server starts with one round of confirmation: about {seconds / 60:.0f} "
        f"min, guessing {TYPICAL_TRIAL_S} s each, of a budget of {args.budget / 60:.0f} min."
    )
    return 0


def _search(space: Space, journal: Journal, runner: Runner, budget_s: float) -> Search:
    if journal.trials:
        console.note(f"Resuming after {len(journal.trials)} trial(s).")
    input_failures = 0
    with console.progress("Sweeping") as update:
        while step := (search := Search(space, journal.trials, budget_s)).next_step():
            number = len(journal.trials) + 1
            update(budget_s - search.left_s, budget_s, f"Trial {number}: {step.phase}")
            trial = runner.run(step, number)
            journal.record(trial)
            what = f"{report.describe(step.candidate)}; {step.concurrency} at once"
            console.labelled(f"{number} {step.phase}", "cyan", f"{what}: {report.outcome(trial)}")
            input_failures += bool(trial.failure and not search.baseline)
            if input_failures == INPUT_ATTEMPTS:
                raise TuneError(
                    f"the input config does not serve: {trial.failure}",
                    f"See `vllm-tune doctor --log {runner.folder}/trial-{number}/server.log`.",
                )
    return search


def _finish(search: Search, evaluation: Evaluation, folder: Path, args: argparse.Namespace) -> None:
    reason = f"with the other measured values, {report.speedup(search):.2f}x the input's tokens/s"
    files = (
        tuned_files(Path(args.config), evaluation, search.winner, reason, args.force)
        if search.winner
        else {}
    )
    results = report.results(search)
    files[folder / "results.json"] = json.dumps(results, indent=2) + "\n"
    files[folder / "report.html"] = report.render_html(search, evaluation.launch.text("model"))
    write_all(files)
    if args.format == "json":
        console.print_json({**results, "files": list(files)})
        return
    for line in results["conclusions"]:
        console.say(line)
    if search.winner:
        console.say(f"To keep it in `convert`: {results['options']}")
    console.say(f"Wrote {', '.join(map(str, files))}")
