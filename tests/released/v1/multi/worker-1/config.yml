# vllm-tune: format 1, file worker-1/config.yml, set 1c7eaf94, checksum 3d4ab311
# Recipe: multi.json (bd854efd), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert ../multi.json --vllm-version 0.36.0

model: org/Model
tensor-parallel-size: 16
nnodes: 2
# master-addr needs $HEAD_IP, so serve.sh passes it at launch
node-rank: 1
headless: true
