"""What each kind of hardware can load, as vLLM's kernel selection decides it."""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from vllm_tune.engine import behaviour
from vllm_tune.engine.architectures import runs_on_transformers
from vllm_tune.engine.defaults import Effective, resolve
from vllm_tune.engine.pages import packs_latents
from vllm_tune.engine.scenario import Scenario
from vllm_tune.models.quantization import ON_LOAD
from vllm_tune.models.shape import ModelShape, Quantization, Recurrent
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.release import Version

# FlashAttention 2 and FlashInfer take no wider head.
WIDEST_FLASH_HEAD = 256
# The CPU's attention kernel is compiled for these.
CPU_HEAD_SIZES = (32, 48, 64, 80, 96, 112, 128, 160, 192, 224, 256, 512)
MXFP4_BLOCK = 32
AITER = "VLLM_ROCM_USE_AITER"
HALF_PRECISION_METHODS = ("fp8", "awq", "gptq", "modelopt", "mxfp4")


class Uses(enum.Enum):
    """Something that a launch needs a kernel for. The value names it in a message."""

    FP8_CACHE = "an fp8 KV cache"
    E5M2_CACHE = "an fp8_e5m2 KV cache"
    E4M3_CACHE = "a KV cache named fp8_e4m3"
    ODD_BLOCKS = "a block size that is no multiple of 16"
    HALF_BLOCKS = "a block size that is no multiple of 32"
    FLOAT16 = "float16"
    FLOAT32 = "float32"
    MLA = "MLA"
    SPARSE_MLA = "sparse MLA"
    COMPRESSED_ATTENTION = "compressed attention"
    PACKED_LATENTS = "sparse MLA in an fp8 cache"
    BIDIRECTIONAL = "bidirectional attention"
    SINKS = "attention sinks"
    WIDE_HEADS = "heads wider than 256"
    ODD_HEADS = "heads of this width"
    DELTA_NET = "gated delta-net layers"
    FP8_ON_LOAD = "FP8 on load"
    BLOCK_FP8 = "block-wise FP8 weights"
    MODELOPT_FP8 = "ModelOpt's FP8 weights"
    MXFP4_METHOD = "the mxfp4 method"
    TRANSFORMERS = "a class that runs on the Transformers back end"
    HALF_PRECISION_METHOD = "this quantization"
    UNALIGNED_MXFP4 = "MXFP4 on load, of a shard that is no multiple of 32"
    CACHE_SCALES = "a checkpoint that may hold scales for the cache"
    MXFP4 = "MXFP4 weights"
    MXFP8 = "MXFP8 weights"
    NVFP4 = "NVFP4 weights"
    INTEGER_EXPERTS = "experts quantized to integers"
    FP8_EXPERTS = "FP8 experts"
    UNBLOCKED_FP8_EXPERTS = "FP8 experts with a scale for each tensor or channel"
    ZERO_EXPERTS = "experts that compute nothing"
    WEIGHT_ONLY_INTEGERS = "AWQ, GPTQ or 4-bit integer weights"
    ODD_BITS = "integer weights of other than 4 or 8 bits"
    BITSANDBYTES = "bitsandbytes"
    QUARK = "a Quark checkpoint"


class Need(NamedTuple):
    # None for every platform.
    platform: str | None
    uses: tuple[Uses, ...]
    # The least compute capability, or an x86 instruction set. With neither, no device will do.
    capability: float = 0
    instructions: str = ""
    since: Version = (0, 0, 0)
    until: Version = (999, 0, 0)
    # Whether other architectures than x86 have a kernel of their own.
    is_x86_only: bool = False


