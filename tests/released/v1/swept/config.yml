model: org/m
max-num-seqs: 2
