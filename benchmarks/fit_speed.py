"""Refit the speed model's constants, and report its errors on points left out of the fit.

    python benchmarks/fit_speed.py DATA [--rounds N] [--kind gpu|cpu]

DATA holds hopper/ and public/. The fit is robust least squares on logarithms, by Gauss-Newton steps
from the shipped constants. To leave a model or a device out, one more step is taken without its
points, which are then predicted afresh.
"""

import argparse
import json
import math
from collections import Counter
from pathlib import Path

import numpy as np
from speed_points import FIGURES, RESULTS, load_points
from speed_priors import PRIORS

from vllm_tune.engine.speed import constants
from vllm_tune.engine.speed.predict import predict
from vllm_tune.engine.speed.replica import replica_of
from vllm_tune.errors import CannotEstimateError

CONSTANTS = Path(constants.__file__).with_name("constants.json")
# The scatter of each figure between like runs, as a share.
NOISE = {"tokens": 0.06, "tpot": 0.06, "tpot_mean": 0.06, "gap_p50": 0.1, "gap_p99": 0.25}
NOISE |= {"ttft": 0.14, "ttft_mean": 0.2, "ttft_p99": 0.35}
# Points of one model on one device share their errors, so together they count as this many.
GROUP_WORTH = 8
# The runs whose every setting is known, on a release that we support, are this much surer.
OWN_RUN_WEIGHT = 2.0
NUDGE = 0.08
REPORTED = {"tpot_mean": "tpot", "ttft_mean": "ttft", "tokens": "output_tokens_per_s"}
REPORTED |= {"gap_p99": "itl", "tpot": "tpot", "ttft": "ttft"}


def residuals(point, factors):
    found = predict(point.launch, point.scenario, point.estimate, factors)
    return np.array([math.log(FIGURES[name](found) / m) for name, m in point.measured.items()])


class Fit:
    """The constants of one kind of hardware, as a vector of logarithms."""

    def __init__(self, kind, points, shipped):
        self.kind, self.points, self.priors = kind, points, PRIORS[kind]
        start = {kind: {name: prior[0] for name, prior in self.priors.items()}}
        self.groups = [
            replica_of(p.launch, p.scenario, p.estimate, start).device.groups for p in points
        ]
        self.free = [name for name, prior in self.priors.items() if prior[1]]
        narrow = sorted({group for groups in self.groups for group in groups[1:]})
        self.keys = [(kind, name) for name in self.priors]
        self.keys += [(g, name) for g in narrow for name in self.free if self.priors[name][2]]
        self.mean = np.log([start.get(group, {}).get(name, 1) for group, name in self.keys])
        self.spread = np.array(
            [self.priors[name][1 if group == kind else 2] or 1e-6 for group, name in self.keys]
        )
        known = [shipped.get(group, {}).get(name) for group, name in self.keys]
        self.values = np.array(
            [math.log(k) if k else m for k, m in zip(known, self.mean, strict=True)]
        )
        self.rows = [index for index, point in enumerate(points) for _ in point.measured]
        sizes = Counter((point.model, point.device) for point in points)
        self.weights = np.array([
            min(GROUP_WORTH / sizes[point.model, point.device], 1) ** 0.25
            * (1 if point.kind in ("gpu", "cpu") else OWN_RUN_WEIGHT) / NOISE[name]
            for point in points for name in point.measured
        ])  # fmt: skip
        self.noise = np.array([NOISE[name] for point in points for name in point.measured])
        self.unused = set()

    def factors(self, values):
        factors = {}
        for (group, name), value in zip(self.keys, values, strict=True):
            factors.setdefault(group, {})[name] = float(f"{math.exp(value):.4g}")
        return factors

    def residuals(self):
        factors = self.factors(self.values)
        return np.concatenate([residuals(point, factors) for point in self.points])

    def slopes(self):
        factors, blocks = self.factors(self.values), []
        for point, groups in zip(self.points, self.groups, strict=True):
            base = residuals(point, factors)
            block = np.zeros((len(base), len(self.keys)))
            for name in self.free:
                if (point.id, name) in self.unused:
                    continue
                nudged = factors[self.kind] | {name: factors[self.kind][name] * math.exp(NUDGE)}
                slope = (residuals(point, factors | {self.kind: nudged}) - base) / NUDGE
                if not slope.any() and not name.endswith("_us"):
                    self.unused.add((point.id, name))
                for column, key in enumerate(self.keys):
                    if key[1] == name and key[0] in groups:
                        # A percentile can jump, which says nothing of its trend.
                        block[:, column] = np.clip(slope, -2, 2)
            blocks.append(block)
        return np.vstack(blocks)

    def step(self, slopes, errors, kept=None):
        """The move that minimises Huber's loss of the linearised errors, within the priors."""
        kept = np.ones(len(errors)) if kept is None else kept
        move, pull = np.zeros(len(self.keys)), self.spread**-2
        for _ in range(12):
            scaled = np.abs(errors + slopes @ move) / self.noise
            weights = kept * self.weights**2 / np.maximum(scaled, 1) / 4
            normal = slopes.T @ (slopes * weights[:, None]) + np.diag(pull)
            gradient = slopes.T @ (weights * errors) + pull * (self.values - self.mean)
            move = -np.linalg.solve(normal, gradient)
        return move

    def improve(self):
        slopes = self.slopes()
        for _ in range(3):
            errors = self.residuals()
            self.values += np.clip(0.6 * self.step(slopes, errors), -0.3, 0.3)
        return slopes

    def held_out(self, slopes, field):
        """Each point's errors under constants that were fitted without its model or device."""
        errors, found = self.residuals(), {}
        labels = [getattr(point, field) for point in self.points]
        for label in set(labels):
            kept = np.array([labels[row] != label for row in self.rows], float)
            factors = self.factors(self.values + self.step(slopes, errors, kept))
            for point in self.points:
                if getattr(point, field) == label:
                    found[point.id] = residuals(point, factors)
        return found