NEEDS = (
    Need(None, (Uses.ODD_BITS,), since=behaviour.ODD_BITS_REMOVED),
    Need(None, (Uses.BITSANDBYTES,), since=behaviour.BITSANDBYTES_REMOVED),
    Need(None, (Uses.MXFP4_METHOD, Uses.TRANSFORMERS)),
    Need(None, (Uses.UNALIGNED_MXFP4,)),
    Need(None, (Uses.FLOAT32, Uses.HALF_PRECISION_METHOD)),
    Need(None, (Uses.E5M2_CACHE, Uses.MLA)),
    Need(None, (Uses.E5M2_CACHE, Uses.CACHE_SCALES)),
    Need("cuda", (Uses.ODD_BLOCKS,)),
    Need("cuda", (Uses.FP8_CACHE,), capability=8.0),
    # These leave only Triton's attention, which needs fp8 in hardware.
    Need("cuda", (Uses.FP8_CACHE, Uses.MLA), capability=8.9),
    Need("cuda", (Uses.FP8_CACHE, Uses.SINKS), capability=8.9),
    Need("cuda", (Uses.FP8_CACHE, Uses.WIDE_HEADS), capability=8.9),
    Need("cuda", (Uses.FP8_CACHE, Uses.BIDIRECTIONAL), capability=8.9),
    Need("cuda", (Uses.FP8_CACHE, Uses.FLOAT32), capability=8.9),
    Need("cuda", (Uses.SPARSE_MLA,), capability=9.0),
    Need("cuda", (Uses.E4M3_CACHE, Uses.SPARSE_MLA), capability=10.0, since=behaviour.JUDGED),
    Need("cuda", (Uses.COMPRESSED_ATTENTION,), capability=9.0),
    Need("cuda", (Uses.MLA, Uses.FLOAT32)),
    Need("cuda", (Uses.PACKED_LATENTS, Uses.FLOAT16)),
    Need("cuda", (Uses.MXFP4_METHOD,), capability=8.0),
    Need(None, (Uses.FLOAT16, Uses.MXFP4_METHOD)),
    Need("cuda", (Uses.MODELOPT_FP8,), capability=8.0),
    Need("rocm", (Uses.MLA, Uses.FLOAT32)),
    Need("xpu", (Uses.NVFP4,)),
    Need("xpu", (Uses.QUARK,)),
    Need("xpu", (Uses.FP8_CACHE, Uses.SPARSE_MLA)),
    Need("cpu", (Uses.FP8_CACHE,), instructions="avx512"),
    Need("cpu", (Uses.FP8_CACHE, Uses.MLA)),
    Need("cpu", (Uses.SPARSE_MLA,)),
    Need("cpu", (Uses.COMPRESSED_ATTENTION,), until=behaviour.AMX_COMPRESSED_ATTENTION),
    Need("cpu", (Uses.COMPRESSED_ATTENTION,), instructions="amx"),
    Need("cpu", (Uses.BLOCK_FP8,), instructions="amx"),
    Need("cpu", (Uses.MXFP4,), instructions="amx"),
    Need("cpu", (Uses.INTEGER_EXPERTS,), instructions="amx", is_x86_only=True),
    Need("cpu", (Uses.NVFP4,)),
    Need("cpu", (Uses.MXFP8,)),
)
# vLLM's own checks let these through, and it dies as it packs the weights or serves a request.
LATE_NEEDS = (
    Need("cpu", (Uses.HALF_BLOCKS,), since=behaviour.SERVED),
    Need("cpu", (Uses.ODD_BLOCKS,), until=behaviour.SERVED),
    Need("cpu", (Uses.ODD_HEADS,)),
    Need("cpu", (Uses.ZERO_EXPERTS,)),
    Need("cpu", (Uses.DELTA_NET, Uses.FLOAT32)),
    Need("cpu", (Uses.DELTA_NET, Uses.FLOAT16), until=behaviour.AFTER_SERVED),
    Need("cpu", (Uses.WEIGHT_ONLY_INTEGERS,), instructions="avx512", is_x86_only=True),
    Need("cpu", (Uses.FP8_EXPERTS,), instructions="amx"),
    Need("cpu", (Uses.MODELOPT_FP8,), instructions="amx", until=behaviour.AFTER_SERVED),
    Need("cpu", (Uses.FP8_ON_LOAD,), until=behaviour.AFTER_SERVED),
)
# The source has a path for these, but no start and no judge has shown that it runs.
UNCONFIRMED = {
    "cpu": (Uses.FP8_ON_LOAD, Uses.UNBLOCKED_FP8_EXPERTS),
    "rocm": (Uses.NVFP4,),
    "xpu": (Uses.E5M2_CACHE, Uses.SPARSE_MLA, Uses.COMPRESSED_ATTENTION, Uses.INTEGER_EXPERTS),
}


def unconfirmed(launch: Launch, scenario: Scenario) -> Iterator[str]:
    if scenario.platform not in UNCONFIRMED:
        return
    used = set(_uses(scenario, resolve(launch, scenario)))
    doubts = [use for use in UNCONFIRMED[scenario.platform] if use in used]
    if scenario.platform == "rocm" and not any("MI35" in gpu.name for gpu in scenario.gpus):
        if Uses.MXFP4 in used and Uses.MXFP4_METHOD not in used:  # emulated before gfx950
            doubts.append(Uses.MXFP4)
        if used & {Uses.SPARSE_MLA, Uses.COMPRESSED_ATTENTION} and not launch.is_on(AITER):
            yield f"{AITER}: sparse attention needs it set to 1 on this GPU, and an image may do so"
    yield from (f"{use.value}: whether this device has a working kernel" for use in doubts)


def unmet_needs(scenario: Scenario, effective: Effective) -> Iterator[Need]:
    used = set(_uses(scenario, effective))
    for need in (*NEEDS, *LATE_NEEDS):
        applies = need.platform in (None, scenario.platform) and used.issuperset(need.uses)
        if applies and need.since <= scenario.version < need.until and not _is_met(need, scenario):
            yield need


