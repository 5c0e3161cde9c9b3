"""The settings that vLLM really runs with, once it has filled in its defaults."""

from dataclasses import dataclass

from vllm_tune.engine import behaviour
from vllm_tune.engine.api_servers import api_servers
from vllm_tune.engine.dtypes import cache_dtype, model_dtype
from vllm_tune.engine.graphs import Graphs, captured
from vllm_tune.engine.scenario import GPU_PLATFORMS, Scenario
from vllm_tune.engine.speculation import LOOKUPS, Speculation, speculation_of
from vllm_tune.models.quantization import ON_LOAD
from vllm_tune.models.shape import ModelShape, Quantization
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import EP, Layout
from vllm_tune.settings.release import Version
from vllm_tune.units import GIB, ceil_div

LENGTH, SEQS, TOKENS = "max-model-len", "max-num-seqs", "max-num-batched-tokens"
FRACTION, CACHE_BYTES = "gpu-memory-utilization", "kv-cache-memory-bytes"
EAGER = "enforce-eager"
CPU_CACHE_GIB = "VLLM_CPU_KVCACHE_SPACE"
DEFAULT_FRACTION, EARLY_FRACTION = 0.92, 0.9
FALLBACK_LENGTH = 2048
# The largest default token budget on any device.
LARGEST_BUDGET = 16384
BATCHED_ALL_TO_ALL = ("deepep_low_latency", "nixl_ep", "mooncake_ep", "alltoall_batched")


@dataclass(frozen=True)
class Effective:
    layout: Layout
    dtype: str
    cache_dtype: str
    # The checkpoint's, or what is applied as it loads.
    quantization: Quantization | None
    is_pooling: bool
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
    graphs: Graphs
    model_runner: int
    speculation: Speculation
    loads_encoders: bool
    fraction: float
    cache_bytes: int
    extensible_cache: bool
    api_servers: int
    # Tokens scheduled but not yet done, which a sliding window must also hold.
    tokens_in_flight: int

    @property
    def capture_sizes(self) -> tuple[int, ...]:
        return self.graphs.sizes

    @property
    def speculative_tokens(self) -> int:
        return self.speculation.tokens

    @property
    def dtype_bytes(self) -> int:
        return 4 if self.dtype == "float32" else 2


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
    model, layout, speculation = scenario.model, Layout.of(launch), speculation_of(launch)
    is_pooling = _is_pooling(launch, model)
    whole_prompts = bool(model and (model.is_bidirectional or model.is_encoder_decoder))
    reference_mla = uses_reference_mla(scenario)
    chunked = launch.switch("enable-chunked-prefill", not whole_prompts)
    loads_encoders = _loads_encoders(launch)
    item_tokens = _item_tokens(launch, model) if model and loads_encoders else 0
    length = launch.number(LENGTH, model_lengths(model, scenario.version)[0] if model else 0)
    tokens, seqs = _batch(launch, scenario, length, max(item_tokens, 0 if chunked else length))
    level = launch.text("optimization-level", "2")
    level = "0" if launch.switch(EAGER) else level if level.isdecimal() else "2"
    has_graphs = level != "0" and scenario.platform in ("cuda", "rocm")
    dtype, cache_bytes = model_dtype(launch, scenario, is_pooling), _cache_bytes(launch, scenario)
    extensible = not cache_bytes and _is_extensible(launch, scenario)
    is_async = launch.switch("async-scheduling", not is_pooling) and scenario.platform != "cpu"
    runner = _model_runner(launch, scenario, is_pooling, speculation)
    tokens = max(length, 2048) if reference_mla else tokens
    graphs = (
        captured(launch, scenario, tokens, seqs, speculation.tokens) if has_graphs else Graphs()
    )
    overlaps = is_async and (runner == 2 or layout.pp == 1)
    return Effective(
        layout=layout,
        dtype=dtype,
        cache_dtype=cache_dtype(launch, scenario, dtype),
        quantization=(model and model.quantization) or ON_LOAD.get(launch.text("quantization")),
        is_pooling=is_pooling,
        max_model_len=length,
        max_num_seqs=seqs,
        max_num_batched_tokens=tokens,
        item_tokens=item_tokens,
        block_size=16 if reference_mla else launch.number("block-size", _block_size(scenario)),
        chunked_prefill=chunked and not reference_mla,
        prefix_caching=asks_prefix_caching(launch, scenario) and not reference_mla,
        async_scheduling=is_async,
        optimization_level=int(level),
        graphs=graphs,
        model_runner=runner,
        speculation=speculation,
        loads_encoders=loads_encoders,
        fraction=launch.fraction(FRACTION) or (1.0 if extensible else _fraction(scenario.version)),
        cache_bytes=cache_bytes,
        extensible_cache=extensible,
        api_servers=api_servers(launch),
        tokens_in_flight=tokens * _steps_in_flight(launch, scenario.version, overlaps),
    )


