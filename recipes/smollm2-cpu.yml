# A chat model small enough for a laptop.
hf_id: HuggingFaceTB/SmolLM2-135M-Instruct
hardware: cpu
command: >-
  vllm serve HuggingFaceTB/SmolLM2-135M-Instruct

# The model's shape, so that it can be sized without the Hub.
model_config:
  architectures: [LlamaForCausalLM]
  model_type: llama
  num_hidden_layers: 30
  hidden_size: 576
  intermediate_size: 1536
  num_attention_heads: 9
  num_key_value_heads: 3
  vocab_size: 49152
  max_position_embeddings: 8192
  hidden_act: silu
  tie_word_embeddings: true
  torch_dtype: bfloat16
