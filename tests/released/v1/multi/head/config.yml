# vllm-tune: format 1, file head/config.yml, set 1c7eaf94, checksum 8a2875c8
# Recipe: multi.json (bd854efd), for vLLM 0.36.0
# To regenerate, in the output folder:
#   vllm-tune convert ../multi.json --vllm-version 0.36.0

model: org/Model
tensor-parallel-size: 16
nnodes: 2
# master-addr needs $HEAD_IP, so serve.sh passes it at launch
node-rank: 0
