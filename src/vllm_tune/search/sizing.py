"""The smallest deployment of one kind of hardware that serves a workload."""

import bisect
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from vllm_tune.engine.defaults import SEQS
from vllm_tune.engine.speed.figures import QUEUE_SHARE
from vllm_tune.engine.speed.performance import Limit
from vllm_tune.engine.speed.screen import Screen
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.speed import LATENCY_NAMES, is_queueing
from vllm_tune.search.candidate import Candidate
from vllm_tune.search.fit import fit
from vllm_tune.search.improve import Improver
from vllm_tune.search.knobs import (
    API_SERVERS,
    LARGER_GRAPHS,
    LAYOUT,
    Freedom,
    Knob,
    applied,
    is_open,
)
from vllm_tune.search.layouts import is_allowed, layout_change, replica_layouts
from vllm_tune.search.objective import Merit
from vllm_tune.search.own_values import open_to_knobs
from vllm_tune.search.servers import host_shares
from vllm_tune.settings.launch import Change, Origin
from vllm_tune.settings.ranks import EP, Layout
from vllm_tune.units import ceil_div, figure
from vllm_tune.workload import Workload

MOST_REPLICAS = 4096
# Past this many replicas, the fewest is found to within this share.
PRECISION = 0.05
NEAR_ROOM = 0.6
# Replicas that meet the objectives only when this many times too many are not a deployment.
MOST_SURPLUS = 16


class Sizing(NamedTuple):
    # One server, under its share of the load.
    server: Candidate
    servers: int
    servers_per_machine: int = 1

    @property
    def machines(self) -> int:
        return ceil_div(self.servers, self.servers_per_machine)

    @property
    def units(self) -> int:
        """GPUs, or CPU machines."""
        return self.machines * max(len(self.server.source.scenario.gpus), 1)


class RuledOut(NamedTuple):
    reason: str
    # By what factor it misses an objective when idle.
    miss: float = math.inf


class Shape(NamedTuple):
    """One replica: some GPUs, or a whole CPU server."""

    replica: Candidate
    devices: int
    # By closed forms, which know nothing of bursts and so are hopeful.
    least_replicas: int


def smallest(source: Evaluation, freedom: Freedom) -> Sizing | RuledOut:
    """The source's target is the largest machine that may be used."""
    best = _fewest_servers(source, freedom)
    for shares in host_shares(source, freedom):
        if isinstance(best, Sizing) and best.machines == 1:
            break
        if isinstance(found := _fewest_servers(shares[-1], freedom), Sizing):
            found = found._replace(servers_per_machine=len(shares))
            best = found if isinstance(best, RuledOut) or found.units < best.units else best
    return best


def _fewest_servers(source: Evaluation, freedom: Freedom) -> Sizing | RuledOut:
    source = open_to_knobs(source)
    found = list(_shapes(source, freedom))
    shapes = [shape for shape in found if isinstance(shape, Shape)]
    best = None
    for shape in sorted(shapes, key=lambda shape: shape.devices * shape.least_replicas):
        # A rival must be clearly smaller, as its closed form is hopeful too.
        most = int(best.units * (1 - PRECISION) - 1e-9) // shape.devices if best else MOST_REPLICAS
        if shape.least_replicas <= most:
            first = most if best else shape.least_replicas
            best = _Replicas(source, shape, freedom).fewest(first, most) or best
    if best or shapes:
        return best or RuledOut("it is predicted to miss the objectives even when all but idle")
    reasons = (shape for shape in reversed(found) if isinstance(shape, RuledOut))
    return min(reasons, key=lambda nearest: nearest.miss, default=RuledOut("it does not fit"))


def _narrowed(source: Evaluation, gpus: int, workload: Workload) -> Evaluation:
    scenario = replace(source.scenario, gpus=source.scenario.gpus[:gpus], workload=workload)
    return replace(source, scenario=scenario)


