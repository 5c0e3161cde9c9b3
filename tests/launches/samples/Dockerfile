ARG RELEASE=v0.28.0
FROM vllm/vllm-openai:${RELEASE}
ENV NCCL_DEBUG=WARN \
    HF_HOME=/models
CMD ["org/model", "--tensor-parallel-size", "2", \
     # a short context
     "--max-model-len", "8192", \
     "--disable-log-requests"]
