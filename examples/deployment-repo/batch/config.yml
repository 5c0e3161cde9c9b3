# vllm-tune: format 1, file config.yml, set e9a20fbf, checksum 82ac0e1c, decided 1728 bc98
# Recipe: llama.sh (4310f266), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert ../recipes/llama.sh --host-file ../hosts/xeon6.json --model-config ../models/llama-3.1-8b --vllm-version 0.36.0 --input-tokens 1024 --output-tokens 256 --concurrency 48 --emit compose --name batch

model: meta-llama/Llama-3.1-8B-Instruct
tensor-parallel-size: 2
max-model-len: 32768
# policy: TP=2 x DP=3 on 6 NUMA nodes: predicted 113 → 234 tokens/s
data-parallel-size: 3
# policy: 6 rank(s) and the front end stay under the 384.00 GiB limit
gpu-memory-utilization: 0.46