def _shapes(source: Evaluation, freedom: Freedom) -> Iterator[Shape | RuledOut]:
    """Wider and wider replicas, while one of them alone could still be the smallest deployment."""
    scenario, least = source.scenario, math.inf
    for devices, replica in _replicas(source, freedom):
        if devices > least * 2:
            return
        if not replica.context:
            yield RuledOut(replica.evaluation.errors[0].message)
        elif not (screens := Merit(_uncapped(replica.evaluation)).screens):
            yield RuledOut("we have no figure for its speed")
        elif isinstance(count := _least_replicas(screens[0], scenario.workload), RuledOut):
            yield count
        else:
            least = min(least, devices * count)
            yield Shape(replica, devices, count)


def _uncapped(evaluation: Evaluation) -> Evaluation:
    """What a search may lift must not set the fewest replicas."""
    if evaluation.launch.origin(SEQS) <= Origin.OWN:
        evaluation = replace(evaluation, launch=evaluation.launch.without([SEQS]))
    for knob in (API_SERVERS, LARGER_GRAPHS):
        for change in list(knob.changes(evaluation))[-1:]:
            if is_open(evaluation, change):
                evaluation = applied(evaluation, change.made_by(Origin.POLICY))
    return evaluation


def _replicas(source: Evaluation, freedom: Freedom) -> Iterator[tuple[int, Candidate]]:
    scenario = source.scenario
    if not scenario.gpus:
        yield 1, _cpu_server(source, freedom)
        return
    if not freedom.layout:
        yield len(scenario.gpus), fit(source, freedom)
        return
    for layout, change in replica_layouts(source, len(scenario.gpus)):
        if layout.ranks * scenario.gpus[0].memory_bytes > scenario.least_weights_bytes:
            yield (
                layout.ranks,
                Candidate(_narrowed(source, layout.ranks, scenario.workload), (change,)),
            )


def _cpu_server(source: Evaluation, freedom: Freedom) -> Candidate:
    """With the dtype and layout that closed forms favour, among those quick enough when idle."""
    best, workload = fit(source, freedom), source.scenario.workload
    improver = Improver(best, freedom.lossy)
    for knob in freedom.knobs if best.context and improver.merit(best).screens else ():
        if knob is LAYOUT or knob.lifts is Limit.COMPUTE:
            moves = improver.working(best, improver.allowed(knob, best))
            options = [best, *(move.candidate for move in moves)]
            best = min(options, key=lambda option: _hopeful_count(improver.merit(option), workload))
    return best


def _hopeful_count(merit: Merit, workload: Workload) -> tuple[float, float]:
    assert merit.screens
    count = _least_replicas(merit.screens[0], workload)
    return count if isinstance(count, int) else math.inf, merit.idle_tpot_ms


def _least_replicas(screen: Screen, workload: Workload) -> int | RuledOut:
    idle = {"ttft": screen.prompt_ms, "tpot": screen.decode_ms(1), "itl": screen.decode_ms(1)}
    for name, objective in workload.objectives.items():
        if idle[name] > objective:
            reason = f"even when idle, its {LATENCY_NAMES[name]} is {figure(idle[name])} ms"
            return RuledOut(reason, idle[name] / objective)
    gap_ms = min(workload.tpot_sla_ms or math.inf, workload.itl_sla_ms or math.inf)
    stream_ms = screen.replica.output_tokens * gap_ms
    first_ms = workload.ttft_sla_ms or screen.prompt_ms + 2 * QUEUE_SHARE * stream_ms

    def is_too_many(users: int) -> bool:
        reply_ms = 1e3 * users / screen.requests_per_s_at(users)
        return screen.decode_ms(users) > gap_ms or reply_ms > first_ms + stream_ms

    users = max(bisect.bisect(range(1, int(screen.width) + 1), False, key=is_too_many), 1)
    if workload.target_qps:
        return min(math.ceil(workload.target_qps / screen.requests_per_s_at(users)), MOST_REPLICAS)
    return min(ceil_div(workload.concurrency or 1, users), MOST_REPLICAS)


class Try(NamedTuple):
    sizing: Sizing
    # It remembers each simulation.
    improver: Improver

    @property
    def room(self) -> float:
        server = self.sizing.server
        merit = self.improver.merit(server)
        return _room(merit) if server.context and merit.screens else 0


