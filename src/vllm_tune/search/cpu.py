"""Fit a config to a CPU host: layout, threads, memory and dtype."""

from vllm_tune.engine.estimate import try_estimate
from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.host import Host
from vllm_tune.search.cpu_dtype import faster_dtype
from vllm_tune.search.cpu_memory import memory
from vllm_tune.search.cpu_threads import threads, worker_nodes
from vllm_tune.search.layouts import (
    AMPLE_CONTEXT,
    all_layouts,
    first_that_holds,
    holds,
    layout_decisions,
    wanted_lengths,
)
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import BIND, DP, PP, TP, Layout

# A replica with fewer requests than this wastes its pass over the weights.
REQUESTS_PER_REPLICA = 2
# Ranks exchange tensors through shared memory, which has room for this many.
LARGEST_TP = 8


def fit(launch: Launch, scenario: Scenario, refit_layout: bool) -> Launch:
    host = scenario.cpu_host
    assert host
    nodes = _nodes_to_fill(launch, host)

    def build(layout: Layout, base: Launch = launch) -> Launch:
        reason = f"{layout} on {nodes} usable NUMA node{'s' * (nodes > 1)}"
        if host.is_throttled:
            reason = "under a CPU quota all ranks share one NUMA node; a cpuset would lift that"
        placed = base.apply(layout_decisions(layout, base, reason))
        placed = placed.apply(threads(placed, host, scenario))
        return placed.apply(memory(placed, host, scenario))

    layouts = (_layouts(nodes, launch, scenario) if refit_layout else []) or [_as_asked(launch)]
    wanted, least = wanted_lengths(launch, scenario, AMPLE_CONTEXT)
    chosen = (
        first_that_holds(layouts, build, scenario, wanted)
        or first_that_holds(layouts, build, scenario, least)
        # Nothing fits, so report the figures of the layout that comes closest.
        or build(max(layouts, key=lambda layout: (layout.replica_ranks, -layout.dp)))
    )
    if dtype := faster_dtype(chosen, host, scenario):
        wider = build(Layout.of(chosen), launch.apply([dtype]))
        if holds(wider, scenario, wanted) and _holds_the_workload(wider, scenario):
            return wider
    return chosen


def _nodes_to_fill(launch: Launch, host: Host) -> int:
    if launch.is_pinned(BIND) and launch.env.get(BIND, "auto") not in ("auto", "nobind"):
        return launch.env[BIND].count("|") + 1
    # An unpinned rank allocates on the node of its first CPU, as does every other.
    is_unpinned = host.is_throttled or (launch.is_pinned(BIND) and launch.env.get(BIND) == "nobind")
    return 1 if is_unpinned else max(len(worker_nodes(host)), 1)


def _as_asked(launch: Launch) -> Layout:
    """The user's own sizes alone, if there are any; else the recipe's."""
    keys = (TP, PP, DP)
    if not any(map(launch.is_pinned, keys)):
        return Layout.of(launch)
    return Layout(*(launch.number(key, 1) if launch.is_pinned(key) else 1 for key in keys))


def _layouts(nodes: int, launch: Launch, scenario: Scenario) -> list[Layout]:
    """Best first: no pipeline if it can be avoided, then the most nodes, then the widest TP."""
    requests = scenario.workload.in_flight
    most_replicas = max(requests // REQUESTS_PER_REPLICA, 1) if requests else nodes
    if not scenario.model or scenario.model.experts:
        # Replicas of an MoE model are not independent: they share experts and move in step.
        most_replicas = launch.number(DP, 1)
    layouts = (
        layout
        for layout in all_layouts(nodes, launch, scenario)
        if (layout.dp <= most_replicas or launch.is_pinned(DP))
        and (layout.tp <= LARGEST_TP or launch.is_pinned(TP))
    )
    return sorted(layouts, key=lambda layout: (layout.pp, -layout.ranks, -layout.tp))


def _holds_the_workload(launch: Launch, scenario: Scenario) -> bool:
    found, workload = try_estimate(launch, scenario), scenario.workload
    held = found.requests_held(workload.request_tokens) if found else None
    return held is None or held * Layout.of(launch).dp >= (workload.in_flight or 1)
