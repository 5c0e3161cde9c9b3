#!/bin/sh
# vllm-tune: format 1, file worker-1/serve.sh, set 1c7eaf94, checksum c6983856
# Recipe: multi.json (bd854efd), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert ../multi.json --vllm-version 0.36.0

set -e
here=$(CDPATH="" cd -- "$(dirname -- "$0")" && pwd)
# shellcheck source=/dev/null
. "$here"/env.sh
[ -n "${HEAD_IP+set}" ] || { echo 'Set and export HEAD_IP first.' >&2; exit 1; }
exec vllm serve --config "$here"/config.yml --master-addr "${HEAD_IP}" "$@"