def _steps_in_flight(launch: Launch, version: Version, overlaps: bool) -> int:
    if version < behaviour.WINDOWS_HOLD_STEPS:
        return 1
    ahead = launch.number("async-scheduling-depth", 2) - 1 if overlaps else 0
    return Layout.of(launch).pp + ahead


def uses_reference_mla(scenario: Scenario) -> bool:
    """A CPU's slow MLA kernel, which takes only whole prompts and 16-token blocks."""
    host, model = scenario.host, scenario.model
    has_amx = host is not None and "amx" in (host.instruction_sets or ())
    is_fast = has_amx and scenario.version >= behaviour.AMX_MLA
    return scenario.platform == "cpu" and model is not None and model.uses_mla and not is_fast


def asks_prefix_caching(launch: Launch, scenario: Scenario) -> bool:
    model = scenario.model
    is_early = scenario.version < behaviour.HYBRID_PREFIX_CACHING
    uncached = model is not None and (
        model.is_bidirectional
        or model.is_encoder_decoder
        or (model.has_recurrent_state and (is_early or not model.attention))
    )
    return launch.switch("enable-prefix-caching", not uncached)


def _is_pooling(launch: Launch, model: ModelShape | None) -> bool:
    is_converted = launch.text("convert") in ("embed", "classify")
    return is_converted or launch.text("runner") == "pooling" or bool(model and model.is_pooling)


def _fraction(version: Version) -> float:
    return DEFAULT_FRACTION if version >= behaviour.GRAPHS_ARE_BUDGETED else EARLY_FRACTION


def _cache_bytes(launch: Launch, scenario: Scenario) -> int:
    gibs = launch.env.get(CPU_CACHE_GIB, "") if scenario.platform == "cpu" else ""
    return (int(gibs) * GIB if gibs.isdecimal() else 0) or launch.number(CACHE_BYTES)


def _is_extensible(launch: Launch, scenario: Scenario) -> bool:
    if scenario.version < behaviour.EXTENSIBLE_CACHE or scenario.platform not in GPU_PLATFORMS:
        return False
    if launch.number("num-gpu-blocks-override") or launch.switch("enable-elastic-ep"):
        return False
    # NIXL can share such a cache only over a rack's NVLink fabric, which we do not assume.
    connector = str(launch.mapping("kv-transfer-config"))
    is_shared = "Nixl" in connector or ("Mooncake" in connector and scenario.platform != "cuda")
    is_fixed = scenario.platform == "xpu" and scenario.version >= behaviour.XPU_CACHE_IS_FIXED
    return launch.switch("enable-extensible-kv-cache", not (is_shared or is_fixed))


def _batch(launch: Launch, scenario: Scenario, length: int, least_tokens: int) -> tuple[int, int]:
    layout = Layout.of(launch)
    tokens, seqs = batch_defaults(scenario, layout)
    uses_batched_moe = launch.text("all2all-backend") in BATCHED_ALL_TO_ALL
    if uses_batched_moe and launch.switch(EP) and layout.dp > 1:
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


def _block_size(scenario: Scenario) -> int:
    if model := scenario.model:
        if model.is_compressed:
            return 256
        if sparse := max((cache.sparse_block for cache in model.attention), default=0):
            return sparse
    if scenario.platform == "cpu":
        return 128
    is_indexed = model is not None and any(cache.index_bytes for cache in model.attention)
    is_large = scenario.platform == "xpu" or scenario.version >= behaviour.LARGER_BLOCKS
    return 64 if is_large or is_indexed else 16


def _model_runner(
    launch: Launch, scenario: Scenario, is_pooling: bool, speculation: Speculation
) -> int:
    model, version = scenario.model, scenario.version
    forced = launch.env.get("VLLM_USE_V2_MODEL_RUNNER")
    if forced in ("0", "1") and version < behaviour.EXTENSIBLE_CACHE:
        return 1 + int(forced)
    needs_v1 = (
        speculation.method in (*LOOKUPS, "draft_model") and version < behaviour.RUNNER_V2_DRAFTS
    )
    if needs_v1 or version < behaviour.RUNNER_V2_FOR_DENSE:
        return 1
    if version >= behaviour.RUNNER_V2_BY_DEFAULT or not model:
        return 2
    is_early = not model.experts or model.architecture in behaviour.EARLY_RUNNER_V2
    return 2 if is_early and not (is_pooling or model.has_recurrent_state) else 1


def prefill_steps(launch: Launch, effective: Effective, prompt_tokens: int) -> tuple[int, int]:
    """The steps that one prompt takes: alone, and while other requests run."""
    if not effective.chunked_prefill:
        return 1, 1
    budget = effective.max_num_batched_tokens
    shared = min(budget, launch.number("long-prefill-token-threshold", budget))
    return ceil_div(prompt_tokens, budget), ceil_div(prompt_tokens, shared)
