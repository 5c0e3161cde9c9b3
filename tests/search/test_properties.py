"""No plan that is written may overcommit anything. The sums here are not the engine's."""

from hypothesis import event, given, settings
from hypothesis import strategies as st
from support import GIB, HYBRID, LLAMA_70B, MOE, llama, rendering

from vllm_tune.catalogue.recipe import Document
from vllm_tune.catalogue.rendering import read_rendering
from vllm_tune.commands.inputs import Target
from vllm_tune.commands.options import DeploymentOptions
from vllm_tune.commands.planning import build_plan
from vllm_tune.errors import CannotRunError
from vllm_tune.hardware.accelerators import parse_gpu_option
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.settings.flags import load_table
from vllm_tune.settings.ranks import BIND, Layout
from vllm_tune.units import parse_ids
from vllm_tune.workload import Workload

LLAMA_8B = llama()
MODELS = st.sampled_from(
    [llama(30, 576, 1536, 9, 3), llama(16, 2048, 8192), LLAMA_8B, LLAMA_70B, HYBRID, MOE]
)
WORKLOADS = st.builds(
    Workload,
    st.none() | st.integers(1, 40_000),
    st.none() | st.integers(1, 4000),
    st.none() | st.integers(1, 3000),
    st.none() | st.just(200_000.0),
    st.none() | st.just(5000.0),
    st.none() | st.floats(0.001, 1),
    itl_sla_ms=st.none(),
    length_spread=st.none() | st.floats(0, 1),
    shared_prefix_tokens=st.none() | st.integers(0, 500),
    requests=st.none() | st.integers(1, 5000),
    acceptance_rate=st.none(),
)
WORDS = st.sampled_from(
    ["", "-tp 8", "-tp 2 -dp 2", "--gpu-memory-utilization 0.98", "--max-num-batched-tokens 512"]
)
RELEASES = st.sampled_from(["0.26.0", "0.32.0", "0.36.0"])


@st.composite
def hosts(draw):
    nodes, cores = [], draw(st.integers(1, 24))
    for index in range(draw(st.integers(1, 8))):
        has_cpus = index == 0 or draw(st.integers(0, 4))
        size = draw(st.sampled_from([8, 32, 128, 128, 512] + [0] * bool(index))) * GIB
        cpus = tuple(range(index * cores, (index + 1) * cores)) if has_cpus else ()
        nodes.append(NumaNode(index, cpus, size, int(size * draw(st.sampled_from([1, 0.9, 0.4])))))
    online = [cpu for node in nodes for cpu in node.cpus]
    return Host(
        2,
        len(online),
        len(online),
        tuple(online[draw(st.integers(0, len(online) - 1)) if draw(st.booleans()) else 0 :]),
        tuple(nodes),
        memory_limit_bytes=draw(st.none() | st.integers(4, 600).map(lambda size: size * GIB)),
        memory_limit_is_nested=draw(st.booleans()),
        cpu_quota=draw(st.none() | st.none() | st.floats(0.5, 64)),
        instruction_sets=draw(st.sampled_from([("avx2",), ("avx2", "amx")])),
    )


def planned(target, shape, words):
    recipe = read_rendering(Document(rendering(words, ""), "r"), "r")
    try:
        plan = build_plan(recipe._replace(model_config=shape), target, DeploymentOptions())
    except CannotRunError as error:
        event(error.code)
        return None
    found = plan.processes[0].evaluation.estimate
    assert found.effective.max_model_len >= target.workload.request_tokens
    assert shape["num_attention_heads"] % found.effective.layout.tp == 0
    return plan.processes[0]


@settings(max_examples=60)
@given(hosts(), MODELS, WORKLOADS, WORDS, RELEASES)
def test_cpu_plans(host, shape, workload, words, release):
    if not (process := planned(Target(load_table(release), host, workload=workload), shape, words)):
        return
    config, ranks = process.launch, Layout.of(process.launch).ranks
    binding = config.env.get(BIND, "auto")
    if binding == "auto":
        nodes = [node for node in host.numa_nodes if node.memory_bytes][:ranks]
        assert len(nodes) == ranks
        assert all(set(node.cpus) & set(host.allowed_cpus) for node in nodes)
    else:
        groups = (
            [host.allowed_cpus] * ranks
            if binding == "nobind"
            else [parse_ids(g) for g in binding.split("|")]
        )
        assert len(groups) == ranks
        assert all(set(group) <= set(host.allowed_cpus) for group in groups)
        # A CPU whose node has no memory allocates on the first node that has.
        with_memory = [node for node in host.numa_nodes if node.memory_bytes]
        nodes = [next((n for n in with_memory if g[0] in n.cpus), with_memory[0]) for g in groups]
    seen_limit = (not host.memory_limit_is_nested and host.memory_limit_bytes) or 1 << 60
    shares = [
        config.flags["gpu-memory-utilization"] * min(n.memory_bytes, seen_limit) for n in nodes
    ]
    assert sum(shares) < (host.memory_limit_bytes or 1 << 60) - GIB
    assert all(
        0 < nodes.count(n) * share < n.available_bytes
        for n, share in zip(nodes, shares, strict=True)
    )
    if host.cpu_quota and host.cpu_quota < len(host.allowed_cpus):
        assert int(config.env["OMP_NUM_THREADS"]) * ranks <= max(host.cpu_quota, 1)


@settings(max_examples=50)
@given(
    st.sampled_from(["t4", "l4", "a100-40", "h100", "mi300x", "gb10"]),
    st.integers(1, 8),
    MODELS,
    WORKLOADS,
    WORDS,
    RELEASES,
)
def test_gpu_plans(name, count, shape, workload, words, release):
    gpus = parse_gpu_option(f"{name}:{count}")
    if process := planned(Target(load_table(release), None, gpus, workload=workload), shape, words):
        layout = Layout.of(process.launch)
        assert layout.ranks <= count
        # The published sizes of these checkpoints, in bfloat16.
        weights = {id(LLAMA_70B): 141e9, id(LLAMA_8B): 16e9}.get(id(shape), 0)
        assert weights < layout.replica_ranks * gpus[0].memory_bytes
