"""Robust least squares on logarithms, by Gauss-Newton steps through the whole simulation."""

import math
from collections import Counter
from unittest import mock

import numpy as np
from speed_points import FIGURES
from speed_priors import PRIORS

from vllm_tune.engine.speed import traffic
from vllm_tune.engine.speed.predict import predict
from vllm_tune.engine.speed.replica import replica_of

# The scatter of each figure between like runs, as a share.
NOISE = {"tokens": 0.06, "tpot": 0.06, "tpot_mean": 0.06, "gap_p50": 0.1, "gap_p99": 0.25}
NOISE |= {"ttft": 0.14, "ttft_mean": 0.2, "ttft_p99": 0.35}
# Points of one model on one device share their errors, so together they count as this many.
GROUP_WORTH = 8
# Runs of the releases that configs are written for count this much more.
RECENT, RECENT_WEIGHT = (0, 24, 0), 1.6
NUDGE = 0.08
# Times add, so a longer step in their logarithms overshoots, and needs a second one.
LONG_STEP = 0.2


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
            * (RECENT_WEIGHT if point.scenario.version >= RECENT else 1) / NOISE[name]
            for point in points for name in point.measured
        ])  # fmt: skip
        self.noise = np.array([NOISE[name] for point in points for name in point.measured])
        self.unused = set()

    def factors(self, values):
        factors = {}
        for (group, name), value in zip(self.keys, values, strict=True):
            factors.setdefault(group, {})[name] = float(f"{math.exp(value):.4g}")
        return factors

    def residuals(self, values):
        factors = self.factors(values)
        return np.concatenate([residuals(point, factors) for point in self.points])

    @mock.patch.multiple(traffic, DETAIL=40, MOST_USERS=80, MOST_REQUESTS=80)
    def slopes(self):
        """A coarser simulation is enough for these, and several times quicker."""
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

    def step(self, values, slopes, errors, kept=1):
        """The move that minimises Huber's loss of the linearised errors, within the priors."""
        move, pull = np.zeros(len(self.keys)), self.spread**-2
        for _ in range(12):
            scaled = np.abs(errors + slopes @ move) / self.noise
            weights = kept * self.weights**2 / np.maximum(scaled, 1) / 4
            normal = slopes.T @ (slopes * weights[:, None]) + np.diag(pull)
            gradient = slopes.T @ (weights * errors) + pull * (values - self.mean)
            move = -np.linalg.solve(normal, gradient)
        return move

    def improve(self):
        slopes = self.slopes()
        for _ in range(3):
            move = self.step(self.values, slopes, self.residuals(self.values))
            self.values += np.clip(0.6 * move, -0.3, 0.3)
        return slopes

    def without(self, slopes, field):
        """For each point, the constants refitted without the points that share its field."""
        errors, labels = (
            self.residuals(self.values),
            [getattr(point, field) for point in self.points],
        )
        folds = {}
        for label in set(labels):
            kept = np.array([labels[row] != label for row in self.rows], float)
            values = self.values + self.step(self.values, slopes, errors, kept)
            if np.abs(values - self.values).max() > LONG_STEP:
                values += self.step(values, slopes, self.residuals(values), kept)
            folds[label] = self.factors(values)
        return {point.id: folds[label] for point, label in zip(self.points, labels, strict=True)}
