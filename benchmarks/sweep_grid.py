"""What three of the sweep's starts find, beside a full grid, on the real CPU build.

No knob offers the grid's values, and each cell is given the best dtype and all the cores.
"""

import contextlib
import itertools
import tempfile
from pathlib import Path

import yaml
from harness import TIMEOUT_S, VLLM, save

from vllm_tune.commands.sweep import SweepOptions, prepare
from vllm_tune.measure.sweep.runner import Runner
from vllm_tune.measure.sweep.search import Search
from vllm_tune.measure.sweep.trial import Step

SEQS, TOKENS = "max-num-seqs", "max-num-batched-tokens"
INPUT = {"model": "distilbert/distilgpt2", "enforce-eager": True, SEQS: 3, TOKENS: 48}
INPUT |= {"kv-cache-memory-bytes": 1 << 30, "gpu-memory-utilization": 0.5}
LOAD = {"input_tokens": 80, "output_tokens": 40, "concurrency": 14}
GRID = [
    {"dtype": "float32", "VLLM_CPU_NUM_OF_RESERVED_CPU": "0", SEQS: width, TOKENS: budget}
    for width, budget in itertools.product((6, 10, 14), (100, 300, 1200))
]
STARTS = 3

with tempfile.TemporaryDirectory() as name:
    config = Path(name, "config.yml")
    config.write_text(yaml.safe_dump(INPUT))
    sweep = prepare(SweepOptions(config=config, vllm=VLLM, **LOAD))
    runner = Runner(sweep.evaluation, VLLM, Path(name), None, TIMEOUT_S)
    numbers = itertools.count(1)

    def run(step):
        trial = runner.run(step, next(numbers))
        print(dict(step.candidate), trial.failure or round(trial.score, 1), flush=True)
        return trial

    with contextlib.closing(runner):
        search = Search(sweep.space, [], 1e9)
        while len(search.screened) < STARTS and (step := search.next_step()).phase == "screen":
            search = Search(sweep.space, [*search.trials, run(step)], 1e9)
        users, requests = search.concurrency, search.requests
        grid = [run(Step("screen", cell, users, requests)) for cell in GRID]
        # The best of many noisy figures is too high, so both winners are measured afresh.
        winners = (max(grid, key=lambda trial: trial.score), search.leader)
        again = [
            run(Step("confirm", t.step.candidate, users, requests, repeats=3)) for t in winners
        ]

rows = {"sweep": search.screened, "grid": grid, "the grid's best, then the sweep's": again}
save(
    "sweep_grid_cpu",
    {
        name: [{"changes": t.step.candidate, "tokens_per_s": round(t.score, 1)} for t in trials]
        for name, trials in rows.items()
    },
)
