"""The error in predicted KV tokens on real H100 starts, with each model left out of the fit.

python benchmarks/gpu_accuracy.py FOLDER_WITH_runs.json
"""

import json
import sys
from pathlib import Path
from statistics import fmean, median

from harness import save

from vllm_tune.engine.estimate import estimate
from vllm_tune.engine.gpu_memory import FITTED
from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.accelerators import parse_gpu_option
from vllm_tune.models.locate import from_folder
from vllm_tune.models.reader import read_shape
from vllm_tune.settings.argv import parse_argv
from vllm_tune.settings.flags import load_table

folder, table = Path(sys.argv[1]), load_table("0.26.0")
runs = [
    run
    for run in json.loads((folder / "runs.json").read_text())
    if run["figures"].get("kv_cache_tokens")
]
shapes = {run["model"]: read_shape(from_folder(folder / run["model_config"])) for run in runs}


def error(run, terms):
    config = parse_argv(run["args"], table)._replace(env=run["env"])
    facts = Scenario(
        table, "cuda", None, parse_gpu_option("h100"), shapes[run["model"]], has_target=True
    )
    return abs(
        estimate(config, facts, terms).kv_cache_tokens / run["figures"]["kv_cache_tokens"] - 1
    )


def fit(training):
    """Least squares, one term at a time, over half to twice the shipped value."""
    terms = FITTED
    for name in FITTED._fields * 2:
        trials = [terms._replace(**{name: getattr(FITTED, name) * n / 10}) for n in range(5, 21)]
        terms = min(trials, key=lambda trial: fmean(error(run, trial) ** 2 for run in training))
    return terms


def summary(errors):
    return {
        "median_percent": round(100 * median(errors), 2),
        "worst_percent": round(100 * max(errors), 2),
    }


left_out = {}
for model in shapes:
    terms = fit([run for run in runs if run["model"] != model])
    left_out[model] = [error(run, terms) for run in runs if run["model"] == model]
results = {
    "runs": len(runs),
    "shipped": summary([error(run, FITTED) for run in runs]),
    "left_out": summary([value for errors in left_out.values() for value in errors]),
    "left_out_by_model": {model: summary(errors) for model, errors in left_out.items()},
}
save("gpu_accuracy", results)
print(json.dumps(results, indent=1))
