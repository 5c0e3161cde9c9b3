dtype: float32
enforce-eager: true
gpu-memory-utilization: 0.3
kv-cache-memory-bytes: 31457280
max-model-len: 512
model: HuggingFaceTB/SmolLM2-135M-Instruct
