"""Stand-ins that the tests share: machines, models, a catalogue and a web server."""

import contextlib
import json
import shlex
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest
import yaml

from vllm_tune.hardware.detect import detect_host
from vllm_tune.hardware.host_file import to_document

ROOT = Path(__file__).resolve().parent.parent
SHARED = ROOT.parent / "shared/data"
GIB = 1 << 30
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="../shared is absent")
XEON6 = "avx2 avx512f avx512_bf16 amx_bf16 amx_fp16"


def shared_cases(name):
    cases = json.loads((SHARED / name).read_text()) if SHARED.is_dir() else []
    return [pytest.param(case, id=case.get("id") or case["name"]) for case in cases]


def write(path, text):
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text if isinstance(text, str) else json.dumps(text), encoding="utf-8")
    return str(path)


def read_config(path="config.yml"):
    return yaml.safe_load(Path(path).read_text())


def sourced(path="env.sh", shell="sh", **env):
    """The environment after a real shell has sourced the file."""
    script = f". ./{shlex.quote(str(path))} && exec env -0"
    output = subprocess.check_output([shell, "-c", script], env={"PATH": "/usr/bin:/bin", **env})
    return dict(entry.decode().split("=", 1) for entry in output.split(b"\0")[:-1])


def snapshot(folder="."):
    return {str(p): p.is_file() and p.read_bytes() for p in Path(folder).rglob("*")}


