"""Print shell lines that set `cores` and `nodes` for a CPU pod's ranks, from what it was given.

usage: bind_ranks.py RANKS THREADS_PER_RANK REQUESTED_CPUS

This file is copied into the pod, so it uses the standard library only.
"""

import re
import sys
from pathlib import Path
from typing import NamedTuple

# A rank keeps to one node if that costs it no more than a quarter of its threads.
ENOUGH_OF_THE_THREADS = 0.75


class Node(NamedTuple):
    id: int
    # One allowed CPU for each physical core.
    cores: list[int]
    # Memory that no process holds. A node that another server has filled has little.
    spare_kib: int


def ids(text: str) -> set[int]:
    spans = re.findall(r"(\d+)-?(\d*)", text)
    return {n for first, last in spans for n in range(int(first), int(last or first) + 1)}


def read(path: Path) -> str:
    return path.read_text() if path.exists() else ""


def field(name: str, text: str) -> str:
    return "".join(re.findall(rf"\b{name}:\s*(\S+)", text))


def usable_nodes(system: Path, cpus: set[int], memory_nodes: set[int]) -> list[Node]:
    def is_first_of_its_core(cpu: int) -> bool:
        siblings = ids(read(system / f"cpu/cpu{cpu}/topology/thread_siblings_list"))
        return cpu == min(siblings & cpus, default=cpu)

    cores, nodes = set(filter(is_first_of_its_core, cpus)), []
    for number in sorted(memory_nodes):
        folder = system / f"node/node{number}"
        meminfo = read(folder / "meminfo")
        total, held = (int(field(name, meminfo) or 0) for name in ("MemTotal", "AnonPages"))
        if total and (own := cores & ids(read(folder / "cpulist"))):
            nodes.append(Node(number, sorted(own), total - held))
    return nodes or [Node(0, sorted(cores), 0)]


def place(nodes: list[Node], ranks: int, threads: int) -> list[Node]:
    """Each rank's node, with the cores that the rank may use."""
    large = [node for node in nodes if len(node.cores) >= ENOUGH_OF_THE_THREADS * threads]
    if len(large) >= ranks:
        return sorted(sorted(large, key=lambda node: -node.spare_kib)[:ranks])
    pool = [(node, core) for node in nodes for core in node.cores]
    size = max(len(pool) // ranks, 1)
    parts = (pool[rank * size % len(pool) :][:size] for rank in range(ranks))
    return [part[0][0]._replace(cores=[core for _, core in part]) for part in parts]


def listed(numbers: list[int]) -> str:
    return ",".join(map(str, numbers))


def shell_lines(ranks: int, threads: int, requested_cpus: int, root: Path = Path("/")) -> str:
    status = read(root / "proc/self/status")
    cpus, memory_nodes = (ids(field(f"{kind}_allowed_list", status)) for kind in ("Cpus", "Mems"))
    placed = place(usable_nodes(root / "sys/devices/system", cpus, memory_nodes), ranks, threads)
    nodes = f"nodes={listed([node.id for node in placed])}\n"
    if ranks == 1 and len(cpus) > requested_cpus:
        # The cores are shared with other pods, so the kernel places the threads, within the node.
        threads = min(threads, len(placed[0].cores))
        return (
            f"{nodes}taskset -cp {listed(placed[0].cores)} $$ >/dev/null\n"
            f"cores=nobind\nexport OMP_NUM_THREADS={threads}\n"
        )
    binding = "|".join(listed(node.cores[:threads]) for node in placed)
    return f"{nodes}cores='{binding}'\n"


if __name__ == "__main__":
    ranks, threads, requested_cpus = map(int, sys.argv[1:])
    sys.stdout.write(shell_lines(ranks, threads, requested_cpus))
