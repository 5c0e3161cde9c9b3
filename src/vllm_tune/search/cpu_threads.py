"""Which nodes and cores the ranks of a CPU server run on."""

from collections.abc import Iterator

from vllm_tune.engine.cpu_backend import RESERVED_CORES, SIMULATED_NODES, auto_nodes
from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.settings.launch import Launch, Setting, variable
from vllm_tune.settings.ranks import BIND, DP, PP, TP, local_ranks
from vllm_tune.units import format_ids

# Up to this many cores a rank, the one that vLLM reserves costs a quarter or more.
SMALL_RANK_CORES = 4


def fast_cores(host: Host, node: NumaNode) -> list[int]:
    """OpenMP waits for its slowest thread, so efficiency cores would set the pace."""
    cores = host.cores_of(node)
    return sorted(set(cores).difference(host.efficiency_cpus)) or cores


def worker_nodes(host: Host) -> list[NumaNode]:
    """The nodes worth a rank, best first. Ranks move at the pace of the weakest."""
    most = max((len(host.cores_of(node)) for node in host.usable_nodes), default=0)
    nodes = [node for node in host.usable_nodes if 2 * len(host.cores_of(node)) >= most]
    largest = max((node.memory_bytes for node in nodes), default=0)
    return sorted(nodes, key=lambda node: 1.5 * node.memory_bytes < largest)


def threads(launch: Launch, host: Host, scenario: Scenario) -> Iterator[Setting]:
    ranks = local_ranks(launch)
    if launch.is_pinned(BIND) or launch.is_on(SIMULATED_NODES):
        return
    if host.cpu_quota is not None and host.is_throttled:
        quota = f"a CPU quota of {host.cpu_quota:g}"
        whole = int(host.cpu_quota)
        count = max((whole - (whole > SMALL_RANK_CORES * ranks)) // ranks, 1)
        yield variable(BIND, "nobind", f"under {quota}, the visible cores are not ours to pin")
        yield variable("OMP_NUM_THREADS", count, f"threads for each rank, within {quota}")
        return
    nodes = sorted(worker_nodes(host)[:ranks], key=lambda node: node.id)
    # Ranks share a node only when the user asked for that many.
    if not nodes or (ranks > len(nodes) and not any(map(launch.is_pinned, (TP, PP, DP)))):
        return
    groups = [fast_cores(host, node) for node in nodes]
    if ranks > len(nodes):
        cores = [core for group in groups for core in group]
        groups = [
            cores[len(cores) * r // ranks : len(cores) * (r + 1) // ranks] for r in range(ranks)
        ]
    smallest = min(map(len, groups))
    if reason := _why_not_auto(launch, host, scenario, nodes) if smallest else None:
        has_spare_cores = len(host.allowed_cores) > sum(map(len, groups))
        reserves = smallest > SMALL_RANK_CORES and not has_spare_cores
        binding = "|".join(format_ids(group[: len(group) - reserves]) for group in groups)
        yield variable(BIND, binding, reason)
        return
    if launch.env.get(BIND, "auto") != "auto":
        yield variable(BIND, None, "automatic binding is right for this host")
    if smallest <= SMALL_RANK_CORES:
        yield variable(RESERVED_CORES, 0, f"vLLM would idle 1 of a rank's {smallest} cores")


def _why_not_auto(
    launch: Launch, host: Host, scenario: Scenario, nodes: list[NumaNode]
) -> str | None:
    if local_ranks(launch) > len(nodes):
        return "there are more ranks than NUMA nodes"
    if auto_nodes(launch, host, scenario) != nodes:
        return f"one rank on each of nodes {format_ids(n.id for n in nodes)}, which auto would miss"
    if any(fast_cores(host, node) != host.cores_of(node) for node in nodes):
        return "performance cores only, since the slowest thread sets the pace"
    return None
