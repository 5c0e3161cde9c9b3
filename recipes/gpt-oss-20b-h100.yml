# gpt-oss-20b on one H100.
hf_id: openai/gpt-oss-20b
hardware: h100
command: >-
  vllm serve openai/gpt-oss-20b
  --tensor-parallel-size 1
features:
  tool_calling:
    description: Let the model call tools
    args: [--enable-auto-tool-choice, --tool-call-parser, openai]

# The model's shape, so that it can be sized without the Hub.
model_config:
  architectures: [GptOssForCausalLM]
  model_type: gpt_oss
  num_hidden_layers: 24
  hidden_size: 2880
  intermediate_size: 2880
  num_attention_heads: 64
  num_key_value_heads: 8
  head_dim: 64
  vocab_size: 201088
  max_position_embeddings: 131072
  hidden_act: silu
  tie_word_embeddings: false
  num_local_experts: 32
  num_experts_per_tok: 4
  sliding_window: 128
  rope_scaling: {factor: 32.0, original_max_position_embeddings: 4096, rope_type: yarn}
  layer_types: [sliding_attention, full_attention]
  torch_dtype: bfloat16
  quantization_config: {quant_method: mxfp4}
