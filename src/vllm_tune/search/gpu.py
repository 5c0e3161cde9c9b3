"""Fit a config to the GPUs that are there: layout, replicas, memory and dtype."""

import math
from collections.abc import Iterator

from vllm_tune.engine.defaults import DEFAULT_FRACTION, FRACTION, resolve
from vllm_tune.engine.estimate import try_estimate
from vllm_tune.engine.scenario import Scenario
from vllm_tune.search.layouts import (
    all_layouts,
    first_that_holds,
    is_legal,
    layout_decisions,
    wanted_lengths,
)
from vllm_tune.settings.launch import Launch, Setting
from vllm_tune.settings.ranks import Layout
from vllm_tune.units import GIB, ceil_div

# The CPU needs the rest of a unified memory.
UNIFIED_FRACTION = 0.8
# For our CUDA context, and for the other tenant to grow.
SHARED_MARGIN_BYTES = 2 * GIB


def fit(launch: Launch, scenario: Scenario, refit_layout: bool) -> Launch:
    launch = launch.apply(dtype(launch, scenario))
    devices, asked = len(scenario.visible_gpus(launch)), Layout.of(launch)

    def build(layout: Layout, why: str = "") -> Launch:
        reason = why or f"{layout} suits this model on {devices} x {scenario.gpus[0].name}"
        placed = launch.apply(layout_decisions(layout, launch, reason))
        return placed.apply(memory(placed, scenario))

    layouts = _layouts(devices, launch, scenario) if refit_layout else []
    if not layouts:
        return build(asked)
    full, least = wanted_lengths(launch, scenario, ample=None)
    chosen = (
        first_that_holds(layouts, build, scenario, full)
        # The context must shrink, so take the layout that leaves the most of it.
        or first_that_holds(_roomiest_first(layouts), build, scenario, least)
        or build(_roomiest_first(layouts)[0])
    )
    layout = Layout.of(chosen)
    replicas = min(_replicas_needed(chosen, scenario), devices // layout.replica_ranks)
    if replicas > layout.dp and is_legal(wider := layout._replace(dp=replicas), launch, scenario):
        return build(
            wider, f"{scenario.workload.in_flight} requests at once need {replicas} replicas"
        )
    return chosen


def _layouts(devices: int, launch: Launch, scenario: Scenario) -> list[Layout]:
    """Nearest to the recipe first: its own, then the fewest stages and changed ranks."""
    asked = Layout.of(launch)
    layouts = [layout for layout in all_layouts(devices, launch, scenario) if layout.dp <= asked.dp]
    ranks = min(asked.ranks, devices)
    return sorted(
        layouts,
        key=lambda layout: (
            layout != asked,
            layout.pp,
            max(ranks - layout.ranks, 0),
            layout.ranks,
            abs(layout.tp - asked.tp),
        ),
    )


def _roomiest_first(layouts: list[Layout]) -> list[Layout]:
    return sorted(layouts, key=lambda layout: (-layout.ranks, layout.pp))


def _replicas_needed(launch: Launch, scenario: Scenario) -> int:
    workload, found = scenario.workload, try_estimate(launch, scenario)
    if not workload.in_flight or not found:
        return 1
    seqs = found.effective.max_num_seqs
    held = found.requests_held(workload.request_tokens) or seqs
    return ceil_div(workload.in_flight, min(held, seqs))


def dtype(launch: Launch, scenario: Scenario) -> Iterator[Setting]:
    """Only where the recipe's own choice cannot start; vLLM's default does the same."""
    if launch.text("dtype") == "bfloat16" and scenario.gpus[0].lacks_bfloat16:
        yield Setting("dtype", None, f"{scenario.gpus[0].name} has no bfloat16")


def memory(launch: Launch, scenario: Scenario) -> Iterator[Setting]:
    gpus = scenario.visible_gpus(launch)[: Layout.of(launch).ranks]
    asked = launch.fraction(FRACTION)
    if shared := [gpu for gpu in gpus if gpu.is_shared]:
        free = min(1 - (gpu.used_bytes + SHARED_MARGIN_BYTES) / gpu.memory_bytes for gpu in shared)
        is_unified = any(gpu.unified_memory for gpu in shared)
        # Steps of 0.05 keep the file the same while the other tenant breathes.
        bounds = (math.floor(free * 20) / 20, UNIFIED_FRACTION if is_unified else 0.9, asked or 1)
        reason = "the CPU shares this memory" if is_unified else "another process uses this GPU"
        yield Setting(FRACTION, max(min(bounds), 0.01), reason)
    elif resolve(launch, scenario).extensible_cache:
        # A KV connector allocates buffers that vLLM does not measure.
        if "kv-transfer-config" not in launch.flags:
            yield Setting(FRACTION, None, "this release sizes the cache from what is really free")
    elif found := try_estimate(launch, scenario):
        if found.budget.failure or found.budget.warm_up_is_tight:
            reason = f"{found.effective.fraction:g} leaves too little for graphs and warm-up"
            yield Setting(FRACTION, _fraction_with_room(launch, scenario), reason)
        elif asked and asked < DEFAULT_FRACTION and not found.holds_context:
            yield Setting(FRACTION, None, f"{asked:g} is too small for this model on this GPU")


def _fraction_with_room(launch: Launch, scenario: Scenario) -> float | None:
    """None where vLLM's own default will do."""
    for fraction in (None, 0.9, 0.85, 0.8, 0.75):
        found = try_estimate(launch.what_if({FRACTION: fraction}), scenario)
        if found and not found.budget.failure:
            return fraction
    return None
