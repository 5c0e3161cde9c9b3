"""The error in the predicted KV cache on real GPU starts, with each model left out of the fit.

python benchmarks/gpu_accuracy.py DATA

DATA holds h100/runs.json, speed/hopper/starts.json and starts/starts.json.
"""

import json
import sys
from pathlib import Path
from statistics import fmean, median
from typing import NamedTuple

from vllm_tune.engine.estimate import estimate
from vllm_tune.engine.overheads import FITTED
from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.accelerators import parse_gpu_option
from vllm_tune.models.locate import from_folder
from vllm_tune.models.reader import read_shape
from vllm_tune.settings.argv import parse_argv
from vllm_tune.settings.flags import load_table
from vllm_tune.settings.launch import Launch
from vllm_tune.units import GIB

SOURCES = ("h100/runs.json", "speed/hopper/starts.json", "starts/starts.json")


class Start(NamedTuple):
    name: str
    group: str
    # The same for every quantization and fine-tune of a model, so that they are left out together.
    shape: tuple
    launch: Launch
    scenario: Scenario
    tokens: int | None
    cache_bytes: float | None


def read_starts(data):
    for source in SOURCES:
        for run in json.loads((data / source).read_text()):
            figures = run.get("figures")
            tokens = figures.get("kv_cache_tokens") if figures else run["kv_tokens"]
            if figures and not tokens:
                continue
            table = load_table(run.get("vllm_version", "0.26.0"))
            model = read_shape(from_folder((data / source).parent / run["model_config"]))
            if figures:
                gpus = parse_gpu_option("h200" if "H200" in run.get("gpu", "") else "h100")
                group, size = "one H100 or H200", figures["available_kv_bytes"]
            else:
                gpus = parse_gpu_option(f"{run['gpu']}:{run['count']}")
                group = "public, several GPUs" if run["count"] > 1 else "public, one GPU"
                size = run["kv_gib"] and run["kv_gib"] * GIB
            launch = Launch.of(parse_argv(run["args"], table).flags, run["env"])
            scenario = Scenario(table, gpus[0].platform, None, gpus, model, has_target=True)
            shape = (len(model.layers), model.hidden_size, model.experts)
            yield Start(run["id"], group, shape, launch, scenario, tokens, size)


def outcome(start, terms):
    """The signed error, in tokens where they were logged, and whether the margin covers it."""
    found = estimate(start.launch, start.scenario, terms)
    cache = found.budget.kv_cache_bytes
    ratio = found.kv_cache_tokens / start.tokens if start.tokens else cache / start.cache_bytes
    return ratio - 1, abs(cache - cache / ratio) <= found.budget.uncertainty_bytes


def fit(training):
    """The least mean error, one term at a time, over half to twice the shipped value."""
    terms = FITTED
    for name in FITTED._fields:
        shares = (1, 0.5, 0.7, 0.85, 0.95, 1.05, 1.2, 1.5, 2)
        trials = [terms._replace(**{name: getattr(FITTED, name) * share}) for share in shares]
        terms = min(trials, key=lambda t: fmean(abs(outcome(start, t)[0]) for start in training))
    return terms


def summary(outcomes):
    errors = [abs(error) for error, _ in outcomes]
    return {
        "starts": len(outcomes),
        "median_percent": round(100 * median(errors), 2),
        "worst_percent": round(100 * max(errors), 2),
        "too_high": sum(error > 0 for error, _ in outcomes),
        "within_margin": sum(is_covered for _, is_covered in outcomes),
    }


def by_group(starts, terms_for):
    groups = dict.fromkeys(start.group for start in starts)
    return {
        group: summary([outcome(s, terms_for(s)) for s in starts if s.group == group])
        for group in groups
    }


if __name__ == "__main__":
    from harness import save

    starts = list(read_starts(Path(sys.argv[1])))
    without = {
        shape: fit([start for start in starts if start.shape != shape])
        for shape in {start.shape for start in starts}
    }
    results = {
        "left_out": by_group(starts, lambda start: without[start.shape]),
        "shipped": by_group(starts, lambda _: FITTED),
        "refitted": fit(starts)._asdict(),
        "left_out_percent": {
            start.name: round(100 * outcome(start, without[start.shape])[0], 2) for start in starts
        },
    }
    save("gpu_accuracy", results)
    print(json.dumps(results, indent=1))
