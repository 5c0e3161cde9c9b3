"""Why vLLM would refuse the attention backend that a config names for an NVIDIA GPU."""

from vllm_tune.engine import behaviour
from vllm_tune.engine.defaults import Effective
from vllm_tune.engine.scenario import Scenario
from vllm_tune.settings.launch import Launch

ANY, FROM_AMPERE = range(99), range(8, 99)
# The generations, by major compute capability, that each backend runs on.
GENERATIONS = {
    "FLASH_ATTN": FROM_AMPERE,
    "FLASHINFER": ANY,
    "TRITON_ATTN": ANY,
    "FLEX_ATTENTION": ANY,
    "TRITON_MLA": ANY,
    "FLASHMLA": (9,),
    "FLASH_ATTN_MLA": (9,),
    "FLASHINFER_MLA": (10,),
    "CUTLASS_MLA": (10,),
    "FLASHMLA_SPARSE": (9, 10),
}
WITH_FP8_CACHE = {"FLASH_ATTN": (9, 10), "FLASH_ATTN_MLA": ()}
WITH_SINKS = {"FLASH_ATTN": (9, 10), "FLASHINFER": range(9, 99)}


def refusal(launch: Launch, scenario: Scenario, effective: Effective) -> str | None:
    named = launch.text("attention-backend") or launch.mapping("attention-config").get("backend")
    name, model, generation = str(named).upper(), scenario.model, behaviour.generation(scenario)
    if name not in GENERATIONS or scenario.platform != "cuda" or not generation:
        return None
    gpu = scenario.gpus[0].name
    is_dropped = name == "FLASHINFER" and scenario.version >= behaviour.JUDGED
    if generation not in (FROM_AMPERE if is_dropped else GENERATIONS[name]):
        return f"{name} does not run on {gpu}"
    if effective.cache_dtype.startswith("fp8") and generation not in WITH_FP8_CACHE.get(name, ANY):
        return f"{name} takes no fp8 cache on {gpu}"
    # Compressed attention brings its own backend, and this variable turns MLA into plain heads.
    if not model or not model.attention or model.is_compressed or launch.is_on("VLLM_MLA_DISABLE"):
        return None
    if model.has_sinks and generation not in WITH_SINKS.get(name, ANY):
        return f"{name} takes no attention sinks on {gpu}"
    if ("MLA" in name, "SPARSE" in name) != (model.uses_mla, model.uses_sparse_mla):
        kind = "sparse MLA" if model.uses_sparse_mla else "MLA" if model.uses_mla else "no MLA"
        return f"{name} does not serve a model with {kind}"
    return None
