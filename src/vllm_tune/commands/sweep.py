"""Confirm and better the prediction on real servers."""

import contextlib
import dataclasses
import json
import os
import shutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tune.catalogue.sources import read_source
from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.inspect import inspect
from vllm_tune.commands.option import among, duration, group, number, switch
from vllm_tune.commands.options import FORCE_HELP, AnyPath, TargetOptions
from vllm_tune.documents.text import read_text
from vllm_tune.errors import TuneError, UsageError
from vllm_tune.formats.config_yml import launch_flags
from vllm_tune.formats.seal import checksum
from vllm_tune.formats.writer import write_all
from vllm_tune.measure.sweep import page, report
from vllm_tune.measure.sweep.journal import Journal
from vllm_tune.measure.sweep.runner import Runner
from vllm_tune.measure.sweep.search import Search, Space
from vllm_tune.measure.sweep.space import STAGES, build_space
from vllm_tune.measure.sweep.trial import Trial
from vllm_tune.measure.sweep.tuned_files import tuned_files
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.settings.placeholders import names_in
from vllm_tune.settings.ranks import spans_machines
from vllm_tune.settings.release import metadata_beside, version_of

INPUT_ATTEMPTS = 2
trials = group("trials")


# fmt: off
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SweepOptions(TargetOptions):
    config: AnyPath = trials(
        "CONFIG", "a config.yml; the env.sh beside it is used too", default="", is_positional=True)
    budget: float = trials("TIME", "default: 30m", duration, 1800)
    stage: Sequence[str] = trials(
        "STAGE", f"{', '.join(STAGES)} or all (default: not context)", among(*STAGES, "all"), ())
    dataset: AnyPath | None = trials("FILE", 'JSON lines with a "prompt" each (default: random)')
    allow_lossy: bool = trials("", "also try changes that can alter the output", switch, False)
    vllm: str = trials("PATH", "the vLLM executable", default="vllm")
    port: int | None = trials("N", "the servers' port (default: a free one)", number(int, 65535))
    timeout: float = trials("TIME", "when a start or a load is hung (default: 20m)", duration, 1200)
    dry_run: bool = trials("", "show the plan, and start nothing", switch, False)
    output: AnyPath | None = trials(
        "DIR", "for the journal and report (default: sweep/ beside CONFIG)", aliases=("-o",))
    force: bool = trials("", FORCE_HELP, switch, False)
# fmt: on


class Sweep(NamedTuple):
    """A sweep that is ready to run."""

    options: SweepOptions
    evaluation: Evaluation
    space: Space
    # What its journal holds for. The budget is left out, so that it can be extended.
    inputs: dict[str, Any]
    notes: tuple[str, ...]


def prepare(options: SweepOptions) -> Sweep:
    vllm = shutil.which(options.vllm)
    if not (vllm or options.dry_run):
        cause = f"cannot find the executable {options.vllm}"
        raise TuneError(cause, "Install vLLM, or name it with --vllm PATH.")
    evaluation, notes = _evaluate(options, vllm)
    stages = STAGES if "all" in options.stage else options.stage or STAGES[:-1]
    space = build_space(evaluation, stages, options.allow_lossy)
    if options.stage == ("concurrency",) and not space.finds_concurrency:
        raise UsageError("this stage needs an objective", "Add --ttft-sla-ms or --tpot-sla-ms.")
    prompts = read_text(str(options.dataset)) if options.dataset else ""
    if options.dataset:  # a prompt that came twice would be served from the prefix cache
        space = dataclasses.replace(space, most_requests=sum(map(bool, prompts.splitlines())))
    scenario, launch = evaluation.scenario, evaluation.launch
    host = scenario.host
    machine = (host.cpu_model, len(host.allowed_cpus), host.cpu_quota) if host else None
    inputs = {
        "config": [launch.flags, launch.env, launch.preloads],
        "workload": [scenario.workload.record(), checksum(prompts)],
        "stages": [sorted(stages), options.allow_lossy],
        "hardware": [machine, [gpu.name for gpu in scenario.gpus]],
        "vLLM version": scenario.release.label,
    }
    located = dataclasses.replace(options, vllm=os.path.abspath(vllm or options.vllm))
    return Sweep(located, evaluation, space, inputs, notes)


