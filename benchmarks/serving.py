"""Serve the upstream converter's --detect-hardware config and ours in turn, and compare.

    python benchmarks/serving.py PATH/TO/recipe_json_to_vllm_config.py

Upstream's converter is in vLLM's source distribution, under tools/recipes.
"""

import json
import subprocess
import sys
import tempfile
from pathlib import Path
from statistics import fmean

from harness import SMOLLM, TIMEOUT_S, VLLM, drive, save, upstream_convert
from shapes import SHAPES

from vllm_tune.measure.sweep.server import serving

REPEATS = 2
# Tokens in, tokens out, concurrency, requests. Larger models get less, to bound the time.
WORKLOADS = {
    SMOLLM: [(256, 64, 8, 16), (32, 64, 1, 3), (256, 8, 4, 4)],
    "distilbert/distilgpt2": [(128, 32, 8, 16), (32, 64, 1, 4), (512, 8, 2, 4)],
    "qwen3": [(16, 16, 8, 8), (48, 16, 1, 2), (96, 4, 2, 2)],
}


def recipe_for(model, folder):
    argv = ["vllm", "serve", model]
    if model in SHAPES:  # Qwen3-0.6B's shape, with dummy weights and no compilation
        (folder / "config.json").write_text(json.dumps(SHAPES[model]))
        argv = [
            "vllm",
            "serve",
            str(folder),
            "--load-format=dummy",
            f"--tokenizer={SMOLLM}",
            "--enforce-eager",
        ]
    recipe = {"hardware": "xeon6", "deploy_type": "single_node", "env": {}, "argv": argv}
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return folder / "recipe.json", (argv[2], SMOLLM if model in SHAPES else model)


def rates(folder, names, workloads):
    with serving(VLLM, folder, TIMEOUT_S) as server:
        return [
            [
                drive(server, *load, seed=10 * n + r, model=names).output_tokens_per_s
                for r in range(REPEATS)
            ]
            for n, load in enumerate(workloads)
        ]


results = []
for model, workloads in WORKLOADS.items():
    with tempfile.TemporaryDirectory() as name:
        recipe, names = recipe_for(model, Path(name))
        theirs, ours = Path(name, "upstream"), Path(name, "ours")
        upstream_convert(sys.argv[1], recipe, theirs)
        convert = [sys.executable, "-m", "vllm_tune", "convert", recipe, "--detect-hardware"]
        subprocess.run([*convert, "--vllm-version", "0.32.0", "-o", ours], check=True)
        measured = [rates(folder, names, workloads) for folder in (theirs, ours)]
    for load, before, after in zip(workloads, *measured, strict=True):
        ratios = [fast / slow for fast in after for slow in before]
        results.append(
            {
                "model": model,
                "load": load,
                "upstream_tokens_per_s": [round(rate, 2) for rate in before],
                "our_tokens_per_s": [round(rate, 2) for rate in after],
                "ratio": round(fmean(after) / fmean(before), 2),
                "spread": [round(min(ratios), 2), round(max(ratios), 2)],
            }
        )
        print(results[-1], flush=True)
    save("serving", results)
