"""What is loaded beside a model: the slots for LoRA adapters, and a draft."""

import functools
from typing import NamedTuple

from vllm_tune.engine import weights
from vllm_tune.engine.speculation import Speculation
from vllm_tune.errors import CannotEstimateError
from vllm_tune.models.shape import Attention, ModelShape, Recurrent
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import Layout

DEFAULT_LORA_RANK = 16
# Stands in for a head whose config is not at hand: the vocabulary that such heads predict,
# and their MLP's width in hidden sizes.
HEAD_VOCABULARY, HEAD_MLP_RATIO = 32000, 3.5


class Draft(NamedTuple):
    weights_bytes: int = 0
    caches: tuple[Attention | Recurrent, ...] = ()


def lora_bytes(launch: Launch, model: ModelShape, loading: weights.Loading, layers: range) -> int:
    """Every slot is allocated at the largest rank, whether or not an adapter is loaded."""
    if not launch.switch("enable-lora"):
        return 0
    rank = launch.number("max-lora-rank", DEFAULT_LORA_RANK)
    dense, experts = _adapted_widths(model, loading, layers, launch.switch("fully-sharded-loras"))
    elements = rank * dense + launch.number("max-expert-lora-rank", rank) * experts
    return round(launch.number("max-loras", 1) * elements * loading.dtype_bytes)


@functools.lru_cache(maxsize=256)
def _adapted_widths(
    model: ModelShape, loading: weights.Loading, layers: range, is_fully_sharded: bool
) -> tuple[float, float]:
    """The inputs and outputs of every adapted matrix on a rank: outside the experts, and in them.

    One side of each matrix is the hidden size, which TP leaves whole.
    """
    tp, hidden, held = loading.layout.tp, model.hidden_size, weights.shares(model, loading)
    mlp = 3 if model.is_gated else 2
    local_experts = model.experts * (held["experts"] if loading.expert_parallel else 1)
    matrices = {"attention": 2, "key_value": 2, "latent": 2, "recurrent": 2, "router": 1}
    by_part = {**matrices, "mlp": mlp, "shared": mlp, "experts": mlp * local_experts}
    widths = dict.fromkeys(by_part, 0.0)
    for index in layers:
        for part, count in model.layers[index].parameters.items():
            whole_side = by_part[part] * hidden / (tp if is_fully_sharded else 1)
            widths[part] += whole_side + count / hidden * held.get(part, 1 / tp)
    ends = sum((layers.start == 0, layers.stop == len(model.layers)))
    experts = widths.pop("experts")
    return sum(widths.values()) + ends * (model.vocab_size + hidden), experts


def draft_of(
    speculation: Speculation, model: ModelShape, draft: ModelShape | None, loading: weights.Loading
) -> Draft:
    """The weights and caches that speculative decoding adds to the last pipeline stage."""
    if not speculation.has_weights:
        return Draft()
    if draft and not draft.unknown_layout and speculation.method != "mtp":
        layout = Layout(speculation.tp or loading.layout.tp)
        own = loading._replace(
            layout=layout, quantization=draft.quantization, expert_padding=(1, 1)
        )
        caches = tuple(cache for layer in draft.layers for cache in layer.caches)
        return Draft(weights.rank_bytes(draft, own, range(len(draft.layers))), caches)
    if speculation.method == "draft_model":
        raise CannotEstimateError("the draft model's shape is unknown")
    attending = [layer for layer in model.layers if any(type(c) is Attention for c in layer.caches)]
    # A draft of compressed attention keeps only the window.
    caches = tuple(
        cache._replace(compression=1, index_bytes=0) if cache.compression else cache
        for cache in (attending[-1].caches if attending else ())
        if isinstance(cache, Attention)
    )
    hidden, element = model.hidden_size, loading.dtype_bytes
    if speculation.model and speculation.method != "mtp":
        parameters = hidden * (hidden * (7 + 3 * HEAD_MLP_RATIO) + HEAD_VOCABULARY)
        return Draft(round(parameters * element / loading.layout.tp), caches)
    # The checkpoint's own heads: each a layer like its last, behind a projection.
    heads = max(min(model.draft_layers, speculation.tokens or 1), 1)
    each = weights.layer_bytes(model, loading, [len(model.layers) - 1]) + 2 * hidden**2 * element
    return Draft(round(heads * each), caches * heads)
