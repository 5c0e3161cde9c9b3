FLAGS="-tp 2 --disable-log-requests --max-model-len 8192"
docker run --rm --gpus 2 -e NCCL_DEBUG=WARN \
  vllm/vllm-openai:v0.28.0 --model org/model $FLAGS  # in the foreground
