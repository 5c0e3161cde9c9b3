"""The moves worth trying for a config, its target and its workload."""

from collections.abc import Collection, Iterator
from dataclasses import replace

from vllm_tune.engine.cpu_backend import RESERVED_CORES
from vllm_tune.engine.defaults import LARGEST_BUDGET, LENGTH, SEQS, TOKENS, model_lengths, resolve
from vllm_tune.engine.remedies import longest_safe_length
from vllm_tune.engine.scenario import Scenario
from vllm_tune.measure.doctor.limits import Limit
from vllm_tune.measure.sweep.search import Knob, Space
from vllm_tune.measure.sweep.trial import Candidate
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search.cpu_threads import worker_nodes
from vllm_tune.search.layouts import all_layouts
from vllm_tune.search.tune import tune
from vllm_tune.settings.launch import Launch, Origin, Setting
from vllm_tune.settings.ranks import BIND, DP, PP, TP, Layout
from vllm_tune.units import ceil_div
from vllm_tune.workload import TYPICAL_INPUT_TOKENS

STAGES = ("parallel-layout", "scheduler", "runtime", "concurrency", "context")
# Stands for env.sh's search for Intel OpenMP and tcmalloc.
PRELOAD = "preload"
SCHEDULER_KEYS = (SEQS, TOKENS)
SMALLEST_BUDGET, LONG_PROMPT, BUSY_FRONT_END, SMALL_BATCH = 256, 1024, 64, 32


def decisions(candidate: Candidate, reason: str = "") -> list[Setting]:
    return [
        Setting(key, value, reason, Origin.MEASURED, is_variable=key.isupper())
        for key, value in candidate.items()
        if key != PRELOAD
    ]


def configured(launch: Launch, candidate: Candidate, reason: str = "") -> Launch:
    changed = launch.apply(decisions(candidate, reason))
    return replace(changed, preloads=candidate.get(PRELOAD, launch.preloads))


def _values(launch: Launch) -> Candidate:
    return {**launch.flags, **launch.env, PRELOAD: launch.preloads}


def _difference(launch: Launch, other: Launch) -> Candidate:
    before, after = _values(launch), _values(other)
    return {key: after.get(key) for key in {**before, **after} if before.get(key) != after.get(key)}


def build_space(evaluation: Evaluation, stages: Collection[str], allow_lossy: bool) -> Space:
    launch, scenario = evaluation.launch, evaluation.scenario
    known_errors = {finding.code for finding in evaluation.errors}

    def normalise(candidate: Candidate) -> Candidate | None:
        trial = configured(launch, candidate)
        found = Evaluation(trial, scenario).errors
        return None if {f.code for f in found} - known_errors else _difference(launch, trial)

    knobs = [Knob("our policies", [_policy_move(launch, scenario, stages)])]
    knobs += _layout_knobs(launch, scenario) if "parallel-layout" in stages else ()
    knobs += _runtime_knobs(launch, scenario, allow_lossy) if "runtime" in stages else ()
    knobs += _scheduler_knobs(launch, scenario) if "scheduler" in stages else ()
    has_objective = bool(scenario.workload.ttft_sla_ms or scenario.workload.tpot_sla_ms)
    return Space(
        scenario.workload,
        [knob._replace(moves=[move for move in knob.moves if normalise(move)]) for knob in knobs],
        normalise,
        finds_concurrency="concurrency" in stages and has_objective,
        contexts=list(_contexts(launch, scenario)) if "context" in stages else (),
    )


def _policy_move(launch: Launch, scenario: Scenario, stages: Collection[str]) -> Candidate:
    """Everything that `convert` would change, as one leap."""
    if not {"runtime", "parallel-layout", "scheduler"} & set(stages):
        return {}
    # A sweep is about speed, so the context stays what the user has.
    pinned = launch.what_if({LENGTH: launch.flags.get(LENGTH)})
    move = dict(
        _difference(
            launch, tune(pinned, scenario, "parallel-layout" in stages, "scheduler" in stages)
        )
    )
    # A batch narrower than the input's gains nothing, and would cap a busier day.
    if move.get(SEQS, 0) < resolve(launch, scenario).max_num_seqs:
        move.pop(SEQS, None)
    if "runtime" not in stages:
        return {key: value for key, value in move.items() if key in SCHEDULER_KEYS}
    return move


