"""The tightest limits along this process's own cgroup path, for v1 and v2."""

from pathlib import PurePosixPath

from vllm_tune.hardware.sysroot import Sysroot

MOUNT = "/sys/fs/cgroup"
# cgroup v1 says "no limit" with a number near 2**63.
UNLIMITED_BYTES = 1 << 60


def folders(root: Sysroot, controller: str) -> list[str]:
    """Our own cgroup and its ancestors, innermost first, in each hierarchy."""
    mounts = root.mounts()
    v1 = [m.point for m in mounts if m.type == "cgroup" and controller in m.options]
    v2 = [m.point for m in mounts if m.type == "cgroup2"]
    v1_path = v2_path = "/"
    for line in root.text("proc/self/cgroup").splitlines():
        controllers, _, path = line.partition(":")[2].partition(":")
        if not controllers:
            v2_path = path
        elif controller in controllers.split(","):
            v1_path = path
    hierarchies = [(v1 or [f"{MOUNT}/{controller}"], v1_path), (v2 or [MOUNT], v2_path)]
    # In a container the path may not exist under the mount, whose root is then our cgroup.
    return [
        f"{points[0]}{step}"
        for points, path in hierarchies
        for step in (PurePosixPath(path), *PurePosixPath(path).parents)
        if ".." not in step.parts
    ]


def _memory_limit(root: Sysroot, candidates: list[str]) -> int | None:
    files = ("memory.max", "memory.limit_in_bytes")
    limits = (root.number(f"{folder}/{file}") for folder in candidates for file in files)
    return min((limit for limit in limits if limit and limit < UNLIMITED_BYTES), default=None)


def memory_limit(root: Sysroot) -> int | None:
    return _memory_limit(root, folders(root, "memory"))


def memory_limit_seen_by_vllm(root: Sysroot) -> int | None:
    return _memory_limit(root, [MOUNT, f"{MOUNT}/memory"])


def cpu_quota(root: Sysroot) -> float | None:
    quotas = []
    for folder in folders(root, "cpu"):
        v1 = (root.text(f"{folder}/cpu.cfs_{part}_us") for part in ("quota", "period"))
        quota, _, period = (root.text(f"{folder}/cpu.max") or " ".join(v1)).partition(" ")
        if quota.isdigit() and period.isdigit() and int(period):
            quotas.append(int(quota) / int(period))
    return min(quotas, default=None)


def cpuset(root: Sysroot, kind: str) -> tuple[int, ...]:
    """The allowed `cpus` or `mems`; empty when no cpuset says."""
    files = (f"cpuset.{kind}.effective", f"cpuset.effective_{kind}", f"cpuset.{kind}")
    found = (root.ids(f"{folder}/{file}") for folder in folders(root, "cpuset") for file in files)
    return next(filter(None, found), ())
