"""Fit a config to a CPU host: layout, threads, memory and dtype."""

from vllm_tune.engine.estimate import try_estimate
from vllm_tune.engine.facts import Facts
from vllm_tune.host.facts import Host
from vllm_tune.policy.cpu_dtype import faster_dtype
from vllm_tune.policy.cpu_memory import memory
from vllm_tune.policy.cpu_threads import threads, worker_nodes
from vllm_tune.policy.layouts import (
    AMPLE_CONTEXT,
    all_layouts,
    first_that_holds,
    holds,
    layout_decisions,
    wanted_lengths,
)
from vllm_tune.settings.config import Config
from vllm_tune.settings.ranks import BIND, DP, PP, TP, Layout

# A replica with fewer requests than this wastes its pass over the weights.
REQUESTS_PER_REPLICA = 2
# Ranks exchange tensors through shared memory, which has room for this many.
LARGEST_TP = 8


def fit(config: Config, facts: Facts, refit_layout: bool) -> Config:
    host = facts.cpu_host
    assert host
    nodes = _nodes_to_fill(config, host)

    def build(layout: Layout, base: Config = config) -> Config:
        reason = f"{layout} on {nodes} usable NUMA node{'s' * (nodes > 1)}"
        if host.is_throttled:
            reason = "under a CPU quota all ranks share one NUMA node; a cpuset would lift that"
        placed = base.apply(layout_decisions(layout, base, reason))
        placed = placed.apply(threads(placed, host, facts))
        return placed.apply(memory(placed, host, facts))

    layouts = (_layouts(nodes, config, facts) if refit_layout else []) or [_as_asked(config)]
    wanted, least = wanted_lengths(config, facts, AMPLE_CONTEXT)
    chosen = (
        first_that_holds(layouts, build, facts, wanted)
        or first_that_holds(layouts, build, facts, least)
        # Nothing fits, so report the figures of the layout that comes closest.
        or build(max(layouts, key=lambda layout: (layout.replica_ranks, -layout.dp)))
    )
    if dtype := faster_dtype(chosen, host, facts):
        wider = build(Layout.of(chosen), config.apply([dtype]))
        if holds(wider, facts, wanted) and _holds_the_workload(wider, facts):
            return wider
    return chosen


def _nodes_to_fill(config: Config, host: Host) -> int:
    if config.is_pinned(BIND) and config.env.get(BIND, "auto") not in ("auto", "nobind"):
        return config.env[BIND].count("|") + 1
    # An unpinned rank allocates on the node of its first CPU, as does every other.
    is_unpinned = host.is_throttled or (config.is_pinned(BIND) and config.env.get(BIND) == "nobind")
    return 1 if is_unpinned else max(len(worker_nodes(host)), 1)


def _as_asked(config: Config) -> Layout:
    """The user's own sizes alone, if there are any; else the recipe's."""
    keys = (TP, PP, DP)
    if not any(map(config.is_pinned, keys)):
        return Layout.of(config)
    return Layout(*(config.number(key, 1) if config.is_pinned(key) else 1 for key in keys))


def _layouts(nodes: int, config: Config, facts: Facts) -> list[Layout]:
    """Best first: no pipeline if it can be avoided, then the most nodes, then the widest TP."""
    requests = facts.workload.in_flight
    most_replicas = max(requests // REQUESTS_PER_REPLICA, 1) if requests else nodes
    if not facts.model or facts.model.experts:
        # Replicas of an MoE model are not independent: they share experts and move in step.
        most_replicas = config.number(DP, 1)
    layouts = (
        layout
        for layout in all_layouts(nodes, config, facts)
        if (layout.dp <= most_replicas or config.is_pinned(DP))
        and (layout.tp <= LARGEST_TP or config.is_pinned(TP))
    )
    return sorted(layouts, key=lambda layout: (layout.pp, -layout.ranks, -layout.tp))


def _holds_the_workload(config: Config, facts: Facts) -> bool:
    found, workload = try_estimate(config, facts), facts.workload
    held = found.requests_held(workload.request_tokens) if found else None
    return held is None or held * Layout.of(config).dp >= (workload.in_flight or 1)
