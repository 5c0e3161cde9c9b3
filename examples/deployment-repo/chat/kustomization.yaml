# vllm-tune: format 1, file kustomization.yaml, set ad2a8752, checksum bb872081
# Recipe: qwen3-8b-h100 (09fb3b12), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert qwen3-8b-h100 --feature tool_calling --gpu l40s --vllm-version 0.36.0 --input-tokens 1024 --output-tokens 256 --concurrency 32 --set served-model-name=chat --set 'api-key=$VLLM_API_KEY' --emit kubernetes --name chat --replicas 2

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- kubernetes.yml
