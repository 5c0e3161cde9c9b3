apiVersion: v1
kind: ConfigMap
metadata: {name: settings}
data: {NCCL_DEBUG: WARN}
---
apiVersion: v1
kind: Pod
spec:
  containers:
  - name: server
    image: example/llm:3
    envFrom: [{configMapRef: {name: settings}}]
    command: [bash, -ec]
    args:
    - |
      # one server
      exec vllm serve org/model \
        --tensor-parallel-size 2 \
        --disable-log-requests \
        --max-model-len 8192
