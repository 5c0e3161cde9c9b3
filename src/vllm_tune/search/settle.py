"""The settings that follow from a layout and the knobs: placement, memory and context."""

import bisect
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

from vllm_tune.engine.api_servers import API_SERVER_COUNT, api_servers, needing_one
from vllm_tune.engine.defaults import (
    CACHE_BYTES,
    CPU_CACHE_GIB,
    DEFAULT_FRACTION,
    EAGER,
    FRACTION,
    LENGTH,
    SEQS,
    TOKENS,
    model_lengths,
    resolve,
)
from vllm_tune.engine.layout import is_unprepared_pipeline
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.search.cpu_memory import memory
from vllm_tune.search.cpu_threads import threads
from vllm_tune.settings.launch import Setting
from vllm_tune.settings.ranks import BIND
from vllm_tune.units import GIB, power_of_two_above, round_lengths

# What these policies decide for any launch, and no knob turns.
SETTLED = (FRACTION, LENGTH, CACHE_BYTES, CPU_CACHE_GIB, BIND, "OMP_NUM_THREADS")
# The CPU needs the rest of a unified memory.
UNIFIED_FRACTION = 0.8
SHARED_FRACTION = 0.9
# For our CUDA context, and for the other tenant to grow.
SHARED_MARGIN_BYTES = 2 * GIB
# The batch of vLLM's smaller GPUs. Memory that is still short is not the sampler's doing.
MODEST_BATCH = 256


def what_if(evaluation: Evaluation, key: str, value: object) -> Evaluation:
    return replace(evaluation, launch=evaluation.launch.what_if({key: value}))


def longest_safe_length(evaluation: Evaluation, at_most: int) -> int | None:
    """The longest round length that surely fits, and is not under the workload's."""

    def overflows(length: int) -> bool:
        found = what_if(evaluation, LENGTH, length).estimate
        return not (found and found.holds_context)

    needed = evaluation.scenario.workload.longest_request
    lengths = sorted(
        n for n in {needed, *round_lengths(at_most)} if 0 < n <= at_most and n >= needed
    )
    fitting = bisect.bisect(lengths, False, key=overflows)
    return lengths[fitting - 1] if fitting else None


