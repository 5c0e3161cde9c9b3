"""Whether the model fits its ranks, its memory and its workload."""

from collections.abc import Iterator

from vllm_tune.engine.defaults import FRACTION, LENGTH, TOKENS, model_lengths, resolve
from vllm_tune.engine.layout import head_problem, shard_problem
from vllm_tune.engine.remedies import remedies
from vllm_tune.rules.finding import Problem, RuleSet, Subject
from vllm_tune.settings.ranks import TP, Layout, local_ranks, uses_ray
from vllm_tune.units import gib

RULES: RuleSet[Subject] = RuleSet("Fit, given a target")
NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")


@RULES.rule("error")
def tp_heads(subject: Subject) -> Iterator[Problem]:
    """The model's heads, widths or layers do not divide among the ranks."""
    model, layout = subject.facts and subject.facts.model, Layout.of(subject.config)
    if model and (problem := head_problem(model, layout)):
        sizes = [str(tp) for tp in range(1, 17) if not head_problem(model, Layout(tp))]
        yield Problem(TP, problem, f"Use a TP of {', '.join(sizes)}; PP and DP can use the rest.")


@RULES.rule("error")
def tp_quantization_blocks(subject: Subject) -> Iterator[Problem]:
    """A rank's shard of a layer is not a whole number of quantization blocks, or there
    are fewer experts than ranks."""
    facts = subject.facts
    if not facts or not facts.model or head_problem(facts.model, Layout.of(subject.config)):
        return
    if problem := shard_problem(facts.model, subject.config, facts.version):
        also = ", or --set enable-expert-parallel=true" if "the experts" in problem else ""
        yield Problem(TP, problem, f"Use a smaller TP{also}.")


@RULES.rule("error")
def too_few_devices(subject: Subject) -> Iterator[Problem]:
    """The layout has more local ranks than the target has GPUs."""
    facts, config = subject.facts, subject.config
    if facts and facts.on_gpus and not uses_ray(config):
        needed, present = local_ranks(config), len(facts.visible_gpus(config))
        if needed > present:
            message = f"{Layout.of(config)} needs {needed} GPUs here, and the target has {present}"
            yield Problem(TP, message, "Use fewer ranks, or let `vllm-tune convert` refit them.")


@RULES.rule("error")
def context_exceeds_model(subject: Subject) -> Iterator[Problem]:
    """`max-model-len` is above what the model's config allows, and
    `VLLM_ALLOW_LONG_MAX_MODEL_LEN` is not set."""
    facts, config = subject.facts, subject.config
    allowed = config.env.get("VLLM_ALLOW_LONG_MAX_MODEL_LEN", "").lower() in ("1", "true")
    if facts and facts.model and facts.model.position_limit and not allowed:
        _, longest = model_lengths(facts.model, facts.version)
        if config.number(LENGTH) > longest:
            message = f"{LENGTH} is {config.number(LENGTH):,}, and the model allows {longest:,}"
            yield Problem(LENGTH, message, f"Use --max-model-len {longest}.")


@RULES.rule("error")
def context_below_workload(subject: Subject) -> Iterator[Problem]:
    """The workload's requests are longer than the context, so vLLM would reject them."""
    if facts := subject.facts:
        effective = (
            subject.estimate.effective if subject.estimate else resolve(subject.config, facts)
        )
        if facts.workload.request_tokens > effective.max_model_len > 0:
            message = (
                f"requests of {facts.workload.request_tokens:,} tokens exceed "
                f"the context of {effective.max_model_len:,}"
            )
            yield Problem(LENGTH, message, "Raise it if the model allows, or shorten the requests.")


@RULES.rule("error")
def budget_below_item(subject: Subject) -> Iterator[Problem]:
    """The model must prefill an image or video in one step, and
    `max-num-batched-tokens` is too small for it."""
    item = resolve(subject.config, subject.facts).item_tokens if subject.facts else 0
    if 0 < (tokens := subject.config.number(TOKENS)) < item:
        message = f"one multimodal item takes {item} tokens, above the budget of {tokens}"
        yield Problem(TOKENS, message, f"Raise it to {item}, or unset it.")


@RULES.rule("error")
def unsupported_dtype(subject: Subject) -> Iterator[Problem]:
    """The GPU has no bfloat16, or vLLM refuses float16 for this architecture."""
    facts, dtype = subject.facts, subject.config.text("dtype")
    if facts and facts.on_gpus and dtype == "bfloat16" and facts.gpus[0].lacks_bfloat16:
        yield Problem("dtype", f"{facts.gpus[0].name} has no bfloat16", "Use --set dtype=float16.")
    if (
        facts
        and facts.model
        and dtype in ("half", "float16")
        and facts.model.model_type in NO_FLOAT16
    ):
        yield Problem("dtype", "this architecture overflows in float16", "Use bfloat16 or float32.")


