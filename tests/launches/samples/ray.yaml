apiVersion: ray.io/v1
kind: RayService
spec:
  serveConfigV2: |
    applications:
    - import_path: ray.serve.llm:build_openai_app
      args:
        llm_configs:
        - model_loading_config: {model_id: chat, model_source: org/model}
          runtime_env:
            env_vars: {NCCL_DEBUG: WARN}
          engine_kwargs:
            tensor_parallel_size: 2  # one node
            disable_log_requests: true
            max_model_len: 8192
