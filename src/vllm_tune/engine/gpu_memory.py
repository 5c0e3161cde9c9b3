"""The memory budget of one GPU rank, on its first start."""

import math

from vllm_tune.engine import behaviour, overheads
from vllm_tune.engine.activations import forward_bytes, peaks
from vllm_tune.engine.budget import Budget, Failure
from vllm_tune.engine.defaults import DEFAULT_FRACTION, Effective
from vllm_tune.engine.overheads import Overheads
from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.host import Accelerator
from vllm_tune.models.shape import ModelShape
from vllm_tune.settings.launch import Launch
from vllm_tune.units import GIB, gib

EXTENSIBLE_MARGIN_SHARE = 0.75
# With the blocks that torch's allocator caches, the sampler's warm-up has grown by this share.
# By model runner: V1 ran out of memory with 0.48 to spare, and started with 0.62.
SAMPLER_GROWTH = {1: 0.55, 2: 0.8}


def gpu_budget(
    gpu: Accelerator,
    launch: Launch,
    scenario: Scenario,
    effective: Effective,
    weights: int,
    layers: range,
    terms: Overheads,
) -> Budget:
    model, total = scenario.model, gpu.memory_bytes
    assert model
    free = total - gpu.used_bytes - _context_bytes(gpu, model, effective)
    requested = math.ceil(total * effective.fraction)
    peak = peaks(launch, scenario, effective, layers, terms)
    runtime = _runtime_bytes(gpu, launch, effective, terms)
    graphs = _graph_bytes(model, effective, len(layers), terms)
    budget = Budget(
        total_bytes=total,
        weights_bytes=weights,
        activation_bytes=peak.profile_bytes,
        runtime_bytes=runtime,
        graph_bytes=graphs,
        kv_cache_bytes=effective.cache_bytes,
        uncertainty_bytes=0
        if effective.cache_bytes
        else overheads.margin_bytes(gpu, scenario, effective),
    )
    if effective.extensible_cache:
        floor = GIB * (2 if gpu.platform == "rocm" else 1)
        margin = max(floor, round(EXTENSIBLE_MARGIN_SHARE * peak.warm_up_bytes))
        cache = min(requested, free - margin) - weights - runtime - graphs - peak.warm_up_bytes
        return budget._replace(activation_bytes=peak.warm_up_bytes, kv_cache_bytes=cache)

    budgeted = graphs if _budgets_graphs(gpu, launch, scenario, effective) else 0
    cache = effective.cache_bytes or requested - weights - runtime - peak.profile_bytes - budgeted
    slack = free - weights - runtime - cache - graphs - peak.warm_up_bytes
    failure = None
    if requested > free:
        failure = Failure(
            "device-occupied",
            f"a fraction of {effective.fraction:g} asks for {gib(requested)}, "
            f"and only {gib(free)} of the GPU is free",
        )
    elif cache > 0 > slack:
        needed = graphs + peak.warm_up_bytes
        failure = Failure(
            "warm-up-out-of-memory",
            f"the cache leaves {gib(needed + slack)} for CUDA graphs and warm-up, "
            f"which need {gib(needed)}",
        )
    is_tight = slack < SAMPLER_GROWTH[effective.model_runner] * peak.sampler_bytes
    return budget._replace(
        kv_cache_bytes=cache,
        failure=failure,
        warm_up_is_tight=is_tight and effective.fraction > DEFAULT_FRACTION,
    )


def _context_bytes(gpu: Accelerator, model: ModelShape, effective: Effective) -> int:
    layout, groups = effective.layout, 0
    if layout.replica_ranks > 1 or (model.experts and layout.dp > 1):
        groups = overheads.PEER_CONTEXT_BYTES
        groups += overheads.EXPERT_CONTEXT_BYTES if model.experts else 0
    return overheads.CONTEXT_BYTES + round(groups * overheads.link_share(gpu))


def _runtime_bytes(gpu: Accelerator, launch: Launch, effective: Effective, terms: Overheads) -> int:
    size = terms.rocm_non_torch_bytes if gpu.platform == "rocm" else terms.non_torch_bytes
    if effective.layout.tp > 1:
        is_nccl = launch.switch("disable-custom-all-reduce")
        size += overheads.link_share(gpu) * (
            terms.nccl_bytes if is_nccl else terms.all_reduce_bytes
        )
    reserved = launch.flags.get("mm-ipc-gpu-memory-gb")
    return round(size + (reserved * GIB if type(reserved) is float else 0))


def _graph_bytes(model: ModelShape, effective: Effective, layers: int, terms: Overheads) -> int:
    """Each graph's own records, and one pool for the activations of the largest."""
    graphs = effective.graphs
    count = len(graphs.sizes) if effective.model_runner == 1 else sum(map(len, graphs))
    pool = forward_bytes(model, effective, max(graphs.sizes, default=0), terms)
    return round(terms.graph_bytes * layers * count + pool)


def _budgets_graphs(
    gpu: Accelerator, launch: Launch, scenario: Scenario, effective: Effective
) -> bool:
    version, switch = scenario.version, "VLLM_MEMORY_PROFILER_ESTIMATE_CUDAGRAPHS"
    is_asked = (
        launch.is_on(switch) if switch in launch.env else version >= behaviour.GRAPHS_ARE_BUDGETED
    )
    if gpu.platform == "rocm" and version < behaviour.ROCM_BUDGETS_GRAPHS:
        return False
    return is_asked and (effective.model_runner == 1 or version >= behaviour.RUNNER_V2_BY_DEFAULT)
