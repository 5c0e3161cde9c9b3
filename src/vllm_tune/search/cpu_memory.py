"""The share of its node that each CPU rank reserves."""

import math
from collections import Counter
from collections.abc import Iterator

from vllm_tune.engine.cpu_backend import front_end_bytes, rank_nodes, step_bytes, visible_memory
from vllm_tune.engine.defaults import CACHE_BYTES, CPU_CACHE_GIB, FRACTION, resolve
from vllm_tune.engine.estimate import try_estimate
from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.settings.launch import Launch, Setting, variable
from vllm_tune.units import gib

LARGEST_FRACTION = 0.8
# Use up to this share of a node counts as idle, and beyond it moves in steps,
# so that the fraction does not follow every change in free memory.
IDLE_SHARE, OCCUPANCY_STEP = 0.15, 0.1
# The kernel charges page tables and shared memory to the cgroup too.
LIMIT_SHARE = 0.95


def _steady_available(node: NumaNode) -> float:
    used = 1 - node.available_bytes / node.memory_bytes
    steps = math.ceil(max(used - IDLE_SHARE, 0) / OCCUPANCY_STEP)
    return node.memory_bytes * (1 - IDLE_SHARE - steps * OCCUPANCY_STEP)


def memory(launch: Launch, host: Host, scenario: Scenario) -> Iterator[Setting]:
    if not (nodes := Counter(rank_nodes(launch, host, scenario))):
        return
    effective = resolve(launch, scenario)
    front_end, step = front_end_bytes(launch, effective), step_bytes(scenario.model, effective)
    bounds = [(launch.fraction(FRACTION) or LARGEST_FRACTION, "each rank's share of its NUMA node")]
    for node, ranks in nodes.items():
        room = (_steady_available(node) - front_end / len(nodes)) / ranks - step
        is_busy = node.available_bytes < (1 - IDLE_SHARE) * node.memory_bytes
        others = "the front end and what else is running" if is_busy else "the front end"
        bounds.append((room / visible_memory(node, host), f"leaves room on the node for {others}"))
    if limit := host.memory_limit_bytes:
        room = LIMIT_SHARE * limit - front_end - step * nodes.total()
        seen = sum(visible_memory(node, host) * ranks for node, ranks in nodes.items())
        reason = f"{nodes.total()} rank(s) and the front end stay under the {gib(limit)} limit"
        bounds.append((room / seen, reason))
    bound, reason = min(bounds)
    precision = 100 if bound >= 0.2 else 1000
    fraction = max(math.floor(bound * precision + 1e-9), 1) / precision
    decision = Setting(FRACTION, fraction, reason)
    yield decision
    if effective.cache_bytes and not _fixed_cache_fits(launch.apply([decision]), scenario):
        reason = "the recipe's fixed cache size does not fit; the fraction sizes it instead"
        yield variable(CPU_CACHE_GIB, None, reason)
        yield Setting(CACHE_BYTES, None, reason)


def _fixed_cache_fits(launch: Launch, scenario: Scenario) -> bool:
    if not (found := try_estimate(launch, scenario)):
        return False
    budget = found.budget
    needed = budget.weights_bytes + budget.runtime_bytes + budget.kv_cache_bytes
    return needed <= budget.total_bytes * found.effective.fraction
