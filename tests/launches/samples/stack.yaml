servingEngineSpec:
  modelSpec:
  - name: chat
    repository: vllm/vllm-openai
    tag: v0.28.0
    modelURL: org/model
    requestGPU: 2
    env: [{name: NCCL_DEBUG, value: WARN}]
    vllmConfig:
      tensorParallelSize: 2
      maxModelLen: 8192  # enough for chat
      enablePrefixCaching: true
      extraArgs: ["--disable-log-requests"]
