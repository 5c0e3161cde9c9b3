"""A GPU's arithmetic and bandwidth, and what an all-reduce costs over its links."""

import functools
import json
import re
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tune.hardware.accelerators import rows
from vllm_tune.hardware.host import Accelerator
from vllm_tune.units import GIB

NETWORK = "network"


class Link(NamedTuple):
    """An all-reduce: the time of the smallest, and the tensor bytes a second of the largest."""

    latency_s: float
    bytes_per_s: float


class GpuSpeed(NamedTuple):
    family: str
    # What a large product sustains within the power limit, for each precision that it has
    # instructions for: half, fp8, int8, fp4.
    flops: dict[str, float]
    bytes_per_s: float
    link: str


@functools.cache
def _table() -> dict[str, dict[str, Any]]:
    return dict(json.loads(Path(__file__).with_name("gpu_speeds.json").read_bytes()))


def speed_of(gpu: Accelerator) -> GpuSpeed | None:
    if not (row := _table()["devices"].get(gpu.id)):
        return None
    cores, memory = _mig_shares(gpu) if gpu.is_mig else (1.0, 1.0)
    share = cores * row["sustained"]
    return GpuSpeed(
        family=row["family"],
        flops={name: tflops * 1e12 * share for name, tflops in row["tflops"].items()},
        bytes_per_s=row["memory_gb_s"] * 1e9 * memory,
        link=row["link"],
    )


def _mig_shares(gpu: Accelerator) -> tuple[float, float]:
    """The instance's share of the card's cores, and of its memory channels."""
    card = rows()[gpu.id]
    memory = min(gpu.memory_bytes / (card["memory_gib"] * GIB), 1.0)
    if "mig" in card and (profile := re.search(r"MIG (\d)g", gpu.name)):
        return int(profile[1]) / max(int(name[0]) for name in card["mig"]), memory
    return memory, memory


def all_reduce(link: str, ranks: int) -> Link:
    by_size = _table()["all_reduce"][link]
    row = next((row for size, row in by_size.items() if int(size) >= ranks), by_size["8"])
    return Link(latency_s=row["latency_us"] * 1e-6, bytes_per_s=row["gb_s"] * 1e9)
