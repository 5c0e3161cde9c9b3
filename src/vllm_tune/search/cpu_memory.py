"""The share of its node that each CPU rank reserves."""

import math
from collections import Counter
from collections.abc import Callable, Iterator

from vllm_tune.engine.cpu_backend import front_end_bytes, step_bytes, visible_memory
from vllm_tune.engine.cpu_placement import memory_nodes
from vllm_tune.engine.defaults import CACHE_BYTES, CPU_CACHE_GIB, FRACTION, LENGTH, resolve
from vllm_tune.engine.estimate import try_estimate
from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.weights import checkpoint_bytes
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.settings.launch import Launch, Setting, variable
from vllm_tune.units import gib

LARGEST_FRACTION = 0.8
# Use up to this share of a node counts as idle, and beyond it moves in steps,
# so that the fraction does not follow every change in free memory.
IDLE_SHARE, OCCUPANCY_STEP = 0.15, 0.1
# The kernel charges page tables and shared memory to the cgroup too.
LIMIT_SHARE = 0.95
# With no workload to go by, a rank may take its headroom to hold this much context.
LEAST_CONTEXT = 4096
FINEST_STEPS = 100_000


def memory(launch: Launch, host: Host, scenario: Scenario) -> Iterator[Setting]:
    if not (nodes := Counter(memory_nodes(launch, host, scenario.version))):
        return
    bound, reason = min(
        (launch.fraction(FRACTION) or LARGEST_FRACTION, "each rank's share of its NUMA node"),
        *_bounds(launch, host, scenario, nodes, _steady_available, _cached_bytes(host, scenario)),
    )
    decision = Setting(FRACTION, _round_down(bound, 100 if bound >= 0.2 else 1000), reason)
    unfixed = []
    if resolve(launch, scenario).cache_bytes and not _fixed_cache_fits(
        launch.apply([decision]), scenario
    ):
        reason = "the recipe's fixed cache size does not fit; the fraction sizes it instead"
        unfixed = [variable(CPU_CACHE_GIB, None, reason), Setting(CACHE_BYTES, None, reason)]
    # Headroom and round figures give way before a model is refused for want of them.
    if (needed := _needed_fraction(launch.apply([decision, *unfixed]), scenario)) > decision.value:
        most, _ = min(_bounds(launch, host, scenario, nodes, lambda node: node.available_bytes))
        if (fraction := _round_down(min(needed, most), FINEST_STEPS)) > decision.value:
            decision = Setting(FRACTION, fraction, "the model needs the headroom that is left")
    yield decision
    yield from unfixed


def _steady_available(node: NumaNode) -> float:
    used = 1 - node.available_bytes / node.memory_bytes
    steps = math.ceil(max(used - IDLE_SHARE, 0) / OCCUPANCY_STEP)
    return node.memory_bytes * (1 - IDLE_SHARE - steps * OCCUPANCY_STEP)


def _cached_bytes(host: Host, scenario: Scenario) -> int:
    """Under a limit that it can see, vLLM counts the checkpoint's page cache as used."""
    if not scenario.model or host.memory_limit_is_nested:
        return 0
    return checkpoint_bytes(scenario.model)


def _bounds(
    launch: Launch,
    host: Host,
    scenario: Scenario,
    nodes: Counter[NumaNode],
    available: Callable[[NumaNode], float],
    cached_bytes: int = 0,
) -> Iterator[tuple[float, str]]:
    """The largest fraction that each node, and the cgroup, has room for."""
    effective = resolve(launch, scenario)
    front_end, step = front_end_bytes(launch, effective), step_bytes(scenario.model, effective)
    for node, ranks in nodes.items():
        room = (available(node) - front_end / len(nodes)) / ranks - step
        is_busy = node.available_bytes < (1 - IDLE_SHARE) * node.memory_bytes
        others = "the front end and what else is running" if is_busy else "the front end"
        yield room / visible_memory(node, host), f"leaves room on the node for {others}"
    if limit := host.memory_limit_bytes:
        held_back = max((1 - LIMIT_SHARE) * limit + step * nodes.total(), cached_bytes)
        room = limit - front_end - held_back
        seen = sum(visible_memory(node, host) * ranks for node, ranks in nodes.items())
        reason = f"{nodes.total()} rank(s) and the front end stay under the {gib(limit)} limit"
        yield room / seen, reason


def _round_down(fraction: float, steps: int) -> float:
    return max(math.floor(fraction * steps + 1e-9), 1) / steps


def _needed_fraction(launch: Launch, scenario: Scenario) -> float:
    """The fraction that surely holds the shortest context worth serving; 0 if none would help."""
    effective = resolve(launch, scenario)
    length = min(effective.max_model_len, scenario.workload.request_tokens or LEAST_CONTEXT)
    is_fixed = launch.is_pinned(LENGTH) and launch.number(LENGTH)
    found = try_estimate(launch if is_fixed else launch.what_if({LENGTH: length}), scenario)
    if not found or effective.cache_bytes or found.holds_context:
        return 0
    missing = found.budget.uncertainty_bytes - found.spare_bytes
    return math.ceil(1000 * (effective.fraction + missing / found.budget.total_bytes) + 1) / 1000


def _fixed_cache_fits(launch: Launch, scenario: Scenario) -> bool:
    if not (found := try_estimate(launch, scenario)):
        return False
    budget = found.budget
    needed = budget.weights_bytes + budget.runtime_bytes + budget.kv_cache_bytes
    return needed <= budget.total_bytes * found.effective.fraction
