"""Convert each of the tests' model families for this CPU, and ask the real server for tokens.

    python benchmarks/cpu_serves.py [FAMILY[+QUANTIZATION]...]

A config that vLLM accepts can still die at its first forward pass, which only a request shows.
"""

import json
import os
import queue
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import requests
from harness import ROOT, SMOLLM, TIMEOUT_S, VLLM, save

import vllm_tune
from vllm_tune.errors import CannotRunError, TuneError
from vllm_tune.measure.sweep.server import serving

sys.path.append(str(ROOT / "tests"))
from families import FAMILIES, QUANTIZATIONS, config_of

# These need torchvision or a processor's files.
WITH_MEDIA = ("block-sparse", "siglip", "vision", "speech")
CASES = [name for name in FAMILIES if name not in WITH_MEDIA]
CASES += [f"{name}+{method}" for name in ("dense", "moe") for method in QUANTIZATIONS]
FLAGS = {"load-format": "dummy", "tokenizer": SMOLLM, "enforce-eager": True, "max-model-len": 512}
FLAGS |= {"gpu-memory-utilization": 0.3}
free_cpus = queue.SimpleQueue()


def ask(url, is_encoder):
    text = "One, two, three. " * 8
    path, body = (
        ("pooling", {"input": text}) if is_encoder else ("v1/completions", {"prompt": text})
    )
    requests.post(f"{url}/{path}", json=body | {"max_tokens": 4}, timeout=300).raise_for_status()


def outcome(case, folder, cpu):
    (folder / "config.json").write_text(json.dumps(config_of(case)))
    try:
        (process,) = vllm_tune.convert(
            folder,
            output=folder,
            detect_hardware=True,
            vllm_version="0.32.0",
            concurrency=8,
            input_tokens=200,
            output_tokens=20,
            set=FLAGS,
            env={"VLLM_CPU_OMP_THREADS_BIND": str(cpu)},
        ).processes
    except CannotRunError as error:
        return {"verdict": "refused", "why": error.code}
    verdict = "fits" if process.fits else "unverified"
    try:
        with serving(VLLM, folder, TIMEOUT_S) as server:
            ask(server.url, case == "encoder")
    except (TuneError, requests.RequestException):
        lines = (folder / "server.log").read_text().splitlines()
        errors = (line for line in lines if "Error" in line and "raise" not in line)
        first = next((line for line in errors if "WARNING" not in line), "")
        return {"verdict": verdict, "serves": False, "why": first.rpartition("] ")[2][:200]}
    return {"verdict": verdict, "serves": True}


def run(case):
    cpu = free_cpus.get()
    with tempfile.TemporaryDirectory() as name:
        found = outcome(case, Path(name), cpu)
    free_cpus.put(cpu)
    print(case, found, flush=True)
    return case, found


for cpu in sorted(os.sched_getaffinity(0))[:2]:
    free_cpus.put(cpu)
with ThreadPoolExecutor(free_cpus.qsize()) as pool:
    results = dict(pool.map(run, sys.argv[1:] or CASES))
if not sys.argv[1:]:
    save("cpu_serves", results)
