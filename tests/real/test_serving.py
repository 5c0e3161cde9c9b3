"""Files that we wrote, served by the real CPU build on loopback."""

import contextlib
import os
import re
import subprocess
import sys
import time
from pathlib import Path

import pytest
import requests
from support import GIB, MOE, ROOT, catalogue, model_folder, read_config, write

from vllm_tune.measure.sweep.process import guarded
from vllm_tune.measure.sweep.server import Server, free_port

pytestmark = pytest.mark.vllm
START = ". ./env.sh && exec vllm serve --config config.yml"
QUICK = "--vllm-version 0.32.0 --set host=127.0.0.1 --set enforce-eager=true"
SMALL = f"{QUICK} --set gpu-memory-utilization=0.1"


@pytest.fixture(autouse=True)
def cpu_build(monkeypatch):
    monkeypatch.setenv("PATH", str(ROOT / ".vllm/cpu/bin"), prepend=os.pathsep)


@contextlib.contextmanager
def running(port, *commands):
    """Start each command, and yield the first one's log once a completion has come back."""
    logs = [Path(f"{index}.log") for index in range(len(commands))]
    server = Server(f"http://127.0.0.1:{port}", logs[0])
    with contextlib.ExitStack() as stack:
        processes = [
            stack.enter_context(guarded(c, log)) for c, log in zip(commands, logs, strict=True)
        ]
        deadline = time.monotonic() + 480
        while server.get("/health") is None:
            is_alive = all(process.poll() is None for process in processes)
            assert is_alive and time.monotonic() < deadline, [
                log.read_text()[-3000:] for log in logs
            ]
            time.sleep(0.5)
        for _ in range(2):
            answer = requests.post(
                f"{server.url}/v1/completions",
                json={"prompt": "One, two,", "max_tokens": 4, "temperature": 0},
                timeout=120,
            )
            assert answer.json()["choices"][0]["text"]
        yield logs[0].read_text()


def test_the_main_job(cli):
    port = free_port()
    command = (
        "convert HuggingFaceTB/SmolLM2-135M-Instruct --detect-hardware --vllm-version 0.32.0 "
        f"--api-base {catalogue()} --set host=127.0.0.1 --set port={port}"
    )
    predicted = cli(f"{command} --format json").json["processes"][0]["predicted"]["kv_cache_tokens"]
    with running(port, ["sh", "-c", START]):
        logged = cli("doctor --log 0.log --format json").json["log"]["kv_cache_tokens"]
    assert predicted == pytest.approx(logged, rel=0.03)


def test_two_nodes_serve_from_their_scripts(cli, monkeypatch):
    port = free_port()
    shared = f"vllm serve distilbert/distilgpt2 -dp 2 -dpl 1 -dpa $HEAD_IP -dpp {free_port()}"
    recipe = {
        "deploy_type": "multi_node",
        "env": {"GLOO_SOCKET_IFNAME": "$IFACE_NAME"},
        "head_argv": f"{shared} --port {port}".split(),
        "worker_argvs": [f"{shared} --headless --data-parallel-start-rank 1".split()],
    }
    assert cli(f"convert {SMALL}", write("r.json", recipe)).status == 0
    monkeypatch.setenv("HEAD_IP", "127.0.0.1"), monkeypatch.setenv("IFACE_NAME", "lo")
    with running(port, ["head/serve.sh"], ["worker-1/serve.sh"]):
        assert "KV cache size" in Path("1.log").read_text()


def test_two_replicas_with_our_binding_stay_under_a_memory_limit(cli):
    """The limit is a stand-in: files on a tmpfs, in a mount namespace of our own."""
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("this user may not make a mount namespace")
    port, limit = free_port(), 9 * GIB
    script = (
        f"mount -t tmpfs none /sys/fs/cgroup && echo {limit} >/sys/fs/cgroup/memory.max"
        " && echo 0 >/sys/fs/cgroup/memory.current && exec"
        f" {sys.executable} -m vllm_tune serve distilgpt2-cpu --detect-hardware --set dp=2 "
        f"--set port={port} {QUICK}"
    )
    with running(port, ["unshare", "-m", "--propagation", "private", "sh", "-c", script]) as log:
        reserved = [float(size) for size in re.findall(r"with ([\d.]+) GiB requested memory", log)]
    assert len(reserved) == 2
    assert sum(reserved) * GIB < limit
    assert len(set(re.findall(r"core ids=(.*)", log))) == 2


@pytest.mark.parametrize(
    ("flags", "code"),
    [("-dp 2", "cpu-expert-layout"), ("-pp 2", "cpu-eager-pipeline")],
)
def test_a_layout_that_we_report_starts_and_then_dies(cli, flags, code):
    port = free_port()
    shape = MOE | {"num_hidden_layers": 2, "num_experts": 4, "vocab_size": 50257}
    script = (
        f"export VLLM_CPU_OMP_THREADS_BIND='0|1'\nexec vllm serve ./{model_folder(shape)} {flags}"
        " --tokenizer distilbert/distilgpt2 --load-format dummy --enforce-eager --max-model-len 256"
        f" --gpu-memory-utilization 0.1 --host 127.0.0.1 --port {port}\n"
    )
    checked = cli("check --detect-hardware --vllm-version 0.32.0", write("run.sh", script))
    assert f"[{code}]" in checked.out
    with pytest.raises(KeyError, match="choices"), running(port, ["sh", "run.sh"]):
        pass
    assert f"[{code}]" in cli("doctor --log 0.log").out


def test_a_short_sweep_widens_a_batch_of_one(cli):
    cli(f"convert distilgpt2-cpu --detect-hardware {SMALL} -o ours")
    write("config.yml", Path("ours/config.yml").read_text() + "max-num-seqs: 1\n")
    write("env.sh", Path("ours/env.sh").read_text())
    result = cli(
        "sweep config.yml --input-tokens 128 --output-tokens 16 --concurrency 4 --stage scheduler"
        " --budget 3m --format json"
    ).json
    assert result["server_starts"] >= 2
    assert not any(trial["failure"] for trial in result["trials"])
    assert result["trials"][1]["step"]["candidate"]["max-num-seqs"] >= 4
    assert result["trials"][1]["predicted"]["output_tokens_per_s"] > 0
    assert read_config()["model"] in Path("sweep/report.html").read_text()