def _failure(subject: Subject, code: str, key: str | None, fallback: str) -> Iterator[Problem]:
    found = subject.estimate
    if subject.facts and found and (failure := found.failure) and failure.code == code:
        fixes = remedies(subject.config, subject.facts, found, subject.variants)
        fix = f"Try {'; or '.join(map(str, fixes))}." if fixes else fallback
        yield Problem(key, f"{failure.message} (predicted)", fix)


@RULES.rule("error")
def no_memory_for_cache(subject: Subject) -> Iterator[Problem]:
    """The weights and overheads leave no memory for the KV cache. A shorter context
    does not help; more ranks or a quantized checkpoint do."""
    fallback = "Use more memory or more ranks, or a smaller or quantized model."
    yield from _failure(subject, "no-memory-for-cache", "model", fallback)
    facts = subject.facts
    if facts and not subject.estimate and facts.surely_lacks_memory(subject.config):
        message = (
            f"the weights take over {gib(facts.least_weights_bytes)}, more than the ranks have"
        )
        yield Problem("model", message, fallback)


@RULES.rule("error")
def context_exceeds_cache(subject: Subject) -> Iterator[Problem]:
    """One request of `max-model-len` does not fit the KV cache. vLLM finds that out only
    after loading the weights."""
    return _failure(subject, "context-exceeds-cache", LENGTH, "Give the cache more memory.")


@RULES.rule("error")
def too_few_mamba_blocks(subject: Subject) -> Iterator[Problem]:
    """A hybrid model needs a state block for each of `max-num-seqs` to capture its CUDA
    graphs, and the cache has fewer."""
    return _failure(subject, "too-few-mamba-blocks", "max-num-seqs", "Lower max-num-seqs.")


@RULES.rule("error")
def device_occupied(subject: Subject) -> Iterator[Problem]:
    """`gpu-memory-utilization` asks for more than is free on the GPU. A fraction of 1.0
    always does, unless the release sizes the cache itself."""
    return _failure(subject, "device-occupied", FRACTION, "Lower it, or free the GPU.")


@RULES.rule("error")
def warm_up_out_of_memory(subject: Subject) -> Iterator[Problem]:
    """The cache leaves too little for CUDA graphs and the sampler's warm-up. A warning
    when it is close."""
    fix = "Lower the fraction to 0.92 or less, or max-num-seqs to 512."
    yield from _failure(subject, "warm-up-out-of-memory", FRACTION, fix)
    if (found := subject.estimate) and not found.failure and found.budget.warm_up_is_tight:
        message = "the fraction leaves barely enough for CUDA graphs and warm-up (predicted)"
        yield Problem(FRACTION, message, fix, "warning")


@RULES.rule("warning")
def tight_fit(subject: Subject) -> Iterator[Problem]:
    """The context fits by less than the prediction's uncertainty."""
    found, is_auto = subject.estimate, subject.config.flags.get(LENGTH) == "auto"
    if found and not (found.failure or found.holds_context or is_auto):
        message = (
            f"the context fits with {gib(found.spare_bytes)} to spare, "
            f"and the prediction may be off by {gib(found.budget.uncertainty_bytes)}"
        )
        yield Problem(LENGTH, message, "Shorten it, or use --max-model-len auto.")


@RULES.rule("warning")
def fraction_shrinks_cache(subject: Subject) -> Iterator[Problem]:
    """From 0.34, vLLM sizes a GPU's cache from what is really free. On a GPU of its own,
    `gpu-memory-utilization` then only takes cache away."""
    facts, config = subject.facts, subject.config
    if facts and facts.on_gpus and (config.fraction(FRACTION) or 1) < 1:
        is_shared = any(gpu.is_shared for gpu in facts.gpus)
        if resolve(config, facts).extensible_cache and not is_shared:
            message = (
                f"vLLM {subject.table.label} sizes the cache itself; a fraction only shrinks it"
            )
            yield Problem(FRACTION, message, f"Unless the GPU is shared: --unset {FRACTION}")


@RULES.rule("warning")
def front_end_starved(subject: Subject) -> Iterator[Problem]:
    """On a GPU host, the CPU quota is too small for vLLM's processes, or so far below the
    visible CPUs that thread pools sized from them get throttled."""
    facts = subject.facts
    if facts and facts.on_gpus and facts.host and (quota := facts.host.cpu_quota):
        needed, visible = 2 + local_ranks(subject.config), len(facts.host.allowed_cpus)
        if quota < needed or quota * 8 < visible:
            message = f"the CPU quota is {quota:g}, with {visible} CPUs visible and {needed} needed"
            yield Problem(None, message, "Raise the quota or use a cpuset; watch cpu.stat.")
