- id: vllm-tune-check
  name: vllm-tune check
  description: Lint vLLM configs and the env.sh beside each.
  entry: vllm-tune check
  language: python
  files: (^|/)(config[^/]*\.ya?ml|env\.sh)$
- id: vllm-tune-drift
  name: vllm-tune drift
  description: Fail when generated files differ from what vllm-tune.yml gives.
  entry: vllm-tune convert --manifest vllm-tune.yml --check
  language: python
  pass_filenames: false
  always_run: true
