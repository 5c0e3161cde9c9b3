"""The towers that turn images, video and audio into a language model's tokens."""

import math

from vllm_tune.models.fields import Fields
from vllm_tune.models.shape import Encoder

TOWERS = ("vision_config", "audio_config")
TOWER_LAYERS = "vt_num_hidden_layers"
WHOLE_TOWERS = ("gemma4", "gemma3n", "qwen2_audio")


def read_encoders(config: Fields, text_hidden: int) -> tuple[Encoder, ...]:
    thinker = config.section("thinker_config")
    towers = [part.section(key) for part in (config, thinker) for key in TOWERS]
    if config.get("is_encoder_decoder"):
        towers.append(config.overridden({"num_hidden_layers": config.get("encoder_layers")}))
    encoders = (_encoder(tower, config, text_hidden) for tower in towers)
    return tuple(encoder for encoder in encoders if encoder.parameters)


def _encoder(tower: Fields, config: Fields, text_hidden: int) -> Encoder:
    hidden = tower.size("embed_dim vt_hidden_size") or tower.size("hidden")
    mlp = tower.size("vt_intermediate_size") or tower.size("mlp", 4 * hidden)
    layers = (tower.size(TOWER_LAYERS) or tower.size("layers")) + tower.size("num_global_layers")
    is_gated = str(tower.get("hidden_act")) == "silu" or bool(tower.get("hidden_activation"))
    # Patches are merged, then projected into the language model: once, and at each tap.
    merge = tower.size("spatial_merge_size merge_kernel_size") or tower.section(
        "img_token_compression_config"
    ).size("spatial_merge_size")
    merged = hidden * max(merge, 1) ** 2
    outputs = 1 + len(tower.get("deepstack_visual_indexes") or ())
    blocks = layers * hidden * (4 * hidden + (3 if is_gated else 2) * mlp)
    if tower.size("conv_kernel_size"):  # a conformer has two plain MLPs, and a convolution
        blocks = layers * hidden * (8 * hidden + 4 * mlp)
    # Some project each patch to the language model's width first, and merge afterwards.
    if config.size("projector_hidden_size") and merge:
        merged, blocks = text_hidden, blocks + (merge * text_hidden) ** 2
    patches = (tower.size("image_size") // tower.size("patch_size", 1)) ** 2
    pooled = math.ceil(patches / config.size("mm_tokens_per_image", patches or 1))
    return Encoder(
        parameters=blocks + outputs * merged * (merged + text_hidden),
        hidden_size=hidden,
        mlp_size=mlp,
        heads=tower.size("vt_num_attention_heads attention_heads") or tower.size("heads", 1),
        positions_per_token=max(merge**2, tower.size("pooling_kernel_size") ** 2, pooled, 1),
        is_dynamic=bool(merge),
        outputs=outputs,
        is_whole=str(tower.get("model_type")).startswith(WHOLE_TOWERS),
    )
