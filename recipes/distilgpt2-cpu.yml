# A tiny completion model whose 12 heads divide, for trying out parallel layouts.
hf_id: distilbert/distilgpt2
hardware: cpu
command: >-
  vllm serve distilbert/distilgpt2

# The model's shape, so that it can be sized without the Hub.
model_config:
  architectures: [GPT2LMHeadModel]
  model_type: gpt2
  n_layer: 6
  n_embd: 768
  n_head: 12
  n_positions: 1024
  vocab_size: 50257
  activation_function: gelu_new
