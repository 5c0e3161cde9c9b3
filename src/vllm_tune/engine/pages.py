"""What one block of each layer's cache takes on a rank."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from vllm_tune.engine import behaviour
from vllm_tune.engine.defaults import Effective
from vllm_tune.engine.scenario import Scenario
from vllm_tune.errors import CannotEstimateError
from vllm_tune.models.shape import Attention, Recurrent
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.release import Version
from vllm_tune.units import ceil_div, round_up

ELEMENT_BYTES = {"float32": 4, "bfloat16": 2, "float16": 2}
ELEMENT_BYTES |= dict.fromkeys(("fp8", "fp8_e4m3", "fp8_e5m2", "fp8_inc", "fp8_ds_mla"), 1)
# Packed fp8 latents keep scales, and their RoPE part in bf16.
SPARSE_FP8_TOKEN_BYTES, COMPRESSED_FP8_TOKEN_BYTES = 656, 584
# Hybrid MLA kernels need blocks in multiples of this.
MLA_BLOCK_ALIGNMENT = 128
# Compressed attention's window has blocks of its own, and all its pages are aligned.
WINDOW_BLOCK, COMPRESSED_PAGE_ALIGNMENT = 64, 576
# By compression: the tokens that a compressor's running state spans, and its block size.
COMPRESSOR_STATES = {4: (8, 4), 128: (128, 8)}
HYBRID_MANAGER_OFF = "disable-hybrid-kv-cache-manager"
HYBRID_CONNECTORS = (
    "Nixl",
    "Mooncake",
    "MoRIIO",
    "Multi",
    "Offloading",
    "SimpleCPU",
    "LMCacheMP",
    "FlexKV",
    "UMBP",
    "DecodeBench",
)


class Group(NamedTuple):
    """Layers that can share one block table."""

    kind: str
    window: int
    block_size: int


class Page(NamedTuple):
    group: Group
    size_bytes: int
    layer: int


class Storage(NamedTuple):
    """The settings that decide the pages of a model's caches."""

    tp: int
    block_size: int
    element_bytes: int
    conv_bytes: int
    # 0 for what the model asks.
    state_bytes: int
    speculative_tokens: int
    packs_latents: bool
    # Whether windowed layers keep every token, because the hybrid manager is off.
    keeps_everything: bool
    # Whether a prefill saves its recurrent state at the ends of blocks.
    has_checkpoints: bool


def storage_of(launch: Launch, scenario: Scenario, effective: Effective) -> Storage:
    if not (element := ELEMENT_BYTES.get(effective.cache_dtype)):
        raise CannotEstimateError(f"we do not model a {effective.cache_dtype} KV cache")
    host = scenario.cpu_host
    widens_state = host is not None and "avx512_bf16" in (host.instruction_sets or ())
    asked = ELEMENT_BYTES.get(launch.text("mamba-ssm-cache-dtype"), 0)
    return Storage(
        tp=effective.layout.tp,
        block_size=effective.block_size,
        element_bytes=element,
        conv_bytes=ELEMENT_BYTES.get(launch.text("mamba-cache-dtype"), effective.dtype_bytes),
        state_bytes=4 if widens_state else asked,
        speculative_tokens=effective.speculative_tokens,
        packs_latents=packs_latents(scenario, effective),
        keeps_everything=lacks_hybrid_manager(launch, scenario.version),
        has_checkpoints=effective.prefix_caching
        and scenario.version >= behaviour.STATE_CHECKPOINTS,
    )


def packs_latents(scenario: Scenario, effective: Effective) -> bool:
    """Whether sparse MLA's fp8 latents are kept with their scales. Blackwell takes them plain."""
    model, dtype = scenario.model, effective.cache_dtype
    is_plain = behaviour.generation(scenario) == behaviour.BLACKWELL and dtype != "fp8_ds_mla"
    return model is not None and model.uses_sparse_mla and dtype.startswith("fp8") and not is_plain


def lacks_hybrid_manager(launch: Launch, version: Version) -> bool:
    """A KV connector that cannot handle groups of layers turns their manager off."""
    connector = str(launch.mapping("kv-transfer-config").get("kv_connector") or "")
    is_able = version >= behaviour.CONNECTORS_KEEP_GROUPS and connector.startswith(
        HYBRID_CONNECTORS
    )
    return launch.switch(HYBRID_MANAGER_OFF, bool(connector) and not is_able)


