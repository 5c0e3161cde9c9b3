"""The cores and the memory that each CPU rank is given, as docs/fitting.md promises them."""

from dataclasses import replace

import pytest
from pytest import approx
from subjects import evaluation
from support import GIB, llama

from vllm_tune.engine.cpu_backend import front_end_bytes, step_bytes
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.search.cpu_threads import worker_nodes
from vllm_tune.search.fit import fit
from vllm_tune.search.knobs import Freedom
from vllm_tune.search.settle import settle
from vllm_tune.settings.launch import Launch, Origin, Setting

BIND, NODES = "VLLM_CPU_OMP_THREADS_BIND", "CPU_VISIBLE_MEMORY_NODES"
RESERVED, THREADS = "VLLM_CPU_NUM_OF_RESERVED_CPU", "OMP_NUM_THREADS"
SMALL = llama(4, 2048, 8192)


def host(cores=(10,), gib=None, free=0.97, sockets=1, **more):
    nodes = tuple(
        NumaNode(n, tuple(range(sum(cores[:n]), sum(cores[: n + 1]))), size, int(free * size))
        for n, size in enumerate(int(each * GIB) for each in gib or [100] * len(cores))
    )
    cpus = tuple(range(sum(cores)))
    return Host(sockets, len(cpus), len(cpus), cpus, nodes, instruction_sets=("avx2",), **more)


def settled(words, on, model=SMALL, env=None, **load):
    source = evaluation(words, on, model, **load)
    return settle(replace(source, launch=Launch.of(source.launch.flags, env or {}, Origin.OWN)))


@pytest.mark.parametrize(
    ("machine", "ids"),
    [
        (host((10, 4, 5, 10)), [0, 2, 3]),
        (host((10,) * 4, gib=(66, 100, 67, 90)), [1, 2, 3, 0]),
    ],
)
def test_a_node_with_few_cores_gets_no_rank_and_one_with_little_memory_comes_last(machine, ids):
    assert [node.id for node in worker_nodes(machine)] == ids


@pytest.mark.parametrize(
    ("words", "machine", "env"),
    [
        # One core of a quota is left to the front end, unless ranks have four or fewer.
        ("", host((32,), cpu_quota=4.9), {BIND: "nobind", THREADS: "4"}),
        ("", host((32,), cpu_quota=0.5), {BIND: "nobind", THREADS: "1"}),
        ("-dp 3", host((32,), cpu_quota=12.0), {BIND: "nobind", THREADS: "4"}),
        ("-dp 3", host((32,), cpu_quota=15.0), {BIND: "nobind", THREADS: "4"}),
        ("-dp 3", host((32,), cpu_quota=22.0), {BIND: "nobind", THREADS: "7"}),
        ("", host((4,)), {RESERVED: "0"}),
        ("", host((3,)), {RESERVED: "0"}),
        ("", host((5,)), {}),
        # Ranks that share a node split its cores.
        ("-dp 3", host((20,)), {BIND: "0-4|6-11|13-18"}),
        ("-dp 2", host((8,)), {BIND: "0-3|4-7"}),
        ("-dp 4", host((10, 10)), {BIND: "0-3|5-8|10-13|15-18"}),
        ("-dp 6", host((6, 6)), {BIND: "0-1|2-3|4-5|6-7|8-9|10-11"}),
        # A TP group stays within a socket, and idle nodes leave no need to reserve a core.
        ("-tp 2", host((10,) * 6, sockets=2), {}),
        ("-tp 2 -dp 2", host((10,) * 6, sockets=2), {BIND: "0-9|10-19|30-39|40-49"}),
        ("-tp 2 -dp 3", host((10,) * 6, sockets=2), {}),
        ("-tp 4", host((10,) * 6, sockets=2), {}),
        ("-tp 2", host((10,) * 4, gib=(20, 100, 100, 100), sockets=2), {BIND: "20-29|30-39"}),
        ("-tp 2", host((10,) * 4, gib=(100, 20, 100, 20), sockets=2), {BIND: "0-9|20-29"}),
    ],
)
def test_each_rank_gets_cores_of_its_own(words, machine, env):
    found = settled(words, machine).launch.env
    assert {name: found[name] for name in (BIND, THREADS, RESERVED) if name in found} == env


