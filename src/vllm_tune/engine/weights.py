"""The bytes of weights that one rank holds."""

import functools
from collections.abc import Iterable
from typing import NamedTuple

from vllm_tune.engine import behaviour
from vllm_tune.engine.defaults import Effective
from vllm_tune.engine.layout import copies_shared_expert
from vllm_tune.engine.scenario import Scenario
from vllm_tune.models.shape import Format, ModelShape, Quantization
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import EP, Layout
from vllm_tune.units import MIB, ceil_div, round_up

# A checkpoint this close to the shape's size differs only by rounding and small tensors.
SAME_SIZE = 0.02
# What torch's allocator strands in each layer when 4-bit weights are repacked for their kernel.
REPACKED_LAYER_BYTES = 8 * MIB
LATENT_ROTARY_WIDTH = 64
SCALED_ROPES = ("linear", "dynamic", "yarn")


class Loading(NamedTuple):
    """How vLLM loads a checkpoint."""

    layout: Layout
    dtype_bytes: int
    quantization: Quantization | None
    expert_parallel: bool = False
    encoders: bool = True
    # Whether every rank holds the encoders whole, whatever their heads.
    whole_encoders: bool = False
    # Whether it keeps the output layer. A model that only pools drops it.
    generates: bool = True
    # The kernels pad an expert's shard, and then the hidden size, to multiples of these.
    expert_padding: tuple[int, int] = (1, 1)
    repacks: bool = False
    multimodal_rope_length: int = 1


def loading_of(launch: Launch, scenario: Scenario, effective: Effective) -> Loading:
    is_compact = scenario.version >= behaviour.COMPACT_MULTIMODAL_ROPE
    return Loading(
        layout=effective.layout,
        dtype_bytes=effective.dtype_bytes,
        quantization=effective.quantization,
        expert_parallel=launch.switch(EP),
        encoders=effective.loads_encoders,
        whole_encoders=launch.text("mm-encoder-tp-mode") == "data",
        generates=not effective.is_pooling,
        expert_padding=_expert_padding(scenario, effective),
        repacks=scenario.on_gpus,
        multimodal_rope_length=1 if is_compact else 4,
    )


def _expert_padding(scenario: Scenario, effective: Effective) -> tuple[int, int]:
    model, quantization = scenario.model, effective.quantization
    stored = quantization and model and quantization.format_of(len(model.layers) - 1, "experts")
    generation = behaviour.generation(scenario)
    if stored and stored.kind == "mxfp4":
        if scenario.platform == "cpu":
            return 32, 32
        if scenario.platform == "rocm":  # wider for the clamped activation of models with sinks
            return (256, 256) if model and model.has_sinks else (128, 128)
        return (64, 1) if generation == behaviour.HOPPER else (128, 256)
    is_padded = (
        generation == behaviour.BLACKWELL and scenario.version >= behaviour.BLACKWELL_PADS_EXPERTS
    )
    return (128, 1) if is_padded and not stored and effective.dtype == "bfloat16" else (1, 1)


def _format(loading: Loading, layer: int | None, part: str) -> Format | None:
    return loading.quantization.format_of(layer, part) if loading.quantization else None


def _bytes_each(loading: Loading, layer: int | None, part: str) -> float:
    stored = _format(loading, layer, part)
    return stored.bits / 8 if stored else loading.dtype_bytes


