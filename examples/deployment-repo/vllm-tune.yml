format_version: 1

defaults:
  vllm-version: 0.36.0
  input-tokens: 1024
  output-tokens: 256

deployments:
  - name: chat
    source: qwen3-8b-h100
    gpu: l40s
    concurrency: 32
    feature: [tool_calling]
    emit: [kubernetes]
    replicas: 2
    set:
      served-model-name: chat
      api-key: $VLLM_API_KEY

  - name: batch
    source: recipes/llama.sh
    host-file: hosts/xeon6.json
    concurrency: 48
    emit: [compose]
    model-config: models/llama-3.1-8b
