# vllm-tune: format 1, file env.tuned.sh, set f0f2476b, checksum a6d5f3a6
# shellcheck shell=sh
# config.yml with the changes that `vllm-tune sweep` measured

