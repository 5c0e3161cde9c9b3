apiVersion: apps/v1
kind: Deployment
metadata: {name: chat}
spec:
  template:
    spec:
      containers:
        - name: server  # the only one
          image: vllm/vllm-openai:v0.28.0
          args:
            - --model
            - $(MODEL)
            - --tensor-parallel-size
            - "2"
            - --max-model-len
            - "8192"
            - --disable-log-requests  # noisy
          env:
            - name: MODEL
              value: org/model
            - name: NCCL_DEBUG
              value: WARN
          resources:
            limits:
              nvidia.com/gpu: 2
              memory: 64Gi
