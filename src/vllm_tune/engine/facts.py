"""Everything that is known about where and what a config will serve."""

from dataclasses import dataclass, field

from vllm_tune.host.facts import Accelerator, Host
from vllm_tune.models.shape import ModelShape
from vllm_tune.settings.config import Config
from vllm_tune.settings.release import Version
from vllm_tune.workload import Workload

GPU_PLATFORMS = ("cuda", "rocm", "xpu")


@dataclass(frozen=True)
class Facts:
    version: Version
    # cpu, cuda, rocm, xpu, tpu or npu; None when nothing says.
    platform: str | None = None
    host: Host | None = None
    gpus: tuple[Accelerator, ...] = ()
    model: ModelShape | None = None
    draft: ModelShape | None = None
    workload: Workload = field(default_factory=Workload)
    # False when the platform and device come only from a recipe's label.
    has_target: bool = True

    @property
    def cpu_host(self) -> Host | None:
        """The host, if the model will run on its CPUs."""
        return self.host if self.platform == "cpu" else None

    @property
    def on_gpus(self) -> bool:
        return self.has_target and self.platform in GPU_PLATFORMS and bool(self.gpus)

    def visible_gpus(self, config: Config) -> tuple[Accelerator, ...]:
        listed = [i.strip() for i in config.env.get("CUDA_VISIBLE_DEVICES", "").split(",")]
        if not all(map(str.isdecimal, listed)):
            return self.gpus
        return tuple(self.gpus[int(index)] for index in listed if int(index) < len(self.gpus))
