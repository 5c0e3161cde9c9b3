"""Replay the sweep against a grid of configs that was measured on an H200.

    python benchmarks/sweep_grid.py FOLDER_WITH_LLAMA_3.2_1B_CONFIG

results/sweep_grid.json has the grid, whose values no knob offers, and the sweep's own candidates.
A replay ends at the first candidate that was not measured.
"""

import json
import sys

from harness import ROOT

from vllm_tune.catalogue.recipe import Recipe, Server
from vllm_tune.commands.inputs import Target
from vllm_tune.commands.inspect import inspect
from vllm_tune.hardware.accelerators import parse_gpu_option
from vllm_tune.measure.sweep.load import Measurement
from vllm_tune.measure.sweep.search import Search
from vllm_tune.measure.sweep.space import build_space
from vllm_tune.measure.sweep.trial import Trial
from vllm_tune.settings.flags import load_table
from vllm_tune.workload import Workload

WORKLOAD = Workload(input_tokens=200, output_tokens=100, concurrency=300)
STARTS = 3


def space_for(model, flags):
    argv = (model, "--max-model-len=8192", *(f"--{key}={value}" for key, value in flags.items()))
    target = Target(load_table("0.26.0"), gpus=parse_gpu_option("h100"), workload=WORKLOAD)
    evaluation = inspect(Recipe("", (Server(argv=argv),)), target)
    return build_space(evaluation, ("runtime", "scheduler"), allow_lossy=False)


def replay(model, start, cells):
    """Each candidate in turn, with its measured rate or None."""
    space, trials = space_for(model, start), []
    while len(trials) < STARTS and (step := Search(space, trials, 1e9).next_step()):
        flags = {key: value for key, value in (start | step.candidate).items() if value is not None}
        cell = next((cell for cell in cells if cell["flags"] == flags), None)
        yield step.candidate, cell and cell["tokens_per_s"]
        if not cell:
            return
        run = Measurement(cell["tokens_per_s"], 1, None, 0, 0)
        trials.append(Trial(step, (run,), 1, 1, limit=cell["limit"]))


if __name__ == "__main__":
    record = json.loads((ROOT / "benchmarks/results/sweep_grid.json").read_text())
    best = max(cell["tokens_per_s"] for cell in record["grid"])
    for start in record["starts"]:
        print("From", start)
        for candidate, rate in replay(sys.argv[1], start, record["grid"] + record["candidates"]):
            print(" ", candidate, f"{rate / best:.2f}x the grid's best" if rate else "not measured")
