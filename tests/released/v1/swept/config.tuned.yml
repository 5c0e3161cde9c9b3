# vllm-tune: format 1, file config.tuned.yml, set f0f2476b, checksum 8e062127
# config.yml with the changes that `vllm-tune sweep` measured

model: org/m
# measured: with the other measured values, 4.00x the input's tokens/s (was 2)
max-num-seqs: 8
