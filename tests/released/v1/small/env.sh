# vllm-tune: format 1, file env.sh, set 1e88706e, checksum 390aef2f
# shellcheck shell=sh
# Recipe: qwen3-1.7b-cpu (db0ef8de), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert qwen3-1.7b-cpu --host-file ../hosts/avx2.json --vllm-version 0.36.0 --set seed=1 --max-model-len 16384

# policy: vLLM would idle 1 of a rank's 4 cores
export VLLM_CPU_NUM_OF_RESERVED_CPU=0

# policy: Intel OpenMP and tcmalloc, where this machine has them
_vllm=$(command -v vllm || true)
for _library in libiomp5.so libtcmalloc_minimal.so.4; do
  for _folder in "${_vllm%/bin/*}/lib" "${VIRTUAL_ENV:-/usr}/lib" /usr/local/lib \
    "/usr/lib/$(uname -m)-linux-gnu" /usr/lib64; do
    case "$_library ${LD_PRELOAD-}" in
      libiomp*libiomp* | libiomp*libgomp* | libiomp*libomp* | libtcmalloc*libtcmalloc*) continue ;;
    esac
    if [ -f "$_folder/$_library" ]; then
      export LD_PRELOAD="$_folder/$_library${LD_PRELOAD:+:$LD_PRELOAD}"
    fi
  done
done
unset _vllm _library _folder