def _is_met(need: Need, scenario: Scenario) -> bool:
    """True too where the device is not known well enough to say."""
    if need.capability:
        return not scenario.gpus or not 0 < scenario.gpus[0].capability < need.capability
    if need.instructions:
        host = scenario.host
        if not host or host.instruction_sets is None:
            return True
        is_exempt = need.is_x86_only and host.architecture != "x86_64"
        return is_exempt or need.instructions in host.instruction_sets
    return False


def _uses(scenario: Scenario, effective: Effective) -> Iterator[Uses]:
    if effective.cache_dtype.startswith("fp8"):
        yield Uses.FP8_CACHE
    if effective.cache_dtype == "fp8_e5m2":
        yield Uses.E5M2_CACHE
    if effective.cache_dtype == "fp8_e4m3":
        yield Uses.E4M3_CACHE
    if effective.block_size % 16:
        yield Uses.ODD_BLOCKS
    if effective.dtype in ("float16", "float32"):
        yield Uses(effective.dtype)
    if model := scenario.model:
        if runs_on_transformers(model, scenario.version):
            yield Uses.TRANSFORMERS
        yield from _attention_uses(model)
        # MLA and recurrent layers choose the block size themselves.
        is_plain = model.attention and not (model.uses_mla or model.has_recurrent_state)
        if is_plain and effective.block_size % 32:
            yield Uses.HALF_BLOCKS
        if model.has_zero_experts:
            yield Uses.ZERO_EXPERTS
        if packs_latents(scenario, effective):
            yield Uses.PACKED_LATENTS
        if effective.quantization:
            yield from _weight_uses(model, effective.quantization)
        if effective.quantization is ON_LOAD["mxfp4"]:
            towers = model.encoders if effective.loads_encoders else ()
            widths = (model.mlp_size, *(tower.mlp_size for tower in towers if tower.is_dynamic))
            if any(width % (MXFP4_BLOCK * effective.layout.tp) for width in widths):
                yield Uses.UNALIGNED_MXFP4


def _attention_uses(model: ModelShape) -> Iterator[Uses]:
    if model.is_compressed:
        yield Uses.COMPRESSED_ATTENTION
    elif model.uses_mla:
        yield Uses.MLA
        if model.uses_sparse_mla:
            yield Uses.SPARSE_MLA
    elif model.attention and model.head_size > WIDEST_FLASH_HEAD:
        yield Uses.WIDE_HEADS
    elif model.attention and model.head_size not in CPU_HEAD_SIZES:
        yield Uses.ODD_HEADS
    if any(isinstance(cache, Recurrent) and cache.is_delta_net for cache in model.caches):
        yield Uses.DELTA_NET
    if model.is_bidirectional:
        yield Uses.BIDIRECTIONAL
    if model.has_sinks:
        yield Uses.SINKS


def _weight_uses(model: ModelShape, quantization: Quantization) -> Iterator[Uses]:
    last, is_stored = len(model.layers) - 1, quantization is model.quantization
    experts = quantization.format_of(last, "experts") if model.experts else None
    formats = {quantization.default, experts, quantization.format_of(last, "attention")}
    kinds = {stored.kind for stored in formats if stored}
    if quantization.method == "mxfp4" and is_stored:
        yield Uses.MXFP4_METHOD
    if quantization.fp8_cache or (quantization.method in ("fp8", "modelopt") and is_stored):
        yield Uses.CACHE_SCALES
    if quantization.method in HALF_PRECISION_METHODS:
        yield Uses.HALF_PRECISION_METHOD
    if quantization.method.startswith("fp8") and not is_stored:
        yield Uses.FP8_ON_LOAD
    if quantization.method == "bitsandbytes":
        yield Uses.BITSANDBYTES
    if quantization.method == "quark":
        yield Uses.QUARK
    if any(stored.kind == "fp8" and stored.block > 1 for stored in formats if stored):
        yield Uses.BLOCK_FP8
    if quantization.method == "modelopt" and kinds == {"fp8"}:
        yield Uses.MODELOPT_FP8
    if quantization.method == "gptq" and kinds - {"int4", "int8"}:
        yield Uses.ODD_BITS
    if experts and experts.kind.startswith("int"):
        yield Uses.INTEGER_EXPERTS
    if experts and experts.kind == "fp8":
        yield Uses.FP8_EXPERTS
        if experts.block == 1:
            yield Uses.UNBLOCKED_FP8_EXPERTS
    if "int4" in kinds or quantization.method in ("awq", "gptq"):
        yield Uses.WEIGHT_ONLY_INTEGERS
    by_kind = {"mxfp4": Uses.MXFP4, "mxfp8": Uses.MXFP8, "nvfp4": Uses.NVFP4}
    yield from (use for kind, use in by_kind.items() if kind in kinds)
