"""A context length that the model allows, the cache holds and the workload needs."""

from collections.abc import Iterator

from vllm_tune.engine.defaults import LENGTH, model_lengths, resolve
from vllm_tune.engine.estimate import try_estimate
from vllm_tune.engine.facts import Facts
from vllm_tune.engine.remedies import longest_safe_length
from vllm_tune.settings.config import Config, Decision


def within_model(config: Config, facts: Facts) -> Iterator[Decision]:
    if not facts.model or not facts.model.position_limit:
        return
    _, longest = model_lengths(facts.model, facts.version)
    length, needed = resolve(config, facts).max_model_len, facts.workload.request_tokens
    if length > longest and "VLLM_ALLOW_LONG_MAX_MODEL_LEN" not in config.env:
        yield Decision(LENGTH, longest, f"lowered from {length:,}, which the model does not allow")
    elif length < needed <= longest:
        yield Decision(LENGTH, needed, f"raised from {length:,} to hold the workload's requests")


def within_cache(config: Config, facts: Facts) -> Iterator[Decision]:
    found = try_estimate(config, facts)
    if found and not found.holds_context and config.flags.get(LENGTH) != "auto":
        before = found.effective.max_model_len
        if (length := longest_safe_length(config, facts, before - 1)) and length < before:
            yield Decision(LENGTH, length, f"lowered from {before:,} to fit the KV cache")
