"""Which nodes and cores the ranks of a CPU server run on."""

import itertools
from collections.abc import Iterator

from vllm_tune.engine.cpu_backend import RESERVED_CORES, SMALL_RANK_CORES
from vllm_tune.engine.cpu_placement import (
    SIMULATED_NODES,
    VISIBLE_NODES,
    binds_automatically,
    listed_nodes,
    place,
)
from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.settings.launch import Launch, Origin, Setting, variable
from vllm_tune.settings.ranks import BIND, DP, PP, TP, Layout, local_ranks
from vllm_tune.units import format_ids


def fast_cores(host: Host, node: NumaNode) -> list[int]:
    """OpenMP waits for its slowest thread, so efficiency cores would set the pace."""
    cores = host.cores_of(node)
    return sorted(set(cores).difference(host.efficiency_cpus)) or cores


def worker_nodes(host: Host, launch: Launch | None = None) -> list[NumaNode]:
    """The nodes worth a rank, best first. Ranks move at the pace of the weakest.

    Where the user has listed the nodes, it is those, in the user's order.
    """
    if launch and _user_lists_nodes(launch):
        usable = {node.id: node for node in host.usable_nodes}
        return [usable[id_] for id_ in listed_nodes(launch) if id_ in usable]
    most = max((len(host.cores_of(node)) for node in host.usable_nodes), default=0)
    nodes = [node for node in host.usable_nodes if 2 * len(host.cores_of(node)) >= most]
    largest = max((node.memory_bytes for node in nodes), default=0)
    return sorted(nodes, key=lambda node: 1.5 * node.memory_bytes < largest)


def _user_lists_nodes(launch: Launch) -> bool:
    is_users = launch.origin(VISIBLE_NODES) in (Origin.OWN, Origin.USER)
    return bool(listed_nodes(launch)) and (is_users or "device-ids" in launch.flags)


def threads(launch: Launch, host: Host, scenario: Scenario) -> Iterator[Setting]:
    if launch.is_on(SIMULATED_NODES):
        return
    if VISIBLE_NODES in launch.env and not _user_lists_nodes(launch):
        unlisted = variable(VISIBLE_NODES, None, "it was not written for this host and layout")
        yield unlisted
        launch = launch.apply([unlisted])
    binding = [] if launch.is_pinned(BIND) else list(_binding(launch, host, scenario))
    yield from binding
    yield from _memory_beside_threads(launch.apply(binding), host, scenario)


def _binding(launch: Launch, host: Host, scenario: Scenario) -> Iterator[Setting]:
    ranks = local_ranks(launch)
    if host.cpu_quota is not None and host.is_throttled:
        quota = f"a CPU quota of {host.cpu_quota:g}"
        whole = int(host.cpu_quota)
        count = max((whole - (whole > SMALL_RANK_CORES * ranks)) // ranks, 1)
        yield variable(BIND, "nobind", f"under {quota}, the visible cores are not ours to pin")
        yield variable("OMP_NUM_THREADS", count, f"threads for each rank, within {quota}")
        return
    nodes = _node_of_each_rank(launch, host)
    # A recipe's ranks were meant to have a node each.
    is_chosen = any(launch.origin(key) > Origin.RECIPE for key in (TP, PP, DP))
    if not nodes or (len(set(nodes)) < ranks and not is_chosen):
        return
    groups = _cores_of_each_rank(host, nodes)
    smallest = min(map(len, groups))
    if reason := _why_not_auto(launch, host, scenario, nodes) if smallest else None:
        has_spare_cores = len(host.allowed_cores) > sum(map(len, groups))
        reserved = 1 if smallest > SMALL_RANK_CORES and not has_spare_cores else 0
        binding = "|".join(format_ids(group[: len(group) - reserved]) for group in groups)
        yield variable(BIND, binding, reason)
        return
    if not binds_automatically(launch):
        yield variable(BIND, None, "automatic binding is right for this host")
    if smallest <= SMALL_RANK_CORES:
        yield variable(RESERVED_CORES, 0, f"vLLM would idle 1 of a rank's {smallest} cores")


def _node_of_each_rank(launch: Launch, host: Host) -> list[NumaNode]:
    ranks, nodes = local_ranks(launch), worker_nodes(host, launch)
    if 0 < len(nodes) < ranks:
        return [nodes[rank * len(nodes) // ranks] for rank in range(ranks)]
    if not nodes or _user_lists_nodes(launch):
        return nodes[:ranks]
    tp, weakest = Layout.of(launch).tp, nodes[ranks - 1].memory_bytes
    in_order = sorted(nodes[:ranks], key=lambda node: node.id)
    equals = [node for node in nodes if node in in_order or 1.5 * node.memory_bytes >= weakest]
    by_socket = grouped_by_socket(host, equals, tp)[:ranks]
    return min(in_order, by_socket, key=lambda order: _split_groups(host, order, tp))


def grouped_by_socket(host: Host, nodes: list[NumaNode], tp: int) -> list[NumaNode]:
    """As many whole TP groups as each socket holds, and then the nodes left over."""
    grouped: list[NumaNode] = []
    by_id = sorted(nodes, key=lambda node: node.id)
    for _, members in itertools.groupby(by_id, host.socket_of):
        socket = list(members)
        grouped += socket[: len(socket) // tp * tp]
    return grouped + [node for node in by_id if node not in grouped]


def _split_groups(host: Host, nodes: list[NumaNode], tp: int) -> int:
    """How many TP groups would all-reduce across sockets."""
    groups = (nodes[start : start + tp] for start in range(0, len(nodes), tp))
    return sum(len({host.socket_of(node) for node in group}) > 1 for group in groups)


def _cores_of_each_rank(host: Host, nodes: list[NumaNode]) -> list[list[int]]:
    groups = []
    for rank, node in enumerate(nodes):
        cores, sharers, turn = fast_cores(host, node), nodes.count(node), nodes[:rank].count(node)
        groups.append(cores[len(cores) * turn // sharers : len(cores) * (turn + 1) // sharers])
    return groups


def _why_not_auto(
    launch: Launch, host: Host, scenario: Scenario, nodes: list[NumaNode]
) -> str | None:
    if len(set(nodes)) < len(nodes):
        return "ranks share a NUMA node, so each gets cores of its own"
    automatic = place(launch.without([BIND]), host, scenario.version)
    if [rank.cpu_node for rank in automatic] != nodes:
        return f"one rank on each of nodes {_in_order(nodes)}, which auto would miss"
    if any(fast_cores(host, node) != host.cores_of(node) for node in nodes):
        return "performance cores only, since the slowest thread sets the pace"
    return None


def _memory_beside_threads(launch: Launch, host: Host, scenario: Scenario) -> Iterator[Setting]:
    ranks = place(launch, host, scenario.version)
    if _user_lists_nodes(launch) or all(rank.is_local for rank in ranks):
        return
    if binds_automatically(launch):
        nodes = worker_nodes(host)[: len(ranks)]
    else:
        nodes = [rank.cpu_node for rank in ranks if rank.cpu_node]
    if len(nodes) == len(ranks):
        reason = "each rank's memory on the node of its cores, which vLLM would miss"
        yield variable(VISIBLE_NODES, _in_order(nodes), reason)


def _in_order(nodes: list[NumaNode]) -> str:
    return ",".join(str(node.id) for node in nodes)
