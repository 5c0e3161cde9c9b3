"""Find a faster config by measuring real servers, and keep it only if the gain is proven.

example:
  vllm-tune sweep config.yml --detect-hardware --input-tokens 256 \\
      --output-tokens 64 --concurrency 8 --budget 30m"""

import argparse
import signal

from vllm_tune.cli import console, options
from vllm_tune.commands import sweep as sweeping
from vllm_tune.measure.sweep import report
from vllm_tune.measure.sweep.search import Search, Space
from vllm_tune.measure.sweep.trial import Trial

USAGE = "%(prog)s CONFIG --concurrency N [options]"
# A cold start with compilation, and one load. Only --dry-run needs the guess.
TYPICAL_TRIAL_S = 180


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_options(parser, sweeping.SweepOptions.declared())
    options.add_format(parser)


def run(args: argparse.Namespace) -> int:
    sweep = sweeping.prepare(options.read(sweeping.SweepOptions, args))
    for text in sweep.notes:
        console.note(text)
    if args.dry_run:
        _print_plan(sweep.space, sweep.options.budget, args.format)
        return 0
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    with console.progress("Sweeping") as update:

        def watch(search: Search, trial: Trial | None) -> None:
            update(sweep.options.budget - search.left_s, sweep.options.budget)
            if trial:
                what = f"{report.describe(trial.step.candidate)}; {trial.step.concurrency} at once"
                label = f"{len(search.trials)} {trial.step.phase}"
                console.labelled(label, "cyan", f"{what}: {report.outcome(search, trial)}")
            elif search.trials:
                console.note(f"Resuming after {len(search.trials)} trial(s).")

        try:
            results = sweeping.run(sweep, watch)
        except KeyboardInterrupt:
            console.note("Stopped. Run the same command again to resume.")
            raise
    if args.format == "json":
        console.print_json(results)
        return 0
    for line in results["conclusions"]:
        console.say(line)
    if results["improved"]:
        console.say(f"To keep it in `convert`: {results['options']}")
    console.say(f"Wrote {', '.join(map(str, results['files']))}")
    return 0


def _print_plan(space: Space, budget_s: float, format_name: str) -> None:
    moves = [(knob, move) for knob in space.knobs for move in knob.moves]
    starts = 1 + len([knob for knob, _ in moves if not knob.only_if_binding]) + (2 if moves else 0)
    seconds = min(starts * TYPICAL_TRIAL_S, budget_s)
    if format_name == "json":
        listed = [{"knob": knob.name, "changes": move} for knob, move in moves]
        console.print_json({"moves": listed, "server_starts": starts, "estimated_seconds": seconds})
        return
    rows = [("the input", "as it is")]
    for knob, move in moves:
        condition = f" (if {knob.lifts})" if knob.only_if_binding else ""
        rows.append((knob.name, report.describe(move) + condition))
    if space.finds_concurrency:
        rows.append(("concurrency", "the highest that meets the objectives"))
    rows += [("context", f"up to {length:,} tokens") for length, _ in space.contexts[:1]]
    console.table(rows, indent="")
    console.say(
        f"At most {starts} server starts with one round of confirmation: about {seconds / 60:.0f} "
        f"min, guessing {TYPICAL_TRIAL_S} s each, of a budget of {budget_s / 60:.0f} min."
    )
