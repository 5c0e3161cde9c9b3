"""Which hardware, and how much of it, serves a workload."""

import dataclasses
import math
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tune.catalogue.recipe import Recipe
from vllm_tune.commands.deployments import command_words
from vllm_tune.commands.fitting import freedom_of
from vllm_tune.commands.gather import gather
from vllm_tune.commands.inputs import Inputs, Target
from vllm_tune.commands.option import assignments, group, several, switch
from vllm_tune.commands.options import DeploymentOptions, SourceOptions, target, tuning
from vllm_tune.commands.planning import check_release
from vllm_tune.commands.translate import Overrides, before_policies, translate
from vllm_tune.engine.speed.performance import Performance
from vllm_tune.errors import CannotEstimateError, CannotRunError, UsageError
from vllm_tune.hardware.accelerators import (
    MAX_DEVICES,
    largest_server,
    parse_gpu_option,
    whole_device_ids,
)
from vllm_tune.hardware.processors import parse_cpu_option, server_names
from vllm_tune.rules.evaluation import evaluate
from vllm_tune.search.objective import Merit
from vllm_tune.search.sizing import RuledOut, Sizing, smallest
from vllm_tune.settings.launch import Origin, show
from vllm_tune.settings.ranks import Layout, spans_machines

NAMES_HELP = "only these; repeat it, or separate them by commas"


# fmt: off
@dataclasses.dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class SizeOptions(SourceOptions):
    gpu: str | Sequence[str] = target(  # type: ignore[assignment]
        "NAME[:COUNT]", f"{NAMES_HELP}. COUNT is the most in a server (usually 8)", several, ())
    cpu: str | Sequence[str] = target("NAME[:CORES]", NAMES_HELP, several, ())  # type: ignore[assignment]
    price: Mapping[str, Any] = group("ranking")(
        "NAME=PER_HOUR", "what one GPU, or one CPU server, costs; ranks by cost", assignments)
    allow_lossy: bool = tuning("", "use changes that can alter the model's output", switch, False)
# fmt: on


@dataclasses.dataclass(frozen=True)
class Offer:
    hardware: str
    # GPUs, or CPU machines, in all.
    count: int
    # Of vLLM. One of them spans machines if its layout is larger than one holds.
    servers: int
    # Of each server.
    layout: Layout
    # Copies of the model in all: servers times DP.
    replicas: int
    # Rates and counts are those of the whole deployment.
    performance: Performance
    # The tightest objective over its predicted p99; None without objectives.
    headroom: float | None
    cost_per_hour: float | None
    cost_per_million_tokens: float | None
    unmodelled: tuple[str, ...]
    convert: tuple[str, ...]


class Sizes(NamedTuple):
    # Best first: by cost where a price was given, then by count.
    options: tuple[Offer, ...]
    # By hardware, why none of it will do.
    ruled_out: Mapping[str, str]
    notes: tuple[str, ...]


class Kind(NamedTuple):
    name: str
    is_gpu: bool
    most: int = 1

    def as_target(self, gpus: int) -> dict[str, Any]:
        return {"gpu": f"{self.name}:{gpus}", "memory": None} if self.is_gpu else {"cpu": self.name}


def size(options: SizeOptions, inputs: Inputs | None = None) -> Sizes:
    """List the smallest deployment of each kind of hardware that meets the objectives."""
    if options.detect_hardware or options.host_file:
        raise UsageError("size chooses among named hardware", "For one host, use `convert`.")
    inputs, prices = inputs or Inputs(), dict(_prices(options.price))
    given = {option.field: value for option, value in options.given()}
    kept = {field: value for field, value in given.items() if field not in ("gpu", "cpu", "price")}
    offers, ruled_out = [], {}
    for kind in _kinds(options):
        whole = DeploymentOptions(**kept | kind.as_target(kind.most))
        found = _offer(kind, whole, inputs, prices)
        if isinstance(found, RuledOut) and (strategy := _spanning_strategy(kind, whole, inputs)):
            found = _offer(kind, dataclasses.replace(whole, strategy=strategy), inputs, prices)
        if isinstance(found, RuledOut):
            ruled_out[kind.name] = found.reason
        else:
            offers.append(found)
    if not offers:
        listed = "".join(f"\n  {name}: {why}" for name, why in ruled_out.items())
        refusal = CannotRunError(
            f"nothing meets this{listed}", "Relax the objectives.", "no-hardware"
        )
        refusal.partial_result = {"options": [], "ruled_out": ruled_out}
        raise refusal
    has_load = inputs.target(whole).workload.has_load
    notes = () if has_load else ("With no --concurrency or --target-qps, this is for one user.",)
    return Sizes(tuple(sorted(offers, key=_rank)), ruled_out, notes)


