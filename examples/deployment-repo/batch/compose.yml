# vllm-tune: format 1, file compose.yml, set e9a20fbf, checksum 393af481
# Recipe: llama.sh (4310f266), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert ../recipes/llama.sh --host-file ../hosts/xeon6.json --model-config ../models/llama-3.1-8b --vllm-version 0.36.0 --input-tokens 1024 --output-tokens 256 --concurrency 48 --emit compose --name batch

services:
  batch:
    image: vllm/vllm-openai-cpu:v0.36.0-x86_64
    entrypoint:
    - /bin/sh
    - /etc/vllm-tune/serve.sh
    command:
    - --host
    - 0.0.0.0
    - --shutdown-timeout
    - '120'
    ports:
    - host_ip: 127.0.0.1
      published: '8000'
      target: 8000
    environment:
      HF_TOKEN: null
      VLLM_ENGINE_READY_TIMEOUT_S: '1260'
    labels:
      vllm-tune.config-hash: edaf67ae
    volumes:
    - ./config.yml:/etc/vllm-tune/config.yml:ro
    - ./env.sh:/etc/vllm-tune/env.sh:ro
    - ./serve.sh:/etc/vllm-tune/serve.sh:ro
    - cache:/root/.cache
    shm_size: 8g
    restart: unless-stopped
    stop_grace_period: 150s
    healthcheck:
      test:
      - CMD
      - python3
      - -c
      - import urllib.request as r; r.urlopen('http://127.0.0.1:8000/health')
      start_period: 1260s
    cap_add:
    - SYS_NICE
    mem_limit: 412316860416
volumes:
  cache: {}
