"""Build the plan for a recipe on a target, or refuse it."""

import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vllm_tune.catalogue.recipe import Recipe, Server
from vllm_tune.deploy.notices import notices
from vllm_tune.deploy.request import Changes, Target
from vllm_tune.deploy.translate import safe_variables, translate
from vllm_tune.engine.scenario import Scenario
from vllm_tune.errors import CannotRunError, TuneError
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding, errors
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch, Origin
from vllm_tune.settings.ranks import spans_machines
from vllm_tune.settings.release import parse_version


class Process(NamedTuple):
    server: Server
    # The settings as the source gave them, and as they will be written.
    given: Launch
    evaluation: Evaluation

    @property
    def launch(self) -> Launch:
        return self.evaluation.launch


class Plan(NamedTuple):
    recipe: Recipe
    table: FlagTable
    processes: tuple[Process, ...]
    variables: Mapping[str, str]
    findings: tuple[Finding, ...]
    # What came up while planning.
    remarks: tuple[str, ...]

    @property
    def notes(self) -> list[str]:
        per_process = (n for p in self.processes for n in notices(p.launch, self.recipe.is_remote))
        return list(dict.fromkeys((*self.remarks, *per_process)))

    @property
    def is_single(self) -> bool:
        recipe = self.recipe
        return len(self.processes) == 1 and not (recipe.stores or recipe.router)

    @property
    def digest(self) -> str:
        """Identifies the recipe's settings, without its secrets."""
        settings = [(process.given.flags, process.given.env) for process in self.processes]
        return f"{zlib.crc32(ascii(settings).encode()):08x}"


def build_plan(recipe: Recipe, target: Target, changes: Changes) -> Plan:
    table = target.table
    notes = [*recipe.notes, *_check_release(recipe, table)]
    variables = safe_variables(recipe, changes, table)
    for name in changes.variables.keys() - variables.keys():
        notes.append(f"--var {name} is a secret, so it is not written. Export it at launch.")
    changes = changes._replace(variables=variables)
    plain = Changes(variables=variables)

    processes = []
    for server in recipe.servers:
        launch = translate(server, changes, table)
        given = launch if changes == plain else translate(server, plain, table, as_vllm_reads=True)
        evaluation = Evaluation(launch, Scenario(table))
        if target.has_hardware or target.model_config or target.workload:
            evaluation = _tuned(launch, recipe, target, changes, notes)
        processes.append(Process(server, given, evaluation))
    processes = _with_one_context(processes)
    findings = dict.fromkeys(f for process in processes for f in process.evaluation.findings)
    _refuse(errors(findings), recipe)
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


def _tuned(
    launch: Launch, recipe: Recipe, target: Target, changes: Changes, notes: list[str]
) -> Evaluation:
    from vllm_tune.deploy.gather import gather  # a translation never loads the engine
    from vllm_tune.search.tune import FAMILIES, tune

    scenario = gather(launch, recipe, target)
    if scenario.platform and scenario.platform not in FAMILIES:
        notes.append(
            f"{recipe.hardware or scenario.gpus[0].name} recipes convert unchanged, not tuned."
        )
    # The processes of a larger deployment must agree on their layout.
    may_refit = changes.refit_layout and len(recipe.servers) == 1 and not spans_machines(launch)
    launch = tune(launch, scenario, may_refit, changes.tune_scheduler)
    evaluation = Evaluation(launch, scenario)
    if (gap := evaluation.gap) and (scenario.has_target or scenario.model_gap):
        notes.append(f"The fit is unverified. {gap.cause}. {gap.next_step}".strip())
    return evaluation


def _with_one_context(processes: list[Process]) -> list[Process]:
    """A request may pass through any process, so all take the shortest lowered context."""
    decided = (process.launch.decisions.get("max-model-len") for process in processes)
    lowered = [decision for decision in decided if decision and decision.origin is Origin.POLICY]
    if len(processes) == 1 or not lowered:
        return processes
    shortest = min(lowered, key=lambda decision: decision.value)
    return [p._replace(evaluation=p.evaluation.changed([shortest])) for p in processes]


def _refuse(problems: list[Finding], recipe: Recipe) -> None:
    if not problems:
        return
    # A value of the wrong kind is bad input; the rest could run elsewhere.
    invalid = [finding for finding in problems if finding.code == "invalid-value"]
    first, *others = invalid or problems
    rest = "".join(f"\nAlso: {finding.message}. {finding.fix}" for finding in others[:5])
    kind = TuneError if invalid else CannotRunError
    raise kind(f"{recipe.label}: {first.message}", first.fix + rest, first.code)
