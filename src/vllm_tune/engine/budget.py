"""Where one rank's memory goes."""

from typing import NamedTuple


class Failure(NamedTuple):
    """Why vLLM will not start. The code is also that of the rule which reports it."""

    code: str
    message: str


class Budget(NamedTuple):
    total_bytes: int
    weights_bytes: int
    activation_bytes: int
    runtime_bytes: int
    graph_bytes: int
    # Negative when the rest already exceeds the rank's share.
    kv_cache_bytes: int
    # How far off the cache size may be.
    uncertainty_bytes: int
    failure: Failure | None = None
    # Set when warm-up needs nearly all of the memory that the budget leaves free.
    warm_up_is_tight: bool = False
    # The part of the weights that is slots for LoRA adapters.
    lora_bytes: int = 0
