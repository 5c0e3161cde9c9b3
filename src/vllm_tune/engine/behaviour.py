"""The releases and GPUs with each behaviour that sizing depends on, read from vLLM's source."""

from vllm_tune.engine.scenario import Scenario

# By the major number of their compute capability.
HOPPER, BLACKWELL, CONSUMER_BLACKWELL = 9, 10, 12


def generation(scenario: Scenario) -> int:
    """0 off NVIDIA's GPUs."""
    return int(scenario.gpus[0].capability) if scenario.gpus else 0


# The default fraction is 0.92, not 0.9, and model runner V1 budgets its CUDA graphs.
GRAPHS_ARE_BUDGETED = (0, 20, 0)
# Most KV connectors work with the hybrid cache manager, and leave it on.
CONNECTORS_KEEP_GROUPS = (0, 22, 0)
# Model runner V2 runs the dense models.
RUNNER_V2_FOR_DENSE = (0, 25, 0)
# GPTQ checkpoints of 2 or 3 bits no longer load. No earlier release was checked.
ODD_BITS_REMOVED = (0, 26, 0)
# A sliding window holds the tokens of every step in flight, not of one.
WINDOWS_HOLD_STEPS = (0, 26, 0)
# Graphs are budgeted on ROCm too.
ROCM_BUDGETS_GRAPHS = (0, 26, 0)
# Creating a queue fails at once if /dev/shm lacks room for all of it.
QUEUES_CHECK_SHM = (0, 27, 0)
# Model runner V2's profile run includes the multimodal encoders.
RUNNER_V2_PROFILES_ENCODERS = (0, 27, 0)
# GPUs with 160 GiB or more default to 16,384 batched tokens.
LARGE_GPU_TIER = (0, 28, 0)
# Hybrid models cache prefixes by default, which takes a second state block a request.
HYBRID_PREFIX_CACHING = (0, 28, 0)
# bitsandbytes needs a plug-in.
BITSANDBYTES_REMOVED = (0, 28, 0)
# Model runner V2 runs every model, and budgets its CUDA graphs.
RUNNER_V2_BY_DEFAULT = (0, 29, 0)
# The fit check sets the null block aside.
NULL_BLOCK_RESERVED = (0, 29, 0)
# FP8 experts may be sharded into blocks as fine as 32.
FINER_EXPERT_BLOCKS = (0, 29, 0)
# Graphs are also captured at whole numbers of requests, each with its drafts.
SPECULATIVE_CAPTURE_SIZES = (0, 29, 0)
# CPUs with AMX run MLA with chunked prefill and prefix caching.
AMX_MLA = (0, 29, 0)
# A YaRN factor no longer multiplies the model's length.
YARN_IS_PRESCALED = (0, 30, 0)
# Model runner V2 runs n-gram and draft-model speculation.
RUNNER_V2_DRAFTS = (0, 30, 0)
# CPUs with AMX run compressed attention.
AMX_COMPRESSED_ATTENTION = (0, 30, 0)
# Blackwell's kernels pad each 16-bit expert's shard.
BLACKWELL_PADS_EXPERTS = (0, 31, 0)
# GLM's sparse MLA defaults to an fp8 cache on Blackwell.
GLM_CACHE_IS_FP8 = (0, 32, 0)
# Multimodal RoPE's table is no longer four times the model's length.
COMPACT_MULTIMODAL_ROPE = (0, 32, 0)
# With prefix caching, a request holds a third state block, for a checkpoint of its prefill:
# in Mamba-2 layers, and then in the other recurrent ones.
MAMBA_CHECKPOINTS, STATE_CHECKPOINTS = (0, 32, 0), (0, 33, 0)
# GB10 gets the small GPUs' defaults.
GB10_IS_SMALL = (0, 33, 0)
# Each data-parallel replica on a CPU takes its own slice of the node ids.
AUTO_BINDING_SPREADS_REPLICAS = (0, 33, 0)
# Model runner V2's profile run samples from its logits, as V1's does.
RUNNER_V2_PROFILES_SAMPLER = (0, 33, 0)
# The cache is sized from what is free after warm-up, and model runner V1 is gone.
EXTENSIBLE_CACHE = RUNNER_V1_REMOVED = (0, 34, 0)
# A GPU's blocks hold 64 tokens, not 16.
LARGER_BLOCKS = (0, 34, 0)
# Blackwell captures graphs of up to 8,192 tokens.
BLACKWELL_CAPTURES_PREFILLS = (0, 35, 0)
# gpt-oss captures its decoding steps on a grid of their own.
GPT_OSS_DECODE_GRID = (0, 36, 0)
# Intel GPUs go back to sizing the cache from the profile run.
XPU_CACHE_IS_FIXED = (0, 36, 0)
# For a limit that was seen in this release, and not traced back.
JUDGED = (0, 36, 0)
# The same for the release whose CPU build we have served, and the first after it.
SERVED, AFTER_SERVED = (0, 32, 0), (0, 33, 0)

# Before RUNNER_V2_BY_DEFAULT, the only MoE models that run on V2.
EARLY_RUNNER_V2 = ("DeepseekV2ForCausalLM", "GraniteMoeForCausalLM", "Qwen2MoeForCausalLM")
