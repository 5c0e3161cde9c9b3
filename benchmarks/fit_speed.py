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
# Two layouts whose measured TPOT is closer than this are a tie.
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


def ranking(points, errors):
    """Of two layouts under one model, device and load: the share ranked truly, and the pairs."""
    alike = {}
    for point in points:
        name = next(name for name in SCORED["tpot"] if name in point.measured)
        measured = math.log(point.measured[name])
        predicted = measured + errors[point.id][list(point.measured).index(name)]
        layout = (point.estimate.effective.layout, point.launch.switch("enable-expert-parallel"))
        key = (point.scenario.model, point.device, point.scenario.version, point.scenario.workload)
        alike.setdefault(key, []).append((layout, measured, predicted))
    verdicts = [
        (a[1] < b[1]) == (a[2] < b[2])
        for runs in alike.values()
        for a, b in itertools.combinations(runs, 2)
        if a[0] != b[0] and abs(a[1] - b[1]) > TIE
    ]
    return [round(float(np.mean(verdicts)), 3), len(verdicts)]


def calibrated(point):
    host = replace(point.scenario.host, memory_read_gb_s=point.read_gb_s)
    return point._replace(scenario=replace(point.scenario, host=host))


def fit_calibration(points, factors):
    """The use of a measured bandwidth that best predicts a lone user's TPOT."""
    alone = [calibrated(p) for p in points if p.read_gb_s and p.scenario.workload.concurrency == 1]

    def loss(trial):
        tried = factors | {"cpu": factors["cpu"] | trial}
        return sum(abs(residuals(p, tried)[list(p.measured).index("tpot")]) for p in alone)

    grid = itertools.product((0.55, 0.6, 0.65, 0.7, 0.75, 0.8), (0.2, 0.3, 0.4, 0.5, 0.6, 0.8))
    return min(({"measured_read_share": s, "measured_read_trust": t} for s, t in grid), key=loss)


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
    # The band is around the prediction, and is that of the worse trial.
    bands = [summary(points, errors[f"{by} left out"], sign=-1) for by in ("model", "device")]
    document["errors"][kind] = {
        figure: max(
            (band.get(figure, band["tpot"])[:2] for band in bands), key=lambda pair: pair[1]
        )
        for figure in SCORED
    }
    if kind == "cpu":
        # Few CPU runs give a throughput and none a gap, and both follow the time of a step.
        document["errors"][kind]["output_tokens_per_s"] = document["errors"][kind]["tpot"]
        use = fit_calibration(points, factors)
        factors["cpu"] |= use
        errors["machine left out, calibrated"] = {
            p.id: residuals(calibrated(p), own | {"cpu": own["cpu"] | use})
            for p in points
            for own in [folds["machine left out"][p.id]]
        }
    document["factors"] |= factors
    report = {}
    for name in sorted({point.kind for point in points}):
        own = [point for point in points if point.kind == name]
        report[name] = {how: summary(own, found) for how, found in errors.items()}
        if name == "gpu":
            report[name]["layouts ranked truly"] = ranking(own, errors["model left out"])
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
