"""Run in vLLM's Python: print the batches that its Scheduler makes of each JSON case on stdin."""

import contextlib
import json
import sys

with contextlib.redirect_stdout(sys.stderr):
    import torch
    import vllm.platforms
    from vllm.platforms.cpu import CpuPlatform

    # No model runs, so the platform need not find its kernels.
    CpuPlatform.check_and_update_config = lambda *_: None
    vllm.platforms.current_platform = CpuPlatform()
    from vllm.config import CacheConfig, ModelConfig, SchedulerConfig, VllmConfig
    from vllm.sampling_params import SamplingParams
    from vllm.utils.hashing import sha256
    from vllm.v1.core.kv_cache_utils import get_request_block_hasher, init_none_hash
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup
    from vllm.v1.outputs import ModelRunnerOutput
    from vllm.v1.request import Request
    from vllm.v1.structured_output import StructuredOutputManager

BLOCK = 16


def scheduler_for(case, model):
    config = VllmConfig(
        model_config=model,
        cache_config=CacheConfig(block_size=BLOCK, enable_prefix_caching=case["prefix_caching"]),
        scheduler_config=SchedulerConfig(
            max_num_seqs=case["width"],
            max_num_batched_tokens=case["token_budget"],
            long_prefill_token_threshold=case["long_prefill_threshold"],
            max_model_len=model.max_model_len,
            is_encoder_decoder=False,
            async_scheduling=False,
        ),
    )
    config.cache_config.num_gpu_blocks = blocks = case["blocks"] + 1  # and the null block
    spec = AttentionSpec(block_size=BLOCK, num_kv_heads=1, head_size=1, dtype=torch.float32)
    group = KVCacheGroup({"layer": spec}, FullAttentionManager.config(), BLOCK, spec.dcp_sharded)
    return Scheduler(
        vllm_config=config,
        kv_cache_config=KVCacheConfig(blocks, kv_cache_tensors=[], kv_cache_groups=[group]),
        block_size=BLOCK,
        structured_output_manager=StructuredOutputManager(config),
    )


def batches(case, model):
    """For each step: its requests, its tokens, and how many requests it preempted."""
    scheduler, arrivals, steps = scheduler_for(case, model), list(enumerate(case["requests"])), []
    while arrivals or scheduler.has_unfinished_requests():
        while arrivals and arrivals[0][1][0] <= len(steps):
            number, (_, prompt, reply) = arrivals.pop(0)
            tokens = [1] * case["shared_tokens"] + [number + 2] * (prompt - case["shared_tokens"])
            sampling = SamplingParams(max_tokens=reply, ignore_eos=True)
            hasher = get_request_block_hasher(BLOCK, sha256)
            scheduler.add_request(Request(str(number), tokens, sampling, None, block_hasher=hasher))
        planned = scheduler.schedule()
        ids = list(planned.num_scheduled_tokens)
        requests = [scheduler.requests[id_] for id_ in ids]
        sampled = [[0] if r.num_computed_tokens >= r.num_tokens else [] for r in requests]
        scheduler.update_from_output(planned, ModelRunnerOutput(ids, sampled))
        preempted = len(planned.preempted_req_ids or ())
        steps.append([len(ids), planned.total_num_scheduled_tokens, preempted])
    return steps


with contextlib.redirect_stdout(sys.stderr):
    init_none_hash(sha256)
    shape = ModelConfig(model=sys.argv[1], skip_tokenizer_init=True, max_model_len=4096)
    answers = [batches(case, shape) for case in json.load(sys.stdin)]
print(json.dumps(answers))
