"""Find the GPUs that vLLM would see: NVIDIA through NVML, AMD and Intel through sysfs."""

import contextlib
import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, TypeVar

from vllm_tune.hardware.accelerators import identify, named_accelerator, pci_rows
from vllm_tune.hardware.host import Accelerator
from vllm_tune.hardware.sysroot import Sysroot

Device = TypeVar("Device")
DRM = "sys/class/drm"
AMD, INTEL = "0x1002", "0x8086"
# Below this, a card's memory is an integrated GPU's carve-out.
DISCRETE_BYTES = 5 << 30


def detect_accelerators(root: Sysroot) -> tuple[Accelerator, ...]:
    return tuple(nvidia_gpus() if root.is_live else ()) or _sysfs_gpus(root)


def _visible(devices: list[tuple[str, Device]], selection: str | None) -> list[Device]:
    """Apply a list of indices or UUID prefixes, which ends at its first invalid entry."""
    if selection is None:
        return [device for _, device in devices]
    chosen = []
    for entry in map(str.strip, selection.split(",")):
        matches = [
            device
            for index, (uuid, device) in enumerate(devices)
            if entry == str(index)
            or (entry.startswith(("GPU-", "MIG-")) and uuid.startswith(entry))
        ]
        if len(matches) != 1:
            break
        chosen.append(matches[0])
    return chosen


def nvidia_gpus() -> list[Accelerator]:
    import pynvml as nvml

    try:
        nvml.nvmlInit()
    except nvml.NVMLError:
        return []
    try:
        handles = map(nvml.nvmlDeviceGetHandleByIndex, range(nvml.nvmlDeviceGetCount()))
        devices = [device for handle in handles for device in _cuda_devices(nvml, handle)]
    except nvml.NVMLError:
        return []
    finally:
        nvml.nvmlShutdown()
    gpus = _visible(devices, os.environ.get("CUDA_VISIBLE_DEVICES"))
    # One process can use only one MIG instance.
    return [gpu for gpu in gpus if gpu.is_mig][:1] or gpus


def _cuda_devices(nvml: Any, card: Any) -> Iterator[tuple[str, Accelerator]]:
    name = nvml.nvmlDeviceGetName(card)
    major, minor = nvml.nvmlDeviceGetCudaComputeCapability(card)
    instances = list(_mig_instances(nvml, card))
    for handle in instances or [card]:
        gpu = Accelerator("", name, "cuda", 0, 0, major + minor / 10, is_mig=bool(instances))
        try:
            memory = nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2)
            gpu = replace(gpu, memory_bytes=memory.total - memory.reserved, used_bytes=memory.used)
        except nvml.NVMLError_NotSupported:  # the GPU has no memory of its own
            system = Sysroot("/").meminfo("proc/meminfo")
            total, used = system["MemTotal"], system["MemTotal"] - system["MemAvailable"]
            gpu = replace(gpu, memory_bytes=total, used_bytes=used, unified_memory=True)
        yield nvml.nvmlDeviceGetUUID(handle), replace(gpu, id=identify(name, gpu.memory_bytes))


def _mig_instances(nvml: Any, card: Any) -> Iterator[Any]:
    with contextlib.suppress(nvml.NVMLError):
        if nvml.nvmlDeviceGetMigMode(card)[0] == nvml.NVML_DEVICE_MIG_ENABLE:
            for index in range(nvml.nvmlDeviceGetMaxMigDeviceCount(card)):
                with contextlib.suppress(nvml.NVMLError):  # an empty slot
                    yield nvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index)


def _sysfs_gpus(root: Sysroot) -> tuple[Accelerator, ...]:
    gpus = []
    for card in root.numbered(DRM, "card"):
        device = f"{DRM}/card{card}/device"
        vendor = root.text(f"{device}/vendor")
        row = pci_rows().get(f"{vendor}:{root.text(f'{device}/device')}")
        memory = root.number(f"{device}/mem_info_vram_total") or 0
        if vendor == AMD and memory >= DISCRETE_BYTES:
            name = root.text(f"{device}/product_name") or (row or "AMD GPU").upper()
            used = root.number(f"{device}/mem_info_vram_used") or 0
            gpus.append(Accelerator(row or identify(name, memory), name, "rocm", memory, used))
        elif vendor == INTEL and row:  # the driver does not publish the size
            gpus.append(named_accelerator(row))
    names = ("ROCR_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES", "ZE_AFFINITY_MASK")
    for selection in map(os.environ.get, names if root.is_live else ()):
        if selection is not None and re.fullmatch(r"[-\d, ]*", selection):
            gpus = _visible([("", gpu) for gpu in gpus], selection)
    return tuple(gpus)
