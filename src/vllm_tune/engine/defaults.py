"""The settings that vLLM really runs with, once it has filled in its defaults."""

from dataclasses import dataclass

from vllm_tune.engine import behaviour
from vllm_tune.engine.facts import GPU_PLATFORMS, Facts
from vllm_tune.models.shape import ModelShape
from vllm_tune.settings.config import Config
from vllm_tune.settings.ranks import Layout
from vllm_tune.settings.release import Version
from vllm_tune.units import GIB, ceil_div

LENGTH, SEQS, TOKENS = "max-model-len", "max-num-seqs", "max-num-batched-tokens"
FRACTION, CACHE_BYTES = "gpu-memory-utilization", "kv-cache-memory-bytes"
CPU_CACHE_GIB = "VLLM_CPU_KVCACHE_SPACE"
DEFAULT_FRACTION = 0.92
FALLBACK_LENGTH = 2048
# The largest default token budget on any device.
LARGEST_BUDGET = 16384
DTYPE_NAMES = {"half": "float16", "float": "float32"}
BATCHED_ALL_TO_ALL = ("deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched")


@dataclass(frozen=True)
class Effective:
    layout: Layout
    dtype: str
    cache_dtype: str
    # 0 when neither the config nor a model says.
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    # The largest multimodal item that must fit in one step.
    item_tokens: int
    block_size: int
    chunked_prefill: bool
    prefix_caching: bool
    async_scheduling: bool
    optimization_level: int
    capture_sizes: tuple[int, ...]
    model_runner: int
    speculative_tokens: int
    loads_encoders: bool
    fraction: float
    cache_bytes: int
    extensible_cache: bool
    api_servers: int

    @property
    def dtype_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2

    @property
    def tokens_in_flight(self) -> int:
        """Tokens scheduled but not yet done, which a sliding window must also hold."""
        overlaps = self.async_scheduling and (self.model_runner == 2 or self.layout.pp == 1)
        return (self.layout.pp + overlaps) * self.max_num_batched_tokens


def model_lengths(model: ModelShape, version: Version) -> tuple[int, int]:
    """The model's default length, and the longest that vLLM accepts for it."""
    limit, factor = model.position_limit or FALLBACK_LENGTH, 1.0
    unscaled = {"su", "longrope", "llama3", "proportional"}
    if version >= behaviour.YARN_IS_PRESCALED:
        unscaled |= {"yarn", "deepseek_yarn", "deepseek_llama_scaling"}
    for rope in model.rope:
        if rope["type"] not in unscaled and "gemma3" not in model.model_type:
            factor = rope["factor"]
            limit = rope["original"] or limit if rope["type"] == "yarn" else limit
    longest = int(limit * factor)
    short = [rope["original"] for rope in model.rope if rope["type"] in ("su", "longrope")]
    return (short and short[0]) or longest, longest


def batch_defaults(facts: Facts, layout: Layout) -> tuple[int, int]:
    """`vllm serve`'s token budget and sequence count, before any cap."""
    if facts.platform == "cpu":
        return 2048 * layout.replica_ranks, 128 * layout.replica_ranks
    if not facts.gpus or facts.platform in ("tpu", "npu"):
        return 1024 if facts.gpus and facts.gpus[0].id == "trillium" else 2048, 256
    gpu = facts.gpus[0]
    is_small = "a100" in gpu.name.lower() or (
        gpu.capability == 12.1 and facts.version >= behaviour.GB10_IS_SMALL
    )
    if gpu.memory_bytes >= 160 * GIB and facts.version >= behaviour.LARGE_GPU_TIER:
        return LARGEST_BUDGET, 1024
    return (8192, 1024) if gpu.memory_bytes >= 70 * GIB and not is_small else (2048, 256)


