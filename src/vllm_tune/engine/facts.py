"""Everything that is known about where and what a config will serve."""

from dataclasses import dataclass, field

from vllm_tune.host.facts import Accelerator, Host
from vllm_tune.models.shape import ModelShape
from vllm_tune.settings.config import Config
from vllm_tune.settings.ranks import Layout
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
    # The least that the weights can take, for when the model cannot be sized.
    least_weights_bytes: int = 0

    @property
    def cpu_host(self) -> Host | None:
        """The host, if the model will run on its CPUs."""
        return self.host if self.platform == "cpu" else None

    @property
    def on_gpus(self) -> bool:
        return self.has_target and self.platform in GPU_PLATFORMS and bool(self.gpus)

    def surely_lacks_memory(self, config: Config) -> bool:
        """Whether the weights alone exceed the memory of the ranks that the config would use."""
        host = self.cpu_host
        devices = host.memory_nodes if host else self.gpus if self.on_gpus else ()
        if not devices or "cpu-offload-gb" in config.flags:
            return False
        memory = max(device.memory_bytes for device in devices) * Layout.of(config).ranks
        return self.least_weights_bytes > min(memory, (host and host.memory_limit_bytes) or memory)

    def visible_gpus(self, config: Config) -> tuple[Accelerator, ...]:
        listed = [i.strip() for i in config.env.get("CUDA_VISIBLE_DEVICES", "").split(",")]
        if not all(map(str.isdecimal, listed)):
            return self.gpus
        return tuple(self.gpus[int(index)] for index in listed if int(index) < len(self.gpus))
