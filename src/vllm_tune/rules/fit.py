"""Whether the model fits its ranks, its memory and its workload."""

from collections.abc import Iterator

from vllm_tune.engine.defaults import EAGER, FRACTION, LENGTH, TOKENS, model_lengths
from vllm_tune.engine.layout import (
    CONTEXT_RANKS,
    context_problem,
    cpu_expert_problem,
    group_problem,
    head_problem,
    is_unprepared_pipeline,
    pipeline_problem,
    shard_problem,
    tp_sizes,
)
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Problem, RuleSet
from vllm_tune.settings.launch import Change
from vllm_tune.settings.ranks import DP, EP, PP, TP, Layout, local_ranks, uses_ray
from vllm_tune.units import gib

RULES: RuleSet[Evaluation] = RuleSet("Fit, given a target")


@RULES.rule("error")
def tp_heads(evaluation: Evaluation) -> Iterator[Problem]:
    """The model's heads, widths or layers do not divide among the ranks."""
    model, layout = evaluation.scenario.model, Layout.of(evaluation.launch)
    if model and (problem := head_problem(model, layout)):
        offered = tp_sizes(evaluation.scenario.platform, 16)
        sizes = [str(tp) for tp in offered if not head_problem(model, Layout(tp))]
        yield Problem(TP, problem, f"Use a TP of {', '.join(sizes)}; PP and DP can use the rest.")


@RULES.rule("error")
def cpu_group_size(evaluation: Evaluation) -> Iterator[Problem]:
    """CPU ranks on one machine exchange tensors through shared memory, in TP groups of 2, 3,
    4 or 8 and pipelines of at most 8. Any other size fails at the first forward pass."""
    if problem := group_problem(evaluation.launch, evaluation.scenario):
        yield Problem(TP, problem, "Use one of those sizes; DP can use the other nodes.")


@RULES.rule("error")
def cpu_expert_layout(evaluation: Evaluation) -> Iterator[Problem]:
    """On a CPU, a mixture of experts runs neither with data parallelism nor with expert
    parallelism. The server may start, and then dies at its first forward pass."""
    if problem := cpu_expert_problem(evaluation.launch, evaluation.scenario):
        key = DP if Layout.of(evaluation.launch).dp > 1 else EP
        yield Problem(key, problem, "Use TP alone, and independent servers on the other nodes.")


@RULES.rule("warning")
def cpu_eager_pipeline(evaluation: Evaluation) -> Iterator[Problem]:
    """Before 0.34, an eager pipeline on a CPU dies at its first request under model runner V1,
    which runs wherever Triton's CPU back end is missing. Seen on 0.32.0."""
    if is_unprepared_pipeline(evaluation.launch, evaluation.scenario):
        message = "without Triton for CPUs, an eager pipeline dies at its first request"
        change = Change.of({EAGER: None}, message)
        yield Problem(EAGER, message, "Let it compile.", change=change)


@RULES.rule("error")
def tp_quantization_blocks(evaluation: Evaluation) -> Iterator[Problem]:
    """A rank's shard of a layer is not a whole number of quantization blocks, or there
    are fewer experts than ranks."""
    scenario = evaluation.scenario
    if not scenario.model or head_problem(scenario.model, Layout.of(evaluation.launch)):
        return
    if problem := shard_problem(scenario.model, evaluation.launch, scenario):
        also = ", or --set enable-expert-parallel=true" if problem.is_in_experts else ""
        yield Problem(TP, problem.message, f"Use a smaller TP{also}.")


@RULES.rule("error")
def no_pipeline(evaluation: Evaluation) -> Iterator[Problem]:
    """vLLM's class for the model has no pipeline parallelism, as with Whisper and BERT, or
    the first stage is too short for the vision tower's outputs."""
    scenario, layout = evaluation.scenario, Layout.of(evaluation.launch)
    if scenario.model and (problem := pipeline_problem(scenario.model, layout, scenario.version)):
        yield Problem(PP, problem, "Use TP or DP instead.")


@RULES.rule("error")
def context_ranks(evaluation: Evaluation) -> Iterator[Problem]:
    """Decode context parallelism needs groups of TP ranks that hold the same KV heads, and
    full attention in every layer."""
    if problem := context_problem(evaluation.launch, evaluation.scenario.model):
        change = Change.of({CONTEXT_RANKS: None}, problem)
        yield Problem(CONTEXT_RANKS, problem, "Lower it, or raise TP.", change=change)


@RULES.rule("error")
def too_few_devices(evaluation: Evaluation) -> Iterator[Problem]:
    """The layout has more local ranks than the target has GPUs."""
    scenario, launch = evaluation.scenario, evaluation.launch
    if scenario.on_gpus and not uses_ray(launch):
        needed, present = local_ranks(launch), len(scenario.visible_gpus(launch))
        if needed > present:
            message = f"{Layout.of(launch)} needs {needed} GPUs here, and the target has {present}"
            yield Problem(TP, message, "Use fewer ranks, or let `vllm-tune convert` refit them.")


@RULES.rule("error")
def context_exceeds_model(evaluation: Evaluation) -> Iterator[Problem]:
    """`max-model-len` is above what the model's config allows, and
    `VLLM_ALLOW_LONG_MAX_MODEL_LEN` is not set."""
    scenario, launch = evaluation.scenario, evaluation.launch
    allowed = launch.is_on("VLLM_ALLOW_LONG_MAX_MODEL_LEN")
    if scenario.model and scenario.model.position_limit and not allowed:
        _, longest = model_lengths(scenario.model, scenario.version)
        if launch.number(LENGTH) > longest:
            message = f"{LENGTH} is {launch.number(LENGTH):,}, and the model allows {longest:,}"
            yield Problem(LENGTH, message, f"Use --max-model-len {longest}.")


