"""The settings that vLLM really runs with, once it has filled in its defaults."""

from dataclasses import dataclass

from vllm_tune.engine import behaviour
from vllm_tune.engine.scenario import GPU_PLATFORMS, Scenario
from vllm_tune.models.shape import ModelShape
from vllm_tune.settings.launch import Launch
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


def batch_defaults(scenario: Scenario, layout: Layout) -> tuple[int, int]:
    """`vllm serve`'s token budget and sequence count, before any cap."""
    if scenario.platform == "cpu":
        return 2048 * layout.replica_ranks, 128 * layout.replica_ranks
    if not scenario.gpus or scenario.platform in ("tpu", "npu"):
        return 1024 if scenario.gpus and scenario.gpus[0].id == "trillium" else 2048, 256
    gpu = scenario.gpus[0]
    is_small = "a100" in gpu.name.lower() or (
        gpu.capability == 12.1 and scenario.version >= behaviour.GB10_IS_SMALL
    )
    if gpu.memory_bytes >= 160 * GIB and scenario.version >= behaviour.LARGE_GPU_TIER:
        return LARGEST_BUDGET, 1024
    return (8192, 1024) if gpu.memory_bytes >= 70 * GIB and not is_small else (2048, 256)


def resolve(launch: Launch, scenario: Scenario) -> Effective:
    model, layout = scenario.model, Layout.of(launch)
    on_cpu = scenario.platform == "cpu"
    is_pooling = bool(model and model.is_pooling) or launch.text("runner") == "pooling"
    whole_prompts = bool(model and (model.is_bidirectional or model.is_encoder_decoder))
    has_amx = bool(scenario.host and "amx" in (scenario.host.instruction_sets or ()))
    reference_mla = on_cpu and bool(model and model.uses_mla) and not has_amx
    chunked = launch.switch("enable-chunked-prefill", not whole_prompts) and not reference_mla
    uncached = whole_prompts or bool(
        model and model.has_recurrent_state and scenario.version < behaviour.HYBRID_PREFIX_CACHING
    )
    loads_encoders = _loads_encoders(launch)
    item_tokens = _item_tokens(launch, model) if model and loads_encoders else 0
    length = launch.number(LENGTH, model_lengths(model, scenario.version)[0] if model else 0)
    tokens, seqs = _batch(launch, scenario, length, max(item_tokens, 0 if chunked else length))
    speculative = Launch.of(launch.mapping("speculative-config")).number("num_speculative_tokens")
    speculative = speculative or launch.number("spec-tokens")
    level = launch.text("optimization-level", "2")
    level = "0" if launch.switch("enforce-eager") else level if level.isdecimal() else "2"
    has_graphs = level != "0" and scenario.platform in ("cuda", "rocm")
    dtype = _dtype(launch, scenario, is_pooling)
    cpu_cache = launch.env.get(CPU_CACHE_GIB, "") if on_cpu else ""
    cache_bytes = (int(cpu_cache) * GIB if cpu_cache.isdecimal() else 0) or launch.number(
        CACHE_BYTES
    )
    extensible = (
        scenario.version >= behaviour.EXTENSIBLE_CACHE
        and scenario.platform in GPU_PLATFORMS
        and launch.switch("enable-extensible-kv-cache", True)
        and not (cache_bytes or launch.number("num-gpu-blocks-override"))
    )
    return Effective(
        layout=layout,
        dtype=dtype,
        cache_dtype=_cache_dtype(launch, model, dtype),
        max_model_len=length,
        max_num_seqs=seqs,
        max_num_batched_tokens=max(length, 2048) if reference_mla else tokens,
        item_tokens=item_tokens,
        block_size=16 if reference_mla else launch.number("block-size", _block_size(scenario)),
        chunked_prefill=chunked,
        prefix_caching=launch.switch("enable-prefix-caching", not uncached) and not reference_mla,
        async_scheduling=launch.switch("async-scheduling", not is_pooling) and not on_cpu,
        optimization_level=int(level),
        capture_sizes=_capture_sizes(launch, scenario, tokens, seqs * (1 + speculative))
        * has_graphs,
        model_runner=_model_runner(launch, scenario, is_pooling),
        speculative_tokens=speculative,
        loads_encoders=loads_encoders,
        fraction=launch.fraction(FRACTION) or (1.0 if extensible else DEFAULT_FRACTION),
        cache_bytes=cache_bytes,
        extensible_cache=extensible,
        api_servers=_api_servers(launch, layout),
    )


