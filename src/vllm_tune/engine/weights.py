"""The bytes of weights that one rank holds."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from vllm_tune.models.shape import ModelShape, Quantization
from vllm_tune.settings.ranks import Layout
from vllm_tune.units import ceil_div, round_up

# A checkpoint this close to the shape's size differs only by rounding and small tensors.
SAME_SIZE = 0.02


class Loading(NamedTuple):
    """How vLLM loads a checkpoint."""

    layout: Layout
    dtype_bytes: int
    quantization: Quantization | None
    expert_parallel: bool = False
    encoders: bool = True
    # The GPU's compute capability, which picks the kernels; None off a GPU.
    capability: float | None = None


def _bytes_each(loading: Loading, layer: int | None, part: str) -> float:
    stored = loading.quantization and loading.quantization.format_of(layer, part)
    return stored.bits / 8 if stored else loading.dtype_bytes


def _shares(model: ModelShape, loading: Loading) -> dict[str, float]:
    """The share of a part that one rank holds, where it is not 1/TP."""
    tp = loading.layout.tp
    expert_ranks = tp * loading.layout.dp
    experts = 1 / expert_ranks
    if loading.expert_parallel and model.experts:
        experts = ceil_div(model.experts, expert_ranks) / model.experts
    is_mxfp4 = loading.quantization and "mxfp4" in loading.quantization.method
    if is_mxfp4 and model.experts and loading.capability is not None:
        # The kernels pad each expert's shard, and outside Hopper the hidden size too.
        shard = model.expert_size // (1 if loading.expert_parallel else expert_ranks) or 1
        hidden = round_up(model.hidden_size, 1 if loading.capability == 9 else 256)
        experts *= round_up(shard, 128) / shard * hidden / model.hidden_size
    key_value = 1 / min(tp, model.kv_heads or tp)
    return {"latent": 1, "router": 1, "experts": experts, "key_value": key_value}


def layer_bytes(model: ModelShape, loading: Loading, layers: Iterable[int]) -> float:
    shares, default = _shares(model, loading), 1 / loading.layout.tp
    return sum(
        count * shares.get(part, default) * _bytes_each(loading, index, part)
        for index in layers
        for part, count in model.layers[index].parameters.items()
    )


def _shape_bytes(model: ModelShape, loading: Loading, layers: range) -> float:
    is_first, is_last = layers.start == 0, layers.stop == len(model.layers)
    # With tied weights, the last pipeline stage needs its own copy of the embedding.
    head = model.head_parameters or (0 if is_first else model.vocab_size * model.hidden_size)
    has_encoder = loading.encoders or model.is_encoder_decoder
    ends = {
        "embedding": model.embedding_parameters if is_first else 0,
        "head": head if is_last else 0,
        "encoder": model.encoder_parameters if has_encoder else 0,
    }
    outside = sum(count * _bytes_each(loading, None, part) for part, count in ends.items())
    return layer_bytes(model, loading, layers) + outside / loading.layout.tp


@functools.lru_cache(maxsize=256)
def _checkpoint_scale(model: ModelShape) -> float:
    """The real checkpoint's size over the shape's, leaving out what vLLM does not load."""
    if not model.checkpoint_bytes:
        return 1.0
    scales = []
    for dtype_bytes in {"float32": (4,), None: (2, 4)}.get(model.dtype, (2,)):
        stored = Loading(Layout(), dtype_bytes, model.quantization)
        loaded = _shape_bytes(model, stored, range(len(model.layers)))
        drafts = model.draft_layers * layer_bytes(model, stored, [len(model.layers) - 1])
        tied_copy = 0 if model.head_parameters else model.embedding_parameters * dtype_bytes
        scales += [(model.checkpoint_bytes - extra) / loaded for extra in (0, drafts, tied_copy)]
        # A checkpoint's dtype may differ from what its config claims.
        halves_or_doubles = (scales[-3] * 2, scales[-3] / 2) if not model.quantization else ()
        scales += [scale for scale in halves_or_doubles if abs(scale - 1) < SAME_SIZE]
    return min(scales, key=lambda scale: abs(scale - 1))


@functools.lru_cache(maxsize=4096)
def rank_bytes(model: ModelShape, loading: Loading, layers: range) -> int:
    positions = model.position_limit or 0
    rotary_width = 64 if model.uses_mla else model.head_size
    rotary_table = 0 if model.is_bidirectional else positions * rotary_width * loading.dtype_bytes
    return round(_shape_bytes(model, loading, layers) * _checkpoint_scale(model)) + rotary_table
