"""From a config.json to a ModelShape."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from vllm_tune.errors import CannotEstimateError
from vllm_tune.models import feed_forward, mixers
from vllm_tune.models.class_defaults import with_class_defaults
from vllm_tune.models.encoders import read_encoders
from vllm_tune.models.fields import MAX_LAYERS, Fields
from vllm_tune.models.layers import read_layers
from vllm_tune.models.quantization import read_quantization
from vllm_tune.models.shape import Layer, ModelShape
from vllm_tune.models.unread import unread_fields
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
    uses_top_p: bool | None = None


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
    if text.size("zero_expert_num"):  # it counts both halves of each layer
        count = text.size("num_layers", count // 2)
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
    by_layer = text.section("per_layer_config")
    own_head_sizes = (by_layer.section(key).size("head_size") for key in by_layer.values)
    shape = ModelShape(
        model_type=str(config.get("model_type", "")),
        architecture=architecture,
        layers=(Layer((), {}),) * count,
        attention_heads=0
        if text.get("model_type") in mixers.ATTENTION_FREE
        else text.size("heads"),
        kv_heads=mixers.kv_heads(text),
        head_size=max(mixers.head_size(text), text.size("global_head_dim"), *own_head_sizes),
        hidden_size=hidden,
        vocab_size=vocab,
        dtype=next((str(dtype).removeprefix("torch.") for dtype in dtypes if dtype), None),
        position_limit=text.size("model_max_length") or min(lengths, default=None),
        rope=_rope(text),
        rotary_share=float(
            text.get("partial_rotary_factor")
            or text.section("rope_parameters").get("partial_rotary_factor")
            or 1
        ),
        mlp_size=feed_forward.mlp_size(text),
        experts=feed_forward.expert_count(text),
        has_zero_experts=bool(text.size("zero_expert_num")),
        experts_per_token=text.size("top_k", 1),
        expert_size=text.size("expert_size"),
        least_expert_shard=feed_forward.least_expert_shard(text),
        is_gated=feed_forward.is_gated(text),
        embedding_parameters=vocab * (hidden + per_layer_inputs) + 3 * hidden * per_layer_inputs,
        head_parameters=0
        if is_tied or is_pooling
        else text.size("draft_vocab_size", vocab) * hidden,
        encoders=read_encoders(config, hidden),
        image_tokens=config.size("mm_tokens_per_image")
        or (config.size("vision_soft_tokens_per_image") if media_attends_both_ways else 0),
        video_tokens=VIDEO_TOKENS if media_attends_both_ways else 0,
        draft_layers=text.size("draft_layers"),
        has_sinks=text.get("model_type") == "gpt_oss"
        or bool(text.get("add_swa_attention_sink_bias")),
        is_pooling=is_pooling or is_bidirectional,
        is_bidirectional=is_bidirectional,
        is_encoder_decoder=bool(config.get("is_encoder_decoder")),
        checkpoint_bytes=files.checkpoint_bytes,
        uses_top_p=files.uses_top_p,
        has_remote_config="AutoConfig" in config.section("auto_map").values,
    )
    try:
        quantization = read_quantization(config, files.quant_config)
        shape = replace(shape, layers=read_layers(text, shape), quantization=quantization)
        is_ignored = config.section("quantization_config").values and not quantization
        ignored = ("quantization_config, which has no quant_method",) if is_ignored else ()
        return replace(shape, unread_fields=unread_fields(text, shape) + ignored)
    except CannotEstimateError as error:
        return replace(shape, unknown_layout=error.cause)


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
                "is_multimodal": "mrope_section" in rope.values,
                "original": text.size(key) if "long_factor" in rope.values else rope.size(key),
            }
        )
    return tuple(ropes)
