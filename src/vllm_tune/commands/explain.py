"""The memory, real defaults and speed that a launch will get, as it is written."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

from vllm_tune.catalogue.recipe import Recipe, Server
from vllm_tune.commands.inputs import Inputs, Target
from vllm_tune.commands.inspect import inspect
from vllm_tune.commands.options import PROCESS_HELP, SourceOptions, recipe
from vllm_tune.commands.translate import Overrides, translate
from vllm_tune.documents.records import as_json
from vllm_tune.engine.defaults import FRACTION, LENGTH, SEQS, TOKENS, prefill_steps
from vllm_tune.engine.estimate import Estimate
from vllm_tune.engine.overheads import is_measured
from vllm_tune.engine.scenario import TARGET_OPTIONS
from vllm_tune.engine.speed.curve import LoadPoint, load_curve
from vllm_tune.engine.speed.performance import Performance
from vllm_tune.errors import CannotEstimateError, UsageError
from vllm_tune.hardware.accelerators import MAX_DEVICES, accelerator_of, platform_of
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding
from vllm_tune.search.fixes import Fix, advised, fixes
from vllm_tune.settings.launch import Origin, Value
from vllm_tune.settings.placeholders import unmark
from vllm_tune.settings.ranks import Layout, local_ranks
from vllm_tune.workload import Workload

NO_ESTIMATE = "Start vLLM with `max-model-len: auto`, then run `vllm-tune doctor --log`."
GPU_BASIS = "Memory overheads were fitted on H100s, one and several, and on H200s"
CPU_BASIS = "Memory overheads were measured on an AVX2 CPU with vLLM 0.32.0"


@dataclass(frozen=True, kw_only=True, eq=False, repr=False)
class ExplainOptions(SourceOptions):
    process: str | None = recipe("NAME", PROCESS_HELP)


class Shape(NamedTuple):
    layers: int
    attention_heads: int
    kv_heads: int
    head_size: int


class Admission(NamedTuple):
    """How the workload's requests meet the cache and the token budget."""

    request_tokens: int
    requests_at_once: int | None
    prefill_steps: int
    prefill_steps_under_load: int


class EffectiveValue(NamedTuple):
    value: Value
    # default, config or --set.
    origin: str


@dataclass(frozen=True, kw_only=True)
class Outline:
    """What needs no memory estimate."""

    title: str
    vllm_version: str
    fits: bool | None
    unmodelled: tuple[str, ...]
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    layout: Layout
    cudagraph_capture_sizes: tuple[int, ...]
    speculative_tokens: int
    model: Shape | None
    findings: tuple[Finding, ...]
    notes: tuple[str, ...]


@dataclass(frozen=True, kw_only=True)
class Explanation(Outline):
    """Every figure is a prediction, and every size is that of the tightest rank."""

    # fits, tight, unverified, does not fit, or refused for a reason other than memory.
    verdict: str
    predicted: bool = True
    basis: str
    kv_cache_tokens: int
    max_concurrency: float
    kv_cache_blocks: int
    longest_context: int
    spare_bytes: int
    total_bytes: int
    weights_bytes: int
    # Part of the weights.
    lora_bytes: int
    activation_bytes: int
    runtime_bytes: int
    graph_bytes: int
    kv_cache_bytes: int
    uncertainty_bytes: int
    workload: Admission
    settings: Mapping[str, EffectiveValue]
    fixes: tuple[Fix, ...]
    stated_workload: Workload
    # None without a workload, and when `no_performance` says why there is no figure.
    performance: Performance | None
    no_performance: str | None
    load_curve: tuple[LoadPoint, ...]

    @property
    def memory_parts(self) -> dict[str, int]:
        overhead = self.activation_bytes + self.runtime_bytes + self.graph_bytes
        cache = max(self.kv_cache_bytes, 0)
        used = {"weights": self.weights_bytes, "overhead": overhead, "KV cache": cache}
        return used | {"left free": max(self.total_bytes - sum(used.values()), 0)}


def explain(options: ExplainOptions, inputs: Inputs | None = None) -> Explanation:
    """Predict what a launch gets on its first start. It is judged as written, and not tuned."""
    inputs, overrides = inputs or Inputs(), Overrides.of(options)
    target = inputs.target(options)
    source = inputs.recipe(options, target)
    servers = {server.name: server for server in source.servers}
    if options.process and options.process not in servers:
        raise UsageError(f"there is no process {options.process}", f"Use {', '.join(servers)}.")
    server = servers[options.process] if options.process else source.servers[0]
    if not target.has_hardware:
        target = _recipes_own_target(source, server, target, overrides, inputs)
    evaluation = inspect(source, target, overrides, server)
    outline = _outline(evaluation, source)
    if found := evaluation.estimate:
        return _explanation(outline, evaluation, found)
    assert evaluation.gap
    raise _refusal(evaluation.gap, outline)


def _recipes_own_target(
    source: Recipe, server: Server, target: Target, overrides: Overrides, inputs: Inputs
) -> Target:
    if gpu := accelerator_of(source.hardware):
        launch = translate(server, overrides, target.table, as_written=True)
        return target._replace(gpus=(gpu,) * min(local_ranks(launch), MAX_DEVICES))
    if platform_of(source.hardware) == "cpu":
        return target._replace(host=inputs.host(None))
    raise UsageError("explain needs a target", f"Add {TARGET_OPTIONS}.")


