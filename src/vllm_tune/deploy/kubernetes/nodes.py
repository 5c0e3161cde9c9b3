"""Keep a pod on the hardware that its config was fitted to."""

import re
from typing import NamedTuple

from vllm_tune.deploy.deployment import Deployment
from vllm_tune.deploy.kubernetes.objects import Object
from vllm_tune.hardware.accelerators import rows
from vllm_tune.hardware.host import Accelerator, Host
from vllm_tune.units import MIB

GPU_RESOURCES = {"cuda": "nvidia.com/gpu", "rocm": "amd.com/gpu", "xpu": "gpu.intel.com/xe"}
LABELLERS = {
    "cuda": "NVIDIA's GPU Feature Discovery",
    "rocm": "AMD's node labeller",
    "xpu": "Intel's rules for Node Feature Discovery",
    "cpu": "Node Feature Discovery",
}
# What the driver calls each device of a row.
PRODUCTS = {
    "a10": ["NVIDIA A10"],
    "a10g": ["NVIDIA A10G"],
    "a100-40": ["NVIDIA A100-SXM4-40GB", "NVIDIA A100-PCIE-40GB"],
    "a100-80": ["NVIDIA A100-SXM4-80GB"],
    "a100-80-pcie": ["NVIDIA A100 80GB PCIe"],
    "b200": ["NVIDIA B200"],
    "dgx_spark_gb10": ["NVIDIA GB10"],
    "gb200": ["NVIDIA GB200"],
    "h100": ["NVIDIA H100 80GB HBM3"],
    "h100-nvl": ["NVIDIA H100 NVL"],
    "h100-pcie": ["NVIDIA H100 PCIe"],
    "h20": ["NVIDIA H20"],
    "h200": ["NVIDIA H200", "NVIDIA H200 NVL"],
    "l4": ["NVIDIA L4"],
    "l40": ["NVIDIA L40"],
    "l40s": ["NVIDIA L40S"],
    "rtx_3090": ["NVIDIA GeForce RTX 3090"],
    "rtx_4090": ["NVIDIA GeForce RTX 4090"],
    "rtx_5090": ["NVIDIA GeForce RTX 5090"],
    "rtx_pro_5000": ["NVIDIA RTX PRO 5000 72GB Blackwell"],
    "rtx_pro_6000": [
        f"NVIDIA RTX PRO 6000 Blackwell {edition} Edition"
        for edition in ("Server", "Workstation", "Max-Q Workstation")
    ],
    "t4": ["Tesla T4"],
}
# The instruction sets that decide a plan's dtype, best first, as CPUID names them.
CPU_FEATURES = {"amx": "AMXBF16", "avx512_bf16": "AVX512BF16"}
ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}


class Placement(NamedTuple):
    # The keys of a pod's spec.
    spec: Object
    note: str | None


def placement(deployment: Deployment) -> Placement:
    platform, host, gpu = deployment.platform, deployment.cpu_host, deployment.gpu
    spec: Object = {}
    if host:
        spec["nodeSelector"] = {
            "kubernetes.io/arch": ARCHITECTURES.get(host.architecture, host.architecture)
        }
        choices = _cpu_labels(host)
    else:
        choices = _gpu_labels(deployment, gpu) if gpu else []
        spec["tolerations"] = [
            {"key": GPU_RESOURCES[platform], "operator": "Exists", "effect": "NoSchedule"}
        ]
    if not choices:
        unpinned = "Pods may land on any GPU. Name theirs with --gpu, or pin them in an overlay."
        return Placement(spec, None if host else unpinned)
    terms = {"nodeSelectorTerms": [{"matchExpressions": labels} for labels in choices]}
    spec["affinity"] = {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": terms}}
    label = choices[0][0]["key"]
    return Placement(spec, f"Pods need nodes labelled {label}, by {LABELLERS[platform]}.")


def _label(key: str, *values: object, operator: str = "In") -> Object:
    return {"key": key, "operator": operator, "values": list(map(str, values))}


def _cpu_labels(host: Host) -> list[list[Object]]:
    features = [
        name for ours, name in CPU_FEATURES.items() if ours in (host.instruction_sets or ())
    ]
    return [
        [_label(f"feature.node.kubernetes.io/cpu-cpuid.{name}", "true")] for name in features[:1]
    ]


def _gpu_labels(deployment: Deployment, gpu: Accelerator) -> list[list[Object]]:
    """A node must match every label of one of the lists."""
    row = rows().get(gpu.id, {})
    device_ids = [pci.rpartition("0x")[2] for pci in row.get("pci", ())]
    if gpu.platform == "rocm":
        return [[_label("amd.com/gpu.device-id", *device_ids)]] if device_ids else []
    if gpu.platform == "xpu":
        return [
            [_label(f"gpu.intel.com/device-id.{pci_class}-{device}.present", "true")]
            for device in device_ids
            for pci_class in ("0300", "0380")
        ]
    host = deployment.plan.processes[0].evaluation.scenario.host
    is_detected = host and gpu in host.accelerators
    products = [] if gpu.is_mig else [gpu.name] if is_detected else PRODUCTS.get(gpu.id)
    if products:
        return [[_label("nvidia.com/gpu.product", *map(_as_label, products))]]
    # The label is the driver's figure, which is above the runtime's that we planned with.
    labels = [_label("nvidia.com/gpu.memory", gpu.memory_bytes // MIB - 1, operator="Gt")]
    if gpu.is_mig:
        return [[*labels, _label("nvidia.com/mig.strategy", "single")]]
    major, minor = divmod(round(gpu.capability * 10), 10)
    labels += [
        _label("nvidia.com/gpu.compute.major", major),
        _label("nvidia.com/gpu.compute.minor", minor),
    ]
    return [labels]


def _as_label(product: str) -> str:
    """As GPU Feature Discovery spells it."""
    return "-".join(re.sub(r"[^\w. -]", "", product, flags=re.ASCII).split())
