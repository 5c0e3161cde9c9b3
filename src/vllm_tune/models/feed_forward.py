"""The dense and expert feed-forward blocks of each layer."""

from vllm_tune.models.fields import Fields
from vllm_tune.units import round_up

ACTIVATION_KEYS = ("mlp_hidden_act", "hidden_act", "activation_function", "activation")
UNGATED_BY_DEFAULT = ("falcon", "gpt2", "bloom", "mpt", "t5", "opt")


def is_gated(text: Fields) -> bool:
    model_type = str(text.get("model_type"))
    if text.get("hidden_activation") or model_type.startswith("gemma") or text.get("is_gated_act"):
        return True
    activation = next(filter(None, map(text.get, ACTIVATION_KEYS)), None)
    if activation is None:
        return model_type not in UNGATED_BY_DEFAULT
    return not any(name in str(activation) for name in ("gelu", "relu", "xielu"))


def mlp_size(text: Fields) -> int:
    size = text.size("mlp", 4 * text.require("hidden"))
    if text.get("block_auto_adjust_ff_dim"):  # the config gives the width of an ungated MLP
        gated = int(size * 2 / 3) * (text.get("block_ffn_dim_multiplier") or 1)
        return round_up(int(gated), text.size("block_multiple_of", 1))
    # The first Qwen counts the gate and up projections together.
    return size // 2 if text.get("model_type") == "qwen" else size


def expert_count(text: Fields) -> int:
    return text.size("experts") if text.size("experts") > 1 else 0


def least_expert_shard(text: Fields) -> int:
    default = 256 if text.get("model_type") == "kimi_linear" else 0
    return text.size("min_moe_intermediate_per_partition", default)


def has_experts(text: Fields, index: int) -> bool:
    if not expert_count(text) or index < text.size("dense_prefix"):
        return False
    if index > text.size("moe_layer_end_index", index):
        return False
    if index in (text.get("mlp_only_layers") or ()):
        return False
    if isinstance(types := text.get("mlp_layer_types"), list):
        return bool(types[index] != "dense")
    if isinstance(frequency := text.get("moe_layer_freq"), list):
        return bool(frequency[index])
    if listed := text.get("moe_layers_enum"):
        return str(index) in str(listed).split(",")
    if period := text.size("expert_layer_period"):
        return index % period == text.size("expert_layer_offset")
    return (index + 1) % text.size("decoder_sparse_step interleave_moe_layer_step", 1) == 0


def _matrices(text: Fields) -> int:
    return 3 if is_gated(text) else 2


def dense(text: Fields) -> dict[str, int]:
    return {"mlp": _matrices(text) * text.require("hidden") * mlp_size(text)}


def experts(text: Fields) -> dict[str, int]:
    hidden, size, count = text.require("hidden"), text.require("expert_size"), expert_count(text)
    matrices = _matrices(text)
    # Experts may work in a narrower space, between two shared projections.
    latent = text.size("moe_latent_size routed_expert_hidden_size")
    implied = 1 if text.size("intermediate_size_mlp") else 0
    shared = text.size("shared_size") or size * text.size("shared_experts", implied)
    parameters = {
        "experts": count * matrices * (latent or hidden) * size,
        "shared": matrices * hidden * shared,
        "router": hidden * count,
    }
    if latent:
        parameters["latent"] = 2 * hidden * latent
    return parameters | dense(text) if text.get("enable_moe_block") else parameters
