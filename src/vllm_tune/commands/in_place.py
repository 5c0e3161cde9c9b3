"""`convert FILE --in-place`: fit each launch of a user's own file, and change only what differs."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from vllm_tune.catalogue.recipe import Recipe
from vllm_tune.commands.inputs import Inputs, Target
from vllm_tune.commands.options import DeploymentOptions
from vllm_tune.commands.own_launch import choose, is_ours
from vllm_tune.commands.planning import build_plan
from vllm_tune.deploy.plan import Plan
from vllm_tune.errors import TuneError, UsageError
from vllm_tune.formats.compare import Change
from vllm_tune.formats.launches.editor import Editor, as_saved
from vllm_tune.formats.launches.meaning import Meaning, meaning, stated_release
from vllm_tune.formats.launches.survey import Survey
from vllm_tune.formats.writer import locked, write_all
from vllm_tune.rules.command import open_flags
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Origin, Setting, show
from vllm_tune.settings.ranks import local_ranks, uses_ray
from vllm_tune.settings.withholding import scrub, withheld_values

# These say where new files go, and there are none.
OUTPUT_OPTIONS = ("output", "config_out", "env_out", "emit", "name", "image", "replicas")


class Edit(NamedTuple):
    # One process for each launch that was fitted.
    plan: Plan
    path: Path
    diffs: Mapping[Path, str]


class Fitted(NamedTuple):
    """One launch of the file."""

    read: Meaning
    table: FlagTable
    # None if `--launch` names another.
    plan: Plan | None = None


def edit_in_place(options: DeploymentOptions, inputs: Inputs, is_dry_run: bool) -> Edit:
    if stray := next((o for o, _ in options.given() if o.field in OUTPUT_OPTIONS), None):
        raise UsageError(f"--{stray.name} does not go with --in-place", "Leave one of them out.")
    path = Path(options.source or "")
    if not path.is_file():
        raise UsageError("--in-place needs a file of your own", "Name it as the SOURCE.")
    with locked([path]):
        survey, launches = _fit_all(options, inputs)
        tables = [launch.table for launch in launches]
        editor = Editor(survey, tables, list(map(_changes, launches)))
        _require_made(editor.apply(), path)
        notes = [note for pair in enumerate(launches) for note in _fit_container(editor, *pair)]
        if not is_dry_run:
            write_all(as_saved(editor.drafts))
    plans = [launch.plan for launch in launches if launch.plan]
    return Edit(_as_one(plans, notes), path, _diffs(survey, launches, editor.drafts))


def _fit_all(options: DeploymentOptions, inputs: Inputs) -> tuple[Survey, list[Fitted]]:
    target = inputs.target(options)
    recipe = inputs.recipe(options, target)
    if not recipe.servers[0].survey:
        raise UsageError(f"{recipe.label} is a recipe, not a launch", "Leave --in-place out.")
    survey, _ = choose(recipe.servers[0].survey, options.var, options.launch or 1)
    launches = []
    for number, found in enumerate(survey.launches, 1):
        own = target.for_release(stated_release(found, survey.files)).within(found.resources)
        read = meaning(found, survey.files, own.table, survey.given)
        is_chosen = options.launch in (None, number)
        plan = _plan(read, recipe, own, replace(options, launch=number)) if is_chosen else None
        launches.append(Fitted(read, own.table, plan))
    return survey, launches


def _plan(read: Meaning, recipe: Recipe, target: Target, options: DeploymentOptions) -> Plan:
    if is_ours(read):
        fix = "Run the command in its header, with your changes."
        raise UsageError(f"vllm-tune wrote {recipe.label}", fix)
    for key in () if target.is_blank else open_flags(read.launch):
        if key not in options.set:
            problem = f"{key} is {read.launch.flags[key]}, which the fit depends on"
            raise read.files.error(read.found.at, problem, "Give its value with --var or --set.")
    name = f"line {read.files.place(read.found.at).line}"
    server = recipe.servers[0]._replace(name=name, stays_in_place=True)
    return build_plan(recipe._replace(servers=(server,)), target, options)


def _changes(launch: Fitted) -> list[Setting]:
    old = launch.read.launch
    changes = [
        setting
        for setting in (launch.plan.processes[0].launch.settings if launch.plan else ())
        if setting.value != (old.env if setting.is_variable else old.flags).get(setting.key)
        or old.origin(setting.key) is Origin.REPAIR
    ]
    for key, value in ((s.key, s.value) for s in changes if s.origin is Origin.USER):
        if scrub(key, value) != value:
            raise UsageError(f"{key} is a secret, and is not written", "Supply it at launch.")
    return changes


def _require_made(failed: Sequence[Setting], path: Path) -> None:
    if failed:
        listed = ", ".join(
            f"no {s.key}" if s.value is None else f"{s.key}={show(s.value)}" for s in failed
        )
        raise TuneError(
            f"{path} cannot be given {listed} without changing something else; nothing was written",
            "Make that change by hand, or convert without --in-place.",
        )


def _fit_container(editor: Editor, index: int, launch: Fitted) -> Iterator[str]:
    """Give it as many GPUs as it now has ranks. Yields notes."""
    if not launch.plan:
        return
    old, process = launch.read.launch, launch.plan.processes[0]
    if process.launch.preloads and not old.preloads:
        yield "Preloading Intel OpenMP and tcmalloc is left to you."
    gpus, ranks = old.resources.gpus, local_ranks(process.launch)
    if not gpus or gpus == ranks or uses_ray(process.launch):
        return
    if ranks != local_ranks(old) or (ranks > gpus and process.evaluation.scenario.has_target):
        verb = "It now gets" if editor.set_gpus(index, ranks) else "Change it by hand to get"
        yield f"{verb} {ranks} GPU(s), not {gpus}."


def _diffs(
    survey: Survey, launches: Sequence[Fitted], drafts: Mapping[str, str]
) -> dict[Path, str]:
    reads = (launch.read for launch in launches)
    secrets = {text for read in reads for text in withheld_values(read.launch, read.found.private)}
    changes = (Change(Path(name), survey.files.texts[name], new) for name, new in drafts.items())
    return {change.path: change.diff(secrets, context=0) for change in changes}


def _as_one(plans: Sequence[Plan], notes: Sequence[str]) -> Plan:
    return plans[0]._replace(
        processes=tuple(plan.processes[0] for plan in plans),
        findings=tuple(dict.fromkeys(finding for plan in plans for finding in plan.findings)),
        remarks=(*(remark for plan in plans for remark in plan.remarks), *notes),
    )
