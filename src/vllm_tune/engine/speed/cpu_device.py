"""What the cores of a CPU rank are worth, given its binding, its neighbours and the quota."""

from collections import Counter
from typing import NamedTuple

from vllm_tune.engine.cpu_backend import RESERVED_CORES
from vllm_tune.engine.cpu_placement import SIMULATED_NODES, memory_nodes
from vllm_tune.engine.defaults import Effective
from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.speed.constants import Constants, Factors, constants_of
from vllm_tune.engine.speed.device import Device
from vllm_tune.errors import CannotEstimateError
from vllm_tune.hardware.gpu_speeds import NETWORK, Link, all_reduce
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.hardware.processors import Processor, processor_of
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import BIND, bound_cpus, local_ranks

# The all-reduce through shared memory. Every measured group crossed sockets; one that stays
# within a socket is assumed to gain what local memory gains over remote.
ACROSS_SOCKETS = Link(latency_s=60e-6, bytes_per_s=5e9)
WITHIN_SOCKET = Link(latency_s=40e-6, bytes_per_s=8e9)
# Assumed: threads that wait at a barrier spin, and so waste a quota that is too small for them.
THROTTLED_SPEED = 0.5
# Assumed: what an efficiency core does beside a performance core, which then waits for it.
EFFICIENCY_CORE_SPEED = 0.5
# Assumed: what the API server and the engine take from workers that leave them no core.
FRONT_END_CORES = 0.25


class Placed(NamedTuple):
    node: NumaNode
    cpus: tuple[int, ...]
    threads: int


def _placements(launch: Launch, host: Host, scenario: Scenario) -> list[Placed]:
    """Each local rank, in vLLM's order."""
    ranks, nodes = local_ranks(launch), memory_nodes(launch, host, scenario.version)
    if len(nodes) < ranks:
        raise CannotEstimateError("its ranks cannot all be bound to cores")
    if launch.env.get(BIND) == "nobind":
        stated = launch.env.get("OMP_NUM_THREADS", "")
        threads = (int(stated) if stated.isdecimal() else 0) or len(host.allowed_cores)
        return [Placed(node, tuple(host.allowed_cores), threads) for node in nodes]
    groups = bound_cpus(launch) or _automatic_cpus(launch, host, nodes)
    if not all(groups):
        raise CannotEstimateError("a rank has no core to run on")
    return [Placed(node, cpus, len(cpus)) for node, cpus in zip(nodes, groups, strict=False)]


