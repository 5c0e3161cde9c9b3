#!/bin/bash
# Submits the job.
LENGTH=8192
cat > server.yml <<END
max-model-len: $LENGTH
END
sbatch <<END
#!/bin/bash
#SBATCH --nodes=1 --gres=gpu:2
export NCCL_DEBUG=WARN
vllm serve org/model --config server.yml \\
  --disable-log-requests \\
  --tensor-parallel-size 2
END