def test_memory_follows_the_cores_and_the_users_own_nodes_stay():
    machine = host((10,) * 6, sockets=2)
    assert settled("-tp 2 -dp 2", machine).launch.env[NODES] == "0,1,3,4"
    assert settled("-tp 2", machine, env={NODES: "5,2,1"}).launch.env == {NODES: "5,2,1"}


def fraction(*args, **load):
    return settled(*args, **load).effective.fraction


def beside(found):
    """The bytes outside the ranks' fractions: the front end's, and each rank's in a full step."""
    effective = found.effective
    return front_end_bytes(found.launch, effective), step_bytes(found.scenario.model, effective)


def test_a_fraction_is_at_most_four_fifths_or_the_sources():
    assert fraction("", host(gib=[500])) == 0.8
    assert fraction("--gpu-memory-utilization 0.29", host()) == 0.29


@pytest.mark.parametrize(
    ("words", "nodes", "free", "counted"),
    # Up to 15% in use counts as idle, and more counts in steps of 10%.
    [
        ("", 1, 0.99, 0.85),
        ("", 1, 0.86, 0.85),
        ("", 1, 0.84, 0.75),
        ("", 1, 0.52, 0.45),
        ("-dp 3", 1, 0.97, 0.85),
        ("-dp 6", 3, 0.97, 0.85),
    ],
)
def test_ranks_take_what_a_node_has_room_for_to_a_hundredth(words, nodes, free, counted):
    found = settled(words, host((30,) * nodes, [30] * nodes, free))
    (front_end, step), ranks = beside(found), found.effective.layout.ranks
    taken = ranks * (found.effective.fraction * 30 * GIB + step) + front_end
    assert 0 <= counted * nodes - taken / (30 * GIB) < 0.01 * ranks
    reason = found.launch.find("gpu-memory-utilization").reason
    assert ("what else is running" in reason) == (free < 0.85)


@pytest.mark.parametrize(("is_nested", "seen_gib"), [(False, 80), (True, 400)])
def test_ranks_together_stay_a_twentieth_under_a_limit(is_nested, seen_gib):
    limit = {"memory_limit_bytes": 80 * GIB, "memory_limit_is_nested": is_nested}
    found = settled("-dp 3", host((10,) * 3, [400] * 3, **limit))
    (front_end, step), share = beside(found), found.effective.fraction
    taken = 3 * (share * seen_gib * GIB + step) + front_end
    assert 0 <= 76 - taken / GIB < 3 * seen_gib * (0.01 if share > 0.2 else 0.001)


def test_under_a_limit_that_vllm_sees_the_checkpoints_page_cache_counts_as_used():
    found = settled("", host(gib=[400], memory_limit_bytes=60 * GIB), llama())
    left = (1 - found.effective.fraction) * 60 * GIB - beside(found)[0]
    assert 0 <= left - 16_060_522_496 < 0.6 * GIB


def test_headroom_gives_way_to_a_model_that_needs_it_and_no_further():
    found = settled("", host(gib=[21], free=0.99), llama(), input_tokens=3000, output_tokens=72)
    assert (found.errors, found.effective.max_model_len) == ([], 3072)
    assert found.effective.fraction > 0.8
    spare = found.estimate.spare_bytes - found.estimate.budget.uncertainty_bytes
    assert spare / (21 * GIB) == approx(0.0015, abs=0.0006)
    assert settled("", host(gib=[21], free=0.86), llama()).errors


@pytest.mark.parametrize(("cache_gib", "is_kept"), [(63, True), (65, False)])
def test_a_fixed_cache_stays_while_it_fits_the_fraction_beside_the_weights(cache_gib, is_kept):
    found = settled("", host(), llama(), {"VLLM_CPU_KVCACHE_SPACE": str(cache_gib)})
    assert ("VLLM_CPU_KVCACHE_SPACE" in found.launch.env) == is_kept


def test_a_recipes_list_of_nodes_is_dropped_and_its_ranks_are_not_crowded_onto_one():
    listed = settle(evaluation("-tp 2", host((10, 10)), SMALL, {NODES: "4,5"}))
    crowded = settle(evaluation("-tp 2", host((10,)), SMALL))
    assert (listed.launch.env, crowded.launch.env) == ({}, {})


def test_beside_a_users_size_that_outnumbers_the_nodes_the_recipes_sizes_go():
    pinned = Setting("data-parallel-size", 3, origin=Origin.USER)
    source = evaluation("-tp 2", host((30, 30)), SMALL).changed([pinned])
    assert fit(source, Freedom()).evaluation.effective.layout == (1, 1, 3)
