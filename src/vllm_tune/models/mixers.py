"""Which layers attend and which recur, and what each caches and weighs."""

import re
from collections.abc import Mapping

from vllm_tune.errors import CannotEstimateError
from vllm_tune.models.fields import Fields
from vllm_tune.models.shape import Attention, Layer, Recurrent
from vllm_tune.units import power_of_two_above

KINDS = {
    "full_attention": "full",
    "attention": "full",
    "*": "full",
    "deepseek_sparse_attention": "full",
    "indexed_attention": "full",
    "minimax_m3_sparse": "full",
    "compressed_sparse_attention": "sliding",
    "heavily_compressed_attention": "sliding",
    "sliding_attention": "sliding",
    "chunked_attention": "chunked",
    "linear_attention": "recurrent",
    "mamba": "recurrent",
    "conv": "recurrent",
    "M": "recurrent",
    "moe": "moe",
    "E": "moe",
    "mlp": "mlp",
    "-": "mlp",
}
# Keys that announce a cache layout which nothing here models.
UNKNOWN_LAYOUTS = {
    "hybrid_layer_ids": "attention blocks shared between layers",
    "cla_share_factor": "cross-layer attention",
    "total_ut_steps": "looped layers",
}
RECURRENT_KEY = re.compile(r"mamba|ssm|rwkv|lightning|recurrent|state_size|^linear_att|lru_width")
# vLLM expands these models' latents and caches whole heads.
EXPANDED_LATENTS = ("minicpm3",)
ATTENTION_FREE = ("mamba", "mamba2", "falcon_mamba")
INDEXED_RATIO = 4
PAGED_CONVOLUTION = "sconv_kernel_size conv_kernel_size"


def layer_kinds(text: Fields, count: int) -> list[str]:
    """full, sliding, chunked, cross, recurrent or parallel; moe or mlp where there is no mixer."""
    for key, description in UNKNOWN_LAYOUTS.items():
        if text.get(key) and text.get("use_cla") is not False:
            raise CannotEstimateError(f"we do not model {description} ({key})")
    if text.size(PAGED_CONVOLUTION) and text.size("d_rel"):
        local = text.get("local_layer_ids") or ()
        local = local or [i for i, name in enumerate(listed_layers(text)) if "sliding" in name]
        return ["sliding" if index in local else "full" for index in range(count)]
    if listed := listed_layers(text):
        if unknown := sorted(set(map(str, listed)) - KINDS.keys()):
            raise CannotEstimateError(f"we do not model layers of type {unknown[0]}")
        kinds = [KINDS[name] for name in listed]
        if not text.size("window"):
            kinds = ["full" if kind == "sliding" else kind for kind in kinds]
        return [kinds[index % len(kinds)] for index in range(count)]
    return [_implied_kind(text, index) for index in range(count)]


def listed_layers(text: Fields) -> list[str]:
    keys = ("hybrid_override_pattern", "layers_block_type", "layer_types")
    return list(next(filter(None, map(text.get, keys)), []))


def _implied_kind(text: Fields, index: int) -> str:
    if linear := text.section("linear_attn_config").get("kda_layers"):
        return "recurrent" if index + 1 in linear else "full"
    if index in (text.get("cross_attention_layers") or ()):
        return "cross"
    if period := text.size("layer_group_size"):
        return "recurrent" if (index + 1) % period else "full"
    if period := text.size("attn_layer_period"):
        return "full" if index % period == text.size("attn_layer_offset") else "recurrent"
    if attending := text.get("attn_layer_indices") or text.get("full_attn_idxs"):
        return "full" if index in attending else "recurrent"
    if text.size("linear_num_value_heads"):
        return "recurrent" if (index + 1) % text.size("full_attention_interval", 4) else "full"
    if text.size("mamba_d_ssm"):
        return "parallel"
    if text.get("model_type") in ATTENTION_FREE:
        return "recurrent"
    if any(map(RECURRENT_KEY.search, text.values)) or 0 in (text.get("attn_type_list") or ()):
        raise CannotEstimateError("it has recurrent layers of a kind that we do not model")
    if pattern := text.get("hybrid_layer_pattern"):
        return "sliding" if pattern[index] else "full"
    if text.size("attention_chunk_size"):
        # Layers without RoPE attend globally.
        has_rope = text.get("no_rope_layers") or [1, 1, 1, 0]
        return "chunked" if has_rope[index % len(has_rope)] else "full"
    if not has_window(text):
        return "full"
    if period := text.size("sliding_window_pattern"):
        return "sliding" if (index + 1) % period else "full"
    return "sliding" if index >= text.size("max_window_layers") else "full"


