"""From a config.json to a ModelShape."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from vllm_tune.errors import CannotEstimateError
from vllm_tune.models import feed_forward, mixers
from vllm_tune.models.class_defaults import with_class_defaults
from vllm_tune.models.fields import MAX_LAYERS, Fields
from vllm_tune.models.quantization import read_quantization
from vllm_tune.models.shape import Attention, Layer, ModelShape
from vllm_tune.settings.values import merge

# vLLM takes the smallest of these, unless model_max_length is given.
LENGTH_KEYS = (
    "max_position_embeddings n_positions max_seq_len seq_length max_target_positions"
    " max_sequence_length max_seq_length seq_len"
)
POOLING = r"(Classification|RewardModel|Embedding|(?<!LMHead)(?<!GLM)(?<!Chat)Model|MaskedLM)$"
BIDIRECTIONAL = r"bert|^gte|^new$|bidirec|electra|mpnet"
# Gemma 4 cannot split a video: 32 frames of 70 tokens, each with 8 tokens of markers.
VIDEO_TOKENS = 32 * 78


class ModelFiles(NamedTuple):
    config: Mapping[str, Any]
    quant_config: Mapping[str, Any] | None = None
    checkpoint_bytes: int | None = None
    # Sentence Transformers' modules.json makes a decoder an embedding model.
    has_pooling_modules: bool = False


def read_shape(files: ModelFiles, overrides: Mapping[str, Any] | None = None) -> ModelShape:
    values = dict(files.config)
    for key, value in (overrides or {}).items():
        # vLLM updates a nested config in place, but replaces any other value.
        values[key] = merge(values.get(key), [], value) if key.endswith("_config") else value
    try:
        return _read(Fields(with_class_defaults(values)), files)
    except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError) as error:
        raise CannotEstimateError(
            f"its config.json has a value that we cannot use ({error})"
        ) from None


def _read(config: Fields, files: ModelFiles) -> ModelShape:
    text = config.decoder()
    count = text.size("layers") or len(mixers.listed_layers(text)) or text.require("layers")
    if count > MAX_LAYERS:
        raise CannotEstimateError(f"it has more than {MAX_LAYERS} layers")
    architecture = str((config.get("architectures") or [""])[0])
    hidden, vocab = text.require("hidden"), text.size("vocab") or config.require("vocab")
    is_pooling = files.has_pooling_modules or bool(re.search(POOLING, architecture))
    is_bidirectional = bool(re.search(BIDIRECTIONAL, str(text.get("model_type")))) or (
        text.get("is_causal") is False or text.get("use_bidirectional_attention") is True
    )
    media_attends_both_ways = text.get("use_bidirectional_attention") == "vision"
    is_tied = text.get("tie_word_embeddings", config.get("tie_word_embeddings", True))
    per_layer_inputs = count * text.size("hidden_size_per_layer_input")
    lengths = filter(None, map(text.size, LENGTH_KEYS.split()))
    dtypes = (part.get(key) for part in (config, text) for key in ("dtype", "torch_dtype"))
    shape = ModelShape(
        model_type=str(config.get("model_type", "")),
        architecture=architecture,
        layers=(Layer((), {}),) * count,
        attention_heads=text.size("heads"),
        kv_heads=mixers.kv_heads(text),
        head_size=max(mixers.head_size(text), text.size("global_head_dim")),
        hidden_size=hidden,
        vocab_size=vocab,
        dtype=next((str(dtype).removeprefix("torch.") for dtype in dtypes if dtype), None),
        position_limit=text.size("model_max_length") or min(lengths, default=None),
        rope=_rope(text),
        mlp_size=feed_forward.mlp_size(text),
        experts=feed_forward.expert_count(text),
        experts_per_token=text.size("top_k", 1),
        expert_size=text.size("expert_size"),
        is_gated=feed_forward.is_gated(text),
        embedding_parameters=vocab * (hidden + per_layer_inputs) + 3 * hidden * per_layer_inputs,
        head_parameters=0 if is_tied or is_pooling else vocab * hidden,
        encoder_parameters=_encoder_parameters(config, hidden),
        image_tokens=config.size("mm_tokens_per_image")
        or config.size("vision_soft_tokens_per_image") * media_attends_both_ways,
        video_tokens=VIDEO_TOKENS * media_attends_both_ways,
        draft_layers=text.size("draft_layers"),
        is_pooling=is_pooling or is_bidirectional,
        is_bidirectional=is_bidirectional,
        is_encoder_decoder=bool(config.get("is_encoder_decoder")),
        checkpoint_bytes=files.checkpoint_bytes,
    )
    try:
        kinds = mixers.layer_kinds(text, count)
        layers = tuple(_layer(text, shape, kinds, index) for index in range(count))
        return replace(
            shape, layers=layers, quantization=read_quantization(config, files.quant_config)
        )
    except CannotEstimateError as error:
        return replace(shape, unknown_layout=error.cause)


def _layer(text: Fields, shape: ModelShape, kinds: list[str], index: int) -> Layer:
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
    reuses_a_cache = index >= len(kinds) - text.size("num_kv_shared_layers")
    if reuses_a_cache or shape.is_bidirectional:
        return mixers.join(attention.parameters, mlp)
    if shape.is_encoder_decoder:
        window = text.size("max_source_positions", shape.position_limit or 0)
        cross = Attention("cross", shape.kv_heads, 2 * shape.head_size, window)
        return mixers.join(attention, Layer((cross,), attention.parameters), mlp)
    return mixers.join(attention, mlp)


def _rope(text: Fields) -> tuple[Mapping[str, Any], ...]:
    settings = text.section("rope_scaling").values or text.section("rope_parameters").values
    per_layer_type = [value for value in settings.values() if isinstance(value, dict)]
    ropes = []
    for rope in map(Fields, per_layer_type or filter(None, [settings])):
        key = "original_max_position_embeddings"
        ropes.append(
            {
                "type": rope.get("rope_type", rope.get("type")),
                "factor": float(rope.get("factor") or 1),
                "original": text.size(key) if "long_factor" in rope.values else rope.size(key),
            }
        )
    return tuple(ropes)


def _encoder_parameters(config: Fields, text_hidden: int) -> int:
    towers = [config.section(key) for key in ("vision_config", "audio_config")]
    if config.get("is_encoder_decoder"):
        towers.append(Fields({**config.values, "num_hidden_layers": config.get("encoder_layers")}))
    total = 0
    for tower in towers:
        hidden = tower.size("embed_dim vt_hidden_size") or tower.size("hidden")
        mlp = tower.size("vt_intermediate_size") or tower.size("mlp", 4 * hidden)
        layers = tower.size("vt_num_hidden_layers") or tower.size("layers")
        gated = str(tower.get("hidden_act")) == "silu" or bool(tower.get("hidden_activation"))
        # Patches are merged, then projected into the language model: once, and at each tap.
        merged = hidden * tower.size("spatial_merge_size", 1) ** 2
        projectors = 1 + len(tower.get("deepstack_visual_indexes") or ())
        total += layers * hidden * (4 * hidden + (2 + gated) * mlp)
        total += projectors * merged * (merged + text_hidden)
    return total