def _refusal(gap: CannotEstimateError, outline: Outline) -> CannotEstimateError:
    """The defaults do not depend on the memory model, so they are still worth telling."""
    defaults = f"{SEQS} {outline.max_num_seqs} and {TOKENS} {outline.max_num_batched_tokens}"
    found = "".join(f"\nAlso: {finding.message}. {finding.fix}" for finding in outline.findings)
    next_step = f"{gap.next_step or NO_ESTIMATE} It would run with {defaults}.{found}"
    refusal = CannotEstimateError(f"cannot estimate: {gap.cause}", next_step, "cannot-estimate")
    refusal.partial_result = {"kv_cache_tokens": None, **as_json(outline)}
    return refusal


def _outline(evaluation: Evaluation, source: Recipe) -> Outline:
    scenario, effective = evaluation.scenario, evaluation.effective
    shape = None
    if model := scenario.model:
        shape = Shape(len(model.layers), model.attention_heads, model.kv_heads, model.head_size)
    return Outline(
        title=f"{unmark(evaluation.launch.text('model'))} on {scenario.hardware_name}",
        vllm_version=scenario.release.label,
        fits=evaluation.fits,
        unmodelled=evaluation.unmodelled,
        max_model_len=effective.max_model_len,
        max_num_seqs=effective.max_num_seqs,
        max_num_batched_tokens=effective.max_num_batched_tokens,
        layout=effective.layout,
        cudagraph_capture_sizes=effective.capture_sizes,
        speculative_tokens=effective.speculative_tokens,
        model=shape,
        findings=advised(evaluation),
        notes=source.notes,
    )


def _explanation(outline: Outline, evaluation: Evaluation, found: Estimate) -> Explanation:
    scenario, budget = evaluation.scenario, found.budget
    basis = CPU_BASIS
    if scenario.on_gpus:
        basis = GPU_BASIS + (
            "" if is_measured(scenario, found.effective) else "; the margin is wider here"
        )
    performance, speed_gap = evaluation.performance, evaluation.speed_gap
    return Explanation(
        **vars(outline),
        verdict=_verdict(evaluation, found),
        basis=basis,
        kv_cache_tokens=found.kv_cache_tokens,
        max_concurrency=found.max_concurrency,
        kv_cache_blocks=found.blocks,
        longest_context=found.longest_context,
        spare_bytes=found.spare_bytes,
        total_bytes=budget.total_bytes,
        weights_bytes=budget.weights_bytes,
        lora_bytes=budget.lora_bytes,
        activation_bytes=budget.activation_bytes,
        runtime_bytes=budget.runtime_bytes,
        graph_bytes=budget.graph_bytes,
        kv_cache_bytes=budget.kv_cache_bytes,
        uncertainty_bytes=budget.uncertainty_bytes,
        workload=_admission(evaluation, found),
        settings=_settings(evaluation, found),
        fixes=fixes(evaluation),
        stated_workload=scenario.workload,
        performance=performance,
        no_performance=speed_gap.cause if speed_gap else None,
        load_curve=load_curve(evaluation.launch, scenario, found) if performance else (),
    )


def _verdict(evaluation: Evaluation, found: Estimate) -> str:
    if evaluation.errors and not found.failure:
        return "refused"
    return "unverified" if evaluation.fits is None else found.verdict


def _admission(evaluation: Evaluation, found: Estimate) -> Admission:
    workload, effective = evaluation.scenario.workload, found.effective
    capacity = found.requests_held(workload.request_tokens) if workload.request_tokens else None
    return Admission(
        workload.request_tokens,
        None if capacity is None else capacity * effective.layout.dp,
        *prefill_steps(evaluation.launch, effective, workload.input_tokens or 0),
    )


def _settings(evaluation: Evaluation, found: Estimate) -> dict[str, EffectiveValue]:
    launch, effective = evaluation.launch, found.effective
    blocks = [group.block_size for group in found.cache.groups if group.block_size]
    values: dict[str, Any] = {
        LENGTH: effective.max_model_len,
        SEQS: effective.max_num_seqs,
        TOKENS: effective.max_num_batched_tokens,
        FRACTION: effective.fraction,
        "dtype": effective.dtype,
        "kv-cache-dtype": effective.cache_dtype,
        "block-size": min(blocks, default=effective.block_size),
        "enable-prefix-caching": effective.prefix_caching,
        "enable-chunked-prefill": effective.chunked_prefill,
        "async-scheduling": effective.async_scheduling,
        "optimization-level": effective.optimization_level,
        "max-cudagraph-capture-size": max(effective.capture_sizes, default=0),
        "api-server-count": effective.api_servers,
        "renderer-num-workers": launch.number("renderer-num-workers", 1),
        "stream-interval": launch.number("stream-interval", 1),
        "scheduling-policy": launch.text("scheduling-policy", "fcfs"),
    }

    def origin(key: str) -> str:
        if key not in launch.flags:
            return "default"
        return "--set" if launch.origin(key) is Origin.USER else "config"

    return {key: EffectiveValue(value, origin(key)) for key, value in values.items()}
