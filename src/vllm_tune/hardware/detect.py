"""Read a host's CPUs, NUMA nodes and limits."""

import os
import re
import sys

from vllm_tune.errors import TuneError
from vllm_tune.hardware import cgroups
from vllm_tune.hardware.gpus import detect_accelerators
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.hardware.sysroot import Sysroot
from vllm_tune.units import parse_ids

CPUS = "sys/devices/system/cpu"
NODES = "sys/devices/system/node"
# /proc/cpuinfo's name for each instruction set that matters to vLLM, and ours.
INSTRUCTION_SETS = {
    "avx2": "avx2",
    "avx512f": "avx512",
    "avx512_bf16": "avx512_bf16",
    "amx_bf16": "amx",
    "amx_fp16": "amx_fp16",
    "bf16": "arm_bf16",
}
# An Arm core gives a part number in place of a name.
ARM_PARTS = {
    "0xd0c": "Neoverse-N1",
    "0xd49": "Neoverse-N2",
    "0xd40": "Neoverse-V1",
    "0xd4f": "Neoverse-V2",
    "0xd84": "Neoverse-V3",
}
# Favoured cores of one type differ by a few percent; another type differs by a quarter.
EFFICIENCY_CAPACITY = 0.85
RECLAIMABLE = ("MemFree", "Active(file)", "Inactive(file)", "SReclaimable")


def detect_host(sysroot: str = "/") -> Host:
    root = Sysroot(sysroot)
    try:
        if online := _online_cpus(root):
            return _from_sysfs(root, online)
    except ValueError as error:
        raise TuneError(f"{sysroot} has a garbled CPU list: {error}", "Capture it again.") from None
    if not root.is_live:
        raise TuneError(f"{sysroot} has no {CPUS}", "Name the folder that holds sys/ and proc/.")
    return _from_psutil()


def _online_cpus(root: Sysroot) -> tuple[int, ...]:
    return root.ids(f"{CPUS}/online") or tuple(
        cpu for cpu in root.numbered(CPUS, "cpu") if root.text(f"{CPUS}/cpu{cpu}/online") != "0"
    )


def _from_sysfs(root: Sysroot, online: tuple[int, ...]) -> Host:
    is_online = set(online).__contains__
    cores = {
        tuple(filter(is_online, root.ids(f"{CPUS}/cpu{cpu}/topology/thread_siblings_list")))
        or (cpu,)
        for cpu in online
    }
    packages = {root.text(f"{CPUS}/cpu{core[0]}/topology/physical_package_id") for core in cores}
    nodes = tuple(
        NumaNode(
            node,
            tuple(filter(is_online, root.ids(f"{NODES}/node{node}/cpulist"))),
            *_memory(root.meminfo(f"{NODES}/node{node}/meminfo")),
        )
        for node in root.ids(f"{NODES}/online") or root.numbered(NODES, "node")
    )
    total, available = _memory(root.meminfo("proc/meminfo"))
    limit = cgroups.memory_limit(root)
    cpuinfo = root.text("proc/cpuinfo")
    model = ARM_PARTS.get(_field(cpuinfo, "CPU part")) or _field(cpuinfo, "model name")
    model = model or _field(cpuinfo, "cpu")
    features = (_field(cpuinfo, "flags") or _field(cpuinfo, "Features")).split()
    found = tuple(name for flag, name in INSTRUCTION_SETS.items() if flag in features)
    return Host(
        sockets=len(packages),
        physical_cores=len(cores),
        logical_cpus=len(online),
        allowed_cpus=tuple(filter(is_online, _allowed(root, "Cpus"))) or online,
        allowed_nodes=_allowed(root, "Mems") or None,
        numa_nodes=nodes,
        memory_limit_bytes=limit,
        memory_limit_is_nested=limit != cgroups.memory_limit_seen_by_vllm(root),
        cpu_quota=cgroups.cpu_quota(root),
        memory_bytes=total or sum(node.memory_bytes for node in nodes),
        available_bytes=available or sum(node.available_bytes for node in nodes),
        shm_bytes=_shm_bytes(root),
        cpu_model=model,
        architecture=_architecture(cpuinfo, model),
        instruction_sets=found if cpuinfo else None,
        smt_siblings=tuple(sorted(core for core in cores if len(core) > 1)),
        efficiency_cpus=_efficiency_cpus(root, cores, model),
        accelerators=detect_accelerators(root),
    )


def _field(text: str, name: str) -> str:
    match = re.search(rf"^{name}[ \t]*:[ \t]*(.*)", text, re.MULTILINE)
    return match[1].strip() if match else ""


def _architecture(cpuinfo: str, model: str) -> str:
    if "CPU implementer" in cpuinfo:
        return "aarch64"
    return "ppc64le" if model.startswith("POWER") else "x86_64"


def _memory(meminfo: dict[str, int]) -> tuple[int, int]:
    total = meminfo.get("MemTotal", 0)
    if "MemFree" not in meminfo:
        return total, total
    return total, meminfo.get("MemAvailable") or sum(meminfo.get(key, 0) for key in RECLAIMABLE)


def _allowed(root: Sysroot, kind: str) -> tuple[int, ...]:
    listed = parse_ids(_field(root.text("proc/self/status"), f"{kind}_allowed_list"))
    return listed or cgroups.cpuset(root, kind.lower())


def _efficiency_cpus(root: Sysroot, cores: set[tuple[int, ...]], model: str) -> tuple[int, ...]:
    if atoms := root.ids("sys/devices/cpu_atom/cpus"):
        return atoms
    capacity = {core: root.number(f"{CPUS}/cpu{core[0]}/cpu_capacity") or 0 for core in cores}
    best = max(capacity.values())
    slow = [core for core in cores if 0 < capacity[core] < EFFICIENCY_CAPACITY * best]
    # Older kernels say nothing, but only the performance cores of an Intel Core have SMT.
    if not slow and "Core" in model and "Intel" in model and any(len(core) > 1 for core in cores):
        slow = [core for core in cores if len(core) == 1]
    return tuple(sorted(cpu for core in slow for cpu in core))


def _shm_bytes(root: Sysroot) -> int | None:
    if root.is_live and os.path.isdir("/dev/shm"):
        status = os.statvfs("/dev/shm")
        return status.f_blocks * status.f_frsize
    options = [",".join(mount.options) for mount in root.mounts() if mount.point == "/dev/shm"]
    size = re.search(r"\bsize=(\d+)([kmg])", options[-1]) if options else None
    return int(size[1]) << 10 * " kmg".index(size[2]) if size else None


def _from_psutil() -> Host:
    import platform

    import psutil

    logical = psutil.cpu_count() or 1
    physical = psutil.cpu_count(logical=False) or logical
    threads = logical // physical
    memory = psutil.virtual_memory()
    cpus = tuple(range(logical))
    is_arm = platform.machine() in ("arm64", "aarch64")
    return Host(
        sockets=1,
        physical_cores=physical,
        logical_cpus=logical,
        allowed_cpus=cpus,
        numa_nodes=(NumaNode(0, cpus, memory.total, memory.available),),
        memory_bytes=memory.total,
        available_bytes=memory.available,
        cpu_model=platform.processor() or sys.platform,
        architecture="aarch64" if is_arm else "x86_64",
        smt_siblings=tuple(
            cpus[i : i + threads] for i in range(0, logical, threads) if threads > 1
        ),
    )
