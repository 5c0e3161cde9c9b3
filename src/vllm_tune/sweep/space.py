"""The moves worth trying for a config, its target and its workload."""

from collections.abc import Collection, Iterator

from vllm_tune.doctor.limits import Limit
from vllm_tune.engine.cpu_backend import RESERVED_CORES
from vllm_tune.engine.defaults import LARGEST_BUDGET, LENGTH, SEQS, TOKENS, model_lengths, resolve
from vllm_tune.engine.facts import Facts
from vllm_tune.engine.remedies import longest_safe_length
from vllm_tune.policy.cpu_threads import worker_nodes
from vllm_tune.policy.layouts import all_layouts
from vllm_tune.policy.tune import tune
from vllm_tune.rules.finding import Subject, errors
from vllm_tune.rules.run import check_settings
from vllm_tune.settings.config import Config, Decision, Origin
from vllm_tune.settings.ranks import BIND, DP, PP, TP, Layout
from vllm_tune.sweep.search import Knob, Space
from vllm_tune.sweep.trial import Candidate
from vllm_tune.units import ceil_div
from vllm_tune.workload import TYPICAL_INPUT_TOKENS

STAGES = ("parallel-layout", "scheduler", "runtime", "concurrency", "context")
# Stands for env.sh's search for Intel OpenMP and tcmalloc.
PRELOAD = "preload"
SCHEDULER_KEYS = (SEQS, TOKENS)
SMALLEST_BUDGET, LONG_PROMPT, BUSY_FRONT_END, SMALL_BATCH = 256, 1024, 64, 32


def decisions(candidate: Candidate, reason: str = "") -> list[Decision]:
    return [
        Decision(key, value, reason, Origin.MEASURED, is_variable=key.isupper())
        for key, value in candidate.items()
        if key != PRELOAD
    ]


def configured(config: Config, candidate: Candidate, reason: str = "") -> Config:
    changed = config.apply(decisions(candidate, reason))
    return changed._replace(preloads=candidate.get(PRELOAD, config.preloads))


def _values(config: Config) -> Candidate:
    return {**config.flags, **config.env, PRELOAD: config.preloads}


def _difference(config: Config, other: Config) -> Candidate:
    before, after = _values(config), _values(other)
    return {key: after.get(key) for key in {**before, **after} if before.get(key) != after.get(key)}


def build_space(subject: Subject, stages: Collection[str], allow_lossy: bool) -> Space:
    config, facts = subject.config, subject.facts
    assert facts
    known_errors = {finding.code for finding in errors(check_settings(subject))}

    def normalise(candidate: Candidate) -> Candidate | None:
        trial = configured(config, candidate)
        found = errors(check_settings(Subject(trial, subject.table, facts)))
        return None if {f.code for f in found} - known_errors else _difference(config, trial)

    knobs = [Knob("our policies", [_policy_move(config, facts, stages)])]
    knobs += _layout_knobs(config, facts) if "parallel-layout" in stages else ()
    knobs += _runtime_knobs(config, facts, allow_lossy) if "runtime" in stages else ()
    knobs += _scheduler_knobs(config, facts) if "scheduler" in stages else ()
    has_objective = bool(facts.workload.ttft_sla_ms or facts.workload.tpot_sla_ms)
    return Space(
        facts.workload,
        [knob._replace(moves=[move for move in knob.moves if normalise(move)]) for knob in knobs],
        normalise,
        finds_concurrency="concurrency" in stages and has_objective,
        contexts=list(_contexts(config, facts)) if "context" in stages else (),
    )


def _policy_move(config: Config, facts: Facts, stages: Collection[str]) -> Candidate:
    """Everything that `convert` would change, as one leap."""
    if not {"runtime", "parallel-layout", "scheduler"} & set(stages):
        return {}
    # A sweep is about speed, so the context stays what the user has.
    pinned = config.what_if({LENGTH: config.flags.get(LENGTH)})
    move = dict(
        _difference(config, tune(pinned, facts, "parallel-layout" in stages, "scheduler" in stages))
    )
    # A batch narrower than the input's gains nothing, and would cap a busier day.
    if move.get(SEQS, 0) < resolve(config, facts).max_num_seqs:
        move.pop(SEQS, None)
    if "runtime" not in stages:
        return {key: value for key, value in move.items() if key in SCHEDULER_KEYS}
    return move


def _layout_knobs(config: Config, facts: Facts) -> Iterator[Knob]:
    host = facts.cpu_host
    devices = len(worker_nodes(host)) if host else len(facts.visible_gpus(config))
    layouts = [layout for layout in all_layouts(devices, config, facts) if layout.pp == 1]
    for tp in sorted({layout.tp for layout in layouts}, reverse=True):
        widest = max(layout for layout in layouts if layout.tp == tp)
        if widest != Layout.of(config) and widest.dp <= (facts.workload.in_flight or 1):
            asked = config.what_if(
                {**dict(zip((TP, PP, DP), widest, strict=True)), LENGTH: config.flags.get(LENGTH)}
            )
            tuned = tune(asked, facts, refit_layout=True, tune_scheduler=True)
            # Every key that another layout may have set, so that this one replaces it whole.
            keys = (TP, PP, DP, BIND, SEQS, "gpu-memory-utilization")
            yield Knob(f"layout {widest}", [{key: _values(tuned).get(key) for key in keys}])


def _runtime_knobs(config: Config, facts: Facts, allow_lossy: bool) -> Iterator[Knob]:
    effective, requests = resolve(config, facts), facts.workload.in_flight or 1
    if facts.cpu_host:
        stored = facts.model and facts.model.dtype
        # Narrowing a float32 model that runs as float32 would lose precision.
        if effective.dtype != "float32" or stored != "float32" or allow_lossy:
            yield Knob(
                "dtype", [{"dtype": "bfloat16" if effective.dtype == "float32" else "float32"}]
            )
        if config.env.get(BIND, "auto") == "auto":
            yield Knob(
                "threads",
                [{RESERVED_CORES: None if config.env.get(RESERVED_CORES) == "0" else "0"}],
            )
    elif facts.on_gpus:
        if requests <= SMALL_BATCH:
            yield Knob("performance-mode", [{"performance-mode": "interactivity"}])
        elif requests > effective.max_num_seqs:
            yield Knob("performance-mode", [{"performance-mode": "throughput"}], Limit.BATCH.value)
        if config.switch("enforce-eager"):
            yield Knob("graphs", [{"enforce-eager": None}])
        if allow_lossy:
            yield Knob("kv-cache-dtype", [{"kv-cache-dtype": "fp8"}], Limit.CACHE.value)
    is_quiet = requests < BUSY_FRONT_END
    servers = [{"api-server-count": effective.api_servers * factor} for factor in (2, 4)]
    yield Knob("API servers", servers, Limit.FRONT_END.value, is_quiet)
    yield Knob("stream-interval", [{"stream-interval": 4}], Limit.FRONT_END.value, is_quiet)


def _scheduler_knobs(config: Config, facts: Facts) -> Iterator[Knob]:
    """A limit that the workload never reaches cannot bind, so it is not tried."""
    effective, workload = resolve(config, facts), facts.workload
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


def _contexts(config: Config, facts: Facts) -> Iterator[tuple[int, Candidate]]:
    current = resolve(config, facts).max_model_len
    longest = model_lengths(facts.model, facts.version)[1] if facts.model else current
    predicted = longest_safe_length(config, facts, longest) or current
    for length in sorted(
        {max(predicted, current) >> shift for shift in range(3)} - {0}, reverse=True
    ):
        yield length, {} if length <= current else {LENGTH: length}
