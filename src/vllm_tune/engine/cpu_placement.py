"""Where the CPU back end puts each rank's threads and memory."""

from typing import NamedTuple

from vllm_tune.engine import behaviour
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import BIND, Layout, bound_cpus, local_ranks
from vllm_tune.settings.release import Version

SIMULATED_NODES = "VLLM_CPU_SIM_MULTI_NUMA"
VISIBLE_NODES = "CPU_VISIBLE_MEMORY_NODES"


class Rank(NamedTuple):
    # The node of its first CPU. None when it has no CPU, or that node's memory is not allowed.
    cpu_node: NumaNode | None
    # None when vLLM finds no node for the rank, and refuses to start.
    memory_node: NumaNode | None

    @property
    def is_local(self) -> bool:
        return self.memory_node is not None and self.cpu_node is self.memory_node


def binds_automatically(launch: Launch) -> bool:
    return launch.env.get(BIND, "auto") == "auto"


def listed_nodes(launch: Launch) -> list[int]:
    """The node ids that the config names, in the order of its ranks."""
    given = launch.flags.get("device-ids") or launch.env.get(VISIBLE_NODES, "")
    words = map(str, given) if isinstance(given, list) else str(given).split(",")
    return [int(word) for word in words if word.strip().isdecimal()]


def place(launch: Launch, host: Host, version: Version) -> list[Rank]:
    """Each local rank, in vLLM's order: DP, then PP, then TP."""
    ranks, layout = local_ranks(launch), Layout.of(launch)
    allowed = {node.id: node for node in host.memory_nodes}
    if launch.is_on(SIMULATED_NODES):
        first = next(iter(allowed.values()), None)
        return [Rank(first, first)] * ranks
    per_replica, listed = min(layout.replica_ranks, ranks), listed_nodes(launch)
    takes_a_slice = layout.dp > 1 and version >= behaviour.AUTO_BINDING_SPREADS_REPLICAS
    bound = _first_cpus(launch, host, ranks)
    placed = []
    for rank in range(ranks):
        position = rank % per_replica
        ids = listed or list(allowed)
        if takes_a_slice:  # with no list, of the literal ids, whichever of them are allowed
            ids = (listed or list(range(ranks)))[rank - position : rank - position + per_replica]
            ids = ids if len(ids) == per_replica else []
        visible = [allowed[id_] for id_ in ids if id_ in allowed]
        if bound is None:
            node = visible[position] if position < len(visible) else None
            placed.append(Rank(node if node in host.usable_nodes else None, node))
        elif rank < len(bound):
            node = next((node for node in allowed.values() if bound[rank] in node.cpus), None)
            placed.append(Rank(node, node if node in visible else next(iter(visible), None)))
    return placed


def memory_nodes(launch: Launch, host: Host, version: Version) -> list[NumaNode]:
    """The node that each rank allocates on, for the ranks that get one."""
    return [rank.memory_node for rank in place(launch, host, version) if rank.memory_node]


def _first_cpus(launch: Launch, host: Host, ranks: int) -> list[int] | None:
    """None under automatic binding, where the node decides the CPUs."""
    if binds_automatically(launch):
        return None
    try:
        groups = bound_cpus(launch) or [host.allowed_cpus] * ranks
    except ValueError:
        return []
    return [cpus[0] for cpus in groups if cpus]
