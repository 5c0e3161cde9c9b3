"""What a rank gets of its hardware, with constants that are set here and not fitted."""

from dataclasses import replace

import pytest
from pytest import approx
from subjects import IDEAL, evaluation

from vllm_tune.engine.speed import cpu_device as cpu
from vllm_tune.engine.speed.constants import Constants, constants_of
from vllm_tune.engine.speed.replica import replica_of
from vllm_tune.errors import CannotEstimateError
from vllm_tune.hardware.accelerators import parse_gpu_option
from vllm_tune.hardware.gpu_speeds import NETWORK, all_reduce, speed_of
from vllm_tune.hardware.processors import parse_cpu_option

BIND, RESERVED = "VLLM_CPU_OMP_THREADS_BIND", "VLLM_CPU_NUM_OF_RESERVED_CPU"
# Two sockets of three nodes of 32 cores, at 3 GHz. A cycle does 1,024 operations in AMX tiles,
# and 64 in float32.
XEON6, AMX, FLOAT32 = parse_cpu_option("xeon6"), 3e9 * 1024, 3e9 * 64
NODE = parse_cpu_option("xeon6:32")
THREADED = replace(NODE, smt_siblings=tuple((core, core + 16) for core in range(16)))
ENDLESS_MEMORY = {"core_gb_s": 10, "chiplet_gb_s": 1e9, "node_gb_s": 1e9}


def device(on, words="", env=None, users=None, **constants):
    found = evaluation(words, on, env=env, concurrency=users)
    values = IDEAL | ENDLESS_MEMORY | constants
    fit = {"cpu": values, "gpu": values}
    return replica_of(found.launch, found.scenario, found.estimate, fit).device


@pytest.mark.parametrize(
    ("host", "words", "env", "cores", "spare"),
    [
        # vLLM keeps back one core of each rank, or else the stated number from each replica.
        (NODE, "", {}, 31, 1),
        (NODE, "", {RESERVED: "5"}, 27, 5),
        (XEON6, "-tp 2", {RESERVED: "6"}, 29, 134),
        (XEON6, "-tp 2 -dp 3", {RESERVED: "6"}, 29, 18),
        (NODE, "-tp 4", {"VLLM_CPU_SIM_MULTI_NUMA": "1"}, 7, 4),
        (XEON6, "-tp 2", {BIND: "0-19|32-43"}, 12, 160),
        (NODE, "", {BIND: "nobind", "OMP_NUM_THREADS": "12"}, 12, 20),
        (replace(NODE, cpu_quota=9.0), "", {BIND: "nobind", "OMP_NUM_THREADS": "6"}, 6, 3),
        (THREADED, "", {}, 15, 17),
    ],
)
def test_a_rank_works_at_the_pace_of_the_fewest_cores(host, words, env, cores, spare):
    found = device(host, words, env, shared_core_speed=0.6, front_end_cores=3)
    assert (found.flops / AMX, found.bytes_per_s / 10e9) == approx((cores, cores))
    assert found.spare_cores == spare


@pytest.mark.parametrize(
    ("host", "words", "env", "cores", "speed"),
    [
        (THREADED, "", {BIND: "0-5,16-21"}, 6, 0.6),
        (THREADED, "-dp 2", {BIND: "0-5|16-21", "CPU_VISIBLE_MEMORY_NODES": "0,0"}, 3, 1),
        (NODE, "-dp 2", {BIND: "0-5|0-5", "CPU_VISIBLE_MEMORY_NODES": "0,0"}, 3, 0.6),
        (replace(NODE, efficiency_cpus=(5,)), "", {BIND: "0-5"}, 6, cpu.EFFICIENCY_CORE_SPEED),
    ],
)
def test_threads_that_share_a_core_or_wait_for_a_slow_one_lose(host, words, env, cores, speed):
    found = device(host, words, env, shared_core_speed=0.6, layer_us=30)
    assert (found.flops / AMX, found.bytes_per_s / 10e9) == approx((cores * speed,) * 2)
    assert found.constants.layer_us == approx(30 / speed)


