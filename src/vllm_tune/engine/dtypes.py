"""The dtypes that vLLM computes and caches in."""

from vllm_tune.engine import behaviour
from vllm_tune.engine.scenario import Scenario
from vllm_tune.settings.launch import Launch

DTYPE_NAMES = {"half": "float16", "float": "float32"}
# These overflow in float16.
NO_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "shieldgemma2")


def model_dtype(launch: Launch, scenario: Scenario, is_pooling: bool) -> str:
    if (name := launch.text("dtype", "auto")) != "auto":
        return DTYPE_NAMES.get(name, name)
    model, usable = scenario.model, ["bfloat16", "float16", "float32"]
    if scenario.gpus and scenario.gpus[0].lacks_bfloat16:
        usable.remove("bfloat16")
    if model and model.model_type in NO_FLOAT16:
        usable.remove("float16")
    stored = model.dtype if model else "bfloat16"
    if stored in usable and stored != "float32":
        return str(stored)
    return "float16" if is_pooling and "float16" in usable else usable[0]


def cache_dtype(launch: Launch, scenario: Scenario, dtype: str) -> str:
    model = scenario.model
    if (name := launch.text("kv-cache-dtype", "auto")) != "auto" or not model:
        return dtype if name == "auto" else name
    if model.quantization and model.quantization.fp8_cache:
        return "fp8_e4m3" if model.quantization.method == "modelopt" else "fp8"
    generation = behaviour.generation(scenario)
    reasons = (
        model.is_compressed,
        # Its only kernel for sparse MLA reads a packed fp8 cache.
        generation == behaviour.CONSUMER_BLACKWELL and model.uses_sparse_mla,
        generation == behaviour.BLACKWELL
        and model.model_type == "glm_moe_dsa"
        and scenario.version >= behaviour.GLM_CACHE_IS_FP8,
    )
    return "fp8" if any(reasons) else dtype