def resolve(config: Config, facts: Facts) -> Effective:
    model, layout = facts.model, Layout.of(config)
    on_cpu = facts.platform == "cpu"
    is_pooling = bool(model and model.is_pooling) or config.text("runner") == "pooling"
    whole_prompts = bool(model and (model.is_bidirectional or model.is_encoder_decoder))
    has_amx = bool(facts.host and "amx" in (facts.host.instruction_sets or ()))
    reference_mla = on_cpu and bool(model and model.uses_mla) and not has_amx
    chunked = config.switch("enable-chunked-prefill", not whole_prompts) and not reference_mla
    uncached = whole_prompts or bool(
        model and model.has_recurrent_state and facts.version < behaviour.HYBRID_PREFIX_CACHING
    )
    loads_encoders = _loads_encoders(config)
    item_tokens = _item_tokens(config, model) if model and loads_encoders else 0
    length = config.number(LENGTH, model_lengths(model, facts.version)[0] if model else 0)
    tokens, seqs = _batch(config, facts, length, max(item_tokens, 0 if chunked else length))
    speculative = Config(config.mapping("speculative-config")).number("num_speculative_tokens")
    speculative = speculative or config.number("spec-tokens")
    level = config.text("optimization-level", "2")
    level = "0" if config.switch("enforce-eager") else level if level.isdecimal() else "2"
    has_graphs = level != "0" and facts.platform in ("cuda", "rocm")
    dtype = _dtype(config, facts, is_pooling)
    cpu_cache = config.env.get(CPU_CACHE_GIB, "") if on_cpu else ""
    cache_bytes = (int(cpu_cache) * GIB if cpu_cache.isdecimal() else 0) or config.number(
        CACHE_BYTES
    )
    extensible = (
        facts.version >= behaviour.EXTENSIBLE_CACHE
        and facts.platform in GPU_PLATFORMS
        and config.switch("enable-extensible-kv-cache", True)
        and not (cache_bytes or config.number("num-gpu-blocks-override"))
    )
    return Effective(
        layout=layout,
        dtype=dtype,
        cache_dtype=_cache_dtype(config, model, dtype),
        max_model_len=length,
        max_num_seqs=seqs,
        max_num_batched_tokens=max(length, 2048) if reference_mla else tokens,
        item_tokens=item_tokens,
        block_size=16 if reference_mla else config.number("block-size", _block_size(facts)),
        chunked_prefill=chunked,
        prefix_caching=config.switch("enable-prefix-caching", not uncached) and not reference_mla,
        async_scheduling=config.switch("async-scheduling", not is_pooling) and not on_cpu,
        optimization_level=int(level),
        capture_sizes=_capture_sizes(config, facts, tokens, seqs * (1 + speculative)) * has_graphs,
        model_runner=_model_runner(config, facts, is_pooling),
        speculative_tokens=speculative,
        loads_encoders=loads_encoders,
        fraction=config.fraction(FRACTION) or (1.0 if extensible else DEFAULT_FRACTION),
        cache_bytes=cache_bytes,
        extensible_cache=extensible,
        api_servers=_api_servers(config, layout),
    )


def _batch(config: Config, facts: Facts, length: int, least_tokens: int) -> tuple[int, int]:
    layout = Layout.of(config)
    tokens, seqs = batch_defaults(facts, layout)
    uses_batched_moe = config.text("all2all-backend") in BATCHED_ALL_TO_ALL
    if uses_batched_moe and config.switch("enable-expert-parallel") and layout.dp > 1:
        tokens = 256
    if config.text("performance-mode") == "throughput":
        tokens, seqs = 2 * tokens, 2 * seqs
    tokens, seqs = max(tokens, least_tokens), config.number(SEQS, seqs)
    tokens = config.number(TOKENS, min(tokens, seqs * length or tokens))
    return tokens, config.number(SEQS, min(seqs, tokens))


def _loads_encoders(config: Config) -> bool:
    limits = config.mapping("limit-mm-per-prompt")
    takes_no_media = limits.get("image") == 0 and not any(limits.values())
    return not (config.switch("language-model-only") or takes_no_media)


