"""How vLLM lays out the KV cache: pages, groups and blocks."""

import bisect
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vllm_tune.engine.defaults import Effective
from vllm_tune.errors import CannotEstimateError
from vllm_tune.models.shape import Attention, Recurrent
from vllm_tune.settings.launch import Launch
from vllm_tune.units import ceil_div, round_up

ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
ELEMENT_BYTES |= dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla"), 1)
# Sparse MLA's fp8 cache keeps scales, and its RoPE part in bf16.
SPARSE_FP8_TOKEN_BYTES = 656
# Hybrid MLA kernels need blocks in multiples of this.
MLA_BLOCK_ALIGNMENT = 128


class Group(NamedTuple):
    """Layers that share one block table."""

    kind: str
    window: int
    block_size: int


@dataclass(frozen=True)
class CacheLayout:
    effective: Effective
    # How many groups there are of each kind.
    groups: Mapping[Group, int]
    block_bytes: int
    # Decode context parallelism spreads a request's tokens over this many ranks.
    context_ranks: int = 1

    def request_blocks(self, length: int, tokens_in_flight: int | None = None) -> int:
        """The most blocks that one request of this length can hold."""
        if tokens_in_flight is None:
            tokens_in_flight = self.effective.tokens_in_flight
        return sum(
            count * self._group_blocks(group, length, tokens_in_flight)
            for group, count in self.groups.items()
        )

    def _group_blocks(self, group: Group, length: int, in_flight: int) -> int:
        if group.kind == "state":
            return 1 + self.effective.prefix_caching + self.effective.speculative_tokens
        if group.kind == "sliding":  # a window need not start on a block's edge
            return ceil_div(min(group.window - 1 + in_flight, length), group.block_size) + 1
        if group.kind == "chunked":
            return ceil_div(min(group.window + in_flight, length), group.block_size)
        if group.kind == "cross":
            return ceil_div(
                max(group.window, self.effective.max_num_batched_tokens), group.block_size
            )
        return ceil_div(ceil_div(length, self.context_ranks), group.block_size)

    def longest_request(self, blocks: int, at_most: int) -> int:
        return bisect.bisect_right(range(1, at_most + 1), blocks, key=self.request_blocks)


def _token_bytes(cache: Attention, effective: Effective) -> int:
    if not (element := ELEMENT_BYTES.get(effective.cache_dtype)):
        raise CannotEstimateError(f"we do not model a {effective.cache_dtype} KV cache")
    if cache.index_bytes and element == 1:
        return SPARSE_FP8_TOKEN_BYTES + cache.index_bytes
    heads = max(1, cache.kv_heads // effective.layout.tp)  # MLA has one, so TP never divides it
    return heads * cache.width * element + cache.index_bytes


def _state_bytes(cache: Recurrent, launch: Launch, effective: Effective) -> int:
    tp = effective.layout.tp
    conv_element = ELEMENT_BYTES.get(launch.text("mamba-cache-dtype"), effective.dtype_bytes)
    default = 4 if cache.state_is_float32 else conv_element
    state_element = ELEMENT_BYTES.get(launch.text("mamba-ssm-cache-dtype"), default)
    channels = cache.conv_channels + round_up(cache.groups, tp) * cache.group_channels
    history = cache.conv_kernel - 1 + effective.speculative_tokens
    return (channels * history * conv_element + cache.state_elements * state_element) // tp


def lay_out(
    caches: Iterable[Attention | Recurrent], launch: Launch, effective: Effective
) -> CacheLayout:
    counts = Counter(caches)
    token_bytes = {c: _token_bytes(c, effective) for c in counts if isinstance(c, Attention)}
    states = [_state_bytes(c, launch, effective) for c in counts if isinstance(c, Recurrent)]
    block_size = effective.block_size
    if states and token_bytes:  # blocks grow until an attention page can hold a whole state
        is_latent = any(cache.is_latent for cache in token_bytes)
        alignment = max(block_size, MLA_BLOCK_ALIGNMENT * is_latent)
        block_size = round_up(ceil_div(max(states), max(token_bytes.values())), alignment)
    context_ranks = launch.number("decode-context-parallel-size", 1)
    # A KV connector turns the hybrid manager off unless the config says otherwise.
    whole = launch.switch("disable-hybrid-kv-cache-manager", "kv-transfer-config" in launch.flags)
    if whole and any(cache.kind == "full" for cache in token_bytes):
        kinds = dict.fromkeys(token_bytes, ("full", 0))
    else:
        kinds = {cache: (cache.kind, cache.window) for cache in token_bytes}
    if not states and len(set(kinds.values())) <= 1:
        groups = {Group(*kind, block_size): 1 for kind in kinds.values()}
        block_bytes = block_size * sum(size * counts[c] for c, size in token_bytes.items())
        return CacheLayout(effective, groups, block_bytes, context_ranks)

    # Every group must have the same page, so narrower layers get longer blocks, or padding.
    page = max([*states, *(size * block_size for size in token_bytes.values())])
    layers: Counter[Group] = Counter()
    for cache, count in counts.items():
        if isinstance(cache, Recurrent):
            layers[Group("state", 0, 0)] += count
        else:
            ratio, rest = divmod(page, token_bytes[cache] * block_size)
            layers[Group(*kinds[cache], block_size * (1 if rest else ratio))] += count
    fewest, most = min(layers.values()), max(layers.values())
    group_layers = most if most < 1.5 * fewest else fewest
    groups = {group: ceil_div(count, group_layers) for group, count in layers.items()}
    return CacheLayout(effective, groups, page * group_layers, context_ranks)
