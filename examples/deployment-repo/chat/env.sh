# vllm-tune: format 1, file env.sh, set ad2a8752, checksum 8a59ebf8
# shellcheck shell=sh
# Recipe: qwen3-8b-h100 (09fb3b12), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert qwen3-8b-h100 --feature tool_calling --gpu l40s --vllm-version 0.36.0 --input-tokens 1024 --output-tokens 256 --concurrency 32 --set served-model-name=chat --set 'api-key=$VLLM_API_KEY' --emit kubernetes --name chat --replicas 2

# a secret is never written to a file; supply it at launch
[ -n "${VLLM_API_KEY-}" ] || { echo 'Set and export VLLM_API_KEY first.' >&2; return 1; }
export VLLM_API_KEY
