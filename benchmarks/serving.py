"""Serve the upstream converter's --detect-hardware config and ours in turn, and compare.

    python benchmarks/serving.py PATH/TO/recipe_json_to_vllm_config.py

Upstream's converter is in vLLM's source distribution, under tools/recipes. Ours runs with no
workload, and with each load stated. Conversions that give the same settings share a server.
"""

import json
import sys
import tempfile
from collections import defaultdict
from pathlib import Path

from harness import SMOLLM, TIMEOUT_S, VLLM, drive, save, upstream_convert
from shapes import SHAPES

import vllm_tune
from vllm_tune.measure.sweep.server import serving

# Tokens in, tokens out, concurrency, requests. Larger models get less, to bound the time.
LOADS = {
    "distilbert/distilgpt2": [(96, 48, 12, 12), (24, 96, 1, 3), (400, 12, 3, 3)],
    SMOLLM: [(160, 40, 6, 6), (24, 96, 1, 3), (320, 12, 3, 3)],
    "llama-1b": [(20, 12, 6, 6), (8, 40, 1, 2), (80, 4, 2, 2)],
}
HERE = {"detect_hardware": True, "vllm_version": "0.32.0"}


def recipe_for(model, folder):
    """Eager on both sides, since compiling takes minutes a start on two cores."""
    argv = ["vllm", "serve", model, "--enforce-eager"]
    if model in SHAPES:
        (folder / "config.json").write_text(json.dumps(SHAPES[model]))
        argv[2:3] = [str(folder), "--load-format=dummy", f"--tokenizer={SMOLLM}"]
    recipe = {"hardware": "xeon6", "deploy_type": "single_node", "env": {}, "argv": argv}
    (folder / "recipe.json").write_text(json.dumps(recipe))
    return folder / "recipe.json", (argv[2], SMOLLM if model in SHAPES else model)


def stated(load):
    return dict(
        zip(("input_tokens", "output_tokens", "concurrency", "requests"), load, strict=True)
    )


def servers_for(recipe, loads):
    """Each folder to serve, with the loads to run on it and the columns that each fills."""
    upstream_convert(sys.argv[1], recipe, recipe.with_name("upstream"))
    servers = {recipe.with_name("upstream"): {load: ["upstream"] for load in loads}}
    folders = {}
    for number, load in enumerate(loads):
        for column, workload in {"unstated": {}, "stated": stated(load)}.items():
            output = recipe.with_name(f"{column}-{number}")
            (process,) = vllm_tune.convert(recipe, output=output, **HERE, **workload).processes
            folder = folders.setdefault(json.dumps([process.config, process.env]), output)
            servers.setdefault(folder, defaultdict(list))[load].append(column)
    return servers


results = []
for model, loads in LOADS.items():
    rows = {load: {"model": model, "load": load} for load in loads}
    with tempfile.TemporaryDirectory() as name:
        recipe, names = recipe_for(model, Path(name))
        for folder, runs in servers_for(recipe, loads).items():
            # Before the server takes the memory that the prediction counts on.
            reports = {
                load: vllm_tune.explain(folder / "config.yml", **HERE, **stated(load))
                for load in runs
            }
            with serving(VLLM, folder, TIMEOUT_S) as server:
                for seed, (load, columns) in enumerate(runs.items()):
                    measured = drive(server, *load, seed=seed, model=names)
                    figures = {
                        "tokens_per_s": round(measured.output_tokens_per_s, 2),
                        "predicted": round(reports[load].performance.output_tokens_per_s, 2),
                        "dtype": reports[load].settings["dtype"].value,
                    }
                    rows[load] |= dict.fromkeys(columns, figures)
                    print(model, load, columns, figures, flush=True)
    results += rows.values()
    save("serving", results)
