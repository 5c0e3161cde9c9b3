# Llama 3.1 8B on a Xeon 6; --detect-hardware spreads it over the NUMA nodes.
hf_id: meta-llama/Llama-3.1-8B-Instruct
hardware: xeon6
command: >-
  vllm serve meta-llama/Llama-3.1-8B-Instruct
  --tensor-parallel-size 1
features:
  tool_calling:
    description: Let the model call tools
    args: [--enable-auto-tool-choice, --tool-call-parser, llama3_json]

# The model's shape, so that it can be sized without the Hub.
model_config:
  architectures: [LlamaForCausalLM]
  model_type: llama
  num_hidden_layers: 32
  hidden_size: 4096
  intermediate_size: 14336
  num_attention_heads: 32
  num_key_value_heads: 8
  vocab_size: 128256
  max_position_embeddings: 131072
  hidden_act: silu
  tie_word_embeddings: false
  torch_dtype: bfloat16
  rope_scaling: {factor: 8.0, original_max_position_embeddings: 8192, rope_type: llama3}