def sysroot(path, nodes=6, cores=8, gib=128, free=0.97, flags=XEON6, cpuless=(), files=()):
    """A two-socket machine with SMT. Its `cpuless` node ids have memory only."""
    root, total = Path(path), nodes * cores
    system = root / "sys/devices/system"
    write(system / "cpu/online", f"0-{2 * total - 1}")
    for cpu in range(2 * total):
        topology = system / f"cpu/cpu{cpu}/topology"
        write(topology / "thread_siblings_list", f"{cpu % total},{cpu % total + total}")
        write(topology / "physical_package_id", str(2 * (cpu % total) // total))
    with_cpus = [node for node in range(nodes + len(cpuless)) if node not in cpuless]
    for node in range(nodes + len(cpuless)):
        first = with_cpus.index(node) * cores if node in with_cpus else None
        spans = () if first is None else (f"{n}-{n + cores - 1}" for n in (first, first + total))
        write(system / f"node/node{node}/cpulist", ",".join(spans))
        sizes = {"MemTotal": gib << 20, "MemFree": int(free * (gib << 20))}
        lines = (f"Node {node} {name}: {size} kB\n" for name, size in sizes.items())
        write(system / f"node/node{node}/meminfo", "".join(lines))
    write(root / "proc/cpuinfo", f"model name\t: Intel(R) Xeon(R)\nflags\t\t: {flags}\n")
    for name, text in dict(files).items():
        write(root / name, text)
    return str(root)


def pod(memory_gib=None, cpus=None):
    """The cgroup files that a container sees."""
    return {
        "proc/self/cgroup": "0::/",
        "sys/fs/cgroup/memory.max": str(memory_gib * GIB) if memory_gib else "max",
        "sys/fs/cgroup/cpu.max": f"{cpus * 100_000 if cpus else 'max'} 100000",
    }


def host_file(name="host.json", **machine):
    return write(name, to_document(detect_host(sysroot(f"{name}.root", **machine))))


def llama(layers=32, hidden=4096, mlp=14336, heads=32, kv_heads=8, **more):
    """Llama 3.1 8B's shape, unless told otherwise."""
    return {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": 128256,
        "max_position_embeddings": 131072,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
        **more,
    }


LLAMA_70B = llama(80, 8192, 28672, 64)
HYBRID = llama(
    64, 5120, 17408, 24, 4, head_dim=256, linear_num_value_heads=48, linear_num_key_heads=16,
    linear_key_head_dim=128, linear_value_head_dim=128, mamba_ssm_dtype="float32",
)  # fmt: skip
MOE = llama(
    24, 2048, 6144, 32, 4, head_dim=128, architectures=["Qwen3MoeForCausalLM"],
    model_type="qwen3_moe", num_experts=64, num_experts_per_tok=4, moe_intermediate_size=768,
)  # fmt: skip


def model_folder(config, name="model"):
    write(f"{name}/config.json", config)
    return name


def stand_in_vllm():
    script = ROOT / "tests/sweep/stand_in.py"
    Path(write("vllm", f'#!/bin/sh\nexec "{sys.executable}" -S "{script}" "$@"')).chmod(0o755)
    return "./vllm"


def serve(words):
    return ["vllm", "serve", "org/Model", *shlex.split(words)]


def rendering(words="", hardware="h100", **more):
    return {"hardware": hardware, "strategy": "single_node_tp", "argv": serve(words), **more}


SPANNING = "-tp 16 --nnodes 2 --master-addr $HEAD_IP --node-rank"
MULTI_NODE = {
    "hardware": "h100",
    "strategy": "multi_node_tp",
    "deploy_type": "multi_node",
    "node_count": 2,
    "env": {"GLOO_SOCKET_IFNAME": "$IFACE_NAME"},
    "head_argv": serve(f"{SPANNING} 0"),
    "worker_argvs": [serve(f"{SPANNING} 1 --headless")],
}
PREFILL_DECODE = {
    "hardware": "h100",
    "deploy_type": "pd_cluster",
    "prefill": {
        "nodes": 2,
        "argv": serve("--port 8001 -tp 16 --nnodes 2 --node-rank 0 --master-addr $PREFILL_NODE_1"),
        "env": {"VLLM_NIXL_SIDE_CHANNEL_HOST": "$PREFILL_NODE_1"},
    },
    "decode": {
        "nodes": 2,
        "argv": serve(
            "--port 8002 -dp 16 --data-parallel-size-local 8 --data-parallel-hybrid-lb"
            " -dpa $DECODE_NODE_1 -dpp $DECODE_DP_RPC_PORT"
        ),
        "env": {"VLLM_NIXL_SIDE_CHANNEL_HOST": "$DECODE_NODE_1"},
    },
    "router": {
        "command": "vllm-router --prefill http://$PREFILL_NODE_1:8001 \\\n"
        " --decode http://$DECODE_NODE_1:8002 --decode http://$DECODE_NODE_2:8002"
        " --host $ROUTER_HOST --port $ROUTER_PORT"
    },
}


def catalogue_pages():
    alternatives = {"multi_node_tp": "/org/Model/multi.json"}
    by_hardware = {"h100": "/org/Model/h100.json", "xeon6": "/org/Model/xeon6.json"}
    modes = {
        "ngram": {"args": ["-sc", '{"method": "ngram", "num_speculative_tokens": 2}']},
        "mtp": {"args": ["-sc", '{"method": "mtp"}'], "hardware": {"h100": "unsupported"}},
    }
    return {
        "/models.json": [
            {"hf_id": "org/Model", "title": "The Model", "json": "/org/Model.json"},
            {"hf_id": "org/Model-FP8", "json": "/org/Model.json"},
        ],
        "/org/Model.json": {
            "hf_id": "org/Model",
            "model": {"min_vllm_version": "0.28.0"},
            "recommended_command": rendering(by_hardware=by_hardware),
            "features": {"spec_decoding": {"default_mode": "mtp", "modes": modes}},
            "variants": {"fp8": {"model_id": "org/Model-FP8", "precision": "fp8"}},
        },
        "/org/Model/h100.json": rendering("-tp 8 --trust-remote-code", alternatives=alternatives),
        "/org/Model/xeon6.json": rendering("-tp 2", "xeon6"),
        "/org/Model/multi.json": MULTI_NODE,
    }


def catalogue(folder="catalogue"):
    for link, page in catalogue_pages().items():
        write(folder + link, page)
    return folder


@contextlib.contextmanager
def web_server(answer):
    """`answer(request)` gives a status, headers, and a body or an iterator of chunks."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self)
            self.send_response(status)
            for header in headers.items():
                self.send_header(*header)
            self.end_headers()
            with contextlib.suppress(OSError):
                for chunk in [body] if isinstance(body, str) else body:
                    self.wfile.write(chunk.encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
