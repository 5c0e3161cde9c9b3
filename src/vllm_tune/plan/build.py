"""Build the plan for a recipe on a target, or refuse it."""

import zlib
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from vllm_tune.errors import CannotEstimateError, CannotRunError, TuneError
from vllm_tune.plan.notices import notices
from vllm_tune.plan.request import Changes, Target
from vllm_tune.plan.translate import safe_variables, translate
from vllm_tune.recipes.recipe import Recipe, Server
from vllm_tune.rules.finding import Finding, Subject, errors
from vllm_tune.rules.run import check_settings
from vllm_tune.settings.config import Config, Origin
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.ranks import spans_machines
from vllm_tune.settings.release import parse_version


class Process(NamedTuple):
    server: Server
    # The settings as the source gave them, and as they will be written.
    given: Config
    subject: Subject

    @property
    def config(self) -> Config:
        return self.subject.config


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
        per_process = (n for p in self.processes for n in notices(p.config, self.recipe.is_remote))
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
        config = translate(server, changes, table)
        given = config if changes == plain else translate(server, plain, table, as_vllm_reads=True)
        subject = Subject(config, table)
        if target.has_hardware or target.model_config or target.workload:
            subject = _tuned(config, recipe, target, changes, notes)
        processes.append(Process(server, given, subject))
    processes = _with_one_context(processes)
    findings = dict.fromkeys(f for process in processes for f in check_settings(process.subject))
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
    config: Config, recipe: Recipe, target: Target, changes: Changes, notes: list[str]
) -> Subject:
    from vllm_tune.plan.gather import gather  # a translation never loads the engine
    from vllm_tune.policy.tune import FAMILIES, tune

    def unverified(error: CannotEstimateError) -> None:
        notes.append(f"The fit is unverified. {error.cause}. {error.next_step}".strip())

    facts = gather(config, recipe, target, unverified)
    if facts.platform and facts.platform not in FAMILIES:
        notes.append(
            f"{recipe.hardware or facts.gpus[0].name} recipes convert unchanged, not tuned."
        )
    # The processes of a larger deployment must agree on their layout.
    may_refit = changes.refit_layout and len(recipe.servers) == 1 and not spans_machines(config)
    config = tune(config, facts, may_refit, changes.tune_scheduler)
    subject = Subject(config, target.table, facts, recipe.variants)
    if facts.model and not facts.model.unknown_layout and facts.has_target and not subject.estimate:
        notes.append("The fit is unverified: `vllm-tune explain` says why there is no estimate.")
    return subject


def _with_one_context(processes: list[Process]) -> list[Process]:
    """A request may pass through any process, so all take the shortest lowered context."""
    decided = (process.config.decisions.get("max-model-len") for process in processes)
    lowered = [decision for decision in decided if decision and decision.origin is Origin.POLICY]
    if len(processes) == 1 or not lowered:
        return processes
    shortest = min(lowered, key=lambda decision: decision.value)
    return [p._replace(subject=p.subject.changed([shortest])) for p in processes]


def _refuse(problems: list[Finding], recipe: Recipe) -> None:
    if not problems:
        return
    # A value of the wrong kind is bad input; the rest could run elsewhere.
    invalid = [finding for finding in problems if finding.code == "invalid-value"]
    first, *others = invalid or problems
    rest = "".join(f"\nAlso: {finding.message}. {finding.fix}" for finding in others[:5])
    kind = TuneError if invalid else CannotRunError
    raise kind(f"{recipe.label}: {first.message}", first.fix + rest, first.code)
