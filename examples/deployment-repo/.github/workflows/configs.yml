name: vLLM configs
on: [push, pull_request]
permissions:
  contents: read
jobs:
  check:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
      # Set this repository variable to the git URL of vllm-tune, pinned with @COMMIT.
      - run: pipx install "git+$VLLM_TUNE_URL"
        env:
          VLLM_TUNE_URL: ${{ vars.VLLM_TUNE_URL }}
      - run: vllm-tune convert --manifest vllm-tune.yml --check
      - run: vllm-tune check . --vllm-version 0.36.0 --format github
