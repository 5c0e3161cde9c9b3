"""The first release with each behaviour that sizing depends on, read from vLLM's source."""

# Creating a queue fails at once if /dev/shm lacks room for all of it.
QUEUES_CHECK_SHM = (0, 27, 0)
# GPUs with 160 GiB or more default to 16,384 batched tokens.
LARGE_GPU_TIER = (0, 28, 0)
# Hybrid models cache prefixes by default, which takes a second state block a request.
HYBRID_PREFIX_CACHING = (0, 28, 0)
# Model runner V2 runs every model, and budgets its CUDA graphs.
RUNNER_V2_BY_DEFAULT = (0, 29, 0)
# The fit check sets the null block aside.
NULL_BLOCK_RESERVED = (0, 29, 0)
# A YaRN factor no longer multiplies the model's length.
YARN_IS_PRESCALED = (0, 30, 0)
# FP8 experts may be sharded into blocks as fine as 32.
FINER_EXPERT_BLOCKS = (0, 29, 0)
# GB10 gets the small GPUs' defaults.
GB10_IS_SMALL = (0, 33, 0)
# Each data-parallel replica on a CPU takes its own slice of the node ids.
AUTO_BINDING_SPREADS_REPLICAS = (0, 33, 0)
# The cache is sized from what is free after warm-up, and model runner V1 is gone.
EXTENSIBLE_CACHE = (0, 34, 0)

# Before RUNNER_V2_BY_DEFAULT, the only MoE models that run on V2.
EARLY_RUNNER_V2 = ("DeepseekV2ForCausalLM", "GraniteMoeForCausalLM", "Qwen2MoeForCausalLM")
