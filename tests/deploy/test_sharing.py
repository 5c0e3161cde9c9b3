import pytest
from support import LLAMA_70B, host_file, model_folder, pod, read_config, sourced, write

from vllm_tune.units import parse_ids

SMALL, LARGE = "source: smollm2-cpu", "source: llama-3.1-8b-xeon6"
BARE = "source: Qwen/Qwen3-8B, no-recipe: true, machine: box"
GPU = "source: qwen3-8b-h100, machine: box"


@pytest.fixture
def convert(cli):
    def run(defaults, *entries, options=""):
        lines = "".join(f"- {{name: s{n}, {entry}}}\n" for n, entry in enumerate(entries))
        manifest = write("m.yml", f"defaults: {{{defaults}}}\ndeployments:\n{lines}")
        return cli(f"convert {options} --manifest", manifest)

    return run


def ports(count):
    return [read_config(f"s{n}/config.yml").get("port", 8000) for n in range(count)]


@pytest.mark.parametrize(
    ("machine", "entries"),
    [
        ({}, [LARGE, LARGE]),
        ({}, [LARGE, SMALL, SMALL]),
        ({"nodes": 1, "cores": 16}, [LARGE, SMALL]),
        ({"nodes": 2, "gib": 64}, [SMALL, LARGE, SMALL, SMALL]),
        ({"files": pod(96)}, [LARGE, SMALL]),
    ],
)
def test_servers_on_one_host_share_no_core_memory_or_port(convert, machine, entries):
    assert convert(f"host-file: {host_file(**machine)}", *entries).status == 0
    limit_gib = 96 if "files" in machine else None
    node_gib, cores, reserved = machine.get("gib", 128), [], []
    for n in range(len(entries)):
        env, config = sourced(f"s{n}/env.sh"), read_config(f"s{n}/config.yml")
        cores += parse_ids(env["VLLM_CPU_OMP_THREADS_BIND"].replace("|", ","))
        # vLLM gives each rank its fraction of the node, or of a limit that is smaller.
        size = config["gpu-memory-utilization"] * (limit_gib or node_gib)
        reserved += [(node, size) for node in env["CPU_VISIBLE_MEMORY_NODES"].split(",")]
    assert len(set(cores)) == len(cores)
    assert all(sum(s for n, s in reserved if n == node) < 0.85 * node_gib for node, _ in reserved)
    assert sum(size for _, size in reserved) < (limit_gib or 1e9)
    assert ports(len(entries)) == list(range(8000, 8000 + len(entries)))


def test_gpus_go_by_need_and_around_the_users_choices(convert):
    large = f"{GPU}, model-config: {model_folder(LLAMA_70B)}, max-model-len: 8192"
    placed = f"{GPU}, env: {{CUDA_VISIBLE_DEVICES: '0'}}, set: {{port: 8000}}"
    assert convert("gpu: 'h100:4'", GPU, large, placed).status == 0
    assert [sourced(f"s{n}/env.sh")["CUDA_VISIBLE_DEVICES"] for n in range(3)] == ["3", "1,2", "0"]
    assert ports(3) == [8001, 8002, 8000]


@pytest.mark.parametrize(
    ("defaults", "entry", "cause"),
    [
        ("gpu: h100", GPU, "1 free GPU"),
        ("gpu: 'h100:2', set: {port: 9000}", GPU, "both set port 9000"),
        ("gpu: 'h100:2', env: {CUDA_VISIBLE_DEVICES: '1'}", GPU, "of GPU 1"),
        ("gpu: 'mi300x:2', env: {HIP_VISIBLE_DEVICES: '1'}", BARE, "of GPU 1"),
        ("vllm-version: 0.36.0", GPU, "without a target"),
        ("host-file: host.json", LARGE, "does not run on its share"),
        ("host-file: host.json, env: {VLLM_CPU_OMP_THREADS_BIND: 0-3}", SMALL, "both bound to CPU"),
    ],
)
def test_what_cannot_be_divided_is_refused(convert, defaults, entry, cause):
    host_file(nodes=1, gib=32)
    result = convert(defaults, entry, entry)
    assert (result.status, cause in " ".join(result.err.split())) == (3, True), result.err


def test_one_machine_has_one_description(convert):
    result = convert(f"{LARGE}, machine: box", "cpu: xeon6", f"host-file: {host_file()}")
    assert (result.status, "differently" in result.err) == (3, True)


@pytest.mark.parametrize("apart", [("machine: a", "machine: b"), ("emit: [kubernetes]",) * 2])
def test_a_host_file_can_stand_for_several_machines(convert, apart):
    assert convert(f"host-file: {host_file()}, {LARGE}", *apart).status == 0
    assert ports(2) == [8000, 8000]


def test_an_upgrade_can_be_previewed_but_not_written(convert):
    arguments = ("vllm-version: 0.32.0", "source: qwen3-8b-h100, emit: [compose]")
    convert(*arguments)
    preview = convert(*arguments, options="--vllm-version 0.36.0 --check")
    assert (preview.status, "+    image: vllm/vllm-openai:v0.36.0" in preview.out) == (1, True)
    assert convert(*arguments, options="--vllm-version 0.36.0").status == 2
