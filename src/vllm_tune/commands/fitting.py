"""Tune one server for a target, and say what was left out or left on the table."""

from collections.abc import Iterator
from dataclasses import replace

from vllm_tune.catalogue.recipe import Recipe
from vllm_tune.commands.gather import gather
from vllm_tune.commands.inputs import Target
from vllm_tune.commands.options import DeploymentOptions
from vllm_tune.commands.translate import before_policies
from vllm_tune.engine.scenario import TARGET_OPTIONS
from vllm_tune.rules.evaluation import Evaluation, evaluate
from vllm_tune.search.knobs import Freedom
from vllm_tune.search.layouts import device_count
from vllm_tune.search.objective import judged_loads
from vllm_tune.search.servers import fill_host
from vllm_tune.search.tune import TUNED_PLATFORMS, tune
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import local_ranks, spans_machines
from vllm_tune.units import figure

INDEPENDENT_SERVERS = "Manifest entries that name this host divide it among independent servers."


def freedom_of(
    launch: Launch, recipe: Recipe, options: DeploymentOptions, may_split: bool
) -> Freedom:
    # The processes of a larger deployment must agree, so each is only fitted.
    is_alone = len(recipe.servers) == 1 and not spans_machines(launch)
    return Freedom(
        layout=options.auto_fit_parallelism and is_alone,
        scheduler=options.tune_scheduler,
        lossy=options.allow_lossy and is_alone,
        speed=is_alone,
        servers=may_split and not (recipe.router or recipe.stores),
    )


def fitted(
    launch: Launch, recipe: Recipe, target: Target, options: DeploymentOptions, may_split: bool
) -> tuple[list[Evaluation], list[str]]:
    """One server, or with `may_split` perhaps several on one host."""
    launch = before_policies(launch, target.table) if target.has_hardware else launch
    target = target._replace(workload=target.workload.divided_by(options.replicas))
    freedom = freedom_of(launch, recipe, options, may_split)
    source = evaluate(launch, gather(launch, recipe, target))
    tuning = tune(source, freedom)
    model = tuning.evaluation.launch.find("model")
    if model and model.value in source.scenario.variants:
        # The search saw only the variant's precision. Its own config.json has the last word.
        variant = launch.apply([model])
        real = gather(variant, recipe, target._replace(model_config=None))
        chosen = evaluate(variant, real)
        tuning = tune(chosen, freedom)
        if not real.can_size_model or tuning.evaluation.errors:
            chosen = replace(source, scenario=replace(source.scenario, variants={}))
            tuning = tune(chosen, freedom)
        source = chosen
    first, *others = fill_host(source, tuning, freedom)
    servers = [each.evaluation for each in (first, *others)]
    remarks = [*_remarks(first.evaluation, recipe, freedom.speed), *first.suggestions]
    return servers, [_why_several(servers, tuning.evaluation), *remarks] if others else remarks


def _why_several(servers: list[Evaluation], single: Evaluation) -> str:
    load = judged_loads(single.scenario)[-1]
    before, after = single.under(load), servers[-1].under(load.divided_by(len(servers)))
    assert before.performance and after.performance
    old, new = (figure(each.reply_ms) for each in (before.performance, after.performance))
    first, last = servers[0].launch.port, servers[-1].launch.port
    users = f" for {load.concurrency} users" if load.concurrency else ""
    return (
        f"vLLM cannot replicate a mixture of experts on a CPU, so {len(servers)} independent "
        f"servers share the host (predicted mean reply {old} → {new} ms{users}). Start them all, "
        f"behind a load balancer on ports {first} to {last}. The other figures are each one's."
    )


def _remarks(evaluation: Evaluation, recipe: Recipe, is_tuned: bool) -> Iterator[str]:
    scenario = evaluation.scenario
    if scenario.platform not in TUNED_PLATFORMS:
        yield f"{recipe.hardware or scenario.gpus[0].name} recipes convert unchanged, not tuned."
    if not (scenario.has_target or scenario.model_gap):
        yield f"With no target, nothing was tuned or predicted. Add {TARGET_OPTIONS}."
    elif gap := evaluation.gap:
        yield f"The fit is unverified. {gap.cause}. {gap.next_step}".strip()
    elif evaluation.unmodelled:
        yield f"The fit leaves out: {'; '.join(evaluation.unmodelled)}."
    if not is_tuned:
        return
    if evaluation.estimate and not scenario.workload.has_load:
        *fewer, most = (str(load.concurrency) for load in judged_loads(scenario))
        users = f"{', '.join(fewer)} and {most}"
        yield f"With no --concurrency or --target-qps, it is tuned for {users} users."
    if scenario.has_target and scenario.platform in TUNED_PLATFORMS:
        present, used = device_count(evaluation), local_ranks(evaluation.launch)
        if used < present and scenario.cpu_host:
            yield f"{present - used} of the {present} NUMA nodes stay idle. {INDEPENDENT_SERVERS}"
        elif used < present:
            yield f"{present - used} of the {present} GPUs stay idle."
