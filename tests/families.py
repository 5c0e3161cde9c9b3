"""A small model of each family that is sized differently, and each way to quantize one."""


def model(architecture, model_type, *parents, **fields):
    common = {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": 4,
        "hidden_size": 3072,
        "intermediate_size": 6144,
        "num_attention_heads": 24,
        "num_key_value_heads": 8,
        "head_dim": 128,
        "hidden_act": "silu",
        "vocab_size": 49152,
        "max_position_embeddings": 32768,
        "tie_word_embeddings": False,
        "torch_dtype": "bfloat16",
    }
    merged = common | {key: value for parent in parents for key, value in parent.items()} | fields
    return {key: value for key, value in merged.items() if value is not ...}


ROUTED = {"n_routed_experts": 32, "n_shared_experts": 1, "num_experts_per_tok": 4}
ROUTED |= {"moe_intermediate_size": 1536, "first_k_dense_replace": 1, "n_group": 1, "topk_group": 1}
LATENT = {"kv_lora_rank": 512, "q_lora_rank": 1536, "qk_rope_head_dim": 64, "head_dim": ...}
LATENT |= {"qk_nope_head_dim": 128, "v_head_dim": 128}
LATENT |= {"num_attention_heads": 64, "num_key_value_heads": 64}
INDEXED = {"index_head_dim": 128, "index_n_heads": 32, "index_topk": 2048}
EXPERTS = {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 768}
GEMMA = {"hidden_act": ..., "hidden_activation": "gelu_pytorch_tanh", "head_dim": 256}
GEMMA |= {"num_attention_heads": 16, "sliding_window": 1024, "tie_word_embeddings": True}
GEMMA_LAYERS = {
    "num_hidden_layers": 6,
    "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
}
GEMMA_4 = GEMMA | GEMMA_LAYERS | {"hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
SIGLIP = {"model_type": "siglip_vision_model", "hidden_size": 1152, "intermediate_size": 4304}
SIGLIP |= {"num_hidden_layers": 6, "num_attention_heads": 16, "image_size": 896, "patch_size": 14}
MROPE = {"rope_type": "default", "mrope_section": [24, 20, 20], "mrope_interleaved": True}

# fmt: off
FAMILIES = {
    "dense": model("LlamaForCausalLM", "llama"),
    "windowed": model("MistralForCausalLM", "mistral", sliding_window=4096),
    "moe": model("Qwen3MoeForCausalLM", "qwen3_moe", EXPERTS),
    "shared-moe": model("Glm4MoeForCausalLM", "glm4_moe", ROUTED),
    "sinks": model(
        "GptOssForCausalLM", "gpt_oss", hidden_size=2880, intermediate_size=2880, head_dim=64,
        num_attention_heads=64, num_local_experts=16, num_experts_per_tok=4, sliding_window=128,
        layer_types=["sliding_attention", "full_attention"] * 2,
    ),
    "mla": model("DeepseekV3ForCausalLM", "deepseek_v3", ROUTED, LATENT),
    "sparse-mla": model("DeepseekV32ForCausalLM", "deepseek_v32", ROUTED, LATENT, INDEXED),
    "shared-index": model(
        "GlmMoeDsaForCausalLM", "glm_moe_dsa", ROUTED, LATENT, INDEXED,
        indexer_types=["full", "full", "shared", "shared"],
    ),
    "compressed": model(
        "DeepseekV4ForCausalLM", "deepseek_v4", ROUTED, INDEXED, num_hidden_layers=7,
        hidden_size=4096, intermediate_size=..., first_k_dense_replace=..., head_dim=512,
        num_attention_heads=64, num_key_value_heads=1, q_lora_rank=1024, qk_rope_head_dim=64,
        o_groups=8, o_lora_rank=1024, compress_ratios=[0, 0, 4, 128, 4, 128, 4], hc_mult=4,
        sliding_window=128, num_hash_layers=1, index_n_heads=64, index_topk=512,
        expert_dtype="fp4", moe_intermediate_size=2048, scoring_func="sqrtsoftplus",
        quantization_config={
            "quant_method": "fp8", "activation_scheme": "dynamic", "scale_fmt": "ue8m0",
            "weight_block_size": [128, 128],
        },
    ),
    "block-sparse": {
        "architectures": ["MiniMaxM3SparseForConditionalGeneration"], "model_type": "minimax_m3_vl",
        "torch_dtype": "bfloat16",
        "projector_hidden_size": 3072,
        "vision_config": SIGLIP | {
            "model_type": "clip_vision_model", "hidden_size": 1280,
            "img_token_compression_config": {"spatial_merge_size": 2, "temporal_patch_size": 2},
        },
        "text_config": model(
            "MiniMaxM3SparseForCausalLM", ..., num_attention_heads=64, num_key_value_heads=4,
            intermediate_size=1536, dense_intermediate_size=6144, shared_intermediate_size=1536,
            num_local_experts=32, num_experts_per_tok=4, moe_layer_freq=[0, 1, 1, 1],
            hidden_act="swigluoai",
            sparse_attention_config={
                "use_sparse_attention": True, "sparse_index_dim": 128, "sparse_num_index_heads": 4,
                "sparse_topk_blocks": 16, "sparse_block_size": 128, "sparse_score_type": "max",
                "sparse_init_block": 0, "sparse_local_block": 1,
                "sparse_attention_freq": [0, 1, 1, 1], "sparse_disable_index_value": [0, 1, 1, 1],
            },
        ),
    },
    "shortcut": model(
        "LongcatFlashForCausalLM", "longcat_flash", LATENT, num_hidden_layers=..., num_layers=2,
        intermediate_size=..., ffn_hidden_size=6144, expert_ffn_hidden_size=1024, moe_topk=4,
        n_routed_experts=32, zero_expert_num=16, zero_expert_type="identity",
        mla_scale_q_lora=True, mla_scale_kv_lora=True,
    ),
    "softcapped": model("Gemma2ForCausalLM", "gemma2", GEMMA),
    "siglip": {
        "architectures": ["Gemma3ForConditionalGeneration"], "model_type": "gemma3",
        "torch_dtype": "bfloat16", "mm_tokens_per_image": 256, "vision_config": SIGLIP,
        "text_config": model("Gemma3ForCausalLM", "gemma3_text", GEMMA, GEMMA_LAYERS),
    },
    "wide-heads": model(
        "Gemma4ForCausalLM", "gemma4_text", GEMMA_4, global_head_dim=512,
        num_global_key_value_heads=2,
    ),
    "per-layer": model(
        "Gemma4ForCausalLM", "gemma4_text", GEMMA_4,
        per_layer_config={"5": {"head_dim": 512, "num_key_value_heads": 2}},
    ),
    "vision": {
        "architectures": ["Qwen3VLForConditionalGeneration"], "model_type": "qwen3_vl",
        "tie_word_embeddings": False,
        "text_config": model("Qwen3ForCausalLM", "qwen3_vl_text", rope_scaling=MROPE),
        "vision_config": {
            "depth": 6, "hidden_size": 1152, "intermediate_size": 4304, "num_heads": 16,
            "patch_size": 16, "spatial_merge_size": 2, "out_hidden_size": 3072,
            "deepstack_visual_indexes": [2, 4],
        },
    },
    "delta-net": model(
        "Qwen3NextForCausalLM", "qwen3_next", EXPERTS, num_hidden_layers=8, head_dim=256,
        num_attention_heads=16, num_key_value_heads=2, shared_expert_intermediate_size=768,
        linear_num_value_heads=32, linear_num_key_heads=16, linear_key_head_dim=128,
        linear_value_head_dim=128, linear_conv_kernel_dim=4, full_attention_interval=4,
    ),
    "delta-mla": model(
        "KimiLinearForCausalLM", "kimi_linear", EXPERTS, LATENT, q_lora_rank=None,
        num_experts_per_tok=..., num_experts_per_token=4, num_shared_experts=1,
        first_k_dense_replace=1, mla_use_nope=True,
        linear_attn_config={
            "kda_layers": [1, 2, 3], "full_attn_layers": [4], "num_heads": 32, "head_dim": 128,
            "short_conv_kernel_size": 4,
        },
    ),
    "mamba": model(
        "NemotronHForCausalLM", "nemotron_h", num_hidden_layers=7, hidden_act=...,
        hybrid_override_pattern="M-M*-M-", mlp_hidden_act="relu2", mamba_num_heads=64,
        mamba_head_dim=64, ssm_state_size=128, n_groups=8, conv_kernel=4,
    ),
    "parallel-mamba": model(
        "FalconH1ForCausalLM", "falcon_h1", mamba_d_ssm=3072, mamba_n_heads=24, mamba_d_head=128,
        mamba_d_state=256, mamba_n_groups=1, mamba_d_conv=4,
    ),
    "convolution": model(
        "Lfm2ForCausalLM", "lfm2", conv_L_cache=3, conv_dim=3072, block_dim=3072,
        intermediate_size=..., block_ff_dim=12288,
        block_auto_adjust_ff_dim=True, block_multiple_of=256, block_ffn_dim_multiplier=1.0,
        layer_types=["conv", "conv", "full_attention", "conv"],
    ),
    "encoder": model(
        "BertModel", "bert", hidden_size=768, intermediate_size=3072, num_attention_heads=12,
        num_key_value_heads=..., head_dim=..., hidden_act="gelu", max_position_embeddings=512,
        torch_dtype="float32", tie_word_embeddings=...,
    ),
    "speech": {
        "architectures": ["WhisperForConditionalGeneration"], "model_type": "whisper",
        "is_encoder_decoder": True, "d_model": 1024, "vocab_size": 51865, "torch_dtype": "float16",
        "encoder_layers": 4, "encoder_attention_heads": 16, "encoder_ffn_dim": 4096,
        "decoder_layers": 4, "decoder_attention_heads": 16, "decoder_ffn_dim": 4096,
        "max_source_positions": 1500, "max_target_positions": 448, "activation_function": "gelu",
    },
}
# fmt: on


def _compressed(format_, weights, activations=None):
    weights = {"symmetric": True, **weights}
    group = {"targets": ["Linear"], "weights": weights, "input_activations": activations}
    return {
        "quant_method": "compressed-tensors",
        "format": format_,
        "config_groups": {"group_0": group},
        "ignore": ["lm_head", "re:.*mlp.gate$"],
    }


def _eight_bits(type_):
    each = {"num_bits": 8, "type": type_, "symmetric": True}
    activations = {**each, "strategy": "token", "dynamic": True}
    return _compressed(f"{type_}-quantized", {**each, "strategy": "channel"}, activations)


GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}
MODELOPT = {"quant_method": "modelopt", "ignore": ["lm_head"]}
QUANTIZATIONS = {
    "fp8": {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]},
    "fp8-channel": _eight_bits("float"),
    "fp8-static": {**MODELOPT, "quant_algo": "FP8"},
    "fp8-cache": {
        **MODELOPT,
        "quant_algo": "FP8",
        "kv_cache_scheme": {"num_bits": 8, "type": "float", "dynamic": False},
    },
    "int8": _eight_bits("int"),
    "int4": _compressed(
        "pack-quantized", {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 128}
    ),
    "awq": {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True},
    "gptq": GPTQ,
    "gptq3": {**GPTQ, "bits": 3},
    "nvfp4": {**MODELOPT, "quant_algo": "NVFP4", "group_size": 16},
    "mxfp4": {"quant_method": "mxfp4"},
    "bitsandbytes": {"quant_method": "bitsandbytes", "load_in_4bit": True},
}


def config_of(name):
    """`moe+awq` is that family in that quantization."""
    family, _, scheme = name.partition("+")
    return FAMILIES[family] | ({"quantization_config": QUANTIZATIONS[scheme]} if scheme else {})
