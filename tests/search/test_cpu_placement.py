import random
from dataclasses import replace

import pytest
from judged import CPUSETS, DP, PP, TP, evaluation_of, host_of

from vllm_tune.engine.cpu_placement import VISIBLE_NODES, place
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search.cpu_memory import memory
from vllm_tune.search.cpu_threads import threads
from vllm_tune.settings.flags import load_table


def placed(flags, cpuset="whole", env=None, host=None, release="0.36.0"):
    case = {"model": "dense", "target": f"amx:{cpuset}", "flags": flags, "env": env or {}}
    found = evaluation_of(case)
    scenario = replace(
        found.scenario, host=host or found.scenario.host, release=load_table(release)
    )
    launch = found.launch.without(["kv-cache-memory-bytes"])
    launch = launch.apply(threads(launch, scenario.host, scenario))
    return Evaluation(launch.apply(memory(launch, scenario.host, scenario)), scenario)


def nodes(found):
    ranks = place(found.launch, found.scenario.host, found.scenario.version)
    assert all(rank.is_local for rank in ranks)
    return [rank.memory_node.id for rank in ranks]


@pytest.mark.parametrize("release", ["0.32.0", "0.36.0"])
@pytest.mark.parametrize("cpuset", CPUSETS)
def test_any_layout_starts_with_local_memory(cpuset, release):
    for flags in ({}, {TP: 4}, {DP: 2}, {DP: 3}, {TP: 2, DP: 2}, {PP: 2, DP: 2}):
        found = placed(flags, cpuset, release=release)
        assert found.findings == ()
        assert set(nodes(found)) <= set(CPUSETS[cpuset][1])


def test_tp_groups_stay_within_a_socket_where_they_fit():
    assert nodes(placed({TP: 2, DP: 2})) == [0, 1, 3, 4]
    assert placed({TP: 3, DP: 2}).launch.env == {}


def test_the_users_nodes_are_used_and_never_replaced():
    found = placed({DP: 2}, env={VISIBLE_NODES: "5,2"})
    assert (nodes(found), found.launch.env) == ([5, 2], {VISIBLE_NODES: "5,2"})
    refused = placed({DP: 2}, "upper", env={VISIBLE_NODES: "0,1"})
    assert (refused.fits, refused.launch.env[VISIBLE_NODES]) == (False, "0,1")


@pytest.mark.parametrize("grows", ["node", "limit", "node under a nested limit"])
def test_more_memory_never_turns_a_fit_into_a_refusal(grows):
    rng, base, verdicts = random.Random(0), host_of("amx:whole"), []
    low, high = (20, 3000) if "nested" in grows else (4, 12)
    for gib in sorted(rng.uniform(low, high) for _ in range(60)):
        size = int(gib * 2**30)
        node = 256 << 30 if grows == "limit" else size
        own = [replace(n, memory_bytes=node, available_bytes=node - 2**28) for n in base.numa_nodes]
        limit = {"node": None, "limit": size}.get(grows, 6 << 30)
        host = replace(base, numa_nodes=tuple(own), memory_limit_bytes=limit)
        verdicts.append(
            placed({}, host=replace(host, memory_limit_is_nested="nested" in grows)).fits
        )
    assert verdicts == sorted(verdicts)
    assert verdicts[-1]
