import sys
from types import SimpleNamespace

import pytest
from support import GIB, SHARED, host_file, needs_shared, pod, shared_cases, sysroot, write

from vllm_tune.hardware import detect, gpus
from vllm_tune.hardware.accelerators import hardware_ids
from vllm_tune.hardware.detect import detect_host
from vllm_tune.hardware.host_file import read_host_file
from vllm_tune.units import format_ids


@pytest.mark.parametrize("case", shared_cases("hosts.json"))
def test_captures_match_hwloc(cli, captures, case):
    found, expected = (
        cli("detect --format json --sysroot", captures / case["name"]).json,
        case["expected"],
    )
    for key in ("sockets", "physical_cores", "logical_cpus"):
        assert found[key] == expected[key]
    allowed = (expected["cpuset"] or {}).get("allowed_cpus", expected["online_cpus"])
    assert format_ids(found["allowed_cpus"]) == allowed
    assert [(n["id"], format_ids(n["cpus"]), n["memory_bytes"]) for n in found["numa_nodes"]] == [
        (n["id"], n["cpus"], n["mem_total_kb"] * 1024) for n in expected["numa_nodes"]
    ]


@needs_shared
@pytest.mark.parametrize(
    ("name", "count"), [("core-i7-1370p-hybrid", 8), ("nvidia-gb10", 10), ("xeon-4s", 0)]
)
def test_efficiency_cores(captures, name, count):
    assert len(detect_host(str(captures / name)).efficiency_cpus) == count


@needs_shared
@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("linux-rhel7-broadwell", {"avx2"}),
        ("linux-rocky8.5-zen4", {"avx2", "avx512", "avx512_bf16"}),
        ("linux-unknown-sapphirerapids", {"avx2", "avx512", "avx512_bf16", "amx"}),
        ("linux-amazon-neoverse_v1", {"arm_bf16"}),
        ("linux-amazon-neoverse_n1", set()),
    ],
)
def test_instruction_sets(name, expected):
    root = sysroot("root", nodes=1, files={"proc/cpuinfo": (SHARED / "cpuinfo" / name).read_text()})
    assert set(detect_host(root).instruction_sets) == expected


def test_a_xeon_6_bare_and_in_a_pod():
    bare, limited = detect_host(sysroot("bare")), detect_host(sysroot("pod", files=pod(64, 12)))
    assert (bare.sockets, bare.physical_cores, len(bare.usable_nodes)) == (2, 48, 6)
    assert (bare.memory_limit_bytes, bare.cpu_quota) == (None, None)
    assert (limited.memory_limit_bytes, limited.cpu_quota) == (64 * GIB, 12)
    assert not limited.memory_limit_is_nested
    assert hardware_ids(bare, ())[0] == "xeon6"


@pytest.mark.parametrize(
    "files",
    [
        {
            "proc/self/cgroup": "0::/a/b",
            "sys/fs/cgroup/a/memory.max": str(8 * GIB),
            "sys/fs/cgroup/a/b/memory.max": str(16 * GIB),
            "sys/fs/cgroup/a/b/cpu.max": "250000 100000",
            "sys/fs/cgroup/other/memory.max": "1",
        },
        {
            "proc/self/cgroup": "4:memory:/a/b\n3:cpu,cpuacct:/a",
            "proc/mounts": "c /sys/fs/cgroup/cpu,cpuacct cgroup rw,cpu,cpuacct 0 0",
            "sys/fs/cgroup/memory/memory.limit_in_bytes": "9223372036854771712",
            "sys/fs/cgroup/memory/a/memory.limit_in_bytes": str(8 * GIB),
            "sys/fs/cgroup/cpu,cpuacct/cpu.cfs_quota_us": "-1",
            "sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_quota_us": "250000",
            "sys/fs/cgroup/cpu,cpuacct/a/cpu.cfs_period_us": "100000",
        },
    ],
    ids=["v2", "v1"],
)
def test_the_tightest_limit_on_our_own_path_counts(files):
    host = detect_host(sysroot("root", nodes=1, files=files))
    assert (host.memory_limit_bytes, host.cpu_quota, host.memory_limit_is_nested) == (
        8 * GIB,
        2.5,
        True,
    )


def test_without_sysfs_psutil_answers(monkeypatch):
    monkeypatch.setattr(detect, "_online_cpus", lambda root: ())
    assert detect_host().usable_nodes[0].memory_bytes > 0


def test_a_saved_host_reads_back_whole(cli):
    root = sysroot("root", files=pod(64, 12))
    cli("detect -o host.json --sysroot", root)
    assert read_host_file("host.json") == detect_host(root)
    assert cli("detect -o", write("notes.txt", "mine")).status == 1


@pytest.mark.parametrize("text", ["{}", '{"format_version": 2}', '{"sockets": "two"}'])
def test_a_bad_host_file_is_named(cli, text):
    result = cli("convert smollm2-cpu --host-file", write(host_file(nodes=1), text))
    assert (result.status, "host.json" in result.err) == (1, True)


def test_amd_and_intel_gpus_come_from_sysfs():
    cards = [
        {"vendor": "0x1002", "device": "0x74a1", "mem_info_vram_total": str(192 * GIB)},
        {"vendor": "0x1002", "device": "0x164e", "mem_info_vram_total": str(GIB // 2)},
        {"vendor": "0x8086", "device": "0xe211"},
    ]
    files = {
        f"sys/class/drm/card{n}/device/{k}": v
        for n, card in enumerate(cards)
        for k, v in card.items()
    }
    found = detect_host(sysroot("root", nodes=1, files=files)).accelerators
    assert [gpu.id for gpu in found] == ["mi300x", "arc_pro_b60"]


@pytest.mark.parametrize(
    ("visible", "used_gib"),
    [("1,0", [1, 0]), ("GPU-1", [1]), ("0,7,1", [0]), ("", []), ("MIG-3", [3])],
)
def test_nvidia_devices_follow_cuda_visible_devices(monkeypatch, visible, used_gib):
    nvml = SimpleNamespace(
        NVMLError=OSError,
        NVMLError_NotSupported=OSError,
        NVML_DEVICE_MIG_ENABLE=1,
        nvmlMemory_v2=None,
        nvmlInit=lambda: None,
        nvmlShutdown=lambda: None,
        nvmlDeviceGetCount=lambda: 3,
        nvmlDeviceGetHandleByIndex=int,
        nvmlDeviceGetName=lambda _: "NVIDIA H100 80GB HBM3",
        nvmlDeviceGetUUID=lambda device: f"{'MIG' if device > 2 else 'GPU'}-{device}abc",
        nvmlDeviceGetCudaComputeCapability=lambda _: (9, 0),
        nvmlDeviceGetMigMode=lambda card: [card == 2, 0],
        nvmlDeviceGetMaxMigDeviceCount=lambda _: 2,
        nvmlDeviceGetMigDeviceHandleByIndex=lambda _, index: 3 + index,
        # The figures of a real H100.
        nvmlDeviceGetMemoryInfo=lambda device, _: SimpleNamespace(
            total=85520809984, reserved=503316480, used=device * GIB
        ),
    )
    monkeypatch.setitem(sys.modules, "pynvml", nvml)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    found = [(gpu.id, gpu.memory_bytes, gpu.used_bytes) for gpu in gpus.nvidia_gpus()]
    assert found == [("h100", 85017493504, used * GIB) for used in used_gib]
