"""What makes one launch better than another."""

import math
from dataclasses import dataclass
from functools import cached_property

from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.speed.performance import Performance
from vllm_tune.engine.speed.screen import Screen, screen
from vllm_tune.errors import CannotEstimateError
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.speed import LATENCY_NAMES
from vllm_tune.units import figure
from vllm_tune.workload import Workload

# Objective over p99. Below the first, throughput is given up for room; above the second, no
# more room is sought.
SAFE_ROOM, AMPLE_ROOM = 1.2, 2.0
# Two real runs of one config differ by about this much.
NOISE = 0.03
CHAT_TURN = {"input_tokens": 32, "output_tokens": 128}
ORDINARY_USERS, BUSY_GPU_USERS = 32, 512


def judged_loads(scenario: Scenario) -> tuple[Workload, ...]:
    """The stated load. Without one, several common ones, none of which may lose."""
    workload = scenario.workload
    if workload.has_load:
        return (workload,)
    alone = workload._replace(concurrency=1)
    if not workload:
        alone = alone._replace(**CHAT_TURN)
    relaxed = workload._replace(ttft_sla_ms=None, tpot_sla_ms=None, itl_sla_ms=None)
    crowds = (ORDINARY_USERS, BUSY_GPU_USERS) if scenario.on_gpus else (ORDINARY_USERS,)
    return alone, *(relaxed._replace(concurrency=users) for users in crowds)


@dataclass(frozen=True)
class Merit:
    """A launch under each judged load. The first load carries the objectives."""

    evaluation: Evaluation

    @cached_property
    def loaded(self) -> list[Evaluation]:
        return [self.evaluation.under(load) for load in judged_loads(self.evaluation.scenario)]

    @cached_property
    def screens(self) -> list[Screen] | None:
        """None where there is no figure, and then nothing below has one."""
        if not (found := self.evaluation.estimate):
            return None
        try:
            return [screen(each.launch, each.scenario, found) for each in self.loaded]
        except CannotEstimateError:
            return None

    @cached_property
    def performances(self) -> list[Performance]:
        return [each.performance for each in self.loaded if each.performance]

    @property
    def idle_ttft_ms(self) -> float:
        return self.screens[0].prompt_ms if self.screens else math.inf

    @property
    def idle_tpot_ms(self) -> float:
        return self.screens[0].decode_ms(1) if self.screens else math.inf

    @property
    def least_gain(self) -> float:
        """A smaller predicted gain is within the model's error."""
        return 1 + max(self.performances[0].typical_error, NOISE)

    @cached_property
    def room(self) -> float:
        """The tightest objective over its p99, or the share of the rate that is kept up."""
        workload = self.evaluation.scenario.workload
        if not (workload.objectives or workload.target_qps):
            return AMPLE_ROOM
        first = self.performances[0]
        room = min(first.headroom or AMPLE_ROOM, AMPLE_ROOM)
        if first.sustained is False and workload.target_qps:
            return min(room, first.requests_per_s / workload.target_qps, 1 - NOISE)
        return room

    @property
    def is_overloaded(self) -> bool:
        rate = self.evaluation.scenario.workload.target_qps
        return bool(rate) and self.performances[0].sustained is False

    def speed_gains(self, other: "Merit") -> list[float]:
        return list(map(_speed_gain, self.performances, other.performances))

    def rough_gains(self, other: "Merit") -> list[float]:
        """From closed forms, at a hundredth of a simulation's cost."""
        gains = []
        for each, own, theirs in zip(
            self.loaded, self.screens or (), other.screens or (), strict=True
        ):
            load = each.scenario.workload
            crowds = [load.concurrency or load.requests or math.inf]
            crowds += [theirs.in_flight(load.target_qps)] if load.target_qps else []
            gains.append(
                max(own.requests_per_s_at(n) / theirs.requests_per_s_at(n) for n in crowds)
            )
        return gains

    def loses_to(self, other: "Merit", by: float = NOISE) -> bool:
        return min(self.speed_gains(other)) < 1 - by

    def beats(self, other: "Merit", least_gain: float | None = None) -> bool:
        least_gain = least_gain or other.least_gain
        if self.room > other.room * least_gain or other.room < 1 <= self.room:
            own, theirs = (merit.performances[0].requests_per_s for merit in (self, other))
            return other.room < SAFE_ROOM or own >= (1 - NOISE) * theirs
        keeps_room = self.room >= (1 - NOISE) * other.room and not self.room < 1 <= other.room
        return keeps_room and mean_gain(self.speed_gains(other)) > least_gain

    def rank(self, other: "Merit") -> tuple[float, float]:
        """Orders those that beat `other`."""
        return min(self.room, SAFE_ROOM), self.room * mean_gain(self.speed_gains(other))

    def effect(self, before: "Merit") -> str:
        """The figure that gains the most, such as `predicted p99 gap 210 → 83 ms`."""
        old, new = before.performances[0], self.performances[0]
        gains_room = self.room > before.room * (1 + NOISE) or before.room < 1 <= self.room
        if gains_room and old.objectives and old.sustained is not False:
            name = max(old.objectives, key=lambda n: old.latency(n).p99 / old.objectives[n])
            label = f"p99 {LATENCY_NAMES[name]}"
            return _arrow(label, old.latency(name).p99, new.latency(name).p99, "ms")
        if old.sustained and new.sustained:
            return _arrow("mean reply", old.reply_ms, new.reply_ms, "ms")
        gains = self.speed_gains(before)
        index = gains.index(max(gains))
        old, new = before.performances[index], self.performances[index]
        users = self.loaded[index].scenario.workload.concurrency
        assumed = "" if len(self.loaded) == 1 else f" for {users} user{'s' if users != 1 else ''}"
        unit = "tokens/s" if old.output_tokens > 1 else "requests/s"
        return _arrow("", old.output_tokens_per_s, new.output_tokens_per_s, unit + assumed)


def mean_gain(gains: list[float]) -> float:
    return float(math.prod(gains) ** (1 / len(gains)))


def _speed_gain(new: Performance, old: Performance) -> float:
    """At a rate that is kept up, throughput is given, so a quicker reply counts instead."""
    if new.sustained != old.sustained:
        return 1.0  # their room tells these apart
    if not new.sustained:
        return new.requests_per_s / old.requests_per_s
    # With no objective to say which matters, the first token is not traded for the rest.
    is_trade = new.ttft_ms.mean > old.ttft_ms.mean * (1 + old.typical_error)
    return min(old.reply_ms / new.reply_ms, 1.0 if is_trade else math.inf)


def _arrow(name: str, before: float, after: float, unit: str) -> str:
    return " ".join(filter(None, ["predicted", name, figure(before), "→", figure(after), unit]))
