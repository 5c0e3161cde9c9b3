"""The fields of a config that may take memory, and that the reader never looked at."""

import re

from vllm_tune.models.fields import Fields
from vllm_tune.models.shape import ModelShape

# Words in the names of fields that shape a cache, and of those that only size weights.
CACHE_WORDS = re.compile(r"kv|key_value|cache|window|state|conv|index|sparse|compress|loop|recur")
WEIGHT_WORDS = re.compile(r"(^|_)(dims?|size|rank|heads|layers|experts|vocab|width|channels)($|_)")
# Fields with those words that repeat another, tune a kernel, or choose among what is stored.
HARMLESS = re.compile(
    r"bias|rope|rotary|chunk_size|topk|scale|mtp_|classifier|multiplier|filter|^use_cache$"
    r"|cache_implementation|sliding_window_(pattern|size)|max_window_layers|for_llm_compressor"
    r"|^(qk_)?head_dim$|^conv_dim$|^ep_size$|^moe_layers$|^mlp_intermediate_size$|^mm_|^encoder_"
    r"|experts_per_token|n_shared_experts|type_vocab_size|vocab_size_per_layer_input|local_blocks"
    r"|num_hash_layers|attn_res_block_size|dim_model_base|every_n_layers|conv_L_cache|time_step"
    r"|number_of_conv_states|additional_vocab_size|num_sliding_attention_heads|laurel_rank"
)


def unread_fields(text: Fields, shape: ModelShape) -> tuple[str, ...]:
    """The checkpoint's size, where it is known, accounts for whatever only adds weights."""
    return tuple(
        key
        for key, value in text.values.items()
        if value
        and key not in text.asked
        and (CACHE_WORDS.search(key) or (WEIGHT_WORDS.search(key) and not shape.checkpoint_bytes))
        and not HARMLESS.search(key)
        and (shape.has_recurrent_state or not key.startswith("mamba_"))
    )