def _item_tokens(config: Config, model: ModelShape) -> int:
    takes_video = config.mapping("limit-mm-per-prompt").get("video") != 0
    return max(model.image_tokens, model.video_tokens if takes_video else 0)


def _dtype(config: Config, facts: Facts, is_pooling: bool) -> str:
    if (name := config.text("dtype", "auto")) != "auto":
        return DTYPE_NAMES.get(name, name)
    lacks_bf16 = bool(facts.gpus) and facts.gpus[0].lacks_bfloat16
    stored = facts.model.dtype if facts.model else "bfloat16"
    if lacks_bf16 or stored == "float16" or (is_pooling and stored != "bfloat16"):
        return "float16"
    return "bfloat16"


def _cache_dtype(config: Config, model: ModelShape | None, dtype: str) -> str:
    declared = model and model.quantization and model.quantization.fp8_cache
    name = config.text("kv-cache-dtype", "auto")
    return name if name != "auto" else "fp8" if declared else dtype


def _block_size(facts: Facts) -> int:
    return {"cpu": 128, "xpu": 64}.get(facts.platform or "", 16)


def _capture_sizes(
    config: Config, facts: Facts, tokens: int, decode_tokens: int
) -> tuple[int, ...]:
    compilation = Config(config.mapping("compilation-config"))
    if compilation.flags.get("cudagraph_mode") in ("NONE", "none", 0):
        return ()
    listed = config.flags.get("cudagraph-capture-sizes")
    listed = listed or compilation.flags.get("cudagraph_capture_sizes")
    if isinstance(listed, list):
        return tuple(sorted(size for size in listed if isinstance(size, int)))
    is_blackwell = bool(facts.gpus) and int(facts.gpus[0].capability) == 10
    largest = min(2 * decode_tokens, 1024 if is_blackwell else 512)
    if facts.model and facts.model.model_type == "gpt_oss":  # vLLM overrides it for this class
        largest = 1024
    largest = compilation.number("max_cudagraph_capture_size", largest)
    largest = min(config.number("max-cudagraph-capture-size", largest), tokens, 1 << 16)
    small = range(1, 33) if config.text("performance-mode") == "interactivity" else (1, 2, 4)
    sizes = {*small, *range(8, 256, 8), *range(256, largest + 1, 16)}
    return tuple(sorted(size for size in sizes if size <= largest))


def _model_runner(config: Config, facts: Facts, is_pooling: bool) -> int:
    forced, model = config.env.get("VLLM_USE_V2_MODEL_RUNNER"), facts.model
    if forced in ("0", "1") and facts.version < behaviour.EXTENSIBLE_CACHE:
        return 1 + int(forced)
    if facts.version >= behaviour.RUNNER_V2_BY_DEFAULT or not model:
        return 2
    is_early = not model.experts or model.architecture in behaviour.EARLY_RUNNER_V2
    return 2 if is_early and not (is_pooling or model.has_recurrent_state) else 1


def _api_servers(config: Config, layout: Layout) -> int:
    if config.switch("headless"):
        return 0
    default = layout.dp
    if config.switch("data-parallel-external-lb") or "data-parallel-rank" in config.flags:
        default = 1
    elif config.switch("data-parallel-hybrid-lb") or "data-parallel-start-rank" in config.flags:
        default = config.number("data-parallel-size-local", 1)
    return config.number("api-server-count", default)


def prefill_steps(config: Config, effective: Effective, prompt_tokens: int) -> tuple[int, int]:
    """The steps that one prompt takes: alone, and while other requests run."""
    if not effective.chunked_prefill:
        return 1, 1
    budget = effective.max_num_batched_tokens
    shared = min(budget, config.number("long-prefill-token-threshold", budget))
    return ceil_div(prompt_tokens, budget), ceil_div(prompt_tokens, shared)