def _layout_knobs(launch: Launch, scenario: Scenario) -> Iterator[Knob]:
    host = scenario.cpu_host
    devices = len(worker_nodes(host)) if host else len(scenario.visible_gpus(launch))
    layouts = [layout for layout in all_layouts(devices, launch, scenario) if layout.pp == 1]
    for tp in sorted({layout.tp for layout in layouts}, reverse=True):
        widest = max(layout for layout in layouts if layout.tp == tp)
        if widest != Layout.of(launch) and widest.dp <= (scenario.workload.in_flight or 1):
            asked = launch.what_if(
                {**dict(zip((TP, PP, DP), widest, strict=True)), LENGTH: launch.flags.get(LENGTH)}
            )
            tuned = tune(asked, scenario, refit_layout=True, tune_scheduler=True)
            # Every key that another layout may have set, so that this one replaces it whole.
            keys = (TP, PP, DP, BIND, SEQS, "gpu-memory-utilization")
            yield Knob(f"layout {widest}", [{key: _values(tuned).get(key) for key in keys}])


def _runtime_knobs(launch: Launch, scenario: Scenario, allow_lossy: bool) -> Iterator[Knob]:
    effective, requests = resolve(launch, scenario), scenario.workload.in_flight or 1
    if scenario.cpu_host:
        stored = scenario.model and scenario.model.dtype
        # Narrowing a float32 model that runs as float32 would lose precision.
        if effective.dtype != "float32" or stored != "float32" or allow_lossy:
            yield Knob(
                "dtype", [{"dtype": "bfloat16" if effective.dtype == "float32" else "float32"}]
            )
        if launch.env.get(BIND, "auto") == "auto":
            yield Knob(
                "threads",
                [{RESERVED_CORES: None if launch.env.get(RESERVED_CORES) == "0" else "0"}],
            )
    elif scenario.on_gpus:
        if requests <= SMALL_BATCH:
            yield Knob("performance-mode", [{"performance-mode": "interactivity"}])
        elif requests > effective.max_num_seqs:
            yield Knob("performance-mode", [{"performance-mode": "throughput"}], Limit.BATCH.value)
        if launch.switch("enforce-eager"):
            yield Knob("graphs", [{"enforce-eager": None}])
        if allow_lossy:
            yield Knob("kv-cache-dtype", [{"kv-cache-dtype": "fp8"}], Limit.CACHE.value)
    is_quiet = requests < BUSY_FRONT_END
    servers = [{"api-server-count": effective.api_servers * factor} for factor in (2, 4)]
    yield Knob("API servers", servers, Limit.FRONT_END.value, is_quiet)
    yield Knob("stream-interval", [{"stream-interval": 4}], Limit.FRONT_END.value, is_quiet)


def _scheduler_knobs(launch: Launch, scenario: Scenario) -> Iterator[Knob]:
    """A limit that the workload never reaches cannot bind, so it is not tried."""
    effective, workload = resolve(launch, scenario), scenario.workload
    requests = ceil_div(workload.in_flight or 1, effective.layout.dp)
    prompt, budget = workload.input_tokens or TYPICAL_INPUT_TOKENS, effective.max_num_batched_tokens
    if effective.max_num_seqs < requests:
        yield Knob("wider batch", [{SEQS: requests}], Limit.BATCH.value)
    if requests > 1:
        narrower = min(requests, effective.max_num_seqs) // 2
        yield Knob(
            "narrower batch", [{SEQS: narrower}], Limit.CACHE.value, not workload.tpot_sla_ms
        )
    larger = [
        n for n in (4 * budget, 16 * budget) if n // 4 < requests * prompt and n <= LARGEST_BUDGET
    ]
    yield Knob("larger budget", [{TOKENS: n} for n in larger], Limit.BUDGET.value)
    smaller = [n for n in (budget // 4, budget // 16) if SMALLEST_BUDGET <= n < requests * prompt]
    yield Knob("smaller budget", [{TOKENS: n} for n in smaller])
    if prompt > LONG_PROMPT and requests > 1 and (workload.ttft_sla_ms or workload.tpot_sla_ms):
        yield Knob("long prefill", [{"long-prefill-token-threshold": min(prompt, budget) // 2}])


def _contexts(launch: Launch, scenario: Scenario) -> Iterator[tuple[int, Candidate]]:
    current = resolve(launch, scenario).max_model_len
    longest = model_lengths(scenario.model, scenario.version)[1] if scenario.model else current
    predicted = longest_safe_length(launch, scenario, longest) or current
    for length in sorted(
        {max(predicted, current) >> shift for shift in range(3)} - {0}, reverse=True
    ):
        yield length, {} if length <= current else {LENGTH: length}
