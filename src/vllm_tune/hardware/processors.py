"""Families of processors, and the usual server that each is sold in."""

import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tune.errors import UsageError
from vllm_tune.hardware.accelerators import squash
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.units import GIB, ceil_div

# What the kernel leaves to a process on an idle machine.
AVAILABLE_SHARE = 0.97
# The family that stands in for a processor whose name says too little, by its best instructions.
STAND_INS = {
    "amx_fp16": "granite_rapids",
    "amx": "sapphire_rapids",
    "avx512_bf16": "zen4",
    "avx512": "ice_lake",
    "avx2": "zen3",
    "arm_bf16": "neoverse_n2",
}


class Processor(NamedTuple):
    family: str
    name: str
    # One core's peak for each precision that it has instructions for.
    flops: dict[str, float]
    instruction_sets: tuple[str, ...]
    # The cores that share one link to memory; 0 where they all share one mesh.
    cores_per_chiplet: int
    # False when only its instruction sets chose the family.
    is_recognised: bool


@functools.cache
def _table() -> dict[str, dict[str, Any]]:
    return dict(json.loads(Path(__file__).with_name("processors.json").read_bytes()))


def processor_of(host: Host) -> Processor | None:
    families, sets = _table()["families"], host.instruction_sets
    named = (id_ for id_, row in families.items() if re.search(row["match"], host.cpu_model, re.I))
    family = next(named, None)
    # A hypervisor may hide the instructions that the name promises.
    needed = set(families[family]["instruction_sets"]) - {"amx_fp16"} if family else set()
    best = next((name for name in STAND_INS if name in needed), None)
    is_recognised = family is not None and (sets is None or best is None or best in sets)
    if not is_recognised:
        plain = "neoverse_n1" if host.architecture == "aarch64" else None
        family = next((STAND_INS[name] for name in STAND_INS if name in (sets or ())), plain)
    if not family:
        return None
    row = families[family]
    flops = {name: ops * row["ghz"] * 1e9 for name, ops in row["ops_per_cycle"].items()}
    return Processor(
        family=family,
        name=row["name"],
        flops=flops,
        instruction_sets=tuple(row["instruction_sets"] if sets is None else sets),
        cores_per_chiplet=row.get("cores_per_chiplet", 0),
        is_recognised=is_recognised,
    )


def server_names() -> list[str]:
    return list(_table()["servers"])


def parse_cpu_option(text: str, memory_bytes: int | None = None) -> Host:
    """`xeon6` is that processor's usual server, and `xeon6:32` is 32 of its physical cores."""
    name, has_count, count = text.strip().partition(":")
    for server_name, server in _table()["servers"].items():
        if squash(name) in map(squash, (server_name, *server.get("aliases", ()))):
            break
    else:
        raise UsageError(
            f"--cpu {text} is not a processor we know",
            f"Use {', '.join(server_names())}, or a file from `vllm-tune detect -o`.",
        )
    most = server["sockets"] * server["cores_per_socket"]
    if has_count and not (re.fullmatch(r"[0-9]{1,6}", count) and 1 <= int(count) <= most):
        raise UsageError(
            f"--cpu {text} has no valid core count",
            f"That server has {most} cores. Write it like {server_name}:32.",
        )
    cores = int(count or most)
    return _slice(server, cores, memory_bytes or server["memory_gib"] * GIB * cores // most)


def _slice(server: dict[str, Any], cores: int, memory_bytes: int) -> Host:
    """As a cloud sells it: the cores and memory spread evenly over the fewest nodes."""
    sockets = ceil_div(cores, server["cores_per_socket"])
    per_node = ceil_div(server["cores_per_socket"], server["nodes_per_socket"])
    nodes = sockets * ceil_div(ceil_div(cores, sockets), per_node)
    node_bytes = memory_bytes // nodes
    instruction_sets = tuple(_table()["families"][server["family"]]["instruction_sets"])
    return Host(
        sockets=sockets,
        physical_cores=cores,
        logical_cpus=cores,
        allowed_cpus=tuple(range(cores)),
        numa_nodes=tuple(
            NumaNode(
                id=node,
                cpus=tuple(range(cores * node // nodes, cores * (node + 1) // nodes)),
                memory_bytes=node_bytes,
                available_bytes=round(AVAILABLE_SHARE * node_bytes),
            )
            for node in range(nodes)
        ),
        memory_bytes=memory_bytes,
        available_bytes=round(AVAILABLE_SHARE * memory_bytes),
        cpu_model=server["cpu_model"],
        architecture="x86_64" if "avx2" in instruction_sets else "aarch64",
        instruction_sets=instruction_sets,
    )
