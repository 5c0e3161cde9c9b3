"""What a GPU rank allocates for a moment: the peaks of the profile run and of warm-up."""

from typing import NamedTuple

from vllm_tune.engine import behaviour
from vllm_tune.engine.defaults import Effective
from vllm_tune.engine.overheads import Overheads
from vllm_tune.engine.scenario import Scenario
from vllm_tune.models.shape import ModelShape
from vllm_tune.settings.launch import Launch
from vllm_tune.units import MIB

CUBLAS_BYTES = 32 * MIB
LOGITS_SPARE_BYTES = 55 * MIB
MLA_PREFILL_TOKENS = 65536
# Sparse attention gathers this many contexts' worth of index entries for a prefill.
INDEX_WORKSPACE_CONTEXTS = 40
# It scores them in a buffer of this size, and widens this many contexts of an fp8 cache.
INDEX_LOGITS_BYTES, WIDENED_CONTEXTS = 512 * MIB, 5
# The largest image or video that the processors of dynamic-resolution encoders allow.
DYNAMIC_ITEM_TOKENS = 16384


class Peaks(NamedTuple):
    profile_bytes: int
    warm_up_bytes: int
    # The part of warm-up that sampling takes.
    sampler_bytes: int


def forward_bytes(model: ModelShape, effective: Effective, tokens: int, terms: Overheads) -> float:
    mlp_width = (3 if model.is_gated else 2) * model.mlp_size / effective.layout.tp
    return tokens * effective.dtype_bytes * (mlp_width + terms.hidden_tensors * model.hidden_size)


def peaks(
    launch: Launch, scenario: Scenario, effective: Effective, layers: range, terms: Overheads
) -> Peaks:
    """The largest of a run's phases, above the workspaces that stay."""
    model, tokens = scenario.model, effective.max_num_batched_tokens
    assert model
    is_v1, version = effective.model_runner == 1, scenario.version
    states = tokens * effective.dtype_bytes * model.hidden_size
    phases = [forward_bytes(model, effective, tokens, terms) + CUBLAS_BYTES]
    if effective.optimization_level:
        # With a cold cache, torch.compile tunes its kernels on a copy of the embedding.
        embedding = effective.dtype_bytes * model.hidden_size * model.vocab_size
        phases.append(embedding / effective.layout.tp + 2 * states)
    if model.uses_mla and not model.is_compressed:  # long prompts expand latents to whole heads
        heads = model.attention_heads / effective.layout.tp
        expanded = MLA_PREFILL_TOKENS * heads * 256 * effective.dtype_bytes
        phases.append(expanded + terms.hidden_tensors * states)
    kept, sampler = _workspace_bytes(model, effective), 0.0
    if layers.stop == len(model.layers) and not effective.is_pooling:
        # Every rank gathers the whole vocabulary's logits, so TP does not shrink this.
        logits = _sampled_rows(effective) * model.vocab_size
        sampler = terms.sampler_logit_bytes * logits + states + LOGITS_SPARE_BYTES
        samples = is_v1 or version >= behaviour.RUNNER_V2_PROFILES_SAMPLER
        phases.append(sampler if samples else effective.dtype_bytes * logits + LOGITS_SPARE_BYTES)
    encoder, embeddings = _encoder_bytes(launch, model, effective) if layers.start == 0 else (0, 0)
    warm_up = kept + embeddings + max(*phases, encoder, sampler)
    profiles_encoders = is_v1 or version >= behaviour.RUNNER_V2_PROFILES_ENCODERS
    if profiles_encoders and not launch.switch("skip-mm-profiling"):
        kept += embeddings
        phases.append(encoder)
    return Peaks(round(kept + max(phases)), round(warm_up), round(sampler))


def _sampled_rows(effective: Effective) -> int:
    """Warm-up verifies one draft for each sequence, beside the token that follows it."""
    return effective.max_num_seqs * (2 if effective.speculation.method else 1)


def _workspace_bytes(model: ModelShape, effective: Effective) -> float:
    index = max(
        (c.index_bytes // max(c.compression, 1) for c in model.attention if c.is_latent), default=0
    )
    size: float = INDEX_WORKSPACE_CONTEXTS * effective.max_model_len * index
    if model.uses_sparse_mla:
        is_packed = effective.cache_dtype.startswith("fp8")
        widened = WIDENED_CONTEXTS * effective.max_model_len * model.head_size if is_packed else 0
        size += INDEX_LOGITS_BYTES + widened * effective.dtype_bytes
    # MXFP4's kernels allocate as they go; the others keep two buffers for the routed tokens.
    if model.experts and not (effective.quantization and "mxfp4" in effective.quantization.kinds):
        routed = effective.max_num_batched_tokens * model.experts_per_token * effective.layout.dp
        width = max(model.hidden_size, 2 * model.expert_size / effective.layout.tp)
        size += 2 * routed * effective.dtype_bytes * width
    return size


def _encoder_bytes(launch: Launch, model: ModelShape, effective: Effective) -> tuple[float, float]:
    """The encoder's pass over a full budget of media, and the cache of its outputs."""
    if not model.encoders or not effective.loads_encoders:
        return 0, 0
    encoder = max(model.encoders, key=lambda e: e.positions_per_token * e.hidden_size)
    largest = min(DYNAMIC_ITEM_TOKENS, effective.max_model_len) if encoder.is_dynamic else 0
    tokens = max(effective.max_num_batched_tokens, largest)
    tp = 1 if launch.text("mm-encoder-tp-mode") == "data" else effective.layout.tp
    width = 2 * encoder.mlp_size / tp + 4 * encoder.hidden_size
    cached = max(launch.number("encoder-cache-size"), tokens) * encoder.outputs * model.hidden_size
    element = effective.dtype_bytes
    return tokens * encoder.positions_per_token * width * element, cached * element
