"""What the user asked for, beyond the recipe."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, NamedTuple

from vllm_tune.settings.flags import FlagTable
from vllm_tune.workload import Workload

if TYPE_CHECKING:
    from vllm_tune.hardware.host import Accelerator, Host


class Target(NamedTuple):
    table: FlagTable
    host: "Host | None" = None
    gpus: "tuple[Accelerator, ...]" = ()
    model_config: str | None = None
    workload: Workload = Workload()
    # Whether the Hub may be asked for a model's config.
    online: bool = True

    @property
    def has_hardware(self) -> bool:
        return bool(self.host or self.gpus)


class Changes(NamedTuple):
    sets: tuple[tuple[str, str], ...] = ()
    unsets: tuple[str, ...] = ()
    env: Mapping[str, str] = {}
    variables: Mapping[str, str] = {}
    refit_layout: bool = True
    tune_scheduler: bool = True
