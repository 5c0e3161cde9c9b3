# vllm-tune: format 1, file config.yml, set ad2a8752, checksum 84e2a93f, decided f79b
# Recipe: qwen3-8b-h100 (09fb3b12), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert qwen3-8b-h100 --feature tool_calling --gpu l40s --vllm-version 0.36.0 --input-tokens 1024 --output-tokens 256 --concurrency 32 --set served-model-name=chat --set 'api-key=$VLLM_API_KEY' --emit kubernetes --name chat --replicas 2

model: Qwen/Qwen3-8B
tensor-parallel-size: 1
reasoning-parser: qwen3
enable-auto-tool-choice: true
tool-call-parser: hermes
# user: --set
served-model-name: chat
# policy: predicted 528 → 562 tokens/s
max-num-batched-tokens: 128
# api-key is left out; vLLM reads $VLLM_API_KEY instead
