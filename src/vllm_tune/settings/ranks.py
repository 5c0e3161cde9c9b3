"""How many ranks a config asks for, and how many of them run on this machine."""

from typing import NamedTuple

from vllm_tune.settings.config import Config
from vllm_tune.units import parse_ids

TP, PP, DP = "tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size"
BIND = "VLLM_CPU_OMP_THREADS_BIND"


class Layout(NamedTuple):
    tp: int = 1
    pp: int = 1
    dp: int = 1

    @classmethod
    def of(cls, config: Config) -> "Layout":
        return cls(*(config.number(key, 1) for key in (TP, PP, DP)))

    @property
    def replica_ranks(self) -> int:
        return self.tp * self.pp

    @property
    def ranks(self) -> int:
        return self.replica_ranks * self.dp

    def __str__(self) -> str:
        sizes = [f"{name}={size}" for name, size in zip(("TP", "PP", "DP"), self, strict=True)]
        return " x ".join([sizes[0], *(size for size in sizes[1:] if not size.endswith("=1"))])


def local_ranks(config: Config) -> int:
    """How many of the config's ranks run on this machine."""
    layout = Layout.of(config)
    if (nodes := config.number("nnodes", 1)) > 1:
        return max(layout.ranks // nodes, 1)
    if "data-parallel-rank" in config.flags:
        return layout.replica_ranks
    return layout.replica_ranks * config.number("data-parallel-size-local", layout.dp)


def uses_ray(config: Config) -> bool:
    return "ray" in map(config.text, ("distributed-executor-backend", "data-parallel-backend"))


def spans_machines(config: Config) -> bool:
    return uses_ray(config) or local_ranks(config) < Layout.of(config).ranks


def bound_cpus(config: Config) -> list[tuple[int, ...]] | None:
    """Each rank's CPUs under manual binding. Raises ValueError on a malformed list."""
    binding = config.env.get(BIND, "auto")
    return None if binding in ("auto", "nobind") else list(map(parse_ids, binding.split("|")))
