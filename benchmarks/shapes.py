"""Small models of many architectures, to be served with dummy weights."""


def decoder(architecture, model_type, layers, hidden, mlp, heads, kv_heads, **more):
    return {
        "architectures": [architecture],
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": mlp,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "vocab_size": 49152,
        "max_position_embeddings": 4096,
        "hidden_act": "silu",
        "tie_word_embeddings": True,
        "torch_dtype": "bfloat16",
        **more,
    }


def llama(*sizes, **more):
    return decoder("LlamaForCausalLM", "llama", *sizes, **more)


INT8 = {"num_bits": 8, "type": "int", "symmetric": True}
W8A8 = {
    "quant_method": "compressed-tensors",
    "format": "int-quantized",
    "ignore": ["lm_head"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": {**INT8, "strategy": "channel", "dynamic": False},
            "input_activations": {**INT8, "strategy": "token", "dynamic": True},
        }
    },
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}

# fmt: off
SHAPES = {
    "llama-1b": llama(16, 2048, 8192, 32, 8),
    "llama-3b": llama(28, 3072, 8192, 24, 8),
    "llama-1b-w8a8": llama(16, 2048, 8192, 32, 8, quantization_config=W8A8),
    "llama-1b-awq": llama(16, 2048, 8192, 32, 8, quantization_config=AWQ),
    "qwen3": decoder("Qwen3ForCausalLM", "qwen3", 28, 1024, 3072, 16, 8, head_dim=128,
                     vocab_size=151936),
    "qwen3-moe": decoder("Qwen3MoeForCausalLM", "qwen3_moe", 8, 1024, 3072, 16, 4, head_dim=64,
                         num_experts=16, num_experts_per_tok=2, moe_intermediate_size=512),
    "phi3": decoder("Phi3ForCausalLM", "phi3", 8, 1536, 4096, 16, 16, tie_word_embeddings=False),
    "mistral": decoder("MistralForCausalLM", "mistral", 12, 1024, 4096, 16, 4, sliding_window=512),
    "gemma3": decoder("Gemma3ForCausalLM", "gemma3_text", 26, 1152, 6912, 4, 1, head_dim=256,
                      sliding_window=512, sliding_window_pattern=6,
                      hidden_activation="gelu_pytorch_tanh"),
    "gpt2": {"architectures": ["GPT2LMHeadModel"], "model_type": "gpt2", "n_layer": 12,
             "n_embd": 768, "n_head": 12, "n_positions": 1024, "vocab_size": 50257,
             "activation_function": "gelu_new"},
    "deepseek-v2": decoder("DeepseekV2ForCausalLM", "deepseek_v2", 6, 1024, 4096, 16, 16,
                           kv_lora_rank=512, q_lora_rank=None, qk_nope_head_dim=128,
                           qk_rope_head_dim=64, v_head_dim=128, n_routed_experts=8,
                           n_shared_experts=1, num_experts_per_tok=2, moe_intermediate_size=512,
                           first_k_dense_replace=1, n_group=1, topk_group=1,
                           tie_word_embeddings=False),
    "qwen3-next": decoder("Qwen3NextForCausalLM", "qwen3_next", 8, 1024, 3072, 8, 2, head_dim=256,
                          full_attention_interval=4, linear_conv_kernel_dim=4,
                          linear_key_head_dim=128, linear_value_head_dim=128,
                          linear_num_key_heads=8, linear_num_value_heads=16, num_experts=8,
                          num_experts_per_tok=2, moe_intermediate_size=512,
                          shared_expert_intermediate_size=512, tie_word_embeddings=False),
}
# fmt: on
