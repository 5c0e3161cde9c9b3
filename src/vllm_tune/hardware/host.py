"""A host as vllm-tune sees it."""

import functools
from dataclasses import dataclass

from vllm_tune.units import GIB


@dataclass(frozen=True)
class NumaNode:
    id: int
    cpus: tuple[int, ...]
    memory_bytes: int
    # Free memory plus what the kernel can reclaim, as vLLM counts it.
    available_bytes: int


@dataclass(frozen=True)
class Accelerator:
    # A row of accelerators.json, or "" for a device that we have no row for.
    id: str
    name: str
    # cuda, rocm, xpu, tpu or npu.
    platform: str
    # As the runtime reports it, which is less than the data sheet's figure.
    memory_bytes: int
    used_bytes: int = 0
    # CUDA compute capability, such as 9.0.
    capability: float = 0.0
    unified_memory: bool = False
    is_mig: bool = False

    @property
    def lacks_bfloat16(self) -> bool:
        return 0 < self.capability < 8

    @property
    def is_shared(self) -> bool:
        """Whether the CPU, or more than a display server, also uses its memory."""
        return self.unified_memory or self.used_bytes > GIB


@dataclass(frozen=True)
class Host:
    sockets: int
    physical_cores: int
    logical_cpus: int
    allowed_cpus: tuple[int, ...]
    # Empty when the kernel has no NUMA support.
    numa_nodes: tuple[NumaNode, ...]
    memory_limit_bytes: int | None = None
    cpu_quota: float | None = None
    # vLLM reads only the root of the cgroup mount, so it misses a limit on a nested cgroup.
    memory_limit_is_nested: bool = False
    allowed_nodes: tuple[int, ...] | None = None
    memory_bytes: int = 0
    available_bytes: int = 0
    shm_bytes: int | None = None
    cpu_model: str = ""
    architecture: str = "x86_64"
    # None when /proc/cpuinfo could not be read.
    instruction_sets: tuple[str, ...] | None = None
    # The CPU ids of each core that has more than one.
    smt_siblings: tuple[tuple[int, ...], ...] = ()
    efficiency_cpus: tuple[int, ...] = ()
    accelerators: tuple[Accelerator, ...] = ()

    @functools.cached_property
    def memory_nodes(self) -> tuple[NumaNode, ...]:
        """The nodes that this process may allocate on, in the order that vLLM numbers them."""
        whole_machine = NumaNode(0, self.allowed_cpus, self.memory_bytes, self.available_bytes)
        return tuple(
            node
            for node in self.numa_nodes or (whole_machine,)
            if node.memory_bytes and (self.allowed_nodes is None or node.id in self.allowed_nodes)
        )

    @functools.cached_property
    def usable_nodes(self) -> tuple[NumaNode, ...]:
        """The nodes that can host a rank: they have both memory and CPUs for us."""
        return tuple(node for node in self.memory_nodes if self.cores_of(node))

    @functools.cached_property
    def allowed_cores(self) -> frozenset[int]:
        """One allowed CPU for each physical core."""
        allowed = set(self.allowed_cpus)
        for siblings in self.smt_siblings:
            allowed.difference_update(sorted(allowed.intersection(siblings))[1:])
        return frozenset(allowed)

    def cores_of(self, node: NumaNode) -> list[int]:
        return sorted(self.allowed_cores.intersection(node.cpus))

    def socket_of(self, node: NumaNode) -> int:
        """The kernel numbers the nodes that have CPUs socket by socket."""
        nodes = [other.id for other in self.numa_nodes if other.cpus]
        return nodes.index(node.id) * self.sockets // len(nodes) if node.id in nodes else 0

    @property
    def is_throttled(self) -> bool:
        """Whether a thread on every allowed core would exceed the CPU quota."""
        return self.cpu_quota is not None and self.cpu_quota < len(self.allowed_cores)
