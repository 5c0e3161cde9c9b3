"""What a token asks of one rank on its way through every layer."""

import functools
from collections import Counter, defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from vllm_tune.engine.weights import Loading, shares
from vllm_tune.models.shape import Attention, Format, ModelShape, Recurrent

# Sparse attention reads an index of every token, and this many tokens in full.
SPARSE_TOKENS = 2048
# For a prompt, MLA expands its latent to heads of this width: keys of 192 and values of 128.
EXPANDED_WIDTH = 320
# A chunked scan's arithmetic for each element of the state.
SCAN_FLOPS = 8
UNLIMITED = 1 << 40


class Reach(NamedTuple):
    """The layers that look back equally far, and their cost for each token that they see."""

    window: int
    elements: float
    decode_flops: float
    prompt_flops: float

    def times(self, factor: float) -> "Reach":
        return Reach(self.window, *(factor * cost for cost in self[1:]))


class Work(NamedTuple):
    # Parameters by how they are stored; None is the model's dtype.
    dense: Mapping[Format | None, float]
    experts: Mapping[Format | None, float]
    head: float
    reaches: tuple[Reach, ...]
    state_bytes: float
    scan_flops: float
    layers: int
    expert_layers: int
    recurrent_layers: int
    latent_layers: int
    quantized_layers: int
    quantized_expert_layers: int
    block_scaled_layers: int
    # Each mixer and each feed-forward block ends in an all-reduce.
    blocks: int


def _reaches(model: ModelShape, cache: Attention, tp: int) -> list[Reach]:
    heads = model.attention_heads / tp
    elements = max(cache.kv_heads // tp, 1) * cache.width
    decode_flops = prompt_flops = 2 * heads * cache.width
    if cache.is_latent:  # the one latent serves as key and as value
        decode_flops *= 2
        is_expanded = not (cache.index_bytes or cache.compression)
        prompt_flops = 2 * heads * EXPANDED_WIDTH if is_expanded else decode_flops
    window = cache.window // 2 if cache.kind == "chunked" else cache.window or UNLIMITED
    seen = Reach(window, elements, decode_flops, prompt_flops)
    # Every rank scores a whole index, in 8 bits, with about half as many heads.
    scoring = model.attention_heads * cache.index_bytes / 2
    index = Reach(UNLIMITED, cache.index_bytes / 2, scoring, scoring)
    if cache.compression > 1:
        share = 1 / cache.compression
        farthest = SPARSE_TOKENS if cache.index_bytes else UNLIMITED
        return [seen, seen.times(share)._replace(window=farthest), index.times(share)]
    return [seen._replace(window=SPARSE_TOKENS), index] if cache.index_bytes else [seen]


def _attention(model: ModelShape, layers: range, tp: int) -> tuple[Reach, ...]:
    # A layer without a cache of its own reads an earlier one's, or sees the whole prompt.
    width = 2 * model.head_size * (2 if model.is_bidirectional else 1)
    latest = [Attention("full", model.kv_heads, width)]
    counts: Counter[Attention] = Counter()
    for layer in (model.layers[index] for index in layers):
        if "attention" in layer.parameters:
            latest = [cache for cache in layer.caches if isinstance(cache, Attention)] or latest
            counts.update(latest)
    return tuple(
        reach.times(count)
        for cache, count in counts.items()
        for reach in _reaches(model, cache, tp)
        if reach.elements
    )


@functools.lru_cache(maxsize=256)
def work_of(model: ModelShape, loading: Loading, layers: range) -> Work:
    tp, quantization, held = loading.layout.tp, loading.quantization, shares(model, loading)
    dense: dict[Format | None, float] = {}
    experts: dict[Format | None, float] = {}
    quantized: defaultdict[str, set[int]] = defaultdict(set)
    for index in layers:
        for part, count in model.layers[index].parameters.items():
            stored = quantization.format_of(index, part) if quantization else None
            sums = experts if part == "experts" else dense
            sums[stored] = sums.get(stored, 0) + count * held.get(part, 1 / tp)
            if stored:
                quantized["experts" if part == "experts" else "dense"].add(index)
            if stored and stored.kind == "fp8" and stored.block > 1:
                quantized["by block"].add(index)
    chosen = [model.layers[index] for index in layers]
    states = [cache for layer in chosen for cache in layer.caches if isinstance(cache, Recurrent)]
    ends_a_block = ({"attention", "recurrent"}, {"mlp", "experts"})
    return Work(
        dense=dense,
        experts=experts,
        head=model.vocab_size * model.hidden_size / tp if loading.generates else 0,
        reaches=_attention(model, layers, tp),
        state_bytes=sum(s.state_elements * (4 if s.state_is_float32 else 2) for s in states) / tp,
        scan_flops=SCAN_FLOPS * sum(state.state_elements for state in states) / tp,
        layers=len(layers),
        expert_layers=sum("experts" in layer.parameters for layer in chosen),
        recurrent_layers=len(states),
        latent_layers=sum("latent" in layer.parameters for layer in chosen),
        quantized_layers=len(quantized["dense"]),
        quantized_expert_layers=len(quantized["experts"]),
        block_scaled_layers=len(quantized["by block"]),
        blocks=sum(
            not parts.isdisjoint(layer.parameters) for layer in chosen for parts in ends_a_block
        ),
    )