class _Replicas:
    """Simulates numbers of one shape. The knobs that helped at one number carry to the next."""

    def __init__(self, source: Evaluation, shape: Shape, freedom: Freedom) -> None:
        self.source, self.shape = source, shape
        self.knobs = [
            knob for knob in freedom.knobs if knob is not LAYOUT and not knob.is_protective
        ]
        self.allow_lossy = freedom.lossy
        self.turned: tuple[Change, ...] = ()

    def fewest(self, first: int, most: int) -> Sizing | None:
        """Up from `first` by as much as each try fell short, and then down.

        Tuning takes many simulations, so only the first, the most and the nearest miss get it.
        """
        workload, least = self.source.scenario.workload, self.shape.least_replicas
        useful = MOST_SURPLUS * least if workload.target_qps else 1
        most = min(most, workload.concurrency or useful)
        too_few = missed = least - 1
        tried = self._tuned(count := min(first, most))
        if tried.room < 1:
            too_few = count
        while tried.room < 1:
            if count >= most:
                return None
            stride = max(2 * (count - missed) - 1, round(count / max(tried.room, 0.25)) - count)
            missed, count = count, min(count + stride, most)
            tried = self._tuned(count) if count == most else self._tried(count)
        return self._down_from(tried.sizing, count, missed, too_few)

    def _down_from(self, best: Sizing, count: int, missed: int, too_few: int) -> Sizing:
        """By halves. `missed` replicas miss as they are, and `too_few` even when tuned."""
        while count - missed > max(1, PRECISION * count):
            if (tried := self._tried(middle := (missed + count) // 2)).room >= 1:
                best, count = tried.sizing, middle
            else:
                missed = middle
        if missed > too_few and (tried := self._tuned(missed)).room >= 1:
            return self._down_from(tried.sizing, missed, too_few, too_few)
        return best

    def _tried(self, replicas: int) -> Try:
        sizing = self._deployed(replicas)
        return Try(sizing, Improver(sizing.server, self.allow_lossy))

    def _tuned(self, replicas: int) -> Try:
        tried = self._tried(replicas)
        if not 0 < tried.room < 1:
            return tried
        server, improver = tried.sizing.server, tried.improver
        merit = improver.merit(server)
        knobs = [knob for knob in self.knobs if _may_help(knob, merit)]
        better = improver.improve(knobs, enough_room=1 if merit.room < 1 else None)
        tuned = Try(tried.sizing._replace(server=better), improver)
        if tuned.room >= 1:
            self.turned += better.changes[len(server.changes) :]
        return tuned if tuned.room > tried.room else tried

    def _deployed(self, replicas: int) -> Sizing:
        """On as few servers as hold them, evenly."""
        source, (replica, devices, _) = self.source, self.shape
        each = len(source.scenario.gpus) // devices
        layout = Layout.of(replica.chosen.launch)
        for dp in range(min(each, replicas), 1, -1):
            servers = ceil_div(replicas, dp)
            server = _narrowed(source, devices * dp, source.scenario.workload.divided_by(servers))
            change = layout_change(server, layout._replace(dp=dp), replica.chosen.launch.switch(EP))
            if servers * dp <= replicas * (1 + PRECISION) and is_allowed(server, change):
                return Sizing(Candidate(server, (change, *self.turned)), servers)
        server = _narrowed(source, devices, source.scenario.workload.divided_by(replicas))
        return Sizing(Candidate(server, (*replica.changes, *self.turned)), replicas)


def _may_help(knob: Knob, merit: Merit) -> bool:
    """Far from the objectives, only lifting the limit can be enough."""
    found = merit.performances[0]
    is_uneven = bool({"itl", "tpot"}.intersection(found.missed))
    return _room(merit) > NEAR_ROOM or knob.lifts is found.limit or (is_uneven and knob.evens_steps)


def _room(merit: Merit) -> float:
    """With no objective for the first token, users who only queue are still not served."""
    found = merit.performances[0]
    if "ttft" not in found.objectives and is_queueing(found):
        return min(merit.room, found.running / (found.running + found.waiting))
    return merit.room