def _automatic_cpus(launch: Launch, host: Host, nodes: list[NumaNode]) -> list[tuple[int, ...]]:
    groups = [host.cores_of(node) for node in nodes]
    if launch.is_on(SIMULATED_NODES):
        cores, each = sorted(host.allowed_cores), len(host.allowed_cores) // len(nodes)
        groups = [cores[each * rank : each * (rank + 1)] for rank in range(len(nodes))]
    # Each replica reserves for itself.
    width = max(len(nodes) // launch.number("data-parallel-size", 1), 1)
    stated = launch.env.get(RESERVED_CORES, "")
    reserved = -(-int(stated) // width) if stated.isdecimal() else 1
    return [tuple(cores[: len(cores) - reserved] or cores) for cores in groups]


def _cores(host: Host, busy: list[Placed], constants: Constants) -> list[tuple[float, float]]:
    """The physical cores that each rank has to itself, and how well its threads use them."""
    core_of = {cpu: siblings[0] for siblings in host.smt_siblings for cpu in siblings}
    held = [Counter(core_of.get(cpu, cpu) for cpu in rank.cpus) for rank in busy]
    threads: Counter[int] = Counter()
    for rank, cores in zip(busy, held, strict=True):
        each = rank.threads / len(rank.cpus)
        threads.update({core: count * each for core, count in cores.items()})
    quota = min((host.cpu_quota or len(host.allowed_cpus)) / sum(r.threads for r in busy), 1)
    throttling = quota * (1 - (1 - THROTTLED_SPEED) * (1 - quota)) if host.cpu_quota else 1
    worth = []
    for rank, cores in zip(busy, held, strict=True):
        crowding = max(*(threads[core] for core in cores), 1)
        speed = throttling * (constants.shared_core_speed if crowding > 1.5 else 1)
        if not set(host.efficiency_cpus).isdisjoint(rank.cpus):
            speed *= EFFICIENCY_CORE_SPEED
        worth.append((rank.threads / crowding, speed))
    return worth


def _peak_flops(processor: Processor, dtype: str, constants: Constants) -> tuple[float, float]:
    """One core's arithmetic at this dtype, and its speed at reading weights."""
    if dtype == "float32":
        return processor.flops["float32"] * constants.float32_share, 1
    has_float16 = not {"amx_fp16", "arm_bf16"}.isdisjoint(processor.instruction_sets)
    if "bfloat16" in processor.flops and (dtype == "bfloat16" or has_float16):
        return processor.flops["bfloat16"] * constants.matmul_share, 1
    return processor.flops["float32"] * constants.emulated_share, constants.emulated_read_speed


def _node_bytes_per_s(host: Host, cores: float, constants: Constants) -> float:
    """Each core adds bandwidth until the node's memory is what limits them."""

    def curve(count: float) -> float:
        return float(((count * constants.core_gb_s) ** -2 + constants.node_gb_s**-2) ** -0.5) * 1e9

    if not host.memory_read_gb_s:
        return curve(cores)
    whole = sum(curve(len(host.cores_of(node))) for node in host.usable_nodes)
    measured = host.memory_read_gb_s * 1e9 * constants.measured_read_share
    # A plain read says only part of what a matrix product will get, so meet it half way.
    return float(curve(cores) * (measured / whole) ** 0.5)


def cpu_device(
    launch: Launch, scenario: Scenario, effective: Effective, fit: Factors, busy_replicas: int
) -> Device:
    host, layout = scenario.cpu_host, effective.layout
    assert host
    if not (processor := processor_of(host)):
        raise CannotEstimateError(
            f"we have no speed figures for {host.cpu_model or 'this processor'}",
            "Give the host file a cpu_model or instruction_sets, or name a similar one with --cpu.",
        )
    kernels = "amx" if "amx" in processor.instruction_sets else host.architecture
    groups = ("cpu", kernels, processor.family)
    constants = constants_of(groups, fit)
    busy = _placements(launch, host, scenario)[: busy_replicas * layout.replica_ranks]
    worth = _cores(host, busy, constants)
    on_node: Counter[int] = Counter()
    for rank, (cores, _) in zip(busy, worth, strict=True):
        on_node.update({rank.node.id: cores})
    available = min(len(host.allowed_cores), host.cpu_quota or len(host.allowed_cores))
    spare = available - sum(on_node.values())
    left = 1 - FRONT_END_CORES / available if spare < 1 else 1
    core_flops, read_speed = _peak_flops(processor, effective.dtype, constants)
    scale = left * min(cores**constants.core_scaling * speed for cores, speed in worth)
    bytes_per_s = min(
        _node_bytes_per_s(host, on_node[rank.node.id] * speed * read_speed * left, constants)
        * (cores / on_node[rank.node.id])
        for rank, (cores, speed) in zip(busy, worth, strict=True)
    )

    def link(ranks: int) -> Link:
        if ranks > local_ranks(launch):
            return all_reduce(NETWORK, ranks)
        group_sockets = (
            {host.socket_of(rank.node) for rank in busy[first : first + ranks]}
            for first in range(0, len(busy), ranks)
        )
        base = ACROSS_SOCKETS if any(len(s) > 1 for s in group_sockets) else WITHIN_SOCKET
        # Every rank reads every other's share.
        return Link(base.latency_s * (ranks / 2) ** 0.5, base.bytes_per_s / max(ranks - 1, 1))

    notes = {
        f"The processor is taken to be like {processor.name}": not processor.is_recognised,
        f"No {processor.name} was measured": processor.family not in fit,
        "Threads beyond a CPU quota were not measured": spare < 0 and host.is_throttled,
    }
    has_int8 = "int8" in processor.flops
    int8 = processor.flops.get("int8", 0) * constants.matmul_share * constants.byte_matmul_speed
    return Device(
        groups=groups,
        constants=constants,
        bytes_per_s=bytes_per_s,
        flops=core_flops * scale,
        narrow_flops={"int8": int8 * scale} if has_int8 else {},
        link=link(layout.tp),
        expert_link=link(layout.tp * layout.dp),
        spare_cores=max(spare, len(host.allowed_cpus) - sum(r.threads for r in busy), 1),
        unvalidated=tuple(note for note, applies in notes.items() if applies),
    )
