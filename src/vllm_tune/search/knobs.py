"""Every setting that a search may turn, in one table."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_tune.engine.api_servers import API_SERVER_COUNT, ignores_the_count, needing_one
from vllm_tune.engine.cpu_backend import RESERVED_CORES
from vllm_tune.engine.cpu_placement import binds_automatically
from vllm_tune.engine.defaults import (
    CACHE_BYTES,
    CPU_CACHE_GIB,
    EAGER,
    FRACTION,
    LARGEST_BUDGET,
    SEQS,
    TOKENS,
)
from vllm_tune.engine.speed.performance import Limit
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search.cpu_memory import memory
from vllm_tune.search.layouts import device_count, layouts, sharing_layouts
from vllm_tune.settings.launch import Change, Origin, Setting, variable
from vllm_tune.settings.ranks import EP
from vllm_tune.units import MIB, ceil_div, power_of_two_above, round_up
from vllm_tune.workload import TYPICAL_INPUT_TOKENS

THRESHOLD = "long-prefill-token-threshold"
SMALLEST_BUDGET, WIDEST_BATCH, LARGEST_GRAPH = 128, 4096, 2048
# A prompt cut into more steps than this spends its time on their fixed costs.
MOST_CHUNKS = 32
# The defaults of vLLM's smaller GPUs, which need the least memory beside the cache.
LEAN_BUDGET, LEAN_BATCH = 2048, 256
# Where the host is unknown, a GPU server is taken to have cores for this many API servers.
ASSUMED_SPARE_CORES = 4


class Knob(NamedTuple):
    name: str
    # The `sweep --stage` that it belongs to.
    stage: str
    # Nearest first, so that a loss rules out the rest; unless `is_unordered`.
    changes: Callable[[Evaluation], Iterable[Change]]
    lifts: Limit | None = None
    is_unordered: bool = False
    # Turned only as far as an objective or the cache needs, since it makes requests wait.
    is_protective: bool = False
    # Whether it shortens the longest steps, which set the gaps between tokens.
    evens_steps: bool = False
    # Whether to go one value past the last that gains. Cores differ twofold in how many tokens
    # they can stream, and connections spread unevenly, so just enough API servers often is not.
    takes_a_spare: bool = False
    # Whether `convert` turns it. The others are advice, or need a measurement.
    is_automatic: bool = True


def applied(evaluation: Evaluation, settings: Iterable[Setting]) -> Evaluation:
    """With these settings, and the model that they name."""
    changed, scenario = evaluation.changed(settings), evaluation.scenario
    name = changed.launch.text("model")
    if name == evaluation.launch.text("model") or name not in scenario.variants:
        return changed
    other = replace(scenario, model=scenario.variants[name], variants={}, least_weights_bytes=0)
    return replace(changed, scenario=other)


def _each(key: str, values: Iterable[object]) -> list[Change]:
    return [Change.of({key: value}) for value in values]


def _doublings(start: int, most: int) -> Iterator[int]:
    """The powers of two above `start`, up to `most`."""
    return (1 << shift for shift in range(start.bit_length(), most.bit_length()))


def _halvings(start: int, least: int) -> list[int]:
    """The powers of two below `start`, down to `least`."""
    return list(_doublings(least - 1, start - 1))[::-1]


def _requests_each(evaluation: Evaluation) -> int:
    """The requests that one replica may have at once."""
    return ceil_div(evaluation.scenario.workload.in_flight or 1, evaluation.effective.layout.dp)


def _prompt_tokens(evaluation: Evaluation) -> int:
    return evaluation.scenario.workload.input_tokens or TYPICAL_INPUT_TOKENS


def _layouts(evaluation: Evaluation) -> list[Change]:
    current, devices = evaluation.effective.layout, device_count(evaluation)
    if evaluation.scenario.on_gpus and not evaluation.scenario.workload.has_load:
        devices = min(devices, current.ranks)  # only a stated load justifies taking more GPUs
    users = evaluation.scenario.workload.concurrency or math.inf
    fullest = {}
    for layout, change in layouts(evaluation, devices):
        # Of each kind of replica, as many as have users. Only memory calls for more stages.
        if layout.pp <= current.pp and (layout.dp <= users or layout.dp == current.dp):
            has_ep = any(setting.value for setting in change.settings if setting.key == EP)
            fullest[layout.tp, layout.pp, has_ep] = layout, change
    if evaluation.scenario.cpu_host and not evaluation.scenario.workload.has_load:
        # With no load to say otherwise, a host is for filling.
        most = max((layout.ranks for layout, _ in fullest.values()), default=0)
        fullest = {kind: option for kind, option in fullest.items() if option[0].ranks == most}
    found = [*fullest.values(), *sharing_layouts(evaluation)]
    return [change for _, change in found if change.applied_to(evaluation.launch).settings]


def _graphs_on(evaluation: Evaluation) -> list[Change]:
    # On a CPU the flag spares compilation, which needs a compiler that the host may lack.
    is_eager = evaluation.launch.switch(EAGER) and evaluation.scenario.on_gpus
    return _each(EAGER, [None] if is_eager else [])


def _graphs_off(evaluation: Evaluation) -> list[Change]:
    return _each(EAGER, [True] if evaluation.effective.capture_sizes else [])


def _larger_graphs(evaluation: Evaluation) -> list[Change]:
    effective, launch = evaluation.effective, evaluation.launch
    spellings = {*launch.flags, *launch.mapping("compilation-config")}
    if not effective.capture_sizes or any("capture" in key and "sizes" in key for key in spellings):
        return []
    if "max_cudagraph_capture_size" in spellings:  # vLLM refuses the flag beside it
        return []
    batch = min(_requests_each(evaluation), effective.max_num_seqs)
    needed = min(power_of_two_above(batch * (1 + effective.speculative_tokens)), LARGEST_GRAPH)
    return _each("max-cudagraph-capture-size", _doublings(max(effective.capture_sizes), needed))


def _more_api_servers(evaluation: Evaluation) -> list[Change]:
    launch, scenario, effective = evaluation.launch, evaluation.scenario, evaluation.effective
    if not effective.api_servers or needing_one(launch) or ignores_the_count(launch):
        return []
    spare = ASSUMED_SPARE_CORES * effective.layout.dp
    if host := scenario.host:
        cores = int(min(host.cpu_quota or len(host.allowed_cpus), len(host.allowed_cpus)))
        spare = cores - effective.layout.ranks - effective.layout.dp
    return _each(API_SERVER_COUNT, _doublings(effective.api_servers, min(spare, 16)))


def _coarser_streams(evaluation: Evaluation) -> list[Change]:
    return _each("stream-interval", [4] if evaluation.launch.number("stream-interval") < 4 else [])


def _cpu_dtype(evaluation: Evaluation) -> Iterator[Change]:
    """float32 holds every 16-bit value exactly, so it never costs precision."""
    scenario, dtype = evaluation.scenario, evaluation.effective.dtype
    if not (model := scenario.model) or not scenario.cpu_host:
        return
    # AWQ refuses float32, int8 gains nothing and experts little. The rest is unmeasured.
    is_plain = not (
        model.quantization or model.experts or model.has_recurrent_state or model.uses_mla
    )
    if (
        dtype != "float32"
        and is_plain
        and not {"quantization", "kv-cache-dtype"} & evaluation.launch.flags.keys()
    ):
        yield Change.of({"dtype": "float32"})
    if dtype == "float16":
        yield Change.of({"dtype": "bfloat16"}, is_lossy=True)


def _narrower_dtype(evaluation: Evaluation) -> Iterator[Change]:
    if evaluation.effective.dtype == "float32" and (model := evaluation.scenario.model):
        yield Change.of({"dtype": "bfloat16"}, is_lossy=model.dtype != "bfloat16")


def _reserved_cores(evaluation: Evaluation) -> list[Change]:
    launch, host = evaluation.launch, evaluation.scenario.cpu_host
    if not host or not binds_automatically(launch):
        return []
    # vLLM ignores a count that would leave it no core.
    counts = "012"[: len(host.allowed_cores)]
    others = (count for count in counts if count != launch.env.get(RESERVED_CORES, "1"))
    return [Change((variable(RESERVED_CORES, count),)) for count in others]


def _larger_budget(evaluation: Evaluation) -> list[Change]:
    budget = evaluation.effective.max_num_batched_tokens
    useful = power_of_two_above(_requests_each(evaluation) * _prompt_tokens(evaluation))
    return _each(TOKENS, _doublings(budget, min(useful, LARGEST_BUDGET)))


def _smaller_budget(evaluation: Evaluation) -> Iterator[Change]:
    effective, requests = evaluation.effective, _requests_each(evaluation)
    if not effective.chunked_prefill:
        return
    binding = min(effective.max_num_batched_tokens, requests * _prompt_tokens(evaluation))
    least = max(SMALLEST_BUDGET, effective.item_tokens, _prompt_tokens(evaluation) // MOST_CHUNKS)
    for budget in _halvings(binding, least):
        # vLLM lowers its default batch to the budget, and refuses one that was set above it.
        is_above = evaluation.launch.number(SEQS) > budget
        yield Change.of({TOKENS: budget, **({SEQS: budget} if is_above else {})})


def _long_prefill(evaluation: Evaluation) -> list[Change]:
    effective, workload = evaluation.effective, evaluation.scenario.workload
    if not (effective.chunked_prefill and workload.objectives):
        return []
    least = max(2 * SMALLEST_BUDGET, _prompt_tokens(evaluation) // MOST_CHUNKS)
    chunk = min(_prompt_tokens(evaluation), effective.max_num_batched_tokens)
    return _each(THRESHOLD, _halvings(evaluation.launch.number(THRESHOLD, chunk), least)[:3])


def _wider_batch(evaluation: Evaluation) -> Iterator[Change]:
    seqs, budget = evaluation.effective.max_num_seqs, evaluation.effective.max_num_batched_tokens
    # A stated load is not a cap, so the batch gets room for a busier day.
    wanted = min(power_of_two_above(_requests_each(evaluation) + 1), WIDEST_BATCH)
    if evaluation.scenario.workload.target_qps:
        wanted = min(max(2 * wanted, 4 * seqs), WIDEST_BATCH)
    for width in reversed(list(_doublings(seqs, wanted))[-2:]):
        yield Change.of({SEQS: width, **({TOKENS: 2 * width} if width > budget else {})})


def _narrower_batch(evaluation: Evaluation) -> list[Change]:
    seqs = evaluation.effective.max_num_seqs
    workload, found = evaluation.scenario.workload, evaluation.estimate
    limits = [seqs if workload.target_qps else _requests_each(evaluation), seqs]
    capacity = found.requests_held(workload.longest_request or 1) if found else None
    if capacity and capacity < min(limits):
        limits.append(capacity + 1)
    steps = {step << shift for shift in range(12) for step in (1, 3)} | {capacity or 1}
    return _each(SEQS, sorted((width for width in steps if width < min(limits)), reverse=True))


def _leaner_steps(evaluation: Evaluation) -> Iterator[Change]:
    effective = evaluation.effective
    budget, seqs = max(LEAN_BUDGET, effective.item_tokens), min(effective.max_num_seqs, LEAN_BATCH)
    if effective.max_num_batched_tokens > budget and effective.chunked_prefill:
        yield Change.of({TOKENS: budget, SEQS: seqs})


def _larger_cache(evaluation: Evaluation) -> Iterator[Change]:
    launch, scenario = evaluation.launch, evaluation.scenario
    unfixed = [variable(CPU_CACHE_GIB, None)] if CPU_CACHE_GIB in launch.env else []
    caps = (FRACTION, CACHE_BYTES, "num-gpu-blocks-override")
    uncapped = [*unfixed, *(Setting(key, None) for key in caps if key in launch.flags)]
    if host := scenario.cpu_host:
        keys = [setting.key for setting in uncapped]
        uncapped = [s for s in uncapped if s.key != FRACTION]
        uncapped += memory(launch.without(keys), host, scenario)
    yield Change(tuple(uncapped))
    if size := evaluation.effective.cache_bytes:
        for factor in (4, 2):
            yield Change((*unfixed, Setting(CACHE_BYTES, round_up(factor * size, MIB))))


def _fp8_cache(evaluation: Evaluation) -> Iterator[Change]:
    if not evaluation.effective.cache_dtype.startswith("fp8") and evaluation.scenario.on_gpus:
        yield Change.of({"kv-cache-dtype": "fp8"}, is_lossy=True)


def _variants(evaluation: Evaluation) -> list[Change]:
    return [Change.of({"model": name}, is_lossy=True) for name in evaluation.scenario.variants]


DTYPE = Knob("dtype", "runtime", _cpu_dtype, Limit.COMPUTE, is_unordered=True)
LAYOUT = Knob("layout", "parallel-layout", _layouts, is_unordered=True)
API_SERVERS = Knob("API servers", "runtime", _more_api_servers, Limit.FRONT_END, takes_a_spare=True)
LARGER_GRAPHS = Knob("larger graphs", "runtime", _larger_graphs, Limit.OVERHEAD)
LEANER_STEPS = Knob("leaner steps", "scheduler", _leaner_steps, Limit.CACHE, is_automatic=False)
KNOBS = (
    Knob("graphs", "runtime", _graphs_on, Limit.OVERHEAD),
    DTYPE,
    Knob("quantized checkpoint", "runtime", _variants, Limit.CACHE, is_unordered=True),
    LAYOUT,
    API_SERVERS,
    Knob("wider batch", "scheduler", _wider_batch, Limit.BATCH, is_unordered=True),
    LARGER_GRAPHS,
    Knob("larger budget", "scheduler", _larger_budget, Limit.BUDGET),
    Knob("smaller budget", "scheduler", _smaller_budget, evens_steps=True),
    Knob("long prefills", "scheduler", _long_prefill, evens_steps=True),
    Knob("reserved cores", "runtime", _reserved_cores, is_unordered=True),
    Knob("fp8 cache", "runtime", _fp8_cache, Limit.CACHE),
    Knob("narrower dtype", "runtime", _narrower_dtype, Limit.CACHE),
    Knob("narrower batch", "scheduler", _narrower_batch, is_protective=True),
    Knob("stream interval", "runtime", _coarser_streams, Limit.FRONT_END, is_automatic=False),
    Knob("larger cache", "runtime", _larger_cache, Limit.CACHE, True, is_automatic=False),
    LEANER_STEPS,
    Knob("no graphs", "runtime", _graphs_off, Limit.CACHE, is_automatic=False),
)


class Freedom(NamedTuple):
    """What the user lets a search change."""

    layout: bool = True
    scheduler: bool = True
    lossy: bool = False
    speed: bool = True
    # Whether the result may be several servers.
    servers: bool = False

    @property
    def knobs(self) -> list[Knob]:
        allowed = {LAYOUT.stage: self.layout, "scheduler": self.scheduler, "runtime": True}
        return [k for k in KNOBS if self.speed and k.is_automatic and allowed[k.stage]]


def is_open(evaluation: Evaluation, change: Change, origin: Origin = Origin.POLICY) -> bool:
    """Whether it changes something, and nothing that a stronger origin has decided."""
    settings = change.applied_to(evaluation.launch).settings
    return bool(settings) and all(evaluation.launch.origin(s.key) <= origin for s in settings)
