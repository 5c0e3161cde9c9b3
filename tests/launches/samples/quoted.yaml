apiVersion: v1
kind: Pod
spec:
  containers:
  - image: example/llm:3
    command: ["sh", "-c", "NCCL_DEBUG=WARN vllm serve \"org/model\" -tp 2 --disable-log-requests --max-model-len=8192"]
