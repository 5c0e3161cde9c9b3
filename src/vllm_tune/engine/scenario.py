"""Everything that is known about where and what a config will serve."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from vllm_tune.errors import CannotEstimateError
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import Layout
from vllm_tune.settings.release import Version
from vllm_tune.workload import Workload

if TYPE_CHECKING:
    from vllm_tune.hardware.host import Accelerator, Host
    from vllm_tune.models.shape import ModelShape

GPU_PLATFORMS = ("cuda", "rocm", "xpu")
TARGET_OPTIONS = "--gpu NAME, --cpu NAME, --detect-hardware or --host-file"


@dataclass(frozen=True, repr=False)
class Scenario:
    """A missing part is None, and `gap` says why."""

    release: FlagTable
    # cpu, cuda, rocm, xpu, tpu or npu; None when nothing says.
    platform: str | None = None
    host: Host | None = None
    gpus: tuple[Accelerator, ...] = ()
    model: ModelShape | None = None
    draft: ModelShape | None = None
    workload: Workload = field(default_factory=Workload)
    # False when the platform and device come only from a recipe's label.
    has_target: bool = False
    # The least that the weights can take, for when the model cannot be sized.
    least_weights_bytes: int = 0
    # The catalogue's quantized checkpoints of this model, by id.
    variants: Mapping[str, ModelShape] = field(default_factory=dict)
    # Why the model, if it was looked for, cannot be sized.
    model_gap: CannotEstimateError | None = None
    # The memory that the catalogue says the model needs; 0 if it does not say.
    stated_memory_bytes: int = 0
    # prefill or decode, where the recipe's router gives it only that part of each request.
    role: str = ""

    @property
    def version(self) -> Version:
        return self.release.version

    @property
    def is_blank(self) -> bool:
        """Whether only the release is known, as in a plain conversion."""
        return not (self.platform or self.model or self.model_gap or self.workload)

    @property
    def can_size_model(self) -> bool:
        return bool(self.model) and not self.model_gap

    @property
    def gap(self) -> CannotEstimateError | None:
        """The missing part that rules out a prediction."""
        if self.has_target or self.model_gap:
            return self.model_gap
        return CannotEstimateError("no target was named", f"Add {TARGET_OPTIONS}.")

    @property
    def hardware_name(self) -> str:
        if not self.gpus and (host := self.host):
            cores = host.cpu_quota if host.is_throttled else len(host.allowed_cores)
            return f"{cores:g} cores of {host.cpu_model or host.architecture}"
        count = f"{len(self.gpus)} x " if len(self.gpus) > 1 else ""
        return count + self.gpus[0].name if self.gpus else "unknown hardware"

    @property
    def cpu_host(self) -> Host | None:
        """The host, if the model will run on its CPUs."""
        return self.host if self.platform == "cpu" else None

    @property
    def on_gpus(self) -> bool:
        return self.has_target and self.platform in GPU_PLATFORMS and bool(self.gpus)

    def surely_lacks_memory(self, launch: Launch) -> bool:
        """Whether the weights alone exceed the memory of the ranks that the config would use."""
        host = self.cpu_host
        devices = host.memory_nodes if host else self.gpus if self.on_gpus else ()
        if not devices or "cpu-offload-gb" in launch.flags:
            return False
        memory = max(device.memory_bytes for device in devices) * Layout.of(launch).ranks
        return self.least_weights_bytes > min(memory, (host and host.memory_limit_bytes) or memory)

    def visible_gpus(self, launch: Launch) -> tuple[Accelerator, ...]:
        listed = [i.strip() for i in launch.env.get("CUDA_VISIBLE_DEVICES", "").split(",")]
        if not all(map(str.isdecimal, listed)):
            return self.gpus
        if not self.host or self.gpus != self.host.accelerators or len(listed) == len(self.gpus):
            # The target is the GPUs that the user has, whatever their numbers in the machine.
            return self.gpus[: len(listed)]
        return tuple(self.gpus[int(index)] for index in listed if int(index) < len(self.gpus))
