"""Predictions against real starts of the CPU build, recorded by benchmarks/cpu_starts.py."""

import json
import runpy

import pytest
from support import ROOT, model_folder, write

SHAPES = runpy.run_path(str(ROOT / "benchmarks/shapes.py"))["SHAPES"]
RUNS = json.loads((ROOT / "benchmarks/results/cpu_starts.json").read_text())


@pytest.mark.parametrize("run", RUNS, ids=[run["shape"] for run in RUNS])
def test_kv_tokens_are_within_3_percent_and_exact_for_a_fixed_size(cli, run):
    node = {"id": 0, "cpus": [0, 1], "memory_bytes": run["host_memory_bytes"]}
    host = {"sockets": 1, "physical_cores": 2, "logical_cpus": 2, "allowed_cpus": [0, 1]}
    write("host.json", {**host, "numa_nodes": [node], "instruction_sets": ["avx2"]})
    report = cli(
        "explain --no-recipe --host-file host.json --vllm-version 0.32.0 --format json --model",
        model_folder(SHAPES[run["shape"]]),
        *(f"--set={key}={value}" for key, value in run["flags"].items()),
    ).json
    tolerance = 0 if "kv-cache-memory-bytes" in run["flags"] else 0.03
    assert report["kv_cache_tokens"] == pytest.approx(run["kv_cache_tokens"], rel=tolerance)