def _context_within_model(evaluation: Evaluation) -> Iterator[Setting]:
    scenario = evaluation.scenario
    if not scenario.model or not scenario.model.position_limit:
        return
    _, longest = model_lengths(scenario.model, scenario.version)
    length = resolve(evaluation.launch, scenario).max_model_len
    needed = scenario.workload.longest_request
    if length > longest and not evaluation.launch.is_on("VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        yield Setting(LENGTH, longest, f"lowered from {length:,}, which the model does not allow")
    elif length < needed <= longest and evaluation.launch.flags.get(LENGTH) != "auto":
        yield Setting(LENGTH, needed, f"raised from {length:,} to hold the workload's requests")


def _cpu_threads(evaluation: Evaluation) -> Iterable[Setting]:
    host = evaluation.scenario.cpu_host
    return threads(evaluation.launch, host, evaluation.scenario) if host else ()


def _cpu_memory(evaluation: Evaluation) -> Iterable[Setting]:
    host = evaluation.scenario.cpu_host
    return memory(evaluation.launch, host, evaluation.scenario) if host else ()


def _cpu_pipeline(evaluation: Evaluation) -> Iterator[Setting]:
    if is_unprepared_pipeline(evaluation.launch, evaluation.scenario):
        yield Setting(EAGER, None, "on a CPU, this release's pipelines need a warm-up")


def _one_api_server(evaluation: Evaluation) -> Iterator[Setting]:
    if (setting := needing_one(evaluation.launch)) and api_servers(evaluation.launch) > 1:
        yield Setting(API_SERVER_COUNT, 1, f"{setting} needs a single API server")


def _gpu_dtype(evaluation: Evaluation) -> Iterator[Setting]:
    """Only where the source's own choice cannot start; vLLM's default does the same."""
    scenario = evaluation.scenario
    is_bfloat16 = evaluation.launch.text("dtype") == "bfloat16"
    if scenario.on_gpus and is_bfloat16 and scenario.gpus[0].lacks_bfloat16:
        yield Setting("dtype", None, f"{scenario.gpus[0].name} has no bfloat16")


def _gpu_memory(evaluation: Evaluation) -> Iterator[Setting]:
    launch, scenario = evaluation.launch, evaluation.scenario
    if not scenario.on_gpus:
        return
    gpus = scenario.visible_gpus(launch)[: evaluation.effective.layout.ranks]
    asked, found = launch.fraction(FRACTION), evaluation.estimate
    if shared := [gpu for gpu in gpus if gpu.is_shared]:
        free = min(1 - (gpu.used_bytes + SHARED_MARGIN_BYTES) / gpu.memory_bytes for gpu in shared)
        is_unified = any(gpu.unified_memory for gpu in shared)
        most = UNIFIED_FRACTION if is_unified else SHARED_FRACTION
        reason = "the CPU shares this memory" if is_unified else "another process uses this GPU"
        # Steps of 0.05 keep the file the same while the other tenant breathes.
        yield Setting(
            FRACTION, max(min(math.floor(free * 20) / 20, most, asked or 1), 0.01), reason
        )
    elif evaluation.effective.extensible_cache:
        # A KV connector allocates buffers that vLLM does not measure.
        if "kv-transfer-config" not in launch.flags:
            yield Setting(FRACTION, None, "this release sizes the cache from what is really free")
    elif found and (found.budget.failure or found.budget.warm_up_is_tight):
        reason = f"{found.effective.fraction:g} leaves too little for graphs and warm-up"
        yield Setting(FRACTION, _fraction_with_room(evaluation), reason)
    elif found and asked and asked < DEFAULT_FRACTION and not found.holds_context:
        yield Setting(FRACTION, None, f"{asked:g} is too small for this model on this GPU")


def _fraction_with_room(evaluation: Evaluation) -> float | None:
    """None where vLLM's own default will do."""
    for fraction in (None, 0.9, 0.85, 0.8, 0.75):
        if (found := what_if(evaluation, FRACTION, fraction).estimate) and not found.budget.failure:
            return fraction
    return None


def _batch_within_memory(evaluation: Evaluation) -> Iterator[Setting]:
    """Narrow the batch until the Mamba blocks and the sampler's warm-up can hold it."""
    found, reason = evaluation.estimate, ""
    while found and (seqs := found.effective.max_num_seqs) > 1:
        if found.needs_a_block_per_sequence and 0 < found.sure_blocks < seqs:
            reason = "each sequence needs a Mamba block"
        elif (
            found.failure and found.failure.code == "warm-up-out-of-memory" and seqs > MODEST_BATCH
        ):
            reason = "a wider batch runs out of memory in warm-up"
        else:
            break
        found = what_if(evaluation, SEQS, power_of_two_above(seqs) // 2).estimate
    if found and reason:
        yield Setting(SEQS, found.effective.max_num_seqs, reason)


def _context_within_cache(evaluation: Evaluation) -> Iterator[Setting]:
    found = evaluation.estimate
    if found and not found.holds_context and evaluation.launch.flags.get(LENGTH) != "auto":
        before = found.effective.max_model_len
        if length := longest_safe_length(evaluation, before - 1):
            yield Setting(LENGTH, length, f"lowered from {before:,} to fit the KV cache")


def _legal_budget(evaluation: Evaluation) -> Iterator[Setting]:
    effective = evaluation.effective
    least, reason = max(
        (effective.max_num_seqs, "every running sequence needs a token in each step"),
        (effective.item_tokens, "a multimodal item must fit in one step"),
        (0 if effective.chunked_prefill else effective.max_model_len, "prefill is not chunked"),
    )
    if (budget := effective.max_num_batched_tokens) >= least:
        return
    if evaluation.launch.is_pinned(TOKENS) and effective.max_num_seqs > budget:
        yield Setting(SEQS, budget, "may not exceed the token budget")
    yield Setting(TOKENS, least, reason)


Policy = Callable[[Evaluation], Iterable[Setting]]
# These change only what would not start. A shorter context changes the Mamba blocks again.
MENDS: tuple[Policy, ...] = (
    _batch_within_memory,
    _context_within_cache,
    _batch_within_memory,
    _legal_budget,
)
POLICIES = (
    _context_within_model,
    _one_api_server,
    _gpu_dtype,
    _cpu_pipeline,
    _cpu_threads,
    _cpu_memory,
    _gpu_memory,
    *MENDS,
)


def settle(evaluation: Evaluation) -> Evaluation:
    launch = evaluation.launch
    if evaluation.scenario.cpu_host:
        preloading = replace(launch, preloads=not launch.is_pinned("LD_PRELOAD"))
        evaluation = replace(evaluation, launch=preloading)
    for policy in POLICIES:
        # An unchanged launch keeps its evaluation, and so its estimate.
        if (launch := evaluation.launch.apply(policy(evaluation))) != evaluation.launch:
            evaluation = replace(evaluation, launch=launch)
    return evaluation
