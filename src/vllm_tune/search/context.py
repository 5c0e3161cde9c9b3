"""A context length that the model allows, the cache holds and the workload needs."""

from collections.abc import Iterator

from vllm_tune.engine.defaults import LENGTH, model_lengths, resolve
from vllm_tune.engine.estimate import try_estimate
from vllm_tune.engine.remedies import longest_safe_length
from vllm_tune.engine.scenario import Scenario
from vllm_tune.settings.launch import Launch, Setting


def within_model(launch: Launch, scenario: Scenario) -> Iterator[Setting]:
    if not scenario.model or not scenario.model.position_limit:
        return
    _, longest = model_lengths(scenario.model, scenario.version)
    length, needed = resolve(launch, scenario).max_model_len, scenario.workload.request_tokens
    if length > longest and not launch.is_on("VLLM_ALLOW_LONG_MAX_MODEL_LEN"):
        yield Setting(LENGTH, longest, f"lowered from {length:,}, which the model does not allow")
    elif length < needed <= longest:
        yield Setting(LENGTH, needed, f"raised from {length:,} to hold the workload's requests")


def within_cache(launch: Launch, scenario: Scenario) -> Iterator[Setting]:
    found = try_estimate(launch, scenario)
    if found and not found.holds_context and launch.flags.get(LENGTH) != "auto":
        before = found.effective.max_model_len
        if (length := longest_safe_length(launch, scenario, before - 1)) and length < before:
            yield Setting(LENGTH, length, f"lowered from {before:,} to fit the KV cache")
