"""Measured load points, as the launch, scenario and workload that a user would describe."""

import functools
import json
import shlex
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from shapes import SHAPES

from vllm_tune.engine.estimate import Estimate, estimate
from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.accelerators import parse_gpu_option
from vllm_tune.hardware.detect import INSTRUCTION_SETS
from vllm_tune.hardware.host import Host, NumaNode
from vllm_tune.models.locate import from_folder
from vllm_tune.models.reader import ModelFiles, read_shape
from vllm_tune.settings.argv import parse_argv
from vllm_tune.settings.flags import load_table
from vllm_tune.settings.launch import Launch, variable
from vllm_tune.units import GIB
from vllm_tune.workload import Workload

RESULTS = Path(__file__).with_name("results")
# Few sources state a CPU host's memory, and none of their runs was short of it.
NODE_BYTES = 256 * GIB
# Those of cpu_dtype.py: tokens in and out, users and requests.
DTYPE_LOADS = {"decode, 1 at a time": (4, 32, 1, 2), "64 in, 16 out, 4 at a time": (64, 16, 4, 4)}
XEON6_FLAGS = ("avx2", "avx512f", "avx512_bf16", "amx_bf16")
# What their generation_config.json says, which the data leaves out and no client overrides.
USES_TOP_P = {
    "Qwen/Qwen2.5-0.5B-Instruct": True,
    "Qwen/Qwen3-4B": True,
    "meta-llama/Llama-3.1-8B-Instruct": True,
    "google/gemma-2-2b-it": False,
    "microsoft/phi-4": False,
}
# What each figure is called in the sources, and how to read it from a Performance.
FIGURES = {
    "tokens": lambda p: p.output_tokens_per_s,
    "tpot": lambda p: p.tpot_ms.p50,
    "tpot_mean": lambda p: p.tpot_ms.mean,
    "ttft": lambda p: p.ttft_ms.p50,
    "ttft_mean": lambda p: p.ttft_ms.mean,
    "ttft_p99": lambda p: p.ttft_ms.p99,
    "gap_p50": lambda p: p.itl_ms.p50,
    "gap_p99": lambda p: p.itl_ms.p99,
}


class Point(NamedTuple):
    id: str
    # The row of the report: hopper, two cores, or a public gpu or cpu run.
    kind: str
    source: str
    model: str
    device: str
    # The one machine type, where a source tells them apart.
    machine: str
    launch: Launch
    scenario: Scenario
    estimate: Estimate
    measured: dict[str, float]


@functools.cache
def shape(folder):
    return read_shape(from_folder(folder))


def point(names, args, env, version, hardware, model, workload, measured, draft=None):
    table = load_table(version.split()[0])
    launch = parse_argv(args, table).apply(variable(*item) for item in env.items())
    host, gpus = (hardware, ()) if isinstance(hardware, Host) else (None, hardware)
    scenario = Scenario(
        release=table,
        platform=gpus[0].platform if gpus else "cpu",
        host=host,
        gpus=gpus,
        model=model,
        draft=draft,
        workload=workload,
        has_target=True,
    )
    return Point(*names, launch, scenario, estimate(launch, scenario), measured)


def cpu_host(name, facts):
    cores, nodes, threads = facts["cores"], facts["numa_nodes"], facts.get("threads_per_core", 1)
    flags, each = facts.get("flags", XEON6_FLAGS), cores // nodes

    def cpus(first, count):
        return tuple(
            n * cores + core for n in range(threads) for core in range(first, first + count)
        )

    return Host(
        sockets=facts["sockets"],
        physical_cores=cores,
        logical_cpus=cores * threads,
        allowed_cpus=cpus(0, cores),
        numa_nodes=tuple(
            NumaNode(node, cpus(node * each, each), NODE_BYTES, NODE_BYTES) for node in range(nodes)
        ),
        cpu_model=name,
        architecture="x86_64" if "avx2" in flags else "aarch64",
        instruction_sets=tuple(ours for flag, ours in INSTRUCTION_SETS.items() if flag in flags),
        smt_siblings=tuple(cpus(core, 1) for core in range(cores) if threads > 1),
    )


