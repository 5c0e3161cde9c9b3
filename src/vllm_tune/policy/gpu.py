"""Fit a config to the GPUs that are there: layout, replicas, memory and dtype."""

import math
from collections.abc import Iterator

from vllm_tune.engine.defaults import DEFAULT_FRACTION, FRACTION, resolve
from vllm_tune.engine.estimate import try_estimate
from vllm_tune.engine.facts import Facts
from vllm_tune.policy.layouts import (
    all_layouts,
    first_that_holds,
    is_legal,
    layout_decisions,
    wanted_lengths,
)
from vllm_tune.settings.config import Config, Decision
from vllm_tune.settings.ranks import Layout
from vllm_tune.units import GIB, ceil_div

# The CPU needs the rest of a unified memory.
UNIFIED_FRACTION = 0.8
# For our CUDA context, and for the other tenant to grow.
SHARED_MARGIN_BYTES = 2 * GIB


def fit(config: Config, facts: Facts, refit_layout: bool) -> Config:
    config = config.apply(dtype(config, facts))
    devices, asked = len(facts.visible_gpus(config)), Layout.of(config)

    def build(layout: Layout, why: str = "") -> Config:
        reason = why or f"{layout} suits this model on {devices} x {facts.gpus[0].name}"
        placed = config.apply(layout_decisions(layout, config, reason))
        return placed.apply(memory(placed, facts))

    layouts = _layouts(devices, config, facts) if refit_layout else []
    if not layouts:
        return build(asked)
    full, least = wanted_lengths(config, facts, ample=None)
    chosen = (
        first_that_holds(layouts, build, facts, full)
        # The context must shrink, so take the layout that leaves the most of it.
        or first_that_holds(_roomiest_first(layouts), build, facts, least)
        or build(_roomiest_first(layouts)[0])
    )
    layout = Layout.of(chosen)
    replicas = min(_replicas_needed(chosen, facts), devices // layout.replica_ranks)
    if replicas > layout.dp and is_legal(wider := layout._replace(dp=replicas), config, facts):
        return build(wider, f"{facts.workload.in_flight} requests at once need {replicas} replicas")
    return chosen


def _layouts(devices: int, config: Config, facts: Facts) -> list[Layout]:
    """Nearest to the recipe first: its own, then the fewest stages and changed ranks."""
    asked = Layout.of(config)
    layouts = [layout for layout in all_layouts(devices, config, facts) if layout.dp <= asked.dp]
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


def _replicas_needed(config: Config, facts: Facts) -> int:
    workload, found = facts.workload, try_estimate(config, facts)
    if not workload.in_flight or not found:
        return 1
    seqs = found.effective.max_num_seqs
    held = found.requests_held(workload.request_tokens) or seqs
    return ceil_div(workload.in_flight, min(held, seqs))


def dtype(config: Config, facts: Facts) -> Iterator[Decision]:
    """Only where the recipe's own choice cannot start; vLLM's default does the same."""
    if config.text("dtype") == "bfloat16" and facts.gpus[0].lacks_bfloat16:
        yield Decision("dtype", None, f"{facts.gpus[0].name} has no bfloat16")


def memory(config: Config, facts: Facts) -> Iterator[Decision]:
    gpus = facts.visible_gpus(config)[: Layout.of(config).ranks]
    asked = config.fraction(FRACTION)
    if shared := [gpu for gpu in gpus if gpu.is_shared]:
        free = min(1 - (gpu.used_bytes + SHARED_MARGIN_BYTES) / gpu.memory_bytes for gpu in shared)
        is_unified = any(gpu.unified_memory for gpu in shared)
        # Steps of 0.05 keep the file the same while the other tenant breathes.
        bounds = (math.floor(free * 20) / 20, UNIFIED_FRACTION if is_unified else 0.9, asked or 1)
        reason = "the CPU shares this memory" if is_unified else "another process uses this GPU"
        yield Decision(FRACTION, max(min(bounds), 0.01), reason)
    elif resolve(config, facts).extensible_cache:
        # A KV connector allocates buffers that vLLM does not measure.
        if "kv-transfer-config" not in config.flags:
            yield Decision(FRACTION, None, "this release sizes the cache from what is really free")
    elif found := try_estimate(config, facts):
        if found.budget.failure or found.budget.warm_up_is_tight:
            reason = f"{found.effective.fraction:g} leaves too little for graphs and warm-up"
            yield Decision(FRACTION, _fraction_with_room(config, facts), reason)
        elif asked and asked < DEFAULT_FRACTION and not found.holds_context:
            yield Decision(FRACTION, None, f"{asked:g} is too small for this model on this GPU")


def _fraction_with_room(config: Config, facts: Facts) -> float | None:
    """None where vLLM's own default will do."""
    for fraction in (None, 0.9, 0.85, 0.8, 0.75):
        found = try_estimate(config.what_if({FRACTION: fraction}), facts)
        if found and not found.budget.failure:
            return fraction
    return None
