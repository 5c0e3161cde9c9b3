apiVersion: serving.kserve.io/v1beta1
kind: InferenceService
spec:
  predictor:
    model:
      modelFormat: {name: huggingface}
      storageUri: hf://org/model
      args:
      - --backend=vllm
      - --tensor_parallel_size=2
      - --max_model_len=8192
      - --disable-log-requests
      env:
      - name: NCCL_DEBUG
        value: WARN