def shares(model: ModelShape, loading: Loading) -> dict[str, float]:
    """The share of a part that one rank holds, where it is not 1/TP."""
    tp = loading.layout.tp
    expert_ranks = tp * loading.layout.dp
    if loading.expert_parallel and model.experts:
        experts, shard = ceil_div(model.experts, expert_ranks) / model.experts, model.expert_size
    else:
        experts, shard = 1 / expert_ranks, model.expert_size // expert_ranks
    is_cut = tp > 1 and not loading.expert_parallel
    if is_cut and 0 < (own := model.expert_size // tp) < model.least_expert_shard:
        widened = model.least_expert_shard / own
        experts, shard = experts * widened, round(shard * widened)
    for width, step in zip((shard or 1, model.hidden_size), loading.expert_padding, strict=True):
        experts *= round_up(width, step) / width
    key_value = 1 / min(tp, model.kv_heads or tp)
    is_copied = loading.expert_parallel and copies_shared_expert(model, loading.layout)
    whole = ("latent", "router", "shared") if is_copied else ("latent", "router")
    return {"experts": experts, "key_value": key_value} | dict.fromkeys(whole, 1.0)


def layer_bytes(model: ModelShape, loading: Loading, layers: Iterable[int]) -> float:
    held, default = shares(model, loading), 1 / loading.layout.tp
    return sum(
        count * held.get(part, default) * _bytes_each(loading, index, part)
        for index in layers
        for part, count in model.layers[index].parameters.items()
    )


def _encoder_bytes(model: ModelShape, loading: Loading) -> float:
    if not (loading.encoders or model.is_encoder_decoder):
        return 0
    tp, parameters = loading.layout.tp, 0.0
    for encoder in model.encoders:
        is_whole = loading.whole_encoders or encoder.is_whole or encoder.heads % tp
        parameters += encoder.parameters / (1 if is_whole else tp)
    return parameters * _bytes_each(loading, None, "encoder")


def _shape_bytes(model: ModelShape, loading: Loading, layers: range) -> float:
    is_first, is_last = layers.start == 0, layers.stop == len(model.layers)
    # With tied weights, the last pipeline stage needs its own copy of the embedding.
    head = model.head_parameters or (0 if is_first else model.vocab_size * model.hidden_size)
    ends = {
        "embedding": model.embedding_parameters if is_first else 0,
        "head": head if is_last and loading.generates else 0,
    }
    outside = sum(count * _bytes_each(loading, None, part) for part, count in ends.items())
    inside = layer_bytes(model, loading, layers) + _encoder_bytes(model, loading)
    return inside + outside / (1 if model.is_encoder_decoder else loading.layout.tp)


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


@functools.lru_cache(maxsize=256)
def checkpoint_bytes(model: ModelShape) -> int:
    stored = Loading(Layout(), 4 if model.dtype == "float32" else 2, model.quantization)
    return model.checkpoint_bytes or round(_shape_bytes(model, stored, range(len(model.layers))))


def _rotary_bytes(model: ModelShape, loading: Loading) -> int:
    """A table of angles for every position, for each kind of RoPE that the layers use."""
    if model.is_bidirectional or model.is_encoder_decoder or not model.position_limit:
        return 0
    positions = 0.0 if model.rope else model.position_limit
    for rope in model.rope:
        factor = rope["factor"] if rope["type"] in SCALED_ROPES else 1
        factor *= loading.multimodal_rope_length if rope["is_multimodal"] else 1
        positions += factor * (
            (rope["type"] == "yarn" and rope["original"]) or model.position_limit
        )
    width = LATENT_ROTARY_WIDTH if model.uses_mla else model.head_size * model.rotary_share
    return round(positions * width * loading.dtype_bytes)


def _repacking_bytes(model: ModelShape, loading: Loading, layers: range) -> int:
    def is_repacked(index: int) -> bool:
        formats = (_format(loading, index, part) for part in model.layers[index].parameters)
        return any(stored.bits < 8 for stored in formats if stored)

    return REPACKED_LAYER_BYTES * sum(map(is_repacked, layers)) if loading.repacks else 0


@functools.lru_cache(maxsize=4096)
def rank_bytes(model: ModelShape, loading: Loading, layers: range) -> int:
    stored = round(_shape_bytes(model, loading, layers) * _checkpoint_scale(model))
    return stored + _rotary_bytes(model, loading) + _repacking_bytes(model, loading, layers)
