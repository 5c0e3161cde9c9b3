modelArtifacts:
  uri: hf://org/model
decode:
  parallelism: {tensor: 2}
  containers:
  - name: vllm
    image: ghcr.io/llm-d/llm-d-cuda:v0.5.0
    modelCommand: vllmServe
    args: [--max-model-len=8192, --disable-log-requests]
    env:
    - {name: NCCL_DEBUG, value: WARN}