@RULES.rule("error")
def context_below_workload(evaluation: Evaluation) -> Iterator[Problem]:
    """The workload's requests are longer than the context, so vLLM would reject them."""
    needed, length = evaluation.scenario.workload.request_tokens, evaluation.effective.max_model_len
    if needed > length > 0:
        message = f"requests of {needed:,} tokens exceed the context of {length:,}"
        yield Problem(LENGTH, message, "Raise it if the model allows, or shorten the requests.")


@RULES.rule("error")
def budget_below_item(evaluation: Evaluation) -> Iterator[Problem]:
    """The model must prefill an image or video in one step, and
    `max-num-batched-tokens` is too small for it."""
    item = evaluation.effective.item_tokens
    if 0 < (tokens := evaluation.launch.number(TOKENS)) < item:
        message = f"one multimodal item takes {item} tokens, above the budget of {tokens}"
        yield Problem(TOKENS, message, f"Raise it to {item}, or unset it.")


def _failure(evaluation: Evaluation, code: str, key: str | None, fix: str) -> Iterator[Problem]:
    found = evaluation.estimate
    if found and (failure := found.failure) and failure.code == code:
        yield Problem(key, f"{failure.message} (predicted)", fix)


@RULES.rule("error")
def no_memory_for_cache(evaluation: Evaluation) -> Iterator[Problem]:
    """The weights and overheads leave no memory for the KV cache. A shorter context
    does not help; more ranks or a quantized checkpoint do."""
    fallback = "Use more memory or more ranks, or a smaller or quantized model."
    yield from _failure(evaluation, "no-memory-for-cache", "model", fallback)
    scenario = evaluation.scenario
    if not evaluation.estimate and scenario.surely_lacks_memory(evaluation.launch):
        message = (
            f"the weights take over {gib(scenario.least_weights_bytes)}, more than the ranks have"
        )
        yield Problem("model", message, fallback)


@RULES.rule("error")
def context_exceeds_cache(evaluation: Evaluation) -> Iterator[Problem]:
    """One request of `max-model-len` does not fit the KV cache. vLLM finds that out only
    after loading the weights."""
    return _failure(evaluation, "context-exceeds-cache", LENGTH, "Give the cache more memory.")


@RULES.rule("error")
def too_few_mamba_blocks(evaluation: Evaluation) -> Iterator[Problem]:
    """A hybrid model needs a state block for each of `max-num-seqs` to capture its CUDA
    graphs, and the cache has fewer."""
    return _failure(evaluation, "too-few-mamba-blocks", "max-num-seqs", "Lower max-num-seqs.")


@RULES.rule("error")
def device_occupied(evaluation: Evaluation) -> Iterator[Problem]:
    """`gpu-memory-utilization` asks for more than is free on the GPU. A fraction of 1.0
    always does, unless the release sizes the cache itself."""
    return _failure(evaluation, "device-occupied", FRACTION, "Lower it, or free the GPU.")


@RULES.rule("error")
def warm_up_out_of_memory(evaluation: Evaluation) -> Iterator[Problem]:
    """The cache leaves too little for CUDA graphs and the sampler's warm-up. A warning
    when it is close."""
    fix = "Lower the fraction to 0.92 or less, or max-num-seqs to 512."
    yield from _failure(evaluation, "warm-up-out-of-memory", FRACTION, fix)
    if (found := evaluation.estimate) and not found.failure and found.budget.warm_up_is_tight:
        message = "the fraction leaves barely enough for CUDA graphs and warm-up (predicted)"
        yield Problem(FRACTION, message, fix, "warning")


@RULES.rule("warning")
def tight_fit(evaluation: Evaluation) -> Iterator[Problem]:
    """The context fits by less than the prediction's uncertainty."""
    found, is_auto = evaluation.estimate, evaluation.launch.flags.get(LENGTH) == "auto"
    if found and not (found.failure or found.holds_context or is_auto):
        message = (
            f"the context fits with {gib(found.spare_bytes)} to spare, "
            f"and the prediction may be off by {gib(found.budget.uncertainty_bytes)}"
        )
        yield Problem(LENGTH, message, "Shorten it, or use --max-model-len auto.")


@RULES.rule("warning")
def fraction_shrinks_cache(evaluation: Evaluation) -> Iterator[Problem]:
    """From 0.34, vLLM sizes a GPU's cache from what is really free. On a GPU of its own,
    `gpu-memory-utilization` then only takes cache away."""
    scenario, launch = evaluation.scenario, evaluation.launch
    if scenario.on_gpus and (launch.fraction(FRACTION) or 1) < 1:
        is_shared = any(gpu.is_shared for gpu in scenario.gpus)
        if evaluation.effective.extensible_cache and not is_shared:
            message = (
                f"vLLM {scenario.release.label} sizes the cache itself; a fraction only shrinks it"
            )
            yield Problem(FRACTION, message, f"Unless the GPU is shared: --unset {FRACTION}")


@RULES.rule("warning")
def front_end_starved(evaluation: Evaluation) -> Iterator[Problem]:
    """On a GPU host, the CPU quota is too small for vLLM's processes, or so far below the
    visible CPUs that thread pools sized from them get throttled."""
    scenario = evaluation.scenario
    if scenario.on_gpus and scenario.host and (quota := scenario.host.cpu_quota):
        needed, visible = 2 + local_ranks(evaluation.launch), len(scenario.host.allowed_cpus)
        if quota < needed or quota * 8 < visible:
            message = f"the CPU quota is {quota:g}, with {visible} CPUs visible and {needed} needed"
            yield Problem(None, message, "Raise the quota or use a cpuset; watch cpu.stat.")
