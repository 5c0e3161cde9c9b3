"""A CPU server that gets only some of its machine."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from vllm_tune.engine.cpu_backend import RESERVED_CORES
from vllm_tune.engine.cpu_placement import VISIBLE_NODES, memory_nodes
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.settings.launch import Setting, variable
from vllm_tune.settings.ranks import BIND, bound_cpus
from vllm_tune.units import MIB, format_ids

SHARED = "its share of a machine with other servers"


def share_of(host: Host, cores: Sequence[int], memory_bytes: float, is_enclosed: bool) -> Host:
    """The host to plan for. `is_enclosed` if a container or a unit will hold the server to it."""
    # vLLM sees the machine's own limit, if anything, and not the share's.
    seen = None if is_enclosed or host.memory_limit_is_nested else host.memory_limit_bytes
    return replace(
        host,
        allowed_cpus=with_siblings(host, cores),
        numa_nodes=tuple(_capped(node, seen) for node in host.numa_nodes),
        memory_limit_bytes=int(memory_bytes) // MIB * MIB,
        memory_limit_is_nested=True,
        cpu_quota=host.cpu_quota and host.cpu_quota * len(cores) / len(host.allowed_cores),
    )


def _capped(node: NumaNode, limit: int | None) -> NumaNode:
    if not limit or limit >= node.memory_bytes:
        return node
    return replace(node, memory_bytes=limit, available_bytes=min(node.available_bytes, limit))


def with_siblings(host: Host, cores: Iterable[int]) -> tuple[int, ...]:
    cpus = set(cores)
    cpus.update(cpu for core in host.smt_siblings if cpus.intersection(core) for cpu in core)
    return tuple(sorted(cpus.intersection(host.allowed_cpus)))


def rank_cpus(evaluation: Evaluation) -> list[tuple[int, ...]]:
    """A CPU for each thread of each rank, as planned. Empty without a CPU host."""
    launch, scenario = evaluation.launch, evaluation.scenario
    if not (host := scenario.cpu_host):
        return []
    if bound := bound_cpus(launch):
        return bound
    groups = [host.cores_of(node) for node in memory_nodes(launch, host, scenario.version)]
    if (threads := launch.env.get("OMP_NUM_THREADS", "")).isdecimal():
        return [tuple(cores[: int(threads)]) for cores in groups]
    reserved = 0 if launch.env.get(RESERVED_CORES) == "0" else 1
    return [tuple(cores[: max(len(cores) - reserved, 1)]) for cores in groups]


def held_to_share(evaluation: Evaluation) -> list[Setting]:
    """Its cores and nodes, spelt out. Automatic binding puts every server on the first node."""
    host = evaluation.scenario.cpu_host
    if not host or host.is_throttled:
        return []
    nodes = memory_nodes(evaluation.launch, host, evaluation.scenario.version)
    return [
        variable(BIND, "|".join(map(format_ids, rank_cpus(evaluation))), SHARED),
        variable(VISIBLE_NODES, ",".join(str(node.id) for node in nodes), SHARED),
    ]