def summary(points, errors, invert=False):
    """The median and 90th percentile of |predicted / measured - 1|, by figure."""
    shares = {}
    for point in points:
        for name, error in zip(point.measured, errors[point.id], strict=True):
            # Where a source gives a median and a mean, the median is the one that is scored.
            if name in REPORTED and name.removesuffix("_mean") not in point.measured.keys() - {
                name
            }:
                shares.setdefault(REPORTED[name], []).append(
                    abs(math.expm1(-error if invert else error))
                )
    return {
        name: [round(float(q), 3) for q in np.percentile(values, (50, 90))] + [len(values)]
        for name, values in sorted(shares.items())
    }


def predictable(point):
    try:
        predict(point.launch, point.scenario, point.estimate)
    except CannotEstimateError as error:
        print(f"no figure for {point.id}: {error.cause}")
        return False
    return True


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--kind", choices=PRIORS)
    args = parser.parse_args()
    document, path = json.loads(CONSTANTS.read_text()), RESULTS / "speed_accuracy.json"
    report = json.loads(path.read_text()) if path.exists() else {}
    everything = list(filter(predictable, load_points(args.data)))
    for kind in [args.kind] if args.kind else PRIORS:
        points = [p for p in everything if (p.scenario.platform == "cpu") == (kind == "cpu")]
        fit = Fit(kind, points, document["factors"])
        for _ in range(args.rounds):
            slopes = fit.improve()
        factors = fit.factors(fit.values)
        errors = {"fitted": {point.id: residuals(point, factors) for point in points}}
        errors |= {f"{by} left out": fit.held_out(slopes, by) for by in ("model", "device")}
        for name in sorted({point.kind for point in points}):
            own = [point for point in points if point.kind == name]
            report[name] = {how: summary(own, found) for how, found in errors.items()}
            for how, figures in report[name].items():
                print(name, how, figures, flush=True)
        document["factors"] |= factors
        # The band is around the prediction, and is the wider of the two trials'.
        bands = [
            summary(points, errors[f"{by} left out"], invert=True) for by in ("model", "device")
        ]
        document["errors"][kind] |= {
            name: max(band[name][1::-1] for band in bands)[::-1] for name in bands[0]
        }
    CONSTANTS.write_text(json.dumps(document, indent=1) + "\n")
    path.write_text(json.dumps(report, indent=1) + "\n")


if __name__ == "__main__":
    main()
