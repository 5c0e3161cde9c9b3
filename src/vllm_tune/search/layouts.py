"""Choosing among parallel layouts: the parts that CPUs and GPUs share."""

from collections.abc import Callable, Iterable, Iterator

from vllm_tune.engine.defaults import LENGTH, resolve
from vllm_tune.engine.estimate import try_estimate
from vllm_tune.engine.layout import head_problem, shard_problem
from vllm_tune.engine.remedies import SHORTEST_USEFUL_CONTEXT
from vllm_tune.engine.scenario import Scenario
from vllm_tune.settings.launch import Launch, Setting
from vllm_tune.settings.ranks import DP, PP, TP, Layout

# With no workload to go by, a layout or dtype is worth having if it leaves this much context.
AMPLE_CONTEXT = 32768
REPLICA_FLAGS = ("data-parallel-size-local", "data-parallel-start-rank", "data-parallel-hybrid-lb")


def is_legal(layout: Layout, launch: Launch, scenario: Scenario) -> bool:
    """Whether the model divides this way, and the user's own sizes are kept."""
    keys = (TP, PP, DP)
    if any(
        launch.is_pinned(k) and launch.number(k, 1) != n for k, n in zip(keys, layout, strict=True)
    ):
        return False
    if layout.tp % launch.number("decode-context-parallel-size", 1):
        return False
    if not (model := scenario.model):
        # A divisor of a TP that works also works.
        return launch.number(TP, 1) % layout.tp == 0 and layout.pp <= launch.number(PP, 1)
    trial = launch.what_if(dict(zip(keys, layout, strict=True)))
    return not (head_problem(model, layout) or shard_problem(model, trial, scenario.version))


def all_layouts(devices: int, launch: Launch, scenario: Scenario) -> Iterator[Layout]:
    """Every legal layout that has no more ranks than there are devices."""
    powers_of_two = {1 << shift for shift in range(devices.bit_length())}
    for tp in sorted({*powers_of_two, launch.number(TP, 1)}):
        for pp in range(1, devices // tp + 1):
            for dp in range(1, devices // (tp * pp) + 1):
                if is_legal(Layout(tp, pp, dp), launch, scenario):
                    yield Layout(tp, pp, dp)


def layout_decisions(layout: Layout, launch: Launch, reason: str) -> Iterator[Setting]:
    current = Layout.of(launch)
    for key, size, before in zip((TP, PP, DP), layout, current, strict=True):
        if size != before:
            yield Setting(key, size if size > 1 or key == TP else None, reason)
    if layout.dp != current.dp:
        yield from (Setting(key, None, reason) for key in REPLICA_FLAGS)


def wanted_lengths(launch: Launch, scenario: Scenario, ample: int | None) -> tuple[int, int]:
    """The context that we would like a layout to hold, and the least that we accept."""
    full = resolve(launch, scenario).max_model_len
    if launch.is_pinned(LENGTH) and launch.number(LENGTH):
        return full, full
    needed = scenario.workload.request_tokens
    least = min(full, needed or SHORTEST_USEFUL_CONTEXT)
    return (min(full, needed or ample) if ample else full), least


def holds(launch: Launch, scenario: Scenario, length: int) -> bool:
    """Whether a request of this length surely fits; true when we cannot tell."""
    found = try_estimate(launch.what_if({LENGTH: length}), scenario)
    if found and launch.is_pinned(LENGTH):
        return found.spare_bytes >= 0
    return found.holds_context if found else not scenario.surely_lacks_memory(launch)


def first_that_holds(
    layouts: Iterable[Layout], build: Callable[[Layout], Launch], scenario: Scenario, length: int
) -> Launch | None:
    return next((launch for launch in map(build, layouts) if holds(launch, scenario, length)), None)
