"""The memory budget of one GPU rank, on its first start."""

import math
from typing import NamedTuple

from vllm_tune.engine import behaviour
from vllm_tune.engine.budget import Budget, Failure
from vllm_tune.engine.defaults import Effective
from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.host import Accelerator
from vllm_tune.models.shape import ModelShape
from vllm_tune.units import GIB, MIB, gib


class Overheads(NamedTuple):
    """The fitted terms. benchmarks/gpu_accuracy.py refits them with each model left out."""

    non_torch_bytes: float = 232 * MIB
    # Hidden-state tensors alive beside the MLP's: its input, its output and the residual.
    hidden_tensors: float = 3
    # Bytes for each logit in a full sampling pass: float32 copies, a sort and its indices.
    sampler_logit_bytes: float = 15
    # For each layer and captured batch size, on model runner V1. V2 takes twice as much.
    graph_bytes: float = 0.3 * MIB


FITTED = Overheads()
MEASURED_ON = ("h100", (0, 26, 0))
CONTEXT_BYTES = 527 * MIB
CUBLAS_BYTES = 32 * MIB
LOGITS_SPARE_BYTES = 55 * MIB
# With the blocks that torch's allocator caches, V2's sampler warm-up grew to this.
CACHED_SAMPLER_LOGIT_BYTES = 27
# Assumed, not measured: NCCL's buffers on a rank that has peers.
COLLECTIVE_BYTES = 640 * MIB
MLA_PREFILL_TOKENS = 65536
EXTENSIBLE_MARGIN_SHARE = 0.75
UNCERTAINTY = {"measured": 0.008, "elsewhere": 0.03}


def is_measured(scenario: Scenario, effective: Effective) -> bool:
    return (scenario.gpus[0].id, scenario.version) == MEASURED_ON and effective.layout.ranks == 1


def _logits(model: ModelShape, effective: Effective) -> int:
    return 0 if model.is_pooling else effective.max_num_seqs * model.vocab_size


def activation_bytes(model: ModelShape, effective: Effective, terms: Overheads) -> int:
    """The profile run's peak: the largest of its phases, above the experts' workspace."""
    tokens, element, tp = (
        effective.max_num_batched_tokens,
        effective.dtype_bytes,
        effective.layout.tp,
    )
    hidden = model.hidden_size
    mlp_width = (2 + model.is_gated) * model.mlp_size / tp
    forward = tokens * element * (mlp_width + terms.hidden_tensors * hidden) + CUBLAS_BYTES
    logits = _logits(model, effective)
    # V2's profile run stops at the logits; V1 samples from them.
    sampler = logits * (element if effective.model_runner == 2 else terms.sampler_logit_bytes)
    # With a cold cache, torch.compile tunes its kernels on a copy of the embedding.
    compiling = element * hidden * (model.vocab_size / tp + 2 * tokens)
    phases = [
        forward,
        sampler + LOGITS_SPARE_BYTES,
        compiling if effective.optimization_level else 0,
    ]
    workspace = 0.0
    # MXFP4's kernels allocate as they go; the others keep two buffers for the routed tokens.
    if model.experts and not (model.quantization and "mxfp4" in model.quantization.method):
        routed = tokens * model.experts_per_token * effective.layout.dp
        workspace = 2 * routed * element * max(hidden, 2 * model.expert_size / tp)
    if model.uses_mla:  # cached latents are expanded to whole heads for long prompts
        expanded = MLA_PREFILL_TOKENS * model.attention_heads / tp * 256 * element
        phases.append(expanded + tokens * element * terms.hidden_tensors * hidden)
    return round(workspace + max(phases))


def gpu_budget(
    gpu: Accelerator,
    scenario: Scenario,
    model: ModelShape,
    effective: Effective,
    weights: int,
    layers: int,
    terms: Overheads,
) -> Budget:
    total, free = gpu.memory_bytes, gpu.memory_bytes - gpu.used_bytes - CONTEXT_BYTES
    requested = math.ceil(total * effective.fraction)
    activation = activation_bytes(model, effective, terms)
    runtime = round(terms.non_torch_bytes) + COLLECTIVE_BYTES * (effective.layout.ranks > 1)
    graphs = round(
        terms.graph_bytes * effective.model_runner * layers * len(effective.capture_sizes)
    )
    logits = _logits(model, effective)
    warm_up_peak = max(activation, round(terms.sampler_logit_bytes * logits))
    share = UNCERTAINTY["measured" if is_measured(scenario, effective) else "elsewhere"]
    uncertainty = 0 if effective.cache_bytes else round(share * total)

    if effective.extensible_cache:
        floor = GIB * (2 if gpu.platform == "rocm" else 1)
        margin = max(floor, round(EXTENSIBLE_MARGIN_SHARE * warm_up_peak))
        cache = min(requested, free - margin) - weights - runtime - graphs - warm_up_peak
        return Budget(total, weights, warm_up_peak, runtime, graphs, cache, uncertainty)

    is_budgeted = effective.model_runner == 1 or scenario.version >= behaviour.RUNNER_V2_BY_DEFAULT
    cache = requested - weights - runtime - activation - (graphs if is_budgeted else 0)
    cache = effective.cache_bytes or cache
    left_for_warm_up = free - weights - runtime - cache - graphs
    failure = None
    if requested > free:
        failure = Failure(
            "device-occupied",
            f"a fraction of {effective.fraction:g} asks for {gib(requested)}, "
            f"and only {gib(free)} of the GPU is free",
        )
    elif cache > 0 and left_for_warm_up < warm_up_peak:
        failure = Failure(
            "warm-up-out-of-memory",
            f"the cache leaves {gib(left_for_warm_up + graphs)} for CUDA graphs and warm-up, "
            f"which need {gib(graphs + warm_up_peak)}",
        )
    is_tight = effective.model_runner == 2 and (
        left_for_warm_up < CACHED_SAMPLER_LOGIT_BYTES * logits and effective.fraction > 0.92
    )
    return Budget(
        total, weights, activation, runtime, graphs, cache, uncertainty, failure, is_tight
    )
