"""Build the plan for a recipe on a target, or refuse it."""

from collections.abc import Iterator, Sequence

from vllm_tune.catalogue.recipe import Recipe
from vllm_tune.commands.inputs import Target
from vllm_tune.commands.options import DeploymentOptions
from vllm_tune.commands.translate import (
    Overrides,
    before_policies,
    carry_over,
    own_target,
    safe_variables,
    translate,
)
from vllm_tune.deploy.plan import Plan, Process
from vllm_tune.engine.scenario import Scenario
from vllm_tune.errors import CannotRunError
from vllm_tune.rules.evaluation import Evaluation, evaluate
from vllm_tune.rules.finding import Finding, errors
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Origin
from vllm_tune.settings.release import parse_version


def build_plan(
    recipe: Recipe, target: Target, options: DeploymentOptions, may_split: bool = False
) -> Plan:
    overrides = Overrides.of(options)
    target = own_target(recipe.servers[0], overrides, target)
    table = target.table
    notes = [*recipe.notes, *check_release(recipe, table)]
    variables = safe_variables(recipe, overrides, table)
    for name in overrides.variables.keys() - variables.keys():
        notes.append(f"--var {name} is a secret, so it is not written. Export it at launch.")
    overrides = overrides._replace(variables=variables)
    plain = Overrides(variables=variables, launch=overrides.launch)

    processes = []
    for server in recipe.servers:
        launch = translate(server, overrides, table)
        notes += carry_over(recipe, server, launch, overrides, table)
        given = launch if overrides == plain else translate(server, plain, table, as_written=True)
        evaluations = [evaluate(launch, Scenario(table))]
        if not target.is_blank:
            from vllm_tune.commands.fitting import fitted  # this loads the engine

            in_role = target._replace(role=server.role)
            evaluations, remarks = fitted(launch, recipe, in_role, options, may_split)
            notes += remarks
        for number, evaluation in enumerate(evaluations, 1):
            named = server._replace(name=f"server-{number}") if number > 1 else server
            processes.append(Process(named, before_policies(given, table), evaluation))
    processes = _with_one_context(processes)
    found = [(process.evaluation, _findings(process.evaluation, recipe)) for process in processes]
    findings = dict.fromkeys(finding for _, own in found for finding in own)
    if failing := next((evaluation for evaluation, own in found if errors(own)), None):
        from vllm_tune.commands.refusal import refusal

        raise refusal(failing, describe(failing, recipe), target, may_split)
    return Plan(recipe, table, tuple(processes), variables, tuple(findings), tuple(notes))


def _findings(evaluation: Evaluation, recipe: Recipe) -> Sequence[Finding]:
    """A router divides the load in a way that we do not model, so speed then refuses nothing."""
    if not recipe.router or evaluation.errors:
        return evaluation.findings
    doubt = (
        "That is for this server alone under the whole load; the router's split is not modelled."
    )
    return [
        finding._replace(severity="warning", fix=doubt) if finding.severity == "error" else finding
        for finding in evaluation.findings
    ]


def check_release(recipe: Recipe, table: FlagTable) -> Iterator[str]:
    for wanted in filter(None, recipe.min_versions):
        if not (minimum := parse_version(wanted)):
            yield f"The recipe asks for vLLM {wanted}; whether {table.label} will do is unverified."
        elif minimum > table.version:
            raise CannotRunError(
                f"the recipe needs vLLM {wanted} or later, and the target is {table.label}",
                f"Upgrade vLLM, or plan for another machine with --vllm-version {wanted}.",
                "vllm-too-old",
            )


def _with_one_context(processes: list[Process]) -> list[Process]:
    """A request may pass through any process, so all take the shortest lowered context."""
    decided = (process.launch.decisions.get("max-model-len") for process in processes)
    lowered = [decision for decision in decided if decision and decision.origin is Origin.POLICY]
    if len(processes) == 1 or not lowered:
        return processes
    shortest = min(lowered, key=lambda decision: decision.value)
    return [p._replace(evaluation=p.evaluation.changed([shortest])) for p in processes]


def describe(evaluation: Evaluation, recipe: Recipe) -> str:
    """With a target, that is named in place of the hardware that the recipe was written for."""
    scenario = evaluation.scenario
    if not scenario.has_target:
        return recipe.label if recipe.label != "no recipe" else evaluation.launch.text("model")
    return f"{evaluation.launch.text('model')} on {scenario.hardware_name}"