def has_window(text: Fields) -> bool:
    return bool(text.size("sliding_window")) and text.get("use_sliding_window") is not False


def kv_heads(text: Fields) -> int:
    stated = text.size("kv_heads", text.size("heads"))
    return 1 if text.get("multi_query") and not text.get("new_decoder_architecture") else stated


def head_size(text: Fields) -> int:
    if text.size("kv_lora_rank"):
        return text.size("kv_lora_rank") + text.size("qk_rope_head_dim")
    return text.size("head_size", text.require("hidden") // text.size("heads", 1))


def attention(text: Fields, kind: str) -> Layer:
    if text.size("kv_lora_rank"):
        return _latent_attention(text, kind)
    if text.size("o_lora_rank"):
        return _compressed_attention(text)
    hidden, heads = text.require("hidden"), text.require("heads")
    shared_heads, key = kv_heads(text), head_size(text)
    if kind != "sliding":
        shared_heads = text.size("num_global_key_value_heads", shared_heads)
        key = text.size("global_head_dim", key)
    value = text.size("v_head_dim", key)
    # The full-attention layers of gated-delta models project a gate beside each query.
    query = key * (2 if text.size("linear_num_value_heads") else 1)
    window = text.size("attention_chunk_size" if kind == "chunked" else "window")
    sparse = text.section("sparse_attention_config")
    index = sparse.size("sparse_index_dim")
    cache = Attention(
        kind,
        shared_heads,
        key + value,
        0 if kind == "full" else window,
        index_bytes=2 * index,
        sparse_block=sparse.size("sparse_block_size"),
    )
    parameters = {
        "attention": hidden * heads * (query + value),
        "key_value": hidden * shared_heads * (key + value),
    }
    if index:
        parameters["latent"] = hidden * index * (1 + sparse.size("sparse_num_index_heads"))
    if (kernel := text.size(PAGED_CONVOLUTION)) and text.size("d_rel"):
        # Keys, values and both residual streams are convolved, each over its last few tokens.
        width = power_of_two_above(key + value + 2 * hidden // shared_heads)
        inputs = Attention("sliding", shared_heads, width, kernel, is_convolution=True)
        return Layer((cache, inputs), parameters)
    return Layer((cache,), parameters)


def _fp8_index_bytes(text: Fields) -> int:
    """With a float32 scale for every 128 elements."""
    return text.size("index_head_dim") * 33 // 32


def _compressed_attention(text: Fields) -> Layer:
    """One latent head in a short window, and older tokens pooled by a learned compressor."""
    hidden, heads, width = text.require("hidden"), text.require("heads"), head_size(text)
    query_latent, out_latent = text.require("q_lora_rank"), text.require("o_lora_rank")
    ratio = text.size("compress_ratio")
    # The finer layers overlap their pools, and pick among them by an index.
    is_indexed = ratio == INDEXED_RATIO
    index = text.size("index_head_dim") if is_indexed else 0
    pooled = 4 * (width + index) if is_indexed else 2 * width if ratio > 1 else 0
    parameters = {
        "attention": heads * width * (query_latent + out_latent)
        + text.require("o_groups") * out_latent * hidden,
        "latent": hidden * (query_latent + width)
        + index * query_latent * text.size("index_n_heads"),
        # Compressors are never quantized or split, like routers.
        "router": hidden * pooled,
    }
    cache = Attention(
        "sliding",
        kv_heads=1,
        width=width,
        window=text.require("sliding_window"),
        is_latent=True,
        index_bytes=_fp8_index_bytes(text) if is_indexed else 0,
        compression=max(ratio, 1),
    )
    return Layer((cache,), parameters)


def _latent_attention(text: Fields, kind: str) -> Layer:
    hidden, heads = text.require("hidden"), text.require("heads")
    rope, plain = text.size("qk_rope_head_dim"), text.require("qk_nope_head_dim")
    value = text.size("v_head_dim", plain)
    latent, query_latent = text.size("kv_lora_rank"), text.size("q_lora_rank")
    window = text.size("window") if kind == "sliding" else 0
    index = 0 if window else text.size("index_head_dim")
    indexer = index * (hidden + query_latent * text.size("index_n_heads"))
    per_head = (query_latent or hidden) * (plain + rope) + latent * (plain + value) + value * hidden
    gate = value * hidden if text.get("mla_use_output_gate") else 0
    parameters = {
        "attention": heads * (per_head + gate),
        "latent": hidden * (query_latent + latent + rope) + indexer,
    }
    if text.get("model_type") in EXPANDED_LATENTS:
        return Layer((Attention("full", heads, 2 * (plain + rope)),), parameters)
    index_bytes = _fp8_index_bytes(text) if index else 0
    cache = Attention(kind, 1, latent + rope, window, is_latent=True, index_bytes=index_bytes)
    return Layer((cache,), parameters)


def recurrent(text: Fields) -> Layer:
    hidden = text.require("hidden")
    if value_heads := text.size("linear_num_value_heads"):  # gated delta net
        key, value = text.require("linear_key_head_dim"), text.require("linear_value_head_dim")
        channels = 2 * key * text.require("linear_num_key_heads") + value * value_heads
        wide = text.get("mamba_ssm_dtype") == "float32"
        kernel = text.size("linear_conv_kernel_dim", 4)
        elements = value_heads * key * value
        state = Recurrent(channels, kernel, elements, wide, chunk_tokens=64, is_delta_net=True)
        return _layer(state, hidden * (channels + 2 * value_heads * (value + 1)))
    delta = text.section("linear_attn_config")
    if size := delta.size("head_dim") or text.size("linear_head_dim"):  # Kimi delta attention
        inner = (delta.size("num_heads") or text.require("linear_num_heads")) * size
        kernel = delta.size("short_conv_kernel_size") or text.size("linear_conv_kernel_dim", 4)
        state = Recurrent(3 * inner, kernel, inner * size, True)
        return _layer(state, hidden * inner * (5 if delta.get("use_full_rank_gate") else 4))
    if text.size("layer_group_size"):  # lightning attention
        size = text.size("head_size", hidden // text.require("heads"))
        inner = text.require("heads") * size
        return _layer(Recurrent(0, 1, inner * size), 5 * hidden * inner)
    if kernel := text.size("conv_L_cache"):  # short convolution
        return _layer(Recurrent(hidden, kernel, 0), 4 * hidden * hidden)
    return _mamba(text, hidden)


def _mamba(text: Fields, hidden: int) -> Layer:
    size, kernel = text.require("state_size"), text.size("conv_kernel", 4)
    inner = text.size("mamba_d_ssm") or text.size("mamba_heads") * text.size("mamba_head_size")
    inner = inner or hidden * text.size("expand", 2)
    if not (groups := text.size("mamba_groups")):
        rank = text.size("mamba_dt_rank time_step_rank", hidden // 16)
        return _layer(Recurrent(inner, kernel, inner * size), inner * (3 * hidden + 2 * rank))
    default = "float32" if text.get("model_type") == "nemotron_h" else None
    wide = text.get("mamba_ssm_cache_dtype", default) == "float32"
    state = Recurrent(inner, kernel, inner * size, wide, groups, 2 * size)
    return _layer(state, hidden * (3 * inner + 2 * groups * size + text.size("mamba_heads")))


def _layer(state: Recurrent, parameters: int) -> Layer:
    return Layer((state,), {"recurrent": parameters})


def join(*parts: Layer | Mapping[str, int]) -> Layer:
    layers = [part if isinstance(part, Layer) else Layer((), part) for part in parts]
    parameters: dict[str, int] = {}
    for layer in layers:
        for name, count in layer.parameters.items():
            parameters[name] = parameters.get(name, 0) + count
    return Layer(tuple(cache for layer in layers for cache in layer.caches), parameters)