def pages_of(layers: Sequence[Sequence[Attention | Recurrent]], storage: Storage) -> list[Page]:
    caches = {cache for layer in layers for cache in layer}
    attention = [cache for cache in caches if isinstance(cache, Attention)]
    states = [_state_bytes(cache, storage) for cache in caches if isinstance(cache, Recurrent)]
    if states and attention:  # blocks grow until an attention page can hold a whole state
        is_latent = any(cache.is_latent for cache in attention)
        alignment = max(storage.block_size, MLA_BLOCK_ALIGNMENT if is_latent else 1)
        if storage.has_checkpoints:
            chunks = (cache.chunk_tokens for cache in caches if isinstance(cache, Recurrent))
            alignment = math.lcm(alignment, *chunks)
        tokens = ceil_div(max(states), max(_token_bytes(cache, storage) for cache in attention))
        storage = storage._replace(block_size=round_up(tokens, alignment))
    if not any(cache.kind == "full" for cache in attention):
        storage = storage._replace(keeps_everything=False)
    sized = {cache: list(_pages(cache, storage)) for cache in caches}
    return [
        Page(group, size, index)
        for index, layer in enumerate(layers)
        for cache in layer
        for group, size in sized[cache]
    ]


def _pages(cache: Attention | Recurrent, storage: Storage) -> Iterator[tuple[Group, int]]:
    block_size = storage.block_size
    if isinstance(cache, Recurrent):
        yield Group("state", 0, 0), _state_bytes(cache, storage)
    elif cache.is_convolution:
        heads = max(1, cache.kv_heads // storage.tp)
        size = cache.window * heads * cache.width * storage.conv_bytes
        yield Group("sliding", cache.window, cache.window), size
    elif cache.compression:
        for group, size in _compressed_pages(cache, storage):
            yield group, round_up(size, COMPRESSED_PAGE_ALIGNMENT)
    else:
        is_whole = storage.keeps_everything and cache.kind != "cross"
        kind, window = ("full", 0) if is_whole else (cache.kind, cache.window)
        yield Group(kind, window, block_size), block_size * _token_bytes(cache, storage)


def _compressed_pages(cache: Attention, storage: Storage) -> Iterator[tuple[Group, int]]:
    is_fp8 = storage.element_bytes == 1
    entry = COMPRESSED_FP8_TOKEN_BYTES if is_fp8 else cache.width * storage.element_bytes
    yield Group("sliding", cache.window, WINDOW_BLOCK), WINDOW_BLOCK * entry
    if cache.compression == 1:
        return
    if cache.compression not in COMPRESSOR_STATES:
        raise CannotEstimateError(f"we do not model attention compressed by {cache.compression}")
    span, state_block = COMPRESSOR_STATES[cache.compression]
    index_width = cache.index_bytes * 32 // 33
    for entry_bytes, width in ((entry, cache.width), (cache.index_bytes, index_width)):
        if width:
            entries = storage.block_size // cache.compression
            yield Group("full", 0, storage.block_size), entries * entry_bytes
            # A value and a score in float32, for each pool that a token falls into.
            state = 2 * 4 * width * span // cache.compression
            yield Group("sliding", span, state_block), state_block * state


def _token_bytes(cache: Attention, storage: Storage) -> int:
    if cache.is_latent and storage.packs_latents:
        return SPARSE_FP8_TOKEN_BYTES + cache.index_bytes
    heads = max(1, cache.kv_heads // storage.tp)  # MLA has one, so TP never divides it
    return heads * cache.width * storage.element_bytes + cache.index_bytes


def _state_bytes(cache: Recurrent, storage: Storage) -> int:
    element = storage.state_bytes or (4 if cache.state_is_float32 else storage.conv_bytes)
    channels = cache.conv_channels + round_up(cache.groups, storage.tp) * cache.group_channels
    history = cache.conv_kernel - 1 + storage.speculative_tokens
    return (channels * history * storage.conv_bytes + cache.state_elements * element) // storage.tp
