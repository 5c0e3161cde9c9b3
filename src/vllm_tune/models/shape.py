"""What sizing needs to know about a model."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple


class Attention(NamedTuple):
    # full, sliding, chunked or cross.
    kind: str
    kv_heads: int
    # Elements that one head caches for one token: the key and the value, or MLA's latent.
    width: int
    window: int = 0
    is_latent: bool = False
    # Bytes a token for the index of sparse attention.
    index_bytes: int = 0
    # Beside its window, the layer keeps one entry for every this many older tokens.
    compression: int = 0
    # Block-sparse attention picks whole blocks of this size, which fixes the cache's too.
    sparse_block: int = 0
    # The inputs of short convolutions, paged like a tiny window, always in the model's dtype.
    is_convolution: bool = False


class Recurrent(NamedTuple):
    """The fixed state that a Mamba or linear-attention layer keeps for each request."""

    conv_channels: int
    conv_kernel: int
    state_elements: int
    state_is_float32: bool = False
    # Mamba-2's groups are copied to the ranks that share them.
    groups: int = 0
    group_channels: int = 0
    # Its prefill kernel can save the state only at multiples of this many tokens.
    chunk_tokens: int = 1
    is_delta_net: bool = False


class Layer(NamedTuple):
    caches: tuple[Attention | Recurrent, ...]
    # By part: attention, key_value, latent, recurrent, mlp, shared, experts, router.
    parameters: Mapping[str, int]


class Format(NamedTuple):
    """How a quantized part is stored."""

    # Including scales and zero points.
    bits: float
    # Shards must be whole multiples of this many rows or columns.
    block: int = 1
    # What its kernels must compute with: fp8, mxfp8, mxfp4, nvfp4, or int and the bits.
    kind: str = ""


@dataclass(frozen=True, eq=False)
class Quantization:
    method: str
    default: Format | None
    # By (layer or None, part); a None format stays in the model's dtype.
    exceptions: Mapping[tuple[int | None, str], Format | None]
    fp8_cache: bool = False

    @cached_property
    def kinds(self) -> set[str]:
        return {stored.kind for stored in (self.default, *self.exceptions.values()) if stored}

    def format_of(self, layer: int | None, part: str) -> Format | None:
        if part in ("router", "embedding"):
            return None
        default = None if part in ("head", "encoder") else self.default
        return self.exceptions.get((layer, part), self.exceptions.get((None, part), default))


class Encoder(NamedTuple):
    """A vision or audio tower, or the encoder of an encoder-decoder."""

    parameters: int
    hidden_size: int
    mlp_size: int
    heads: int
    # How many of its positions become one of the language model's tokens.
    positions_per_token: int = 1
    # Whether an image keeps its resolution, so that one can take thousands of tokens.
    is_dynamic: bool = False
    # Its outputs for each token: the last layer's, and those of layers that are tapped.
    outputs: int = 1
    # Whether vLLM runs Transformers' own class for it, which TP does not split.
    is_whole: bool = False


# Compared by identity, so that the engine can cache its sums for each model.
@dataclass(frozen=True, eq=False)
class ModelShape:
    model_type: str
    architecture: str
    layers: tuple[Layer, ...]
    attention_heads: int
    kv_heads: int
    head_size: int
    hidden_size: int
    vocab_size: int
    # The checkpoint's dtype; None when its config does not say.
    dtype: str | None
    # The smallest length that the config names, and its RoPE settings. vLLM's own
    # limit follows from them by a rule that depends on the release.
    position_limit: int | None
    rope: tuple[Mapping[str, Any], ...] = ()
    # The share of a head that RoPE turns.
    rotary_share: float = 1.0
    mlp_size: int = 0
    experts: int = 0
    experts_per_token: int = 0
    expert_size: int = 0
    # TP pads a narrower shard of an expert to this width.
    least_expert_shard: int = 0
    is_gated: bool = True
    embedding_parameters: int = 0
    head_parameters: int = 0
    encoders: tuple[Encoder, ...] = ()
    # The size of an item that must be prefilled in one step; 0 if it can be split.
    image_tokens: int = 0
    video_tokens: int = 0
    # Multi-token-prediction layers, which load only for speculative decoding.
    draft_layers: int = 0
    # Whether each head has a learned logit that takes attention from the tokens.
    has_sinks: bool = False
    # Whether the router may pick experts that only pass a token on.
    has_zero_experts: bool = False
    is_pooling: bool = False
    is_bidirectional: bool = False
    is_encoder_decoder: bool = False
    quantization: Quantization | None = None
    checkpoint_bytes: int | None = None
    # Why no memory estimate is possible, though the head counts are known.
    unknown_layout: str | None = None
    # Fields of its config that look as if they take memory, and that nothing here read.
    unread_fields: tuple[str, ...] = ()
    # Whether its repository brings a config class of its own.
    has_remote_config: bool = False
    # Whether its generation_config.json makes top-p sampling the default; None without that file.
    uses_top_p: bool | None = None

    @property
    def encoder_parameters(self) -> int:
        return sum(encoder.parameters for encoder in self.encoders)

    @cached_property
    def caches(self) -> set[Attention | Recurrent]:
        return {cache for layer in self.layers for cache in layer.caches}

    @cached_property
    def attention(self) -> list[Attention]:
        """Each distinct kind of attention layer."""
        return [cache for cache in self.caches if isinstance(cache, Attention)]

    @cached_property
    def has_recurrent_state(self) -> bool:
        return any(isinstance(cache, Recurrent) for cache in self.caches)

    @cached_property
    def uses_mla(self) -> bool:
        return any(cache.is_latent for cache in self.attention)

    @cached_property
    def uses_sparse_mla(self) -> bool:
        return any(c.is_latent and c.index_bytes and not c.compression for c in self.attention)

    @cached_property
    def is_compressed(self) -> bool:
        return any(cache.compression for cache in self.attention)
