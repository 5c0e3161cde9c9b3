"""Read a config.json's fields under the many names that architectures give them."""

from collections.abc import Mapping
from typing import Any

from vllm_tune.errors import CannotEstimateError

MAX_LAYERS, MAX_SIZE = 2048, 1 << 32
NESTED_DECODERS = ("text_config", "llm_config", "language_config", "thinker_config", "decoder")
NAMES = {
    "layers": "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers depth",
    "hidden": "hidden_size n_embd d_model dim embed_dim",
    "heads": "num_attention_heads n_head n_heads num_heads decoder_attention_heads",
    "kv_heads": "n_head_kv num_kv_heads num_key_value_heads multi_query_group_num"
    " num_attention_groups",
    "head_size": "head_dim hidden_size_per_head kv_channels d_kv attention_head_dim",
    "vocab": "padded_vocab_size vocab_size",
    "mlp": "intermediate_size_mlp dense_intermediate_size intermediate_size ffn_hidden_size"
    " n_inner d_ff ffn_dim decoder_ffn_dim encoder_ffn_dim hidden_dim block_ff_dim",
    "experts": "num_experts moe_num_experts n_routed_experts num_local_experts",
    "top_k": "num_experts_per_tok num_experts_per_token top_k_experts moe_topk moe_top_k moe_k",
    "expert_size": "moe_intermediate_size expert_intermediate_size expert_ffn_hidden_size"
    " intermediate_size",
    "shared_size": "shared_expert_intermediate_size moe_shared_expert_intermediate_size"
    " shared_intermediate_size share_expert_dim shared_experts_intermediate_size",
    "shared_experts": "n_shared_experts num_shared_experts moe_num_shared_experts"
    " num_shared_expert",
    "dense_prefix": "first_k_dense_replace num_dense_layers moe_layer_start_index",
    "draft_layers": "num_nextn_predict_layers mtp_num_hidden_layers num_mtp_modules",
    "state_size": "ssm_state_size mamba_d_state state_size",
    "conv_kernel": "conv_kernel mamba_d_conv",
    "window": "sliding_window sliding_window_size",
    "mamba_heads": "mamba_num_heads mamba_n_heads",
    "mamba_head_size": "mamba_head_dim mamba_d_head",
    "mamba_groups": "n_groups mamba_n_groups",
    "expand": "expand mamba_expand",
}


class Fields:
    def __init__(self, values: Mapping[str, Any], asked: set[str] | None = None) -> None:
        self.values = values
        # Every key that was looked up, so that the others can be named as not modelled.
        self.asked = set() if asked is None else asked

    def get(self, key: str, default: Any = None) -> Any:
        self.asked.add(key)
        return self.values.get(key, default)

    def overridden(self, values: Mapping[str, Any]) -> "Fields":
        return Fields({**self.values, **values}, self.asked) if values else self

    def size(self, name: str, default: int = 0) -> int:
        """A positive whole number by our name for it, or by its own key."""
        keys = NAMES.get(name, name).split()
        self.asked.update(keys)
        for key in keys:
            value = self.values.get(key)
            value = value[0] if isinstance(value, list) and value else value
            if isinstance(value, str) and name in NAMES:  # falling back would give a wrong size
                raise CannotEstimateError(f"its config.json gives {key} as text, not a number")
            if isinstance(value, int | float) and type(value) is not bool and 1 <= value < MAX_SIZE:
                return int(value)
        return default

    def require(self, name: str) -> int:
        if size := self.size(name):
            return size
        raise CannotEstimateError(
            f"its config.json has no usable {NAMES.get(name, name).split()[0]}"
        )

    def section(self, key: str) -> "Fields":
        value = self.get(key)
        return Fields(value if isinstance(value, dict) else {})

    def decoder(self) -> "Fields":
        """The language model, which a multimodal config nests."""
        nested = next((key for key in NESTED_DECODERS if self.section(key).values), None)
        return self.section(nested).decoder() if nested else self
