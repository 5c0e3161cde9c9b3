"""Independent servers on one CPU host, for a mixture of experts, which vLLM cannot replicate."""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_tune.engine.cpu_placement import VISIBLE_NODES
from vllm_tune.engine.layout import has_experts
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search.candidate import wanted_context
from vllm_tune.search.cpu_threads import grouped_by_socket, worker_nodes
from vllm_tune.search.host_share import held_to_share, share_of
from vllm_tune.search.knobs import Freedom
from vllm_tune.search.layouts import device_count
from vllm_tune.search.objective import SAFE_ROOM, Merit, judged_loads, mean_gain
from vllm_tune.search.own_values import own_keys
from vllm_tune.search.tune import Tuning, tune
from vllm_tune.settings.launch import Origin, Setting
from vllm_tune.settings.ranks import BIND, local_ranks

# Two servers cannot both have what these name.
EXCLUSIVE = ("uds", "kv-transfer-config", "kv-events-config")


def host_shares(source: Evaluation, freedom: Freedom) -> Iterator[list[Evaluation]]:
    """Each way to deal out the NUMA nodes evenly. The last share is the slowest, if any is."""
    launch, scenario = source.launch, source.scenario
    host, nodes = scenario.cpu_host, device_count(source)
    if not (host and freedom.layout and freedom.servers and has_experts(launch, scenario)):
        return
    is_placed = own_keys(source) or any(map(launch.is_pinned, (BIND, VISIBLE_NODES, "device-ids")))
    has_open_port = "port" in launch.flags and not launch.number("port")
    if is_placed or has_open_port or not launch.flags.keys().isdisjoint(EXCLUSIVE):
        return
    for count in range(2, min(nodes, scenario.workload.concurrency or nodes) + 1):
        if nodes % count == 0:
            size = nodes // count
            ordered = grouped_by_socket(host, worker_nodes(host), size)
            groups = (ordered[start : start + size] for start in range(0, nodes, size))
            yield [_on(source, _share(host, group, count)) for group in groups]


def _share(host: Host, nodes: list[NumaNode], servers: int) -> Host:
    memory = sum(node.memory_bytes for node in nodes)
    memory = min(memory, (host.memory_limit_bytes or memory * servers) // servers)
    cores = [core for node in nodes for core in host.cores_of(node)]
    return share_of(host, cores, memory, is_enclosed=False)


def _on(source: Evaluation, host: Host) -> Evaluation:
    """With no other checkpoint to try: only the single server's choice of one is verified."""
    return replace(source, scenario=replace(source.scenario, host=host, variants={}))


class Split(NamedTuple):
    shares: list[Evaluation]
    # Of the last share, which stands for them all.
    tuning: Tuning

    @property
    def server(self) -> Evaluation:
        return self.tuning.evaluation


def fill_host(source: Evaluation, single: Tuning, freedom: Freedom) -> list[Tuning]:
    """Several servers if they gain clearly or, with no load stated, use nodes that one leaves."""
    alone, ways = Split([source], single), list(host_shares(source, freedom))
    if not (ways and _works(alone.server, 0)):
        return [single]
    if not source.scenario.workload.has_load and _busy_nodes(alone) >= device_count(source):
        return [single]
    context = min(alone.server.effective.max_model_len, wanted_context(source))
    tried = (Split(way, _tuned(way[-1], len(way), freedom)) for way in ways)
    standing, speed = _worth(alone, source)
    best, to_beat = alone, (standing, speed * Merit(alone.server).least_gain)
    for split in tried:
        if _works(split.server, context) and (worth := _worth(split, source)) > to_beat:
            best, to_beat = split, worth
    others = [_tuned(share, len(best.shares), freedom) for share in best.shares[:-1]]
    # Nodes may differ, so that what works on the last share fails on another.
    if best is alone or not all(_works(tuning.evaluation, context) for tuning in others):
        return [single]
    return [_placed(tuning, number) for number, tuning in enumerate([*others, best.tuning])]


def _tuned(share: Evaluation, servers: int, freedom: Freedom) -> Tuning:
    return tune(share.under(share.scenario.workload.divided_by(servers)), freedom)


def _works(server: Evaluation, context: int) -> bool:
    if server.errors or not Merit(server).screens:
        return False
    has_own_nodes = local_ranks(server.launch) <= device_count(server)
    return has_own_nodes and server.effective.max_model_len >= context


def _busy_nodes(split: Split) -> int:
    return len(split.shares) * local_ranks(split.server.launch)


def _worth(split: Split, source: Evaluation) -> tuple[tuple[int, int], float]:
    """Room in tenths, then how full an unloaded host is, then how quick a reply is."""
    loads = (load.divided_by(len(split.shares)) for load in judged_loads(source.scenario))
    found = (split.server.under(load).performance for load in loads)
    speed = mean_gain([1 / each.reply_ms if each else 0 for each in found])
    fullness = 0 if source.scenario.workload.has_load else _busy_nodes(split)
    return (int(10 * min(Merit(split.server).room, SAFE_ROOM)), fullness), speed


def _placed(tuning: Tuning, number: int) -> Tuning:
    evaluation = tuning.evaluation.changed(held_to_share(tuning.evaluation))
    launch, first = evaluation.launch, evaluation.launch.port
    if number:
        origin = max(launch.origin("port"), Origin.POLICY)
        port = Setting("port", first + number, f"the first server has port {first}", origin)
        evaluation = evaluation.changed([port])
    return tuning._replace(evaluation=evaluation)
