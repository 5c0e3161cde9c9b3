"""The table of named accelerators, and the catalogue's hardware ids."""

import functools
import json
import re
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm_tune.errors import UsageError
from vllm_tune.hardware.host import Accelerator, Host
from vllm_tune.units import GIB

CPU_HARDWARE = ("xeon6", "xeon5", "cpu")
# Whose recipes to refit for a GPU that has none of its own.
NEAREST_HARDWARE = {"cuda": ("h100", "h200"), "rocm": ("mi300x",), "xpu": ("arc_pro_b70",)}
MAX_DEVICES, USUAL_PER_SERVER = 1024, 8
MIG_NAME = re.compile(
    r"(?P<card>[\w -]{0,40}?)[-_:/ ]?(mig[-_:/ ]?)?(?P<profile>\dg\.\d+gb)(:(?P<count>.*))?"
)


@functools.cache
def rows() -> dict[str, dict[str, Any]]:
    return dict(json.loads(Path(__file__).with_name("accelerators.json").read_bytes()))


def whole_device_ids() -> list[str]:
    return list(rows())


def pci_rows() -> dict[str, str]:
    return {pci: row_id for row_id, row in rows().items() for pci in row.get("pci", ())}


def squash(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def _split_count(text: str) -> tuple[str, str]:
    """`h100:4` and the catalogue's `rtx_5090_2x` both carry a count."""
    match = re.fullmatch(r"(.*?)(?:_(\d+)x)?(?::(.*))?", text.strip(), re.DOTALL | re.IGNORECASE)
    assert match
    return match[1], match[3] or match[2] or "1"


def _find(name: str) -> str | None:
    for row_id, row in rows().items():
        if squash(name) in map(squash, (row_id, *row.get("aliases", ()))):
            return row_id
    return None


def named_accelerator(row_id: str) -> Accelerator:
    row = rows()[row_id]
    return Accelerator(
        row_id,
        row["name"],
        row["platform"],
        round(row["memory_gib"] * GIB),
        capability=row.get("capability", 0.0),
        unified_memory=row.get("unified_memory", False),
    )


def largest_server(gpu: Accelerator) -> tuple[Accelerator, ...]:
    count = rows().get(gpu.id, {}).get("per_server", USUAL_PER_SERVER)
    return (gpu,) * (1 if gpu.is_mig else count)


def _mig_instance(name: str, profile: str) -> Accelerator:
    """With no card named, the first that has the profile."""
    cards = [_find(name)] if name else list(rows())
    if cards in (["a100-80"], ["a100-80-pcie"]):  # the profile tells the two sizes apart
        cards = ["a100-80", "a100-40"]
    for row_id in filter(None, cards):
        if size_gib := rows()[row_id].get("mig", {}).get(profile):
            card = named_accelerator(row_id)
            return replace(
                card,
                name=f"{card.name} MIG {profile}",
                memory_bytes=round(size_gib * GIB),
                is_mig=True,
            )
    known = (f"{id_} has {', '.join(row['mig'])}" for id_, row in rows().items() if "mig" in row)
    raise UsageError(f"we know no MIG profile {profile} of {name or 'any GPU'}", "; ".join(known))


def parse_gpu_option(text: str) -> tuple[Accelerator, ...]:
    if mig := MIG_NAME.fullmatch(text.strip().lower()):
        if mig["count"] not in (None, "1"):
            raise UsageError(
                f"--gpu {text} asks for several MIG instances, and a server can use only one",
                "Plan for one, and run a server on each.",
            )
        return (_mig_instance(mig["card"], mig["profile"]),)
    name, count = _split_count(text)
    if not (row_id := _find(name)):
        raise UsageError(
            f"--gpu {text} is not an accelerator we know",
            f"Use {', '.join(rows())}, or a MIG profile such as h100-3g.40gb.",
        )
    if not count.isdecimal() or not 1 <= int(count) <= MAX_DEVICES:
        raise UsageError(f"--gpu {text} has no valid count", f"Write it like {row_id}:4.")
    return (named_accelerator(row_id),) * int(count)


def identify(device_name: str, memory_bytes: int) -> str:
    """The row for a detected card: the most specific name, and of those the nearest in size."""
    ranked = {}
    for row_id, row in rows().items():
        pattern = row.get("match", row["name"].split(" ", 1)[1])
        if re.search(rf"\b{pattern}\b", device_name, re.IGNORECASE):
            ranked[row_id] = (-len(pattern), abs(row["memory_gib"] * GIB - memory_bytes))
    return min(ranked, key=ranked.__getitem__, default="")


def accelerator_of(hardware_id: str) -> Accelerator | None:
    row_id = _find(_split_count(hardware_id)[0])
    return named_accelerator(row_id) if row_id else None


def platform_of(hardware_id: str) -> str | None:
    if hardware_id.lower() in CPU_HARDWARE:
        return "cpu"
    return accelerator.platform if (accelerator := accelerator_of(hardware_id)) else None


def hardware_ids(host: Host | None, gpus: tuple[Accelerator, ...]) -> list[str]:
    """The catalogue's hardware ids that describe a machine, best first."""
    if gpus:
        row_id = gpus[0].id or gpus[0].name
        own = [f"{row_id}_{len(gpus)}x", row_id, *(f"{row_id}_{n}x" for n in (2, 4, 8))]
        is_blackwell = int(gpus[0].capability) == 10
        return [
            *own,
            *(["b200"] if is_blackwell else []),
            *NEAREST_HARDWARE.get(gpus[0].platform, ()),
        ]
    instruction_sets = (host and host.instruction_sets) or ()
    if "amx_fp16" in instruction_sets or (host and re.search(r"Xeon\S* 6\d+[PE]", host.cpu_model)):
        return ["xeon6", "xeon5", "cpu"]
    return ["xeon5", "xeon6", "cpu"] if "amx" in instruction_sets else ["cpu", "xeon6", "xeon5"]
