"""How many ranks a config asks for, and how many of them run on this machine."""

from typing import NamedTuple

from vllm_tune.settings.launch import Launch
from vllm_tune.units import parse_ids

TP, PP, DP = "tensor-parallel-size", "pipeline-parallel-size", "data-parallel-size"
EP = "enable-expert-parallel"
BIND = "VLLM_CPU_OMP_THREADS_BIND"
MOST_RANKS = 1024


def is_past_limit(launch: Launch) -> bool:
    replicas = max(launch.number(DP, 1), launch.number("data-parallel-size-local"))
    return launch.number(TP, 1) * launch.number(PP, 1) * replicas > MOST_RANKS


class Layout(NamedTuple):
    tp: int = 1
    pp: int = 1
    dp: int = 1

    @classmethod
    def of(cls, launch: Launch) -> "Layout":
        """One past the limit is a rule's to report, and is not evaluated."""
        return cls() if is_past_limit(launch) else cls(*(launch.number(k, 1) for k in (TP, PP, DP)))

    @property
    def replica_ranks(self) -> int:
        return self.tp * self.pp

    @property
    def ranks(self) -> int:
        return self.replica_ranks * self.dp

    def __str__(self) -> str:
        sizes = [f"{name}={size}" for name, size in zip(("TP", "PP", "DP"), self, strict=True)]
        return " x ".join([sizes[0], *(size for size in sizes[1:] if not size.endswith("=1"))])


def local_ranks(launch: Launch) -> int:
    """How many of the config's ranks run on this machine."""
    layout = Layout.of(launch)
    if is_past_limit(launch):
        return layout.ranks
    if (nodes := launch.number("nnodes", 1)) > 1:
        return max(layout.ranks // nodes, 1)
    if "data-parallel-rank" in launch.flags:
        return layout.replica_ranks
    return layout.replica_ranks * launch.number("data-parallel-size-local", layout.dp)


def uses_ray(launch: Launch) -> bool:
    return "ray" in map(launch.text, ("distributed-executor-backend", "data-parallel-backend"))


def spans_machines(launch: Launch) -> bool:
    return uses_ray(launch) or local_ranks(launch) < Layout.of(launch).ranks


def bound_cpus(launch: Launch) -> list[tuple[int, ...]] | None:
    """Each rank's CPUs under manual binding. Raises ValueError on a malformed list."""
    binding = launch.env.get(BIND, "auto")
    return None if binding in ("auto", "nobind") else list(map(parse_ids, binding.split("|")))
