"""Speculative decoding, however a launch spells it."""

from typing import Any, NamedTuple

from vllm_tune.settings.launch import Launch

# Flags that stand for a key of `speculative-config`.
SHORTHANDS = {
    "spec-method": "method",
    "spec-model": "model",
    "spec-tokens": "num_speculative_tokens",
}
LOOKUPS = ("ngram", "ngram_gpu", "suffix")
# vLLM tells a head's method from a word in its name.
NAMED_HEADS = ("eagle3", "eagle", "dflash", "dspark")


class Speculation(NamedTuple):
    # Empty when there is none. Every model's own name for multi-token prediction is `mtp`.
    method: str = ""
    tokens: int = 0
    # The draft's checkpoint; empty if it has none, or is part of the target's.
    model: str = ""
    # 0 for the target's.
    tp: int = 0

    @property
    def has_weights(self) -> bool:
        return bool(self.method) and self.method not in LOOKUPS


def speculative_keys(launch: Launch) -> dict[str, Any]:
    given = launch.mapping("speculative-config")
    keys = {str(key).replace("-", "_"): value for key, value in given.items()}
    return keys | {
        key: launch.flags[flag] for flag, key in SHORTHANDS.items() if flag in launch.flags
    }


def speculation_of(launch: Launch) -> Speculation:
    if not (keys := speculative_keys(launch)):
        return Speculation()
    settings = Launch.of(keys)
    method, model = settings.text("method"), settings.text("model").strip("[]")
    if model in LOOKUPS:
        method, model = method or model, ""
    if not method:
        named = (head for head in NAMED_HEADS if head in model.lower())
        method = next(named, "mtp" if model in ("", launch.text("model")) else "draft_model")
    is_own = model == launch.text("model") and method != "draft_model"
    return Speculation(
        method="mtp" if method.endswith("mtp") else method,
        tokens=settings.number("num_speculative_tokens"),
        model="" if is_own else model,
        tp=settings.number("draft_tensor_parallel_size"),
    )
