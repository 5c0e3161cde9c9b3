"""Measure a full grid of configs on the CPU build, then replay the search against it."""

import contextlib
import itertools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

from harness import ROOT, SMOLLM, drive, save, server_for

from vllm_tune.catalogue.recipe import Recipe, Server
from vllm_tune.commands.inputs import Target
from vllm_tune.commands.inspect import inspect
from vllm_tune.engine.cpu_backend import RESERVED_CORES
from vllm_tune.hardware.detect import detect_host
from vllm_tune.measure.sweep.load import Measurement
from vllm_tune.measure.sweep.search import Search
from vllm_tune.measure.sweep.space import build_space
from vllm_tune.measure.sweep.trial import Trial
from vllm_tune.settings.flags import load_table
from vllm_tune.workload import Workload

WORKLOAD = Workload(input_tokens=48, output_tokens=16, concurrency=8)
FIXED = {"enforce-eager": True, "kv-cache-memory-bytes": 1 << 29, "max-model-len": 512}
FIXED |= {"gpu-memory-utilization": 0.3}
ENV = {RESERVED_CORES: "0"}
AXES = {
    "dtype": ["bfloat16", "float32"],
    "max-num-seqs": [2, 4, 8],
    "max-num-batched-tokens": [32, 128, 512],
}
CELLS = [dict(zip(AXES, values, strict=True)) for values in itertools.product(*AXES.values())]
RECORD = ROOT / "benchmarks/results/sweep_grid.json"


def measure(cells):
    """The servers start together, which takes most of the time, and are then loaded in turn."""
    with contextlib.ExitStack() as stack, ThreadPoolExecutor() as pool:
        servers = list(pool.map(lambda c: stack.enter_context(server_for(FIXED | c, ENV)), cells))
        return [round(drive(server, 48, 16, 8, 16).output_tokens_per_s, 2) for server in servers]


def replay(start, rates):
    """The real search, in the real space, as far as that stays on the grid."""
    argv = (SMOLLM, *(f"--{key}={value}" for key, value in (FIXED | start).items()))
    target = Target(load_table("0.32.0"), detect_host(), workload=WORKLOAD)
    subject = inspect(Recipe("", (Server(argv=argv, env=ENV),)), target)
    space = build_space(subject, ("runtime", "scheduler"), allow_lossy=False)

    def on_grid(candidate):
        kept = space.normalise({key: value for key, value in candidate.items() if key in AXES})
        return kept if kept is not None and start | kept in CELLS else None

    trials = []
    while step := (search := Search(replace(space, normalise=on_grid), trials, 1e9)).next_step():
        run = Measurement(rates[CELLS.index(start | step.candidate)], 1, None, 0, 0)
        trials.append(Trial(step, (run,), 1, 1))
    reached = rates[CELLS.index(start | search.winner)]
    return {"share_of_best": round(reached / max(rates), 3), "server_starts": len(trials)}


if "--replay" in sys.argv:
    rates = [cell["tokens_per_s"] for cell in json.loads(RECORD.read_text())]
else:
    rates = []
    for first in range(0, len(CELLS), 2):
        rates += measure(CELLS[first : first + 2])
        print(rates, flush=True)
    save("sweep_grid", [{"tokens_per_s": rate} for rate in rates])
results = [
    {**cell, "tokens_per_s": rate, "search_from_here": replay(cell, rates)}
    for cell, rate in zip(CELLS, rates, strict=True)
]
save("sweep_grid", results)
print(*results, sep="\n")
