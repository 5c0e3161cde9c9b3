"""`convert FILE --in-place`: fit each launch of a user's own file, and change only what differs."""

import dataclasses
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.options import DeploymentOptions
from vllm_tune.commands.own_launch import choose, is_ours
from vllm_tune.commands.planning import build_plan
from vllm_tune.commands.translate import Overrides, own_target
from vllm_tune.deploy.plan import Plan
from vllm_tune.errors import TuneError, UsageError
from vllm_tune.formats.compare import Change
from vllm_tune.formats.launches.editor import Editor, as_saved
from vllm_tune.formats.launches.meaning import Meaning, meaning
from vllm_tune.formats.launches.survey import STANDARD_INPUT, Survey
from vllm_tune.formats.writer import locked, write_all
from vllm_tune.rules.command import open_flags
from vllm_tune.settings.launch import Launch, Origin, Setting, show
from vllm_tune.settings.ranks import local_ranks
from vllm_tune.settings.withholding import scrub, withheld_values

# These say where new files go, and there are none.
OUTPUT_OPTIONS = ("output", "config_out", "env_out", "emit", "name", "image", "replicas")


class Edit(NamedTuple):
    # One process for each launch that was fitted.
    plan: Plan
    path: Path
    diffs: Mapping[Path, str]


def edit_in_place(options: DeploymentOptions, inputs: Inputs, is_dry_run: bool) -> Edit:
    if stray := next((o for o, _ in options.given() if o.field in OUTPUT_OPTIONS), None):
        raise UsageError(f"--{stray.name} does not go with --in-place", "Leave one of them out.")
    if not os.path.isfile(options.source or ""):
        raise UsageError("--in-place needs a file of your own", "Name it as the SOURCE.")
    path = Path(options.source or "")
    with locked([path]):
        survey, plans = _plans(options, inputs)
        other = next(iter(plans.values()))
        tables = [plans.get(index, other).table for index in range(len(survey.launches))]
        before = [
            meaning(f, survey.files, t, survey.given)
            for f, t in zip(survey.launches, tables, strict=True)
        ]
        if is_ours(before[0]):
            raise UsageError(
                f"vllm-tune wrote {path}", "Run the command in its header, with your changes."
            )
        wanted = [_changes(read, plans[i]) if i in plans else [] for i, read in enumerate(before)]
        editor = Editor(survey, tables, wanted)
        _require_made(editor.apply(), path)
        notes = [
            n
            for i, plan in plans.items()
            for n in _fit_container(editor, i, before[i].launch, plan)
        ]
        if not is_dry_run:
            write_all(as_saved(editor.drafts))
    secrets = {s for read in before for s in withheld_values(read.launch, read.found.private)}
    changes = (
        Change(Path(name), survey.files.texts[name], new) for name, new in editor.drafts.items()
    )
    return Edit(
        _as_one(list(plans.values()), notes),
        path,
        {c.path: c.diff(secrets, context=0) for c in changes},
    )


def _plans(options: DeploymentOptions, inputs: Inputs) -> tuple[Survey, dict[int, Plan]]:
    """By the index of their launch."""
    target = inputs.target(options)
    recipe = inputs.recipe(options, target)
    server = recipe.servers[0]._replace(stays_in_place=True)
    if not server.survey or server.survey.path == STANDARD_INPUT:
        raise UsageError(f"{recipe.label} is a recipe, not a launch", "Leave --in-place out.")
    survey, _ = choose(server.survey, options.var, options.launch or 1)
    plans = {}
    for number in [options.launch] if options.launch else range(1, len(survey.launches) + 1):
        own = dataclasses.replace(options, launch=number)
        found = survey.launches[number - 1]
        table = own_target(server, Overrides.of(own), target).table
        launch = meaning(found, survey.files, table, survey.given).launch
        if not target.is_blank and (
            unknown := [k for k in open_flags(launch) if k not in options.set]
        ):
            problem = f"{unknown[0]} is {launch.flags[unknown[0]]}, which the fit depends on"
            raise survey.files.error(found.at, problem, "Give its value with --var or --set.")
        named = server._replace(name=f"line {survey.files.place(found.at).line}")
        plans[number - 1] = build_plan(
            recipe._replace(servers=(named,)), target.within(found.resources), own
        )
    return survey, plans


def _changes(read: Meaning, plan: Plan) -> list[Setting]:
    old, new = read.launch, plan.processes[0].launch
    changes = [
        setting
        for setting in new.settings
        if setting.value != (old.env if setting.is_variable else old.flags).get(setting.key)
        or old.origin(setting.key) is Origin.REPAIR
    ]
    for setting in changes:
        if setting.origin is Origin.USER and scrub(setting.key, setting.value) != setting.value:
            raise UsageError(
                f"{setting.key} is a secret, and is not written", "Supply it at launch."
            )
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


def _fit_container(editor: Editor, index: int, old: Launch, plan: Plan) -> list[str]:
    """A launch that now has other ranks gets as many GPUs. Returns notes."""
    new, gpus = plan.processes[0].launch, old.resources.gpus
    notes = (
        ["Preloading Intel OpenMP and tcmalloc is left to you."]
        if new.preloads and not old.preloads
        else []
    )
    ranks = local_ranks(new)
    is_refitted = ranks != local_ranks(old) or (
        plan.processes[0].evaluation.scenario.has_target and ranks > (gpus or 0)
    )
    if gpus and gpus != ranks and is_refitted:
        verb = "It now gets" if editor.set_gpus(index, ranks) else "Change it by hand to get"
        notes.append(f"{verb} {ranks} GPU(s), not {gpus}.")
    return notes


def _as_one(plans: Sequence[Plan], notes: Sequence[str]) -> Plan:
    return plans[0]._replace(
        processes=tuple(plan.processes[0] for plan in plans),
        findings=tuple(dict.fromkeys(finding for plan in plans for finding in plan.findings)),
        remarks=(*(remark for plan in plans for remark in plan.remarks), *notes),
    )
