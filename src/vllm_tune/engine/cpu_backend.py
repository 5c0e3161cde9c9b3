"""How much memory the CPU back end's ranks take."""

import math
from collections import Counter

from vllm_tune.engine import behaviour
from vllm_tune.engine.budget import Budget
from vllm_tune.engine.cpu_placement import binds_automatically, memory_nodes
from vllm_tune.engine.defaults import Effective, resolve
from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.models.shape import ModelShape
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import Layout, local_ranks
from vllm_tune.settings.release import Version
from vllm_tune.units import GIB, MIB

RESERVED_CORES = "VLLM_CPU_NUM_OF_RESERVED_CPU"
# Up to this many cores a rank, the one that vLLM reserves costs a quarter or more.
SMALL_RANK_CORES = 4
# A ring of ten 16 MiB chunks to the workers, and one of ten 24 MiB chunks from each.
ENGINE_QUEUE_BYTES, WORKER_QUEUE_BYTES = 160 * MIB, 240 * MIB
# What each thread maps, and touches at once, for each of its TP and PP groups.
EXCHANGE_BYTES = 4 * MIB
# Resident sizes on vLLM 0.32.0: a worker without its weights, and what compiling adds.
WORKER_BYTES = 620 * MIB
COMPILER_BYTES = 240 * MIB
# The API server and the engine core each live outside the workers' fraction.
HELPER_PROCESS_BYTES = 800 * MIB
UNCERTAINTY_BYTES = 400 * MIB
PACKS_16_BIT = {"avx512", "arm_bf16"}
# glibc returns larger blocks to the kernel, and kept about this share of the smaller ones.
MMAP_BYTES, RETAINED_SHARE = 32 * MIB, 0.65


def visible_memory(node: NumaNode, host: Host) -> int:
    """What vLLM applies the fraction to. A limit stands in for the node, undivided."""
    limit = None if host.memory_limit_is_nested else host.memory_limit_bytes
    return min(node.memory_bytes, limit or node.memory_bytes)


def front_end_bytes(launch: Launch, effective: Effective) -> int:
    replicas = max(local_ranks(launch) // effective.layout.replica_ranks, 1)
    coordinator = effective.layout.dp > 1
    return HELPER_PROCESS_BYTES * (effective.api_servers + replicas + coordinator)


def shared_memory_bytes(launch: Launch, host: Host, version: Version) -> tuple[int, int]:
    """What `/dev/shm` must hold for vLLM to start, and for every queue to fill."""
    layout, ranks = Layout.of(launch), local_ranks(launch)
    # Threads are counted at their fewest: on the smallest node, less the reserved core.
    cores = min((len(host.cores_of(node)) - 1 for node in host.usable_nodes), default=0)
    threads = cores * min(ranks, len(host.usable_nodes)) if binds_automatically(launch) else ranks
    exchange = EXCHANGE_BYTES * threads * sum(size > 1 for size in (layout.tp, layout.pp))
    checked = WORKER_QUEUE_BYTES if version >= behaviour.QUEUES_CHECK_SHM else 0
    queues = ENGINE_QUEUE_BYTES * max(ranks // layout.replica_ranks, 1) + WORKER_QUEUE_BYTES * ranks
    return max(checked, exchange), queues + exchange


def step_bytes(model: ModelShape | None, effective: Effective) -> int:
    """What a full step allocates for a moment, above the rank's reserved share."""
    if not model:
        return GIB // 2
    width = 3 * model.mlp_size // effective.layout.tp + 3 * model.hidden_size
    logits = effective.max_num_seqs * model.vocab_size * 4
    return effective.max_num_batched_tokens * width * effective.dtype_bytes + logits


def _packing_bytes(model: ModelShape, host: Host, effective: Effective) -> int:
    """oneDNN repacks each weight that it can compute with, and some originals stay resident."""
    if effective.dtype != "float32" and not PACKS_16_BIT.intersection(host.instruction_sets or ()):
        return 0
    size = effective.dtype_bytes / effective.layout.tp
    tensors = (
        size * parameters * share
        for layer in model.layers
        for parameters in (
            layer.parameters.get("mlp", 0),
            layer.parameters.get("attention", 0) + layer.parameters.get("key_value", 0),
        )
        for share in (2 / 3, 1 / 3)  # the fused input projection, and the output projection
    )
    retained = RETAINED_SHARE * sum(tensor for tensor in tensors if tensor < MMAP_BYTES)
    # A tied embedding must stay, beside the packed copy that the output layer uses.
    tied_copy = 0 if model.head_parameters else size * model.vocab_size * model.hidden_size
    return round(retained / effective.layout.pp + tied_copy)


def cpu_budget(
    node: NumaNode, host: Host, model: ModelShape, effective: Effective, weights: int
) -> Budget:
    total = visible_memory(node, host)
    packing = _packing_bytes(model, host, effective)
    runtime = WORKER_BYTES + packing + COMPILER_BYTES * bool(effective.optimization_level)
    cache = effective.cache_bytes or math.ceil(total * effective.fraction) - weights - runtime
    uncertainty = 0 if effective.cache_bytes else UNCERTAINTY_BYTES + weights // 20 + packing // 2
    return Budget(total, weights, 0, runtime, 0, cache, uncertainty)


def reserved_by_node(
    launch: Launch, host: Host, scenario: Scenario, resident_bytes: int
) -> Counter[int]:
    """The memory that the ranks take from each node, by node id."""
    effective = resolve(launch, scenario)
    reserved: Counter[int] = Counter()
    for node in memory_nodes(launch, host, scenario.version):
        share = math.ceil(visible_memory(node, host) * effective.fraction)
        reserved[node.id] += (
            resident_bytes + effective.cache_bytes if effective.cache_bytes else share
        )
    return reserved
