#!/bin/sh
# vllm-tune: format 1, file serve.sh, set ad2a8752, checksum f6f78621
# Recipe: qwen3-8b-h100 (09fb3b12), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert qwen3-8b-h100 --feature tool_calling --gpu l40s --vllm-version 0.36.0 --input-tokens 1024 --output-tokens 256 --concurrency 32 --set served-model-name=chat --set 'api-key=$VLLM_API_KEY' --emit kubernetes --name chat --replicas 2

set -e
here=$(CDPATH="" cd -- "$(dirname -- "$0")" && pwd)
# shellcheck source=/dev/null
. "$here"/env.sh
exec vllm serve --config "$here"/config.yml "$@"
