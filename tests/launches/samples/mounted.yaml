apiVersion: v1
kind: ConfigMap
metadata: {name: files}
data:
  vllm.yaml: |
    model: org/model  # the base
    tensor_parallel_size: 2
    disable-log-requests: true
    max-model-len: 8192
---
apiVersion: batch/v1
kind: Job
spec:
  template:
    spec:
      volumes: [{name: files, configMap: {name: files}}]
      containers:
      - image: vllm/vllm-openai:latest
        args: ["--config", "/conf/vllm.yaml"]
        env: [{name: NCCL_DEBUG, value: WARN}]
        volumeMounts: [{name: files, mountPath: /conf}]