def test_threads_beyond_a_quota_get_less_than_the_quota_and_say_so():
    host = replace(NODE, cpu_quota=8.0)
    found = [device(host, "", {BIND: f"0-{threads - 1}"}) for threads in (8, 10, 32)]
    cores = [each.flops / AMX for each in found]
    assert approx(8) == cores[0] > cores[1] > cores[2] > 8 * cpu.THROTTLED_SPEED
    assert ["quota" in str(each.unvalidated) for each in found] == [False, True, True]


def test_workers_on_every_core_give_the_front_end_its_share():
    found = device(NODE, "", {RESERVED: "0"}, front_end_cores=3)
    assert (found.flops / AMX, found.bytes_per_s / 10e9, found.spare_cores) == approx((29, 29, 1))


def test_arithmetic_may_grow_more_slowly_than_the_cores():
    assert device(NODE, "", {BIND: "0-24"}, core_scaling=0.5).flops == approx(5 * AMX)


def test_a_nodes_memory_is_shared_among_its_busy_ranks():
    env = {BIND: "0-7|8-15|16-23", "CPU_VISIBLE_MEMORY_NODES": "0,0,0"}
    memory = {"core_gb_s": 1e9, "node_gb_s": 240}
    rates = [device(NODE, "-dp 3", env, users, **memory).bytes_per_s for users in (1, 2, 9)]
    assert rates == approx([240e9, 120e9, 80e9])


def test_each_chiplet_adds_a_link_and_remote_memory_is_slower():
    milan, links = parse_cpu_option("epyc-milan"), {"core_gb_s": 1e9, "chiplet_gb_s": 30}
    rates = [device(milan, "", {BIND: cpus}, **links).bytes_per_s for cpus in ("0-1", "0-23")]
    assert rates == approx([30e9, 90e9])
    remote = device(XEON6, "", {BIND: "32-41", "CPU_VISIBLE_MEMORY_NODES": "0"})
    assert remote.bytes_per_s == approx(100e9 * cpu.REMOTE_READ_SPEED)


@pytest.mark.parametrize(
    ("name", "dtype", "flops", "own_kernel_flops", "read_speed"),
    [
        ("xeon6", "bfloat16", 0.7 * AMX, 0.7 * AMX, 1),
        ("xeon6", "float16", 0.7 * AMX, 0.7 * AMX, 1),
        ("xeon6", "float32", 0.4 * FLOAT32, 0.4 * FLOAT32, 1),
        # The fourth generation's tiles take no float16, and the third has no tiles.
        ("xeon4", "float16", 0.1 * FLOAT32, 0.4 * FLOAT32, 0.3),
        ("xeon3", "bfloat16", 0.1 * FLOAT32, 0.4 * FLOAT32, 0.3),
    ],
)
def test_a_dtype_without_instructions_is_emulated(name, dtype, flops, own_kernel_flops, read_speed):
    shares = {"matmul_share": 0.7, "float32_share": 0.4, "emulated_share": 0.1}
    host, env = parse_cpu_option(f"{name}:32"), {BIND: "0-9"}
    found = device(host, f"--dtype {dtype}", env, emulated_read_speed=0.3, **shares)
    assert (found.flops, found.own_kernel_flops) == approx((10 * flops, 10 * own_kernel_flops))
    assert found.bytes_per_s == approx(100e9 * read_speed)


def test_tiles_multiply_bytes_twice_as_fast():
    found = device(NODE, "--dtype float32", matmul_share=0.7, byte_matmul_speed=0.9)
    assert found.half_flops == approx(31 * 0.7 * AMX)
    assert found.narrow_flops == approx({"int8": 31 * 0.7 * 0.9 * 2 * AMX})
    assert device(parse_cpu_option("epyc-milan")).narrow_flops == {}


