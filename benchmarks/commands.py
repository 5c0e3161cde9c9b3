"""Time our commands as whole processes, beside the upstream converter.

python benchmarks/commands.py PATH/TO/recipe_json_to_vllm_config.py
"""

import os
import shutil
import subprocess
import sys
import tempfile
import timeit
from pathlib import Path
from statistics import median

from harness import ROOT, SMOLLM, save, upstream_command

import vllm_tune

sys.path.append(str(ROOT / "tests"))
from support import llama, sysroot, write

OURS = Path(sys.executable).with_name("vllm-tune")
SCRAPE = next(ROOT.glob("tests/doctor/**/*.prom"))
CHATTER = (
    '(APIServer pid=1) INFO:     127.0.0.1:39730 - "POST /v1/completions HTTP/1.1" 200 OK\n'
    * 50
    + "(APIServer pid=1) INFO 01-02 12:45:16 [loggers.py:1] Engine 000: Avg prompt throughput: 9.1"
    " tokens/s, Running: 8 reqs, Waiting: 0 reqs, GPU KV cache usage: 1.2%\n"
)
# A small parent, because a child's peak memory starts from its parent's.
MEASURE = """
import os, sys, time
began = time.perf_counter()
quiet = [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
child = os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ, file_actions=quiet)
_, status, usage = os.wait4(child, 0)
print(status, time.perf_counter() - began, usage.ru_maxrss / 1024)
"""
USERS = "--concurrency 200 --input-tokens 2000 --output-tokens 300"
OBJECTIVES = f"{USERS} --ttft-sla-ms 1000 --tpot-sla-ms 40"
RATE = "--target-qps 20 --input-tokens 1000 --output-tokens 200 --ttft-sla-ms 1500 --tpot-sla-ms 50"
ON_H100 = "r.json --model-config model --gpu h100"
results = {}

LOAD = {"concurrency": 200, "input_tokens": 2000, "output_tokens": 300, "tpot_sla_ms": 40}
API_CALLS = {
    "convert": lambda: vllm_tune.convert("r.json", output="api"),
    "convert, tuned": lambda: vllm_tune.convert("./model", gpu="h100:8", output="api", **LOAD),
    "explain": lambda: vllm_tune.explain("./model", gpu="h100", **LOAD),
    "size": lambda: vllm_tune.size("./model", **LOAD),
    "check": lambda: vllm_tune.check("one"),
    "diagnose": lambda: vllm_tune.diagnose(metrics=[SCRAPE]),
}


def once(command):
    status, *figures = subprocess.check_output(
        [sys.executable, "-S", "-c", MEASURE, *command]
    ).split()
    assert status == b"0", command
    return tuple(map(float, figures))


def compare(commands, runs, fresh="out"):
    """Interleaved, so that a slow moment of the machine hits every command alike."""
    samples = {name: [] for name in commands}
    for _ in range(runs):
        for name, command in commands.items():
            shutil.rmtree(fresh, ignore_errors=True)
            os.mkdir(fresh)
            samples[name].append(
                once([OURS, *command.split()] if isinstance(command, str) else command)
            )
    for name, found in samples.items():
        seconds = [taken for taken, _ in found]
        results[name] = {
            "first_s": round(seconds[0], 3),
            "median_s": round(median(seconds), 3),
            "peak_mib": round(max(memory for _, memory in found)),
        }
        print(name, results[name], flush=True)


def manifest(count):
    gpus = ("h100", "l40s:2", "l4")
    entries = (
        f"- {{output: out/{n}, source: qwen3-8b-h100, gpu: {gpus[n % 3]}, concurrency: {n + 1}}}\n"
        for n in range(count)
    )
    return write(f"{count}.yml", "deployments:\n" + "".join(entries))


def configs(count):
    for n in range(count):
        write(
            f"lint{count}/{n}/config.yml",
            f"model: m{n}\nmax-num-seqs: {n + 1}\ndtype: auto\ncompilation-config: {{mode: 3}}\n",
        )
        write(f"lint{count}/{n}/env.sh", f"export VLLM_PORT={n}\n")
    return f"lint{count}"


with tempfile.TemporaryDirectory() as scratch:
    script = os.path.abspath(sys.argv[1])
    os.chdir(scratch)
    os.environ["XDG_CACHE_HOME"] = f"{scratch}/cache"  # so that each first run is cold
    os.environ.setdefault("HF_HOME", str(Path.home() / ".cache/huggingface"))
    argv = ["vllm", "serve", SMOLLM, "--tensor-parallel-size", "1"]
    write("r.json", {"hardware": "xeon6", "deploy_type": "single_node", "env": {}, "argv": argv})
    write("model/config.json", llama())
    write("run.sh", f"export OMP_NUM_THREADS=2\nvllm serve {SMOLLM} --port 8001\n")
    write(
        "catalogue/models.json",
        [{"hf_id": f"org/model-{n}", "json": "/m.json"} for n in range(3000)],
    )
    sysroot("large", nodes=8, cores=32)
    subprocess.run([OURS, "detect", "--sysroot", "large", "-o", "large.json"], capture_output=True)
    subprocess.run([OURS, "convert", "smollm2-cpu", "-o", "one"], capture_output=True)
    with open("big.log", "w") as log:
        log.write("INFO Resolved architecture: Llama\nINFO:     Application startup complete.\n")
        log.writelines(CHATTER for _ in range((1 << 30) // len(CHATTER)))

    compare(
        {
            "upstream convert": [
                sys.executable,
                *upstream_command(script, "r.json", Path("out"))[1:],
            ],
            "convert": "convert r.json -o out",
            "convert --detect-hardware": "convert r.json -o out --detect-hardware",
            "convert, 512 CPUs": "convert llama-3.1-8b-xeon6 -o out --host-file large.json",
            "convert, tuned": f"convert {ON_H100}:8 -o out {OBJECTIVES}",
            "convert, tuned for a Xeon": "convert ./model -o out --cpu xeon6 --concurrency 48",
            "convert, a shell script": "convert run.sh -o out",
            "explain, with a workload": f"explain {ON_H100} {USERS}",
            "explain, 100x the users": f"explain {ON_H100} --concurrency 20000",
            "size, all hardware": f"size ./model {OBJECTIVES}",
            "size, two kinds": f"size ./model --gpu h100,l40s {OBJECTIVES}",
            "explain": f"explain {ON_H100}",
            "detect": "detect",
            "detect, 512 CPUs": "detect --sysroot large",
            "check": "check one",
            "recipes search, 3,000 models": "recipes search model-2 --api-base catalogue",
            "doctor --metrics": f"doctor --metrics {SCRAPE}",
            "sweep --dry-run": "sweep one/config.yml --concurrency 8 --dry-run",
        },
        runs=9,
    )
    compare(
        {
            "upstream --detect-hardware": upstream_command(
                script, "r.json", Path("out"), "--detect-hardware"
            )
        },
        runs=3,
    )
    compare(
        {
            "size, all hardware, at a rate": f"size ./model {RATE}",
            "500 deployments": f"convert --manifest {manifest(500)}",
            "check, 1,000 configs": f"check {configs(1000)}",
            "check, 10,000 configs": f"check {configs(10_000)}",
            "doctor --log, 1 GiB": "doctor --log big.log",
        },
        runs=1,
    )
    for name, call in API_CALLS.items():
        call()
        seconds = median(timeit.repeat(call, number=1, repeat=5))
        results[f"Python: {name}"] = {"median_s": round(seconds, 3)}
        print(name, results[f"Python: {name}"])
save("commands", results)
