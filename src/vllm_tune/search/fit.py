"""The launch nearest to the source's that works on the target."""

from vllm_tune.engine.speed.performance import Limit
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search.candidate import Candidate, wanted_context
from vllm_tune.search.knobs import KNOBS, LEANER_STEPS, Freedom, is_open
from vllm_tune.search.layouts import device_count, layout_change, layouts
from vllm_tune.settings.launch import Change
from vllm_tune.settings.ranks import DP, PP, TP, Layout

# With less context than this a launch is of no use, so even a costly change is worth making.
SLIVER_OF_CONTEXT = 1024


def fit(source: Evaluation, freedom: Freedom) -> Candidate:
    """By its layout if that will do, and else by freeing memory too."""
    nearest = _nearest_layout(source, freedom.layout)
    evaluation, wanted = nearest.evaluation, wanted_context(source)
    if not evaluation.estimate or nearest.context >= wanted:
        return nearest
    knobs = [LEANER_STEPS]
    if nearest.context < min(wanted, SLIVER_OF_CONTEXT):
        knobs += (knob for knob in KNOBS if knob.lifts is Limit.CACHE and knob is not LEANER_STEPS)
    changes = [c for knob in knobs for c in knob.changes(evaluation) if is_open(evaluation, c)]
    for change in sorted(changes, key=lambda change: change.is_lossy):
        if freedom.lossy or not change.is_lossy:
            needed = change._replace(reason="frees memory that the context needs")
            leaner = _nearest_layout(Candidate(source, (needed,)).chosen, freedom.layout)
            if leaner.context > (0 if _stages(leaner) < _stages(nearest) else 2 * nearest.context):
                return leaner
    return nearest


def _stages(candidate: Candidate) -> int:
    return Layout.of(candidate.chosen.launch).pp


def _nearest_layout(source: Evaluation, may_refit: bool) -> Candidate:
    as_asked = Candidate(source)
    if not (may_refit and source.scenario.has_target):
        return as_asked
    devices, asked = device_count(source), Layout.of(source.launch)
    if asked.ranks <= devices and as_asked.context >= wanted_context(source):
        return as_asked
    # Replicas are for a load to ask for.
    options = [option for option in layouts(source, devices) if option[0].dp <= asked.dp]

    def distance(option: tuple[Layout, Change]) -> tuple[int, ...]:
        """No new stages, then the fewest ranks that are no fewer than the source's."""
        layout, change = option
        lost_ranks = max(min(asked.ranks, devices) - layout.ranks, 0)
        changed = len(change.applied_to(source.launch).settings)
        return layout.pp, lost_ranks, layout.ranks, abs(layout.tp - asked.tp), changed

    options.sort(key=distance)
    if not options:
        return as_asked.plus(_users_sizes_alone(source)) if source.scenario.cpu_host else as_asked
    if not source.scenario.can_size_model:
        return _fit_blind(as_asked, options, devices)
    nearest = [as_asked.plus(change) for _, change in options]
    wanted = wanted_context(source)
    if whole := next((candidate for candidate in nearest if candidate.context >= wanted), None):
        return whole
    # The context must shrink. Stages slow every request, so they must at least double it.
    staying = [as_asked] if asked.ranks <= devices else []
    if (roomiest := max([*staying, *nearest], key=_worth)).context:
        return roomiest
    # Nothing works, so report the figures of the layout that comes closest.
    return as_asked.plus(max(options, key=lambda o: (o[0].replica_ranks, -o[0].pp, -o[0].dp))[1])


def _worth(candidate: Candidate) -> float:
    return candidate.context / (2 if _stages(candidate) > 1 else 1)


def _users_sizes_alone(source: Evaluation) -> Change:
    """More ranks than NUMA nodes share them, so the source's own would only crowd the user's."""
    launch = source.launch
    sizes = (launch.number(key, 1) if launch.is_pinned(key) else 1 for key in (TP, PP, DP))
    return layout_change(source, Layout(*sizes))


def _fit_blind(
    as_asked: Candidate, options: list[tuple[Layout, Change]], devices: int
) -> Candidate:
    """With the model unknown, ranks only merge, and only where memory is known to suffice.

    A divisor of a TP that works also works. A CPU's ranks share the same memory however many
    they are; for GPUs, the catalogue may state the memory that the model needs.
    """
    source = as_asked.source
    scenario, asked = source.scenario, Layout.of(source.launch)
    for layout, change in options if asked.ranks > devices else ():
        memory = sum(gpu.memory_bytes for gpu in scenario.gpus[: layout.replica_ranks])
        has_room = bool(scenario.cpu_host) or 0 < scenario.stated_memory_bytes <= memory
        keeps_replica = layout[:2] == asked[:2]
        if keeps_replica or (has_room and asked.tp % layout.tp == 0 and layout.pp <= asked.pp):
            return as_asked.plus(change)
    return as_asked
