"""What the cores of a CPU rank are worth, given its binding, its neighbours and the quota."""

import math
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
from vllm_tune.settings.ranks import BIND, DP, bound_cpus, local_ranks
from vllm_tune.units import ceil_div

# The all-reduce through shared memory. Every measured group crossed sockets; one that stays
# within a socket is assumed to gain what local memory gains over remote.
ACROSS_SOCKETS = Link(latency_s=60e-6, bytes_per_s=5e9)
WITHIN_SOCKET = Link(latency_s=40e-6, bytes_per_s=8e9)
# Assumed: threads that wait at a barrier spin, and so waste a quota that is too small for them.
THROTTLED_SPEED = 0.5
# Assumed: what an efficiency core does beside a performance core, which then waits for it.
EFFICIENCY_CORE_SPEED = 0.5
# Assumed: what memory on another node is worth.
REMOTE_READ_SPEED = 0.6
# The fixed times that grow when a thread is held up.
THREAD_TIMES = ("layer_us", "batched_layer_us", "sequence_us", "logit_ns")
KERNELS = ("amx", "avx512", "avx2")


class Arithmetic(NamedTuple):
    """Of one core, at the model's dtype."""

    flops: float
    own_kernel_flops: float
    read_speed: float


class Placed(NamedTuple):
    # That of its memory.
    node: NumaNode
    cpus: tuple[int, ...]
    threads: int


class Worth(NamedTuple):
    """Of the slowest rank, which the others wait for."""

    bytes_per_s: float
    # Its arithmetic, in whole cores.
    cores: float
    thread_speed: float
    # What all the ranks leave unused.
    spare_cores: float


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
    width = max(len(nodes) // launch.number(DP, 1), 1)
    stated = launch.env.get(RESERVED_CORES, "")
    reserved = ceil_div(int(stated), width) if stated.isdecimal() else 1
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
        # Ranks take turns on a core's two threads, but one rank's own wait for each other.
        contends = max(cores.values()) > 1 or crowding > (2 if core_of else 1)
        speed = throttling * (constants.shared_core_speed if contends else 1)
        if not set(host.efficiency_cpus).isdisjoint(rank.cpus):
            speed *= EFFICIENCY_CORE_SPEED
        worth.append((rank.threads / crowding, speed))
    return worth


def _arithmetic(processor: Processor, dtype: str, constants: Constants) -> Arithmetic:
    sets, plain = processor.instruction_sets, processor.flops["float32"]
    if dtype == "float32":
        return Arithmetic(plain * constants.float32_share, plain * constants.float32_share, 1)
    has_dtype = dtype == "bfloat16" or "amx_fp16" in sets or "arm_bf16" in sets
    if has_dtype and (native := processor.flops.get("bfloat16", 0) * constants.matmul_share):
        return Arithmetic(native, native, 1)
    # oneDNN emulates 16 bits slowly, where vLLM's own kernels widen them to float32.
    return Arithmetic(
        flops=plain * constants.emulated_share,
        own_kernel_flops=plain * constants.float32_share,
        read_speed=constants.emulated_read_speed,
    )


def _node_bytes_per_s(
    processor: Processor, constants: Constants, cores: float, speed: float
) -> float:
    """Each core adds bandwidth, until its chiplet's link or the node's memory is what limits."""
    limits = [cores * speed * constants.core_gb_s, constants.node_gb_s]
    if processor.cores_per_chiplet:
        limits.append(max(cores / processor.cores_per_chiplet, 1) * constants.chiplet_gb_s)
    return 1e9 / math.hypot(*(1 / limit for limit in limits))


def _link(host: Host, launch: Launch, busy: list[Placed], ranks: int) -> Link:
    """Of the slowest group of this many ranks."""
    if ranks > local_ranks(launch):
        return all_reduce(NETWORK, ranks)
    sockets = [host.socket_of(rank.node) for rank in busy]
    crosses = any(len(set(sockets[n : n + ranks])) > 1 for n in range(0, len(busy), ranks))
    base = ACROSS_SOCKETS if crosses else WITHIN_SOCKET
    # Every rank reads every other's share.
    return Link(base.latency_s * (ranks / 2) ** 0.5, base.bytes_per_s / max(ranks - 1, 1))


def _slowest(
    host: Host, processor: Processor, constants: Constants, busy: list[Placed], read_speed: float
) -> Worth:
    held = _cores(host, busy, constants)
    on_node = dict.fromkeys((rank.node.id for rank in busy), 0.0)
    for rank, (cores, _) in zip(busy, held, strict=True):
        on_node[rank.node.id] += cores
    available = min(len(host.allowed_cores), host.cpu_quota or math.inf)
    spare = available - sum(on_node.values())
    left = 1 - constants.front_end_cores / max(available, 1) if spare < 1 else 1
    ranks = []
    for rank, (cores, speed) in zip(busy, held, strict=True):
        remote = len(set(rank.cpus).difference(rank.node.cpus)) / len(rank.cpus)
        sharers, reading = on_node[rank.node.id], speed * left * read_speed
        node_bytes_per_s = _node_bytes_per_s(processor, constants, sharers, reading)
        bytes_per_s = node_bytes_per_s * cores / sharers * REMOTE_READ_SPEED**remote
        scaled = min(cores, cores**constants.core_scaling)
        ranks.append(Worth(bytes_per_s, scaled * speed * left, speed, spare))
    return Worth(*map(min, zip(*ranks, strict=True)))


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
    kernels = next((name for name in KERNELS if name in processor.instruction_sets), "arm")
    groups = ("cpu", kernels, processor.family)
    constants = constants_of(groups, scenario.version, fit)
    busy = _placements(launch, host, scenario)[: busy_replicas * layout.replica_ranks]
    core = _arithmetic(processor, effective.dtype, constants)
    bytes_per_s, cores, speed, spare = _slowest(host, processor, constants, busy, core.read_speed)
    slowed = {name: getattr(constants, name) / speed for name in THREAD_TIMES}
    notes = {
        f"The processor is taken to be like {processor.name}": not processor.is_recognised,
        f"No {processor.name} was measured": processor.family not in fit,
        "Threads beyond a CPU quota were not measured": spare < 0 and host.is_throttled,
    }
    int8 = processor.flops.get("int8", 0) * constants.matmul_share * constants.byte_matmul_speed
    idle_threads = 0 if host.cpu_quota else len(host.allowed_cpus) - sum(r.threads for r in busy)
    return Device(
        groups=groups,
        constants=constants._replace(**slowed),
        bytes_per_s=bytes_per_s,
        flops=core.flops * cores,
        own_kernel_flops=core.own_kernel_flops * cores,
        half_flops=_arithmetic(processor, "bfloat16", constants).flops * cores,
        narrow_flops={"int8": int8 * cores} if int8 else {},
        link=_link(host, launch, busy, layout.tp),
        expert_link=_link(host, launch, busy, layout.tp * layout.dp),
        spare_cores=max(spare, idle_threads, 1),
        unvalidated=tuple(note for note, applies in notes.items() if applies),
        cores=cores,
    )
