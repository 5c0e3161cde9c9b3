"""The rates that one rank really gets from its hardware."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_tune.engine.defaults import Effective
from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.speed.constants import Constants, Factors, constants_of
from vllm_tune.errors import CannotEstimateError
from vllm_tune.hardware.accelerators import largest_server
from vllm_tune.hardware.gpu_speeds import NETWORK, Link, all_reduce, speed_of
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import local_ranks

# The engine and each worker keep a core busy.
CORES_PER_RANK = 2


class Device(NamedTuple):
    # The hardware's groups in constants.json, from the widest: gpu or cpu.
    groups: tuple[str, ...]
    constants: Constants
    bytes_per_s: float
    # At the model's dtype.
    flops: float
    # The same in attention and experts, where vLLM has kernels of its own.
    own_kernel_flops: float
    # At 16 bits, to which quantized weights are unpacked.
    half_flops: float
    # At each narrower precision that it has instructions for.
    narrow_flops: Mapping[str, float]
    # Among the ranks of one replica, and among those that share the experts.
    link: Link
    expert_link: Link
    # The cores that API servers can have; None when the host is unknown.
    spare_cores: float | None
    # What is assumed about it, with no measurement behind.
    unvalidated: tuple[str, ...]
    # Those of a CPU rank.
    cores: float = 1


def gpu_device(launch: Launch, scenario: Scenario, effective: Effective, fit: Factors) -> Device:
    layout = effective.layout
    gpus = set(scenario.visible_gpus(launch)[: layout.ranks] or scenario.gpus)
    if unknown := [gpu.name for gpu in gpus if not speed_of(gpu)]:
        raise CannotEstimateError(
            f"we have no speed figures for the {min(unknown)}", "Name a similar one with --gpu."
        )
    # Ranks move at the pace of the slowest.
    speed = min(filter(None, map(speed_of, gpus)), key=lambda speed: speed.bytes_per_s)
    groups = ("gpu", scenario.platform or "", speed.family)
    constants = constants_of(groups, scenario.version, fit)
    local = min(local_ranks(launch), max(len(largest_server(gpu)) for gpu in gpus))

    def link(ranks: int) -> Link:
        return all_reduce(speed.link if ranks <= local else NETWORK, ranks)

    # Tensor cores take no float32, and ordinary ones are about this much slower.
    flops = speed.flops["half"] / (8 if effective.dtype == "float32" else 1)
    speeds = {"fp4": constants.nibble_matmul_speed}
    notes = {
        f"No {speed.family} GPU was measured": speed.family not in fit,
        "No MIG instance was measured": any(gpu.is_mig for gpu in gpus),
        "Machines are taken to be joined at 400 Gb/s for each GPU": layout.ranks > local,
        "Pairs of cards are taken to have an NVLink bridge": layout.tp > 1
        and speed.link.endswith("bridged"),
    }
    host = scenario.host
    cores = host and min(len(host.allowed_cpus), host.cpu_quota or len(host.allowed_cpus))
    return Device(
        groups=groups,
        constants=constants,
        bytes_per_s=speed.bytes_per_s * constants.bandwidth_share,
        flops=flops * constants.matmul_share,
        own_kernel_flops=flops * constants.matmul_share,
        half_flops=speed.flops["half"] * constants.matmul_share,
        narrow_flops={
            name: peak * constants.matmul_share * speeds.get(name, constants.byte_matmul_speed)
            for name, peak in speed.flops.items()
            if name != "half"
        },
        link=link(layout.tp),
        expert_link=link(layout.tp * layout.dp),
        spare_cores=max(cores - CORES_PER_RANK * local, 1) if cores else None,
        unvalidated=tuple(note for note, applies in notes.items() if applies),
    )
