# A Qwen3 for a workstation.
hf_id: Qwen/Qwen3-1.7B
hardware: cpu
command: >-
  vllm serve Qwen/Qwen3-1.7B
  --reasoning-parser qwen3
features:
  tool_calling:
    description: Let the model call tools
    args: [--enable-auto-tool-choice, --tool-call-parser, hermes]

# The model's shape, so that it can be sized without the Hub.
model_config:
  architectures: [Qwen3ForCausalLM]
  model_type: qwen3
  num_hidden_layers: 28
  hidden_size: 2048
  intermediate_size: 6144
  num_attention_heads: 16
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  hidden_act: silu
  tie_word_embeddings: true
  torch_dtype: bfloat16
