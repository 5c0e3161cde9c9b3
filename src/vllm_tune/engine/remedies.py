"""The nearest changes that make a config fit, each with the figure that it would give."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import NamedTuple

from vllm_tune.engine.defaults import CACHE_BYTES, CPU_CACHE_GIB, FRACTION, LENGTH, SEQS, TOKENS
from vllm_tune.engine.estimate import Estimate, try_estimate
from vllm_tune.engine.layout import head_problem
from vllm_tune.engine.scenario import Scenario
from vllm_tune.models.shape import Format, Quantization
from vllm_tune.settings.launch import Launch, Setting, Value
from vllm_tune.settings.ranks import TP
from vllm_tune.units import power_of_two_above

SHORTEST_USEFUL_CONTEXT = 512
VARIANT_BITS = {"fp8": 8, "int8": 8, "int4": 4.16, "nvfp4": 4.5, "mxfp4": 4.25, "fp4": 4.5}


class Remedy(NamedTuple):
    options: str
    outcome: str
    changes_quality: bool = False

    def __str__(self) -> str:
        return f"{self.options} ({self.outcome}{'; check output quality' * self.changes_quality})"


def round_lengths(longest: int) -> list[int]:
    """Powers of two and the halfway points between them, from `longest` down."""
    lengths = (step << shift for shift in range(8, longest.bit_length()) for step in (2, 3))
    return sorted((n for n in lengths if SHORTEST_USEFUL_CONTEXT <= n <= longest), reverse=True)


def longest_safe_length(launch: Launch, scenario: Scenario, below: int) -> int | None:
    """The longest round length that surely fits, and is not under the workload's."""
    needed = scenario.workload.request_tokens
    for length in [*(n for n in round_lengths(below) if n >= needed), *filter(None, [needed])]:
        found = try_estimate(launch.what_if({LENGTH: length}), scenario)
        if found and found.holds_context:
            return length
    return None


def remedies(
    launch: Launch, scenario: Scenario, found: Estimate, variants: Mapping[str, str]
) -> list[Remedy]:
    effective = found.effective
    fixes = []
    for changes, other_facts, hardware in _candidates(launch, scenario, found, variants):
        trial = launch.what_if(changes)
        outcome = try_estimate(trial, other_facts)
        # A change that only frees memory may need a shorter context as well.
        if outcome and outcome.failure and not found.longest_context and LENGTH not in changes:
            changes[LENGTH] = longest_safe_length(trial, other_facts, effective.max_model_len)
            outcome = try_estimate(launch.what_if(changes), other_facts)
        if outcome and not outcome.failure:
            options = " ".join(Setting(key, value, "").option() for key, value in changes.items())
            figure = f"{outcome.kv_cache_tokens:,} KV tokens, {outcome.max_concurrency:.2f}x"
            lossy = "kv-cache-dtype" in changes or "model" in changes
            fixes.append(Remedy(options + hardware, figure, lossy))
    return fixes


def _candidates(
    launch: Launch, scenario: Scenario, found: Estimate, variants: Mapping[str, str]
) -> Iterator[tuple[dict[str, Value], Scenario, str]]:
    effective, model = found.effective, scenario.model
    assert model
    if length := longest_safe_length(launch, scenario, effective.max_model_len - 1):
        yield {LENGTH: length}, scenario, ""
    if found.needs_a_block_per_sequence and 0 < found.sure_blocks < effective.max_num_seqs:
        yield {SEQS: power_of_two_above(found.sure_blocks + 1) // 2}, scenario, ""
    if CACHE_BYTES in launch.flags and CPU_CACHE_GIB not in launch.env:
        yield {CACHE_BYTES: None}, scenario, ""
    if effective.dtype == "float32":
        yield {"dtype": "bfloat16"}, scenario, ""
    if scenario.on_gpus:
        if FRACTION in launch.flags:
            yield {FRACTION: None}, scenario, ""
        if not effective.cache_dtype.startswith("fp8"):
            yield {"kv-cache-dtype": "fp8"}, scenario, ""
        if effective.max_num_batched_tokens > 2048 and effective.chunked_prefill:
            tokens = max(2048, effective.item_tokens)
            yield {TOKENS: tokens, SEQS: min(effective.max_num_seqs, 256)}, scenario, ""
        yield from _more_gpus(launch, scenario, found)
    offered = set()
    for name, precision in variants.items():
        if (bits := VARIANT_BITS.get(precision)) and bits not in offered:
            offered.add(bits)
            scheme = Quantization(precision, Format(bits), {})
            smaller = replace(model, quantization=scheme, checkpoint_bytes=None)
            yield {"model": name}, replace(scenario, model=smaller), ""


def _more_gpus(
    launch: Launch, scenario: Scenario, found: Estimate
) -> Iterator[tuple[dict[str, Value], Scenario, str]]:
    layout = found.effective.layout
    for tp in (layout.tp * 2, layout.tp * 4, layout.tp * 8):
        wider = layout._replace(tp=tp)
        bigger = replace(scenario, gpus=scenario.gpus[:1] * wider.ranks)
        trial = try_estimate(launch.what_if({TP: tp}), bigger)
        if (
            scenario.model
            and not head_problem(scenario.model, wider)
            and trial
            and trial.longest_context
        ):
            yield (
                {TP: tp},
                bigger,
                f" on {wider.ranks} GPUs" if wider.ranks > len(scenario.gpus) else "",
            )
            return
