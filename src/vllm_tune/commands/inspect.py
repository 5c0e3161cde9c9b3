"""Evaluate a source as it is written, with no repair or policy: for every command but convert."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from vllm_tune.catalogue.recipe import Recipe, Server
from vllm_tune.commands.inputs import Target
from vllm_tune.commands.translate import Overrides, own_launch, own_target, translate
from vllm_tune.engine.scenario import Scenario
from vllm_tune.errors import CannotEstimateError
from vllm_tune.formats.launches.meaning import Meaning
from vllm_tune.rules import command, files
from vllm_tune.rules.evaluation import Evaluation, evaluate
from vllm_tune.rules.finding import Finding
from vllm_tune.settings.launch import Launch, Origin

# vLLM starts with these, though not as their author meant.
SURVIVABLE = ("dropped-false", "retyped-string", "duplicate-key")


def inspect(
    recipe: Recipe, target: Target, overrides: Overrides | None = None, server: Server | None = None
) -> Evaluation:
    server, overrides = server or recipe.servers[0], overrides or Overrides()
    target = own_target(server, overrides, target)._replace(role=server.role)
    launch = translate(server, overrides, target.table, as_written=True)
    findings = list(_repaired_words(launch))
    if read := own_launch(server, overrides, target.table):
        findings = [
            placed(f._replace(severity="warning") if f.code in SURVIVABLE else f, launch)
            for f in misreadings(read._replace(launch=launch))
            if f.code != "secret-in-file" and not launch.is_pinned(f.key or "")
        ]
    return judge(launch, recipe, target, findings)


def judge(
    launch: Launch, recipe: Recipe, target: Target, misread: Sequence[Finding] = ()
) -> Evaluation:
    if target.is_blank and not recipe.hardware:
        return evaluate(launch, Scenario(target.table), tuple(misread))
    from vllm_tune.commands.gather import gather  # without a target, check loads no engine

    scenario = gather(launch, recipe, target.within(launch.resources))
    if unknown := command.open_flags(launch):
        cause = f"{', '.join(unknown)} will be known only at run time"
        gap = CannotEstimateError(cause, "Give the values with --var or --set.")
        scenario = replace(scenario, model=None, least_weights_bytes=0, model_gap=gap)
    return evaluate(launch, scenario, tuple(misread))


def misreadings(read: Meaning) -> Iterator[Finding]:
    """Where vLLM would not get the settings that we read."""
    yield from files.RULES.check(read)
    yield from command.RULES.check(read)
    yield from _repaired_words(read.arguments.launch)


def _repaired_words(launch: Launch) -> Iterator[Finding]:
    for setting in launch.settings:
        if setting.origin is Origin.REPAIR:
            message = f"--{setting.key}: {setting.reason}"
            yield Finding("invalid-value", "error", setting.key, message, "Correct the flag.")


def placed(finding: Finding, launch: Launch) -> Finding:
    """At its setting, else at the launch."""
    setting = launch.find(finding.key or "")
    place = (setting and setting.place) or launch.place
    return (
        finding if finding.path or not place else finding._replace(path=place.path, line=place.line)
    )
