import json

import pytest
from support import GIB, SHARED, needs_shared, write

from vllm_tune.errors import TuneError, UsageError
from vllm_tune.hardware.accelerators import identify, parse_gpu_option, whole_device_ids
from vllm_tune.hardware.gpu_speeds import all_reduce, speed_of
from vllm_tune.hardware.host import Host
from vllm_tune.hardware.host_file import read_host_file
from vllm_tune.hardware.processors import parse_cpu_option, processor_of, server_names


@needs_shared
def test_every_published_accelerator_is_known_by_its_name():
    for name in json.loads((SHARED / "speed/hardware.json").read_text())["gpus"]:
        assert parse_gpu_option(name)[0].id == name


@pytest.mark.parametrize("name", whole_device_ids())
def test_every_gpu_has_speeds_and_links(name):
    (gpu,) = parse_gpu_option(name)
    speed = speed_of(gpu)
    assert (speed is None) == (gpu.platform in ("tpu", "npu"))
    assert not speed or all_reduce(speed.link, 16).bytes_per_s > 0


@pytest.mark.parametrize(
    ("reported", "gib", "row"),
    [
        ("NVIDIA H100 80GB HBM3", 79, "h100"),
        ("NVIDIA H100 PCIe", 79, "h100-pcie"),
        ("NVIDIA H100 NVL", 93, "h100-nvl"),
        ("NVIDIA A100-SXM4-40GB", 39, "a100-40"),
        ("NVIDIA A100 80GB PCIe", 79, "a100-80-pcie"),
        ("NVIDIA GH200 480GB", 95, "gh200"),
        ("NVIDIA H20", 95, "h20"),
        ("NVIDIA A10", 22, "a10"),
        ("NVIDIA L40", 44, "l40"),
        ("NVIDIA L40S", 44, "l40s"),
    ],
)
def test_a_card_is_told_from_its_namesakes(reported, gib, row):
    assert identify(reported, gib * GIB) == row


@pytest.mark.parametrize(
    ("text", "card", "gib"),
    [
        ("h100-3g.40gb", "h100", 39.38),
        ("H100:MIG-1g.10gb", "h100", 9.75),
        ("a100-1g.5gb", "a100-40", 4.75),
        ("a100-80-2g.20gb:1", "a100-80", 19.5),
        ("mig-3g.71gb", "h200", 69.75),
    ],
)
def test_a_mig_profile_is_part_of_its_card(text, card, gib):
    (gpu,) = parse_gpu_option(text)
    assert (gpu.id, gpu.is_mig, gpu.memory_bytes) == (card, True, round(gib * GIB))
    assert speed_of(gpu).bytes_per_s < 0.51 * speed_of(*parse_gpu_option(card)).bytes_per_s


@pytest.mark.parametrize("text", ["h100-3g.40gb:2", "l4-1g.10gb", "h100-5g.50gb", "x-1g.5gb"])
def test_an_impossible_mig_request_is_refused(text):
    with pytest.raises(UsageError, match="MIG"):
        parse_gpu_option(text)


@pytest.mark.parametrize("name", server_names())
def test_a_named_server_is_recognised_from_its_own_facts(name):
    assert processor_of(parse_cpu_option(name)).is_recognised


@pytest.mark.parametrize(
    ("text", "sockets", "nodes"),
    [
        ("xeon6", 2, [32] * 6),
        ("Xeon6:32", 1, [32]),
        ("xeon6:48", 1, [24, 24]),
        ("xeon6:128", 2, [32] * 4),
        ("graviton4:8", 1, [8]),
    ],
)
def test_a_slice_takes_the_fewest_nodes(text, sockets, nodes):
    host = parse_cpu_option(text, 96 * GIB)
    assert (host.sockets, [len(node.cpus) for node in host.numa_nodes]) == (sockets, nodes)
    assert sum(node.memory_bytes for node in host.numa_nodes) == 96 * GIB


@pytest.mark.parametrize("text", ["pentium", "xeon6:0", "xeon6:", "xeon6:999", "xeon6:٣"])
def test_a_bad_processor_is_refused(text):
    with pytest.raises(UsageError, match="--cpu"):
        parse_cpu_option(text)


@pytest.mark.parametrize(
    ("name", "sets", "family", "is_recognised"),
    [
        ("Intel(R) Xeon(R) 6975P-C", "avx2 avx512 amx", "granite_rapids", True),
        ("INTEL(R) XEON(R) PLATINUM 8573C", "avx2 avx512 amx", "emerald_rapids", True),
        ("Intel(R) Xeon(R) Platinum 8481C CPU", "avx2 avx512", "ice_lake", False),
        ("AMD EPYC 9V45 96-Core Processor", "avx2 avx512 avx512_bf16", "zen5", True),
        ("AMD EPYC 7B13", "avx2", "zen3", True),
        ("Intel(R) Xeon(R) Processor", "avx2 avx512 amx amx_fp16", "granite_rapids", False),
    ],
)
def test_a_processor_is_known_by_name_or_else_by_instructions(name, sets, family, is_recognised):
    host = Host(1, 1, 1, (0,), (), cpu_model=name, instruction_sets=tuple(sets.split()))
    found = processor_of(host)
    assert (found.family, found.is_recognised) == (family, is_recognised)


BY_HAND = {
    "sockets": 1,
    "physical_cores": 32,
    "logical_cpus": 64,
    "allowed_cpus": "0-63",
    "smt_siblings": [f"{core},{core + 32}" for core in range(32)],
    "cpu_quota": 8,
    "numa_nodes": [{"id": 0, "cpus": "0-31,32-63", "memory_bytes": 1.28e11}],
}


def test_a_hand_written_host_may_use_ranges():
    host = read_host_file(write("host.json", BY_HAND))
    assert host.cores_of(host.numa_nodes[0]) == list(range(32))
    assert host.numa_nodes[0].available_bytes == 128_000_000_000


@pytest.mark.parametrize(
    "fault", [{"allowed_cpus": "31-0"}, {"sockets": -1}, {"sockets": True}, {"cpu_quota": "8"}]
)
def test_a_bad_field_is_named(fault):
    with pytest.raises(TuneError, match=next(iter(fault))):
        read_host_file(write("host.json", BY_HAND | fault))
