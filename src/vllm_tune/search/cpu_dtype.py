"""The dtype that a CPU computes quickly. docs/benchmarks.md has the measurements."""

from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.host import Host
from vllm_tune.settings.launch import Launch, Setting
from vllm_tune.settings.ranks import Layout

BF16_INSTRUCTIONS = {"amx", "avx512_bf16", "arm_bf16"}
# float32 computes faster but reads twice the bytes, so it wins only when a step has this
# many tokens to share its pass over the weights. AVX-512 emulates bf16 better than AVX2.
LEAST_STEP_TOKENS = {"avx2": 3, "avx512": 8}


def faster_dtype(launch: Launch, host: Host, scenario: Scenario) -> Setting | None:
    """float32 holds every 16-bit value exactly, so it never costs precision."""
    model, instruction_sets = scenario.model, set(host.instruction_sets or ())
    if not model or model.unknown_layout or "avx2" not in instruction_sets:
        return None
    # AWQ refuses float32, int8 gains nothing and experts little. The rest is unmeasured.
    is_plain = not (model.quantization or model.experts or model.has_recurrent_state)
    if not is_plain or model.uses_mla or {"quantization", "kv-cache-dtype"} & launch.flags.keys():
        return None
    if instruction_sets & BF16_INSTRUCTIONS:
        return None
    least = LEAST_STEP_TOKENS["avx512" if "avx512" in instruction_sets else "avx2"]
    if scenario.workload.step_tokens(Layout.of(launch).dp) < least:
        return None
    return Setting("dtype", "float32", "this CPU has no bf16 instructions, and float32 fits")
