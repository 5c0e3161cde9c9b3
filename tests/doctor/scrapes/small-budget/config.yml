dtype: float32
enforce-eager: true
gpu-memory-utilization: 0.3
kv-cache-memory-bytes: 536870912
max-model-len: 512
max-num-batched-tokens: 16
max-num-seqs: 16
model: HuggingFaceTB/SmolLM2-135M-Instruct