def _batch(launch: Launch, scenario: Scenario, length: int, least_tokens: int) -> tuple[int, int]:
    layout = Layout.of(launch)
    tokens, seqs = batch_defaults(scenario, layout)
    uses_batched_moe = launch.text("all2all-backend") in BATCHED_ALL_TO_ALL
    if uses_batched_moe and launch.switch("enable-expert-parallel") and layout.dp > 1:
        tokens = 256
    if launch.text("performance-mode") == "throughput":
        tokens, seqs = 2 * tokens, 2 * seqs
    tokens, seqs = max(tokens, least_tokens), launch.number(SEQS, seqs)
    tokens = launch.number(TOKENS, min(tokens, seqs * length or tokens))
    return tokens, launch.number(SEQS, min(seqs, tokens))


def _loads_encoders(launch: Launch) -> bool:
    limits = launch.mapping("limit-mm-per-prompt")
    takes_no_media = limits.get("image") == 0 and not any(limits.values())
    return not (launch.switch("language-model-only") or takes_no_media)


def _item_tokens(launch: Launch, model: ModelShape) -> int:
    takes_video = launch.mapping("limit-mm-per-prompt").get("video") != 0
    return max(model.image_tokens, model.video_tokens if takes_video else 0)


def _dtype(launch: Launch, scenario: Scenario, is_pooling: bool) -> str:
    if (name := launch.text("dtype", "auto")) != "auto":
        return DTYPE_NAMES.get(name, name)
    lacks_bf16 = bool(scenario.gpus) and scenario.gpus[0].lacks_bfloat16
    stored = scenario.model.dtype if scenario.model else "bfloat16"
    if lacks_bf16 or stored == "float16" or (is_pooling and stored != "bfloat16"):
        return "float16"
    return "bfloat16"


def _cache_dtype(launch: Launch, model: ModelShape | None, dtype: str) -> str:
    declared = model and model.quantization and model.quantization.fp8_cache
    name = launch.text("kv-cache-dtype", "auto")
    return name if name != "auto" else "fp8" if declared else dtype


def _block_size(scenario: Scenario) -> int:
    return {"cpu": 128, "xpu": 64}.get(scenario.platform or "", 16)


def _capture_sizes(
    launch: Launch, scenario: Scenario, tokens: int, decode_tokens: int
) -> tuple[int, ...]:
    compilation = Launch.of(launch.mapping("compilation-config"))
    if compilation.flags.get("cudagraph_mode") in ("NONE", "none", 0):
        return ()
    listed = launch.flags.get("cudagraph-capture-sizes")
    listed = listed or compilation.flags.get("cudagraph_capture_sizes")
    if isinstance(listed, list):
        return tuple(sorted(size for size in listed if isinstance(size, int)))
    is_blackwell = bool(scenario.gpus) and int(scenario.gpus[0].capability) == 10
    largest = min(2 * decode_tokens, 1024 if is_blackwell else 512)
    if (
        scenario.model and scenario.model.model_type == "gpt_oss"
    ):  # vLLM overrides it for this class
        largest = 1024
    largest = compilation.number("max_cudagraph_capture_size", largest)
    largest = min(launch.number("max-cudagraph-capture-size", largest), tokens, 1 << 16)
    small = range(1, 33) if launch.text("performance-mode") == "interactivity" else (1, 2, 4)
    sizes = {*small, *range(8, 256, 8), *range(256, largest + 1, 16)}
    return tuple(sorted(size for size in sizes if size <= largest))


def _model_runner(launch: Launch, scenario: Scenario, is_pooling: bool) -> int:
    forced, model = launch.env.get("VLLM_USE_V2_MODEL_RUNNER"), scenario.model
    if forced in ("0", "1") and scenario.version < behaviour.EXTENSIBLE_CACHE:
        return 1 + int(forced)
    if scenario.version >= behaviour.RUNNER_V2_BY_DEFAULT or not model:
        return 2
    is_early = not model.experts or model.architecture in behaviour.EARLY_RUNNER_V2
    return 2 if is_early and not (is_pooling or model.has_recurrent_state) else 1


def _api_servers(launch: Launch, layout: Layout) -> int:
    if launch.switch("headless"):
        return 0
    default = layout.dp
    if launch.switch("data-parallel-external-lb") or "data-parallel-rank" in launch.flags:
        default = 1
    elif launch.switch("data-parallel-hybrid-lb") or "data-parallel-start-rank" in launch.flags:
        default = launch.number("data-parallel-size-local", 1)
    return launch.number("api-server-count", default)


def prefill_steps(launch: Launch, effective: Effective, prompt_tokens: int) -> tuple[int, int]:
    """The steps that one prompt takes: alone, and while other requests run."""
    if not effective.chunked_prefill:
        return 1, 1
    budget = effective.max_num_batched_tokens
    shared = min(budget, launch.number("long-prefill-token-threshold", budget))
    return ceil_div(prompt_tokens, budget), ceil_div(prompt_tokens, shared)
