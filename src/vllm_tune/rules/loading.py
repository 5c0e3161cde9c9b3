"""Whether the release and the hardware can load the model at all."""

from collections.abc import Iterator

from vllm_tune.engine import architectures, attention_backends
from vllm_tune.engine.architectures import Implementation
from vllm_tune.engine.defaults import asks_prefix_caching, uses_reference_mla
from vllm_tune.engine.dtypes import NO_FLOAT16
from vllm_tune.engine.pages import HYBRID_MANAGER_OFF, lacks_hybrid_manager
from vllm_tune.engine.support import Need, Uses, unmet_needs
from vllm_tune.models.quantization import ON_LOAD
from vllm_tune.models.shape import ModelShape
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Problem, RuleSet
from vllm_tune.settings.launch import Change
from vllm_tune.settings.ranks import EP

RULES: RuleSet[Evaluation] = RuleSet("Loading the model")
CACHE_DTYPE = "kv-cache-dtype"
DEVICES = {"cpu": "a CPU", "cuda": "NVIDIA GPUs", "rocm": "AMD GPUs", "xpu": "Intel GPUs"}
# By the method in a checkpoint's config: the starts of the `--quantization` names that read it.
READERS = {
    "awq": ("awq", "auto_awq", "moe_wna16"),
    "gptq": ("gptq", "auto_gptq", "moe_wna16"),
    "fp8": ("fp8", "deepseek_v4_fp8"),
    "fbgemm_fp8": ("fbgemm_fp8",),
    "compressed-tensors": ("compressed-tensors",),
}
# These need the scales and layout that only a quantized checkpoint has.
STORED_ONLY = ("awq", "auto_awq", "gptq", "auto_gptq", "modelopt", "compressed-tensors")


def _own_model(evaluation: Evaluation) -> ModelShape | None:
    """The model, unless a plug-in or another file format decides how it loads."""
    launch = evaluation.launch
    is_other = launch.text("config-format") == "mistral" or "model-class-overrides" in launch.flags
    is_plug_in = evaluation.scenario.platform in ("tpu", "npu")
    return None if is_other or is_plug_in else evaluation.scenario.model


@RULES.rule("error")
def unsupported_architecture(evaluation: Evaluation) -> Iterator[Problem]:
    """The release has no code for the model's architecture, and cannot fall back on
    Transformers'."""
    scenario = evaluation.scenario
    if not (model := _own_model(evaluation)):
        return
    if architectures.implementation(model, scenario.version) is Implementation.MISSING:
        releases = architectures.releases_with(model.architecture)
        fix = f"Use vLLM {releases}." if releases else "See vLLM's list of supported models."
        yield Problem("model", f"vLLM {scenario.release.label} has no {model.architecture}", fix)


@RULES.rule("error")
def needs_remote_code(evaluation: Evaluation) -> Iterator[Problem]:
    """Only the code in the model's repository can read its config, and `trust-remote-code`
    is not set. It is never set for you, since it runs that code."""
    model = _own_model(evaluation)
    if not model or not model.has_remote_config or evaluation.launch.switch("trust-remote-code"):
        return
    if model.model_type and not architectures.has_config_class(model, evaluation.scenario.version):
        message = f"vLLM can read a {model.model_type} config only with the model's own code"
        yield Problem("trust-remote-code", message, "Review it, then --set trust-remote-code=true")


@RULES.rule("error")
def no_kernel(evaluation: Evaluation) -> Iterator[Problem]:
    """vLLM has no kernel on this hardware for the model's attention, its quantization or the
    KV cache, or none in the attention backend that is named. docs/explain.md has the table."""
    launch, scenario, effective = evaluation.launch, evaluation.scenario, evaluation.effective
    if need := next(unmet_needs(scenario, effective), None):
        what = " with ".join(use.value for use in need.uses)
        yield _mended(evaluation, need, f"{what}: {_requirement(evaluation, need)}")
    elif reason := attention_backends.refusal(launch, scenario, effective):
        key = "attention-backend" if "attention-backend" in launch.flags else "attention-config"
        yield Problem(key, reason, "Name no attention backend, and vLLM chooses one that works.")


def _requirement(evaluation: Evaluation, need: Need) -> str:
    scenario = evaluation.scenario
    if need.capability:
        gpu = scenario.gpus[0]
        return (
            f"vLLM needs compute capability {need.capability}, and {gpu.name} has {gpu.capability}"
        )
    if need.instructions:
        return f"vLLM needs {need.instructions.upper()}, which this CPU lacks"
    where = f" on {DEVICES[need.platform]}" if need.platform else ""
    return f"vLLM {scenario.release.label} has no kernel{where}"


