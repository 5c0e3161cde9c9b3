#!/bin/sh
# vllm-tune: format 1, file serve.sh, set e9a20fbf, checksum 72f09dd2
# Recipe: llama.sh (4310f266), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert ../recipes/llama.sh --host-file ../hosts/xeon6.json --model-config ../models/llama-3.1-8b --vllm-version 0.36.0 --input-tokens 1024 --output-tokens 256 --concurrency 48 --emit compose --name batch

set -e
here=$(CDPATH="" cd -- "$(dirname -- "$0")" && pwd)
# shellcheck source=/dev/null
. "$here"/env.sh
exec vllm serve --config "$here"/config.yml "$@"
