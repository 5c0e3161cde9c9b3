"""Each layer of a decoder: its mixer and its feed-forward block."""

from collections.abc import Mapping
from typing import Any

from vllm_tune.errors import CannotEstimateError
from vllm_tune.models import feed_forward, mixers
from vllm_tune.models.fields import Fields
from vllm_tune.models.shape import Attention, Layer, ModelShape
from vllm_tune.units import round_up

# An image of four tiles, each of 40 x 40 patches and a class token.
CROSS_ATTENDED_TOKENS = 4 * 1601
# A field, and the names under which a config gives it for its sliding layers alone.
SLIDING_FIELDS = {
    "num_attention_heads": "swa_num_attention_heads num_sliding_attention_heads",
    "num_key_value_heads": "swa_num_key_value_heads",
    "head_dim": "swa_head_dim",
    "v_head_dim": "swa_v_head_dim",
}


def read_layers(text: Fields, shape: ModelShape) -> tuple[Layer, ...]:
    kinds = mixers.layer_kinds(text, len(shape.layers))
    return tuple(
        _layer(text.overridden(_own_fields(text, kinds, index)), shape, kinds, index)
        for index in range(len(kinds))
    )


def _own_fields(text: Fields, kinds: list[str], index: int) -> dict[str, Any]:
    """What this layer has in place of the model's fields, however the config says it."""
    own: dict[str, Any] = {}
    for key, values in text.section("per_layer_config").values.items():
        own |= values if int(key) == index else {}
    if kinds[index] == "sliding":
        own |= text.section("attention_other_setting").values
        own |= {key: size for key, names in SLIDING_FIELDS.items() if (size := text.size(names))}
    if heads := text.get("num_attention_heads_per_layer"):
        own["num_attention_heads"] = heads[index]
    ratios, rates = text.get("compress_ratios"), text.get("compress_rates")
    if ratios:
        own["compress_ratio"] = ratios[index]
    elif rates:
        own["compress_ratio"] = rates.get(text.get("layer_types")[index])
    if _shares_an_index(text, index):
        own["index_head_dim"] = 0
    own["sparse_attention_config"] = _block_sparsity(text, index)
    if text.get("use_double_wide_mlp") and _reuses_a_cache(text, kinds, index):
        own["intermediate_size"] = 2 * feed_forward.mlp_size(text)
    return own


def _block_sparsity(text: Fields, index: int) -> Mapping[str, Any]:
    sparse = text.section("sparse_attention_config")
    if (block := text.size("index_block_size")) and (types := text.get("layer_types")):
        flat = {"sparse_index_dim": "index_head_dim", "sparse_num_index_heads": "index_n_heads"}
        sizes = {key: text.size(name) for key, name in flat.items()} | {"sparse_block_size": block}
        return {} if types[index] == "full_attention" else sizes
    is_sparse = sparse.get("sparse_attention_freq")
    return {} if is_sparse and not is_sparse[index] else sparse.values


def _shares_an_index(text: Fields, index: int) -> bool:
    period, offset = text.size("index_topk_freq", 1), text.get("index_skip_topk_offset", 2)
    pattern, types = text.get("index_topk_pattern"), text.get("indexer_types")
    if types:
        return bool(types[index] == "shared")
    return pattern[index : index + 1] == "S" if pattern else max(index - offset + 1, 0) % period > 0


def _reuses_a_cache(text: Fields, kinds: list[str], index: int) -> bool:
    return index >= len(kinds) - text.size("num_kv_shared_layers")


def _layer(text: Fields, shape: ModelShape, kinds: list[str], index: int) -> Layer:
    if blocks := text.get("block_configs"):
        return _searched_block(text, Fields(blocks[index]))
    kind = kinds[index]
    has_experts = kind == "moe" or (kind != "mlp" and feed_forward.has_experts(text, index))
    mlp = feed_forward.experts(text) if has_experts else feed_forward.dense(text)
    if kind in ("moe", "mlp"):
        return Layer((), mlp)
    if "moe" in kinds or "mlp" in kinds or not shape.attention_heads:
        mlp = {}  # each layer holds one block
    if kind == "recurrent":
        return mixers.join(mixers.recurrent(text), mlp)
    if kind == "parallel":
        return mixers.join(mixers.attention(text, "full"), mixers.recurrent(text), mlp)
    attention = mixers.attention(text, kind)
    if text.size("zero_expert_num"):  # the experts are a shortcut past two dense halves
        half = mixers.join(attention, feed_forward.dense(text))
        return mixers.join(half, half, mlp)
    if _reuses_a_cache(text, kinds, index):
        return mixers.join({"attention": attention.parameters["attention"]}, mlp)
    if shape.is_bidirectional:
        return mixers.join(attention.parameters, mlp)
    if kind == "cross":
        return mixers.join(_cross_attention(attention, shape, CROSS_ATTENDED_TOKENS), mlp)
    if shape.is_encoder_decoder:
        window = text.size("max_source_positions", shape.position_limit or 0)
        return mixers.join(attention, _cross_attention(attention, shape, window), mlp)
    return mixers.join(attention, mlp)


def _cross_attention(attention: Layer, shape: ModelShape, tokens: int) -> Layer:
    cache = Attention("cross", shape.kv_heads, 2 * shape.head_size, tokens)
    return Layer((cache,), attention.parameters)


def _searched_block(text: Fields, block: Fields) -> Layer:
    """Architecture search gives each block its own widths, and drops some halves."""
    attention, mlp = block.section("attention"), block.section("ffn")
    if not attention.values or not mlp.values:
        raise CannotEstimateError("we do not model this kind of block_configs")
    hidden, halves = text.require("hidden"), []
    if group := attention.size("n_heads_in_group"):
        own = text.overridden({"num_key_value_heads": text.require("heads") // group})
        halves.append(mixers.attention(own, "full"))
    if multiple := mlp.get("ffn_mult"):
        width = round_up(int(2 * multiple * hidden / 3), 256)
        halves.append(Layer((), {"mlp": 3 * hidden * width}))
    elif width := mlp.size("intermediate_size"):
        halves.append(Layer((), {"mlp": 3 * hidden * width}))
    return mixers.join(*halves)