def _rank(offer: Offer) -> tuple[float, int, float]:
    margin = offer.headroom or offer.performance.output_tokens_per_s
    return offer.cost_per_hour or math.inf, offer.count, -margin


def _kinds(options: SizeOptions) -> list[Kind]:
    gpus, cpus = _names(options.gpu), _names(options.cpu)
    if not (gpus or cpus):
        gpus, cpus = whole_device_ids(), server_names()
    kinds = []
    for text in gpus:
        devices = parse_gpu_option(text)
        most = len(devices if ":" in text else largest_server(devices[0]))
        kinds.append(Kind(devices[0].id, is_gpu=True, most=most))
    kinds += (Kind(text.lower(), is_gpu=False) for text in cpus)
    return list(dict.fromkeys(kinds))


def _names(given: str | Sequence[str]) -> list[str]:
    return ",".join(several(given)).replace(",", " ").split()


def _prices(given: Mapping[str, str]) -> Iterator[tuple[str, float]]:
    for name, text in given.items():
        try:
            price = float(text.lstrip("$"))
        except ValueError:
            price = math.nan
        if not 0 < price < 1e9:
            raise UsageError(
                f"--price {name}: expected a positive number", "Write it like h100=2.5."
            )
        try:
            yield parse_gpu_option(name)[0].id, price
        except UsageError:
            parse_cpu_option(name)
            yield name.lower(), price


def _spanning_strategy(kind: Kind, options: DeploymentOptions, inputs: Inputs) -> str | None:
    """The catalogue's own, where it takes several machines of this kind to hold the model."""
    if not kind.is_gpu or options.strategy:
        return None
    many = dataclasses.replace(options, **kind.as_target(MAX_DEVICES))
    try:
        recipe = inputs.recipe(many, inputs.target(many))
    except CannotRunError:
        return None
    return recipe.choices.get("strategy") if len(recipe.servers) > 1 else None


def _smallest(recipe: Recipe, target: Target, options: DeploymentOptions) -> Sizing | RuledOut:
    if recipe.router or recipe.stores:
        return RuledOut("we do not model how its recipe's router divides the load")
    list(check_release(recipe, target.table))
    given = translate(recipe.servers[0], Overrides.of(options), target.table)
    launch = before_policies(given, target.table)
    if len(recipe.servers) == 1 and spans_machines(launch):
        raise UsageError("this is one node of several", "Give its recipe, or the model.")
    scenario = gather(launch, recipe, target)
    if gap := scenario.model_gap:
        raise CannotEstimateError(f"cannot size {gap.cause}", gap.next_step, "cannot-estimate")
    if not scenario.workload.has_load:
        scenario = dataclasses.replace(scenario, workload=scenario.workload._replace(concurrency=1))
    return smallest(evaluate(launch, scenario), freedom_of(launch, recipe, options, may_split=True))


def _offer(
    kind: Kind, options: DeploymentOptions, inputs: Inputs, prices: Mapping[str, float]
) -> Offer | RuledOut:
    target = inputs.target(options)
    try:
        recipe = inputs.recipe(options, target)
        sizing = _smallest(recipe, target, options)
    except CannotRunError as error:
        return RuledOut(error.cause)
    if isinstance(sizing, RuledOut):
        return sizing
    evaluation, servers = sizing.server.evaluation, sizing.servers
    count = sizing.units * len(recipe.servers)
    each, layout = Merit(evaluation).performances[0], evaluation.effective.layout
    totals = ("output_tokens_per_s", "requests_per_s", "running", "waiting")
    whole = each._replace(**{name: servers * getattr(each, name) for name in totals})
    price = prices.get(kind.name)
    cost = price and price * count
    tokens = each.input_tokens if evaluation.effective.is_pooling else each.output_tokens
    return Offer(
        hardware=kind.name,
        count=count,
        servers=servers,
        layout=layout,
        replicas=servers * layout.dp,
        performance=whole,
        headroom=each.headroom,
        cost_per_hour=cost,
        cost_per_million_tokens=cost and cost / 3600 / (whole.requests_per_s * tokens) * 1e6,
        unmodelled=evaluation.unmodelled,
        convert=tuple(command_words(_writing(kind, sizing, options), Path(os.curdir))),
    )


def _writing(kind: Kind, sizing: Sizing, options: DeploymentOptions) -> DeploymentOptions:
    """The choices are spelt out, so that `convert` starts from what was sized."""
    server = sizing.server
    chosen = [s for s in server.chosen.launch.decisions.values() if s.origin is Origin.POLICY]
    flags = {s.key: show(s.value) for s in chosen if s.value is not None and not s.is_variable}
    return dataclasses.replace(
        options,
        **kind.as_target(len(server.source.scenario.gpus)),
        set={**options.set, **flags},
        unset=(*options.unset, *(setting.key for setting in chosen if setting.value is None)),
        replicas=sizing.machines,
    )
