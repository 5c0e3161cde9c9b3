# vllm-tune: format 1, file env.sh, set e9a20fbf, checksum 35d6457b
# shellcheck shell=sh
# Recipe: llama.sh (4310f266), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert ../recipes/llama.sh --host-file ../hosts/xeon6.json --model-config ../models/llama-3.1-8b --vllm-version 0.36.0 --input-tokens 1024 --output-tokens 256 --concurrency 48 --emit compose --name batch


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