def _evaluate(options: SweepOptions, vllm: str | None) -> tuple[Evaluation, tuple[str, ...]]:
    if not os.path.isfile(options.config):
        raise TuneError(f"{options.config or 'CONFIG'} is not a file", "Make one with `convert`.")
    metadata = metadata_beside(vllm) if vllm else None
    here = dataclasses.replace(
        options,
        vllm_version=options.vllm_version or (version_of(metadata) if metadata else None),
        detect_hardware=options.detect_hardware
        or not (options.host_file or options.gpu or options.cpu),
    )
    # The release is that of the vLLM that will run, whatever the header says.
    target = Inputs().target(here)._replace(is_release_open=False)
    if not target.workload.in_flight:
        raise UsageError("a sweep needs a load", "Add --concurrency N or --target-qps RATE.")
    notes: list[str] = []
    recipe = read_source(str(options.config), (), notes.append)
    evaluation = inspect(recipe, target)
    launch = evaluation.launch
    is_partial = len(recipe.servers) > 1 or spans_machines(launch)
    if is_partial or launch_flags(launch) or not launch.text("model"):
        cause = "a sweep needs one whole server on this machine"
        raise TuneError(cause, "Give a config with a model and no $NAME.")
    if unset := sorted(set(names_in(dict(launch.env))) - os.environ.keys()):
        raise TuneError(f"the config needs ${unset[0]}, which is not set", "Export it first.")
    if gap := evaluation.speed_gap:
        notes.append(f"No move is pruned or ordered by prediction. {gap.cause}.")
    return evaluation, (*recipe.notes, *notes)


def run(sweep: Sweep, watch: Callable[[Search, Trial | None], None]) -> dict[str, Any]:
    """`watch` hears of the journal's trials at the start, and then of each new one."""
    options, evaluation, config = sweep.options, sweep.evaluation, Path(sweep.options.config)
    folder = Path(options.output or config.with_name("sweep"))
    tuned_files(config, evaluation, {}, "", options.force)  # refuse now, not after half an hour
    dataset = Path(options.dataset).absolute() if options.dataset else None
    runner = Runner(evaluation, options.vllm, folder, dataset, options.timeout, options.port)
    try:
        with Journal(folder / "journal.jsonl", sweep.inputs) as journal, contextlib.closing(runner):
            for search, trial in _trials(sweep, journal, runner):
                watch(search, trial)
    except OSError as error:
        cause = f"cannot write in {folder}: {error.strerror}"
        raise TuneError(cause, "Make room, and run this again to resume.") from None
    files = {}
    if search.winner:
        reason = (
            f"with the other measured values, {report.speedup(search):.2f}x the input's tokens/s"
        )
        files = tuned_files(config, evaluation, search.winner, reason, options.force)
    results = report.results(search)
    files[folder / "results.json"] = json.dumps(results, indent=2) + "\n"
    files[folder / "report.html"] = page.render(search, evaluation.launch.text("model"))
    write_all(files)
    return {**results, "files": list(files)}


def _trials(
    sweep: Sweep, journal: Journal, runner: Runner
) -> Iterator[tuple[Search, Trial | None]]:
    search, input_failures = Search(sweep.space, journal.trials, sweep.options.budget), 0
    yield search, None
    while step := search.next_step():
        number = len(journal.trials) + 1
        journal.record(trial := runner.run(step, number))
        search = Search(sweep.space, journal.trials, sweep.options.budget)
        yield search, trial
        input_failures += 1 if trial.failure and not search.baseline else 0
        if input_failures == INPUT_ATTEMPTS:
            raise TuneError(
                f"the input config does not serve: {trial.failure}",
                f"See `vllm-tune doctor --log {runner.folder}/trial-{number}/server.log`.",
            )
