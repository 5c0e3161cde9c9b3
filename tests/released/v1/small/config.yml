# vllm-tune: format 1, file config.yml, set 1e88706e, checksum 6642eb64
# Recipe: qwen3-1.7b-cpu (db0ef8de), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert qwen3-1.7b-cpu --host-file ../hosts/avx2.json --vllm-version 0.36.0 --set seed=1 --max-model-len 16384

model: Qwen/Qwen3-1.7B
reasoning-parser: qwen3
# user: --set
seed: 1
# user: --set
max-model-len: 16384
# policy: this CPU has no bf16 instructions, and float32 fits
dtype: float32
# policy: each rank's share of its NUMA node
gpu-memory-utilization: 0.8
