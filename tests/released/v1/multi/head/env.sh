# vllm-tune: format 1, file head/env.sh, set 1c7eaf94, checksum 6442487d
# shellcheck shell=sh
# Recipe: multi.json (bd854efd), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert ../multi.json --vllm-version 0.36.0

[ -n "${IFACE_NAME+set}" ] || { echo 'Set and export IFACE_NAME first.' >&2; return 1; }
export GLOO_SOCKET_IFNAME="${IFACE_NAME}"
