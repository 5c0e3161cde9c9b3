"""What bears on whether a launch starts and is left out of its estimate."""

from collections.abc import Iterator

from vllm_tune.engine import architectures
from vllm_tune.engine.architectures import Implementation
from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.speculation import speculation_of, speculative_keys
from vllm_tune.engine.support import unconfirmed
from vllm_tune.models.quantization import ON_LOAD
from vllm_tune.models.shape import ModelShape
from vllm_tune.settings.launch import Launch

# Flags that take or move device memory in ways that the estimate does not follow.
FLAGS = {
    "aux-output-config": "buffers for auxiliary outputs",
    "diffusion-config": "a diffusion model's canvases",
    "disable-chunked-mm-input": "whole media items in one step",
    "disable-sliding-window": "a window taken as the context's limit",
    "ec-transfer-config": "encoder outputs from another server",
    "enable-dbo": "a second micro-batch's workspace",
    "enable-elastic-ep": "buffers for elastic scaling",
    "enable-eplb": "redundant experts and their transfer buffers",
    "enable-return-routed-experts": "a record of each token's experts",
    "enable-tower-connector-lora": "adapters on the encoders",
    "engram-config": "n-gram embedding tables",
    "kv-cache-dtype-skip-layers": "a cache of mixed precision",
    "mamba-block-size": "state blocks of another size",
    "mm-encoder-only": "a server without its language model",
    "mm-processor-kwargs": "the largest image or video that they allow",
    "model-class-overrides": "a model class of your own",
    "model-share-config": "weights shared between processes",
    "offload-group-size": "weights offloaded by layer",
    "prefill-context-parallel-size": "ranks that share a prefill",
    "quantization-config": "quantization on load, layer by layer",
    "swa-bounded-replay": "windows rebuilt instead of kept",
    "ubatch-size": "micro-batches' workspaces",
    "use-replayssm": "replay buffers for recurrent state",
    "worker-cls": "a worker class of your own",
}
# Keys of the JSON flags that do the same.
NESTED = {
    "attention-config": {"hisparse_config": "a cache held partly on the host"},
    "compilation-config": {"cudagraph_mm_encoder": "the encoders' CUDA graphs"},
}
# Exchanges between expert ranks that allocate no buffers of their own.
PLAIN_ALL_TO_ALL = ("auto", "naive", "allgather_reducescatter")
STATE_DTYPES = ("auto", "float32", "float16", "bfloat16")
UNSET: tuple[object, ...] = (None, False, "auto", {}, [])


def unmodelled(launch: Launch, scenario: Scenario) -> Iterator[str]:
    yield from _settings(launch)
    if scenario.model and not scenario.model.unknown_layout:
        yield from _model(launch, scenario, scenario.model)
        yield from unconfirmed(launch, scenario)


def _settings(launch: Launch) -> Iterator[str]:
    for flag, what in FLAGS.items():
        is_single = flag.endswith("-parallel-size") and launch.number(flag) == 1
        if launch.flags.get(flag) not in UNSET and not is_single:
            yield f"{flag}: {what}"
    for flag, keys in NESTED.items():
        given = launch.mapping(flag)
        yield from (f"{flag}.{key}: {what}" for key, what in keys.items() if given.get(key))
    if (backend := launch.text("all2all-backend", "auto")) not in PLAIN_ALL_TO_ALL:
        yield f"all2all-backend: {backend}'s communication buffers"
    if "mega" in (backend := launch.text("moe-backend")):
        yield f"moe-backend: {backend}'s communication buffers"
    if launch.text("mm-processor-device", "auto") not in ("auto", "cpu"):
        yield "mm-processor-device: media processing on the GPU"
    if (dtype := launch.text("mamba-ssm-cache-dtype", "auto")) not in STATE_DTYPES:
        yield f"mamba-ssm-cache-dtype: a state kept in {dtype}"
    if launch.text("model-impl", "auto") not in ("auto", "vllm"):
        yield "model-impl: a model class that is not vLLM's"
    if speculative_keys(launch).get("kv_cache_dtype") not in UNSET:
        yield "speculative-config.kv_cache_dtype: a draft cache of another precision"


def _model(launch: Launch, scenario: Scenario, model: ModelShape) -> Iterator[str]:
    if model.unread_fields:
        yield f"config.json: {', '.join(model.unread_fields)}"
    if "Diffusion" in model.architecture:
        yield f"{model.architecture}: {FLAGS['diffusion-config']}"
    found = architectures.implementation(model, scenario.version)
    if found is Implementation.FALLBACK:
        yield f"{model.architecture}: vLLM lacks the class, and may or may not run Transformers'"
    elif found is Implementation.UNKNOWN and model.architecture:
        yield f"{model.architecture}: whether vLLM {scenario.release.label} has the class"
    asked = launch.text("quantization")
    if asked and not model.quantization and asked not in ON_LOAD:
        yield f"quantization: {asked}, applied as the model loads"
    speculation = speculation_of(launch)
    has_no_shape = not scenario.draft or scenario.draft.unknown_layout
    if (
        speculation.has_weights
        and speculation.method not in ("mtp", "draft_model")
        and has_no_shape
    ):
        yield f"the {speculation.method} draft's real size; it is counted as one layer"
