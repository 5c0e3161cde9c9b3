- id: vllm-tune-check
  name: vllm-tune check
  description: Lint every vLLM launch in the repository.
  entry: vllm-tune check .
  language: python
  # A launch can span several files, so the whole repository is read.
  pass_filenames: false
- id: vllm-tune-drift
  name: vllm-tune drift
  description: Fail when generated files differ from what vllm-tune.yml gives.
  entry: vllm-tune convert --manifest vllm-tune.yml --check
  language: python
  pass_filenames: false
  always_run: true
