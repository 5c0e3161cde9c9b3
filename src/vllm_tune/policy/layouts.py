"""Choosing among parallel layouts: the parts that CPUs and GPUs share."""

from collections.abc import Callable, Iterable, Iterator

from vllm_tune.engine.defaults import LENGTH, resolve
from vllm_tune.engine.estimate import try_estimate
from vllm_tune.engine.facts import Facts
from vllm_tune.engine.layout import head_problem, shard_problem
from vllm_tune.engine.remedies import SHORTEST_USEFUL_CONTEXT
from vllm_tune.settings.config import Config, Decision
from vllm_tune.settings.ranks import DP, PP, TP, Layout

# With no workload to go by, a layout or dtype is worth having if it leaves this much context.
AMPLE_CONTEXT = 32768
REPLICA_FLAGS = ("data-parallel-size-local", "data-parallel-start-rank", "data-parallel-hybrid-lb")


def is_legal(layout: Layout, config: Config, facts: Facts) -> bool:
    """Whether the model divides this way, and the user's own sizes are kept."""
    keys = (TP, PP, DP)
    if any(
        config.is_pinned(k) and config.number(k, 1) != n for k, n in zip(keys, layout, strict=True)
    ):
        return False
    if layout.tp % config.number("decode-context-parallel-size", 1):
        return False
    if not (model := facts.model):
        # A divisor of a TP that works also works.
        return config.number(TP, 1) % layout.tp == 0 and layout.pp <= config.number(PP, 1)
    trial = config.what_if(dict(zip(keys, layout, strict=True)))
    return not (head_problem(model, layout) or shard_problem(model, trial, facts.version))


def all_layouts(devices: int, config: Config, facts: Facts) -> Iterator[Layout]:
    """Every legal layout that has no more ranks than there are devices."""
    powers_of_two = {1 << shift for shift in range(devices.bit_length())}
    for tp in sorted({*powers_of_two, config.number(TP, 1)}):
        for pp in range(1, devices // tp + 1):
            for dp in range(1, devices // (tp * pp) + 1):
                if is_legal(Layout(tp, pp, dp), config, facts):
                    yield Layout(tp, pp, dp)


def layout_decisions(layout: Layout, config: Config, reason: str) -> Iterator[Decision]:
    current = Layout.of(config)
    for key, size, before in zip((TP, PP, DP), layout, current, strict=True):
        if size != before:
            yield Decision(key, size if size > 1 or key == TP else None, reason)
    if layout.dp != current.dp:
        yield from (Decision(key, None, reason) for key in REPLICA_FLAGS)


def wanted_lengths(config: Config, facts: Facts, ample: int | None) -> tuple[int, int]:
    """The context that we would like a layout to hold, and the least that we accept."""
    full = resolve(config, facts).max_model_len
    if config.is_pinned(LENGTH) and config.number(LENGTH):
        return full, full
    needed = facts.workload.request_tokens
    least = min(full, needed or SHORTEST_USEFUL_CONTEXT)
    return (min(full, needed or ample) if ample else full), least


def holds(config: Config, facts: Facts, length: int) -> bool:
    """Whether a request of this length surely fits; true when we cannot tell."""
    found = try_estimate(config.what_if({LENGTH: length}), facts)
    if found and config.is_pinned(LENGTH):
        return found.spare_bytes >= 0
    return found.holds_context if found else not facts.surely_lacks_memory(config)


def first_that_holds(
    layouts: Iterable[Layout], build: Callable[[Layout], Config], facts: Facts, length: int
) -> Config | None:
    return next((config for config in map(build, layouts) if holds(config, facts, length)), None)
