#!/bin/bash
#SBATCH --gres=gpu:2
set -euo pipefail
export NCCL_DEBUG=WARN
LENGTH=8192  # enough for chat
ARGS=(
  --tensor-parallel-size 2
  --disable-log-requests
  --max-model-len "$LENGTH"
)
srun vllm serve org/model "${ARGS[@]}" "$@" >vllm.log 2>&1
