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
from vllm_tune.errors import CannotRunError, TuneError
from vllm_tune.rules.evaluation import Evaluation, evaluate
from vllm_tune.rules.finding import Finding, errors
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch, Origin
from vllm_tune.settings.ranks import spans_machines
from vllm_tune.settings.release import parse_version


def build_plan(recipe: Recipe, target: Target, options: DeploymentOptions) -> Plan:
    overrides = Overrides.of(options)
    target = own_target(recipe.servers[0], overrides, target)
    table = target.table
    notes = [*recipe.notes, *_check_release(recipe, table)]
    variables = safe_variables(recipe, overrides, table)
    for name in overrides.variables.keys() - variables.keys():
        notes.append(f"--var {name} is a secret, so it is not written. Export it at launch.")
    overrides, plain = (
        overrides._replace(variables=variables),
        Overrides(variables=variables, launch=overrides.launch),
    )

    processes = []
    for server in recipe.servers:
        launch = translate(server, overrides, table)
        notes += carry_over(recipe, server, launch, overrides, table)
        given = launch if overrides == plain else translate(server, plain, table, as_written=True)
        if target.is_blank:
            evaluation = evaluate(launch, Scenario(table))
        else:
            evaluation = _fitted(launch, recipe, target, options)
        processes.append(Process(server, before_policies(given, table), evaluation))
    processes = _with_one_context(processes)
    findings = list(dict.fromkeys(f for process in processes for f in process.evaluation.findings))
    if errors(findings):
        raise _refusal(processes, recipe)
    notes += (note for process in processes for note in _unevaluated(process.evaluation, recipe))
    return Plan(recipe, table, tuple(processes), variables, tuple(findings), tuple(notes))


def _check_release(recipe: Recipe, table: FlagTable) -> Iterator[str]:
    for wanted in filter(None, recipe.min_versions):
        if not (minimum := parse_version(wanted)):
            yield f"The recipe asks for vLLM {wanted}; whether {table.label} will do is unverified."
        elif minimum > table.version:
            raise CannotRunError(
                f"the recipe needs vLLM {wanted} or later, and the target is {table.label}",
                f"Upgrade vLLM, or plan for another machine with --vllm-version {wanted}.",
                "vllm-too-old",
            )


def _fitted(
    launch: Launch, recipe: Recipe, target: Target, options: DeploymentOptions
) -> Evaluation:
    from vllm_tune.commands.gather import gather  # a plain conversion never loads the engine
    from vllm_tune.search.tune import tune

    launch = before_policies(launch, target.table) if target.has_hardware else launch
    scenario = gather(launch, recipe, target)
    # The processes of a larger deployment must agree on their layout.
    is_alone = len(recipe.servers) == 1 and not spans_machines(launch)
    tuned = tune(
        launch, scenario, options.auto_fit_parallelism and is_alone, options.tune_scheduler
    )
    return evaluate(tuned, scenario)


def _unevaluated(evaluation: Evaluation, recipe: Recipe) -> Iterator[str]:
    scenario = evaluation.scenario
    if scenario.platform in ("tpu", "npu"):
        yield f"{recipe.hardware or scenario.gpus[0].name} recipes convert unchanged, not tuned."
    if (gap := evaluation.gap) and (scenario.has_target or scenario.model_gap):
        yield f"The fit is unverified. {gap.cause}. {gap.next_step}".strip()
    elif scenario.has_target and evaluation.unmodelled:
        yield f"The fit leaves out: {'; '.join(evaluation.unmodelled)}."


def _with_one_context(processes: list[Process]) -> list[Process]:
    """A request may pass through any process, so all take the shortest lowered context."""
    decided = (process.launch.decisions.get("max-model-len") for process in processes)
    lowered = [decision for decision in decided if decision and decision.origin is Origin.POLICY]
    if len(processes) == 1 or not lowered:
        return processes
    shortest = min(lowered, key=lambda decision: decision.value)
    return [p._replace(evaluation=p.evaluation.changed([shortest])) for p in processes]


def _refusal(processes: Sequence[Process], recipe: Recipe) -> TuneError:
    from vllm_tune.search.fixes import advised

    failing = next(process.evaluation for process in processes if process.evaluation.errors)
    problems: list[Finding] = errors(advised(failing))
    # A value of the wrong kind is bad input; the rest could run elsewhere.
    invalid = [finding for finding in problems if finding.code == "invalid-value"]
    first, *others = invalid or problems
    rest = "".join(f"\nAlso: {finding.message}. {finding.fix}" for finding in others[:5])
    kind = TuneError if invalid else CannotRunError
    return kind(f"{describe(failing, recipe)}: {first.message}", first.fix + rest, first.code)


def describe(evaluation: Evaluation, recipe: Recipe) -> str:
    """With a target, that is named in place of the hardware that the recipe was written for."""
    scenario = evaluation.scenario
    if not scenario.has_target:
        return recipe.label if recipe.label != "no recipe" else evaluation.launch.text("model")
    return f"{evaluation.launch.text('model')} on {scenario.hardware_name}"