def public_point(row, folder):
    is_finite = not row["client"].startswith("guidellm")
    workload = Workload(
        input_tokens=row["input_len"],
        output_tokens=row["output_len"],
        concurrency=row.get("concurrency"),
        target_qps=row.get("request_rate"),
        length_spread=row.get("length_spread"),
        requests=row.get("requests") if is_finite else None,
    )
    keys = {
        "output_tok_s": ("tokens", "output_tok_s"),
        "ttft": ("ttft", "ttft_median_ms"),
        "ttft_mean": ("ttft_mean", "ttft_mean_ms"),
        "itl_p99": ("gap_p99", "itl_p99_ms"),
        "tpot": ("tpot", "tpot_median_ms")
        if "tpot_median_ms" in row
        else ("tpot_mean", "tpot_mean_ms"),
    }
    measured = {keys[name][0]: row[keys[name][1]] for name in row["trust"]}
    if "gap_p99" in measured:
        measured["gap_p50"] = row["itl_median_ms"]
    if row["kind"] == "cpu":
        hardware = cpu_host(row["hardware_name"], row["host"])
    else:
        hardware = parse_gpu_option(f"{row['hardware']}:{row['count']}")
    args = row["server_args"].replace("--cuda-graph-sizes", "--max-cudagraph-capture-size")
    model = replace(shape(folder / row["model_config"]), uses_top_p=USES_TOP_P.get(row["model"]))
    machine = row.get("host", {}).get("instance", row["hardware"]).partition("@")[0]
    return point(
        (row["id"], row["kind"], row["set"], family(model), row["hardware"], machine),
        shlex.split(args),
        row.get("env") or {},
        row["vllm_version"],
        hardware,
        model,
        workload,
        measured,
    )


def family(model):
    """Checkpoints of one shape are one model, whatever their names and precisions."""
    return f"{model.model_type}-{len(model.layers)}x{model.hidden_size}"


def is_sound(row):
    """Not stalled by a compiler, and not an artefact of dummy weights or a stand-in tokenizer."""
    if {"compile_stall", "short_tokenizer"} & set(row["flags"]):
        return False
    is_collapsed = row.get("moe_routing") == "same_last_token" or (
        row.get("moe_routing") == "dummy" and "Qwen" not in row["model"]
    )
    return not is_collapsed or row["concurrency"] == 1


def hopper_point(row, model, source, draft=None):
    workload = Workload(
        input_tokens=row["input_len"],
        output_tokens=row["output_len"],
        concurrency=row["concurrency"],
        target_qps=row["request_rate"],
        requests=None if row["arrival"] == "staggered" else row["requests"],
        acceptance_rate=row.get("acceptance_rate"),
    )
    keys = {"tokens": "output_tok_s", "tpot": "tpot_p50_ms", "ttft": "ttft_p50_ms"}
    keys |= {"ttft_p99": "ttft_p99_ms", "gap_p50": "itl_p50_ms", "gap_p99": "itl_p99_ms"}
    device = row["id"].split("-")[0]
    return point(
        (row["id"], "hopper", source, family(model), device, device),
        row["args"],
        {},
        row["vllm_version"],
        parse_gpu_option(device),
        model,
        workload,
        {name: row[key] for name, key in keys.items()},
        draft=draft,
    )


def own_h100_points():
    own = json.loads((RESULTS / "h100_serving.json").read_text())
    shapes = {name: read_shape(ModelFiles(config)) for name, config in own["models"].items()}
    for row in own["points"]:
        yield hopper_point(row, shapes[row["model"]], "own", shapes.get(row.get("draft")))


def local_point(name, args, env, config, load, measured):
    """A run of vLLM 0.32.0 on two Zen 3 cores."""
    host = cpu_host(
        "AMD EPYC Milan", {"sockets": 1, "numa_nodes": 1, "cores": 2, "flags": ["avx2"]}
    )
    model = read_shape(ModelFiles(config))
    workload = Workload(*load[:3], requests=load[3])
    names = (name, "two cores", "own", family(model), "zen3", "two cores")
    return point(names, args, env, "0.32.0", host, model, workload, measured)


def local_points(data):
    smollm = data / "speed/public/models/HuggingFaceTB--SmolLM2-135M-Instruct/config.json"
    keys = {"tokens": "output_tok_s", "tpot": "median_tpot_ms", "ttft": "median_ttft_ms"}
    for run in json.loads((data / "cpu/runs.json").read_text())["runs"]:
        measured = {name: run[key] for name, key in keys.items()}
        config = json.loads(smollm.read_text())
        yield local_point(run["id"], run["args"], run["env"], config, (256, 64, 8, 24), measured)
    for run in json.loads((RESULTS / "cpu_dtype.json").read_text()):
        args = ["--enforce-eager", "--max-model-len", "512", "--dtype", run["dtype"]]
        for name in sorted(DTYPE_LOADS.keys() & run.keys()):
            yield local_point(
                f"{run['shape']}, {run['dtype']}, {name}",
                args,
                {"VLLM_CPU_NUM_OF_RESERVED_CPU": "0"},
                SHAPES[run["shape"]],
                DTYPE_LOADS[name],
                {"tokens": run[name]},
            )


def load_points(data):
    """`data` holds cpu/, speed/hopper/ and speed/public/."""
    yield from local_points(Path(data))
    data = Path(data) / "speed"
    for row in filter(is_sound, json.loads((data / "hopper/serving.json").read_text())):
        yield hopper_point(row, shape(data / "hopper" / row["model_config"]), "hopper")
    yield from own_h100_points()
    for file in sorted(data.glob("public/*.json")):
        yield from (public_point(row, file.parent) for row in json.loads(file.read_text()))
