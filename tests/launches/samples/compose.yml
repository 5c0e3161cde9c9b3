services:
  llm:
    image: vllm/vllm-openai:v0.28.0
    environment:
      - NCCL_DEBUG=WARN  # for now
    command: >
      --model org/model
      --tensor-parallel-size 2
      --disable-log-requests
      --max-model-len 8192
    deploy:
      resources:
        reservations:
          devices: [{driver: nvidia, count: 2, capabilities: [gpu]}]
