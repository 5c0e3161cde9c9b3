"""The parallel layouts that a target has room for and vLLM accepts."""

import itertools
from collections.abc import Iterator

from vllm_tune.engine.cpu_placement import binds_automatically
from vllm_tune.engine.layout import has_experts, layout_is_accepted, tp_sizes
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search.cpu_threads import worker_nodes
from vllm_tune.settings.launch import Change, Origin
from vllm_tune.settings.ranks import BIND, DP, EP, PP, TP, Layout

REPLICA_FLAGS = ("data-parallel-size-local", "data-parallel-start-rank", "data-parallel-hybrid-lb")
# No machine links more GPUs than this, so a wider group is only ever the source's own.
WIDEST_GROUP = 16
# Replicas that share a NUMA node, or a CPU quota, are tried while each gets this many cores.
CORES_PER_SHARING_RANK = 16


def device_count(evaluation: Evaluation) -> int:
    """GPUs, or the NUMA nodes that can take a rank each."""
    launch, host = evaluation.launch, evaluation.scenario.cpu_host
    if not host:
        return len(evaluation.scenario.visible_gpus(launch))
    if launch.is_pinned(BIND) and not binds_automatically(launch):
        return launch.env[BIND].count("|") + 1
    # An unpinned rank allocates on the node of its first CPU, as does every other.
    return 1 if host.is_throttled else max(len(worker_nodes(host, launch)), 1)


def layouts(evaluation: Evaluation, devices: int) -> Iterator[tuple[Layout, Change]]:
    """Each layout of up to `devices` ranks, with the change that makes it."""
    launch, scenario = evaluation.launch, evaluation.scenario
    asked = Layout.of(launch)
    is_moe = has_experts(launch, scenario)
    for tp in tp_sizes(scenario.platform, min(devices, max(asked.tp, WIDEST_GROUP))):
        for pp in range(1, min(devices // tp, max(asked.pp, WIDEST_GROUP)) + 1):
            most = devices // (tp * pp)
            doublings = (1 << shift for shift in range(most.bit_length()))
            for dp in sorted({*range(1, min(most, 8) + 1), *doublings, min(asked.dp, most), most}):
                has_ep = launch.switch(EP)
                for ep in (has_ep, not has_ep) if is_moe and tp * dp > 1 else (has_ep,):
                    change = layout_change(evaluation, Layout(tp, pp, dp), ep)
                    if is_allowed(evaluation, change):
                        yield Layout(tp, pp, dp), change


def replica_layouts(evaluation: Evaluation, devices: int) -> Iterator[tuple[Layout, Change]]:
    """One replica on 1, 2, 4 and so on of the devices, each with as few stages as it can have."""
    has_ep = evaluation.launch.switch(EP)
    for ranks in (1 << shift for shift in range(devices.bit_length())):
        splits = (Layout(ranks // pp, pp) for pp in range(1, ranks + 1) if ranks % pp == 0)
        ways = (
            (s, layout_change(evaluation, s, ep)) for s in splits for ep in (has_ep, not has_ep)
        )
        yield from itertools.islice((way for way in ways if is_allowed(evaluation, way[1])), 1)


def sharing_layouts(evaluation: Evaluation) -> Iterator[tuple[Layout, Change]]:
    """More replicas than a CPU host has NUMA nodes."""
    host, nodes = evaluation.scenario.cpu_host, device_count(evaluation)
    if not host or evaluation.launch.is_pinned(BIND):
        return
    cores = min(host.cpu_quota or len(host.allowed_cores), len(host.allowed_cores))
    for sharers in (2, 3, 4):
        layout = Layout(dp=nodes * sharers)
        change = layout_change(evaluation, layout)
        if cores >= layout.dp * CORES_PER_SHARING_RANK and is_allowed(evaluation, change):
            yield layout, change


def layout_change(evaluation: Evaluation, layout: Layout, ep: bool | None = None) -> Change:
    """It names every size, changed or not, so that it replaces an earlier layout whole."""
    launch, current = evaluation.launch, Layout.of(evaluation.launch)
    values = {key: launch.flags.get(key) for key in (TP, PP, DP, EP)}
    for key, size, before in zip((TP, PP, DP), layout, current, strict=True):
        if size != before:
            values[key] = size if size > 1 or key == TP else None
    if ep not in (None, launch.switch(EP)):
        values[EP] = ep or None
    if layout.dp != current.dp:
        values |= dict.fromkeys(key for key in REPLICA_FLAGS if key in launch.flags)
    host, devices = evaluation.scenario.cpu_host, device_count(evaluation)
    if host and host.is_throttled:
        return Change.of(values, f"{layout}, as a CPU quota puts all ranks on one NUMA node")
    unit = "NUMA node" if host else "GPU"
    return Change.of(values, f"{layout} on {devices} {unit}{'s' if devices > 1 else ''}")


def is_allowed(evaluation: Evaluation, change: Change) -> bool:
    launch = evaluation.launch
    if any(
        launch.origin(setting.key) > Origin.POLICY for setting in change.applied_to(launch).settings
    ):
        return False
    return layout_is_accepted(launch.apply(change.settings), evaluation.scenario)