def _mended(evaluation: Evaluation, need: Need, message: str) -> Problem:
    launch, effective = evaluation.launch, evaluation.effective
    if Uses.E4M3_CACHE in need.uses:  # the same format, under the name that its kernel takes
        change = Change.of({CACHE_DTYPE: "fp8"}, message)
        return Problem(CACHE_DTYPE, message, f"Use {change.options()}", change=change)
    if {Uses.FP8_CACHE, Uses.E5M2_CACHE}.intersection(need.uses):
        is_declared = effective.quantization is not None and effective.quantization.fp8_cache
        wide = "bfloat16" if effective.dtype == "float32" else effective.dtype
        change = Change.of({CACHE_DTYPE: wide if is_declared else None}, message)
        return Problem(CACHE_DTYPE, message, f"Use {change.options()}", change=change)
    if {Uses.ODD_BLOCKS, Uses.HALF_BLOCKS}.intersection(need.uses):
        change = Change.of({"block-size": None}, message)
        return Problem("block-size", message, f"Use {change.options()}", change=change)
    if {Uses.FLOAT16, Uses.FLOAT32}.intersection(need.uses) and "dtype" in launch.flags:
        change = Change.of({"dtype": None}, message)
        return Problem("dtype", message, f"Use {change.options()}", change=change)
    key = "quantization" if launch.text("quantization") in ON_LOAD else "model"
    return Problem(key, message, "Use another checkpoint or quantization, or other hardware.")


@RULES.rule("error")
def unsupported_dtype(evaluation: Evaluation) -> Iterator[Problem]:
    """The GPU has no bfloat16, or vLLM refuses the dtype for this architecture or
    quantization."""
    scenario, dtype = evaluation.scenario, evaluation.launch.text("dtype")
    if scenario.on_gpus and dtype == "bfloat16" and scenario.gpus[0].lacks_bfloat16:
        message = f"{scenario.gpus[0].name} has no bfloat16"
        change = Change.of({"dtype": None}, message)
        yield Problem("dtype", message, "Use --set dtype=float16.", change=change)
    if scenario.model and dtype in ("half", "float16") and scenario.model.model_type in NO_FLOAT16:
        yield Problem("dtype", "this architecture overflows in float16", "Use bfloat16 or float32.")


@RULES.rule("error")
def quantization_mismatch(evaluation: Evaluation) -> Iterator[Problem]:
    """`quantization` names another method than the checkpoint's, or one that needs a
    quantized checkpoint. vLLM reads the method from the checkpoint by itself."""
    model, asked = _own_model(evaluation), evaluation.launch.text("quantization")
    if not model or model.unknown_layout or not asked:
        return
    stored = model.quantization.method if model.quantization else None
    is_wrong = asked.startswith(STORED_ONLY) if not stored else False
    if stored in READERS and asked != "humming":
        is_wrong = not asked.startswith(READERS[stored])
    if is_wrong:
        message = f"quantization is {asked}, and the checkpoint is {stored or 'not quantized'}"
        change = Change.of({"quantization": None}, message)
        yield Problem("quantization", message, f"Use {change.options()}", change=change)


@RULES.rule("error")
def deprecated_quantization(evaluation: Evaluation) -> Iterator[Problem]:
    """vLLM loads an `fbgemm_fp8` checkpoint only with `allow-deprecated-quantization`."""
    quantization, flag = evaluation.effective.quantization, "allow-deprecated-quantization"
    if quantization and quantization.method == "fbgemm_fp8" and not evaluation.launch.switch(flag):
        change = Change.of({flag: True}, "the checkpoint's method, fbgemm_fp8, is deprecated")
        yield Problem(flag, change.reason, f"Use {change.options()}", change=change)


@RULES.rule("error")
def unsupported_feature(evaluation: Evaluation) -> Iterator[Problem]:
    """The model cannot do what a flag asks: LoRA for a class without it or for experts on a CPU,
    expert parallelism without experts, a hybrid model without its cache manager, or prefix
    caching for a hybrid MLA model on a CPU without AMX."""
    launch, scenario = evaluation.launch, evaluation.scenario
    if not (model := _own_model(evaluation)):
        return
    if launch.switch("enable-lora") and architectures.lacks_lora(model, scenario.version):
        message = f"vLLM {scenario.release.label} has no LoRA for {model.architecture}"
        yield Problem("enable-lora", message, "Merge the adapter into the weights.")
    elif launch.switch("enable-lora") and scenario.platform == "cpu" and model.experts:
        quantization = evaluation.effective.quantization
        stored = quantization and quantization.format_of(len(model.layers) - 1, "experts")
        if not stored or stored.kind != "fp8":
            message = "on a CPU, vLLM has LoRA only for experts in FP8"
            yield Problem("enable-lora", message, "Merge the adapter into the weights.")
    # Nemotron-H's config class counts experts even where no layer has any.
    may_have_experts = model.experts or model.unknown_layout or model.model_type == "nemotron_h"
    if launch.switch(EP) and not may_have_experts:
        change = Change.of({EP: None}, "the model has no experts")
        yield Problem(EP, change.reason, "Unset it.", change=change)
    mixes_caches = model.has_recurrent_state and model.attention
    if mixes_caches and lacks_hybrid_manager(launch, scenario.version):
        message = (
            "a hybrid model needs the hybrid cache manager, which this flag or connector stops"
        )
        fix = "Unset the flag, and use a connector that works with it, such as NIXL."
        yield Problem(HYBRID_MANAGER_OFF, message, fix)
    is_hybrid = model.has_recurrent_state and uses_reference_mla(scenario)
    if is_hybrid and asks_prefix_caching(launch, scenario):
        reason = "without AMX, a hybrid MLA model cannot cache prefixes"
        change = Change.of({"enable-prefix-caching": False}, reason)
        yield Problem("enable-prefix-caching", reason, f"Use {change.options()}", change=change)