def test_a_cpu_group_pays_for_its_size_and_for_leaving_its_socket_or_machine():
    pair, pairs, four = (device(XEON6, words) for words in ("-tp 2", "-tp 2 -dp 2", "-tp 4"))
    assert (pair.link, pairs.link) == (cpu.WITHIN_SOCKET, cpu.ACROSS_SOCKETS)
    assert four.link == pairs.expert_link
    assert 1 < four.link.latency_s / pairs.link.latency_s < 2
    assert four.link.bytes_per_s == approx(pairs.link.bytes_per_s / 3)
    assert device(XEON6, "-tp 4 --nnodes 2").link == all_reduce(NETWORK, 4)


def test_a_gpu_gets_its_shares_of_the_data_sheet():
    sheet = speed_of(parse_gpu_option("b200")[0])
    shares = {"bandwidth_share": 0.8, "matmul_share": 0.7}
    speeds = {"byte_matmul_speed": 0.9, "nibble_matmul_speed": 0.6}
    found, half = device("b200:8", "-tp 2 -dp 4", **shares, **speeds), 0.7 * sheet.flops["half"]
    assert found.bytes_per_s == approx(0.8 * 7.7e12)
    assert (found.flops, found.own_kernel_flops, found.half_flops) == approx((half,) * 3)
    assert found.narrow_flops == approx({"fp8": 1.8 * half, "int8": 1.8 * half, "fp4": 2.4 * half})
    assert (found.link, found.expert_link) == (all_reduce(sheet.link, 2), all_reduce(sheet.link, 8))
    wide = device("b200", "--dtype float32", **shares)
    assert (wide.half_flops, 4 < half / wide.flops < 32) == (approx(half), True)


@pytest.mark.parametrize(("quota", "spare"), [(None, 24), (11.0, 3), (4.0, 1)])
def test_api_servers_get_the_cores_that_a_gpus_ranks_leave(quota, spare):
    host = replace(NODE, accelerators=parse_gpu_option("h100:4"), cpu_quota=quota)
    assert device(host, "-tp 4").spare_cores == spare


@pytest.mark.parametrize(
    ("on", "words", "assumed"),
    [
        ("h100:8", "-tp 8", []),
        ("h100:16", "-tp 16", ["400 Gb/s"]),
        ("a100-80-pcie:2", "-tp 2", ["bridge"]),
        ("a100-80-pcie:2", "-dp 2", []),
    ],
)
def test_an_assumed_link_is_named(on, words, assumed):
    notes = str(device(on, words).unvalidated)
    assert [word for word in ("400 Gb/s", "bridge") if word in notes] == assumed


def test_groups_multiply_and_older_releases_pay_more():
    older = {"older_layer_us": 7, "older_sort_ns": 11, "older_launch_slowdown": 4}
    older |= {"older_emulated_speed": 0.25, "emulated_share": 3}
    times = {"layer_us": 5, "sequence_us": 3, "launch_us": 6, "piecewise_launch_us": 9}
    fit = {"gpu": older | times, "hopper": {"layer_us": 3}, "ampere": {"layer_us": 99}}
    new, old = (constants_of(("gpu", "hopper"), (0, minor, 0), fit) for minor in (11, 10))
    assert [getattr(new, name) for name in (*times, "emulated_share")] == [15, 3, 6, 9, 3]
    assert [getattr(old, name) for name in (*times, "emulated_share")] == [22, 3, 24, 36, 0.75]
    assert (new.older_sort_ns, old.older_sort_ns) == (0, 11)


def test_a_constant_that_was_not_fitted_is_neutral_or_next_to_no_time():
    for name, value in Constants._field_defaults.items():
        is_added = name.endswith(("_us", "_ms", "_ns", "_cores"))
        assert value in ((0, 1) if is_added else (1,)), name


@pytest.mark.parametrize(("words", "env"), [("-tp 2", {}), ("-tp 2", {BIND: "0-7"})])
def test_ranks_without_cores_have_no_speed(words, env):
    with pytest.raises(CannotEstimateError, match="cores"):
        device(NODE, words, env)
