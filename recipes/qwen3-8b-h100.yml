# Qwen3 8B on one H100.
hf_id: Qwen/Qwen3-8B
hardware: h100
command: >-
  vllm serve Qwen/Qwen3-8B
  --tensor-parallel-size 1
  --reasoning-parser qwen3
features:
  tool_calling:
    description: Let the model call tools
    args: [--enable-auto-tool-choice, --tool-call-parser, hermes]
  spec_decoding:
    description: Draft tokens by looking them up in the prompt
    args: [--speculative-config, '{"method": "ngram", "num_speculative_tokens": 3}']

# The model's shape, so that it can be sized without the Hub.
checkpoint_bytes: 16381470720
model_config:
  architectures: [Qwen3ForCausalLM]
  model_type: qwen3
  num_hidden_layers: 36
  hidden_size: 4096
  intermediate_size: 12288
  num_attention_heads: 32
  num_key_value_heads: 8
  head_dim: 128
  vocab_size: 151936
  max_position_embeddings: 40960
  hidden_act: silu
  tie_word_embeddings: false
  torch_dtype: bfloat16
