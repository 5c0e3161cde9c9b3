"""Refit the speed model's constants, and report its errors on points left out of the fit.

    python benchmarks/fit_speed.py DATA [--rounds N] [--kind gpu|cpu]

DATA holds cpu/ and speed/. This rewrites engine/speed/constants.json and
results/speed_accuracy.json, and needs numpy.
"""

import argparse
import itertools
import json
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
from speed_least_squares import Fit, residuals
from speed_points import RESULTS, load_points
from speed_priors import PRIORS

from vllm_tune.engine.speed import constants

CONSTANTS = Path(constants.__file__).with_name("constants.json")
REPORT = RESULTS / "speed_accuracy.json"
# Each reported figure is the first of these that a point has.
SCORED = {
    "tpot": ("tpot", "tpot_mean"),
    "output_tokens_per_s": ("tokens",),
    "ttft": ("ttft", "ttft_mean"),
    "itl": ("gap_p99",),
}
LEFT_OUT = {"gpu": ("model", "device"), "cpu": ("model", "device", "machine")}
TIE = 0.05


def summary(points, errors, sign=1):
    """For each figure, the median and the 90th percentile of its error, and how many there are."""
    found = {}
    for figure, names in SCORED.items():
        shares = []
        for point in points:
            by_name = dict(zip(point.measured, errors[point.id], strict=True))
            own = [by_name[name] for name in names if name in by_name]
            shares += [abs(math.expm1(sign * error)) for error in own[:1]]
        if shares:
            found[figure] = [*np.percentile(shares, (50, 90)).round(3).tolist(), len(shares)]
    return found


def pairs(points, errors):
    """For two configs of one model, machine and load: their speed ratio's logarithm, as measured
    and as predicted, and whether their layouts differ. Speed is tokens/s, or else 1 / TPOT."""
    alike = {}
    for point in points:
        name = next(name for name in ("tokens", *SCORED["tpot"]) if name in point.measured)
        sign = 1 if name == "tokens" else -1
        measured = sign * math.log(point.measured[name])
        predicted = measured + sign * errors[point.id][list(point.measured).index(name)]
        layout = (point.estimate.effective.layout, point.launch.switch("enable-expert-parallel"))
        # GPUs of one kind are alike in any machine.
        machine = point.machine if point.scenario.cpu_host else point.device
        key = (point.model, point.estimate.effective.quantization, machine, point.scenario.workload)
        alike.setdefault(key, []).append((layout, point.launch, measured, predicted))
    return [
        (a[2] - b[2], a[3] - b[3], a[0] != b[0])
        for runs in alike.values()
        for a, b in itertools.combinations(runs, 2)
        if a[1] != b[1]
    ]


def ranking(points, errors):
    """The share of pairs of layouts that are put in their true order, and how many there are."""
    layouts = [(m, p) for m, p, differ in pairs(points, errors) if differ]
    chosen = {"all": layouts, "more than 5% apart": [(m, p) for m, p in layouts if abs(m) > TIE]}
    return {
        name: [round(float(np.mean([m * p > 0 for m, p in own])), 3), len(own)]
        for name, own in chosen.items()
        if own
    }


def without_generation_config(point):
    model = replace(point.scenario.model, uses_top_p=None)
    return point._replace(scenario=replace(point.scenario, model=model))


def refit(kind, points, document, rounds):
    """Updates the document's constants, and gives the report's rows."""
    fit = Fit(kind, points, document["factors"])
    for _ in range(rounds):
        slopes = fit.improve()
    factors = fit.factors(fit.values)
    folds = {f"{by} left out": fit.without(slopes, by) for by in LEFT_OUT[kind]}
    errors = {"fitted": {point.id: residuals(point, factors) for point in points}}
    for how, own in folds.items():
        errors[how] = {point.id: residuals(point, own[point.id]) for point in points}
    if kind == "cpu":
        errors["model left out, without generation_config.json"] = {
            p.id: residuals(without_generation_config(p), folds["model left out"][p.id])
            for p in points
        }
    # The band is around the prediction, for a model that the fit has not seen.
    band = summary(points, errors["model left out"], sign=-1)
    gains = [abs(math.expm1(m - p)) for m, p, _ in pairs(points, errors["model left out"])]
    document["errors"][kind] = {figure: band.get(figure, band["tpot"])[:2] for figure in SCORED}
    document["errors"][kind]["gain"] = np.percentile(gains, (50, 90)).round(3).tolist()
    if kind == "cpu":
        # Few CPU runs give a throughput and none a gap, and both follow the time of a step.
        document["errors"][kind]["output_tokens_per_s"] = document["errors"][kind]["tpot"]
    document["factors"] |= factors
    report = {}
    for name in sorted({point.kind for point in points}):
        own = [point for point in points if point.kind == name]
        report[name] = {how: summary(own, found) for how, found in errors.items()}
        if ranked := ranking(own, errors["model left out"]):
            report[name]["layouts ranked truly, model left out"] = ranked
    return report


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--kind", choices=PRIORS)
    args = parser.parse_args()
    document = json.loads(CONSTANTS.read_text())
    report = json.loads(REPORT.read_text()) if REPORT.exists() else {}
    everything = list(load_points(args.data))
    for kind in [args.kind] if args.kind else PRIORS:
        points = [p for p in everything if (p.scenario.platform == "cpu") == (kind == "cpu")]
        report |= (rows := refit(kind, points, document, args.rounds))
        for name, trials in rows.items():
            print("\n".join(f"{name}, {how}: {figures}" for how, figures in trials.items()))
    CONSTANTS.write_text(json.dumps(document, indent=1) + "\n")
    REPORT.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
