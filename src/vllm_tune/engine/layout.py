"""How a model is spread over ranks, and which spreads vLLM refuses."""

import functools
import math
from typing import NamedTuple

from vllm_tune.engine import behaviour
from vllm_tune.engine.architectures import lacks_pipeline
from vllm_tune.engine.defaults import EAGER
from vllm_tune.engine.scenario import Scenario
from vllm_tune.models.shape import ModelShape, Recurrent
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import EP, Layout
from vllm_tune.settings.release import Version
from vllm_tune.units import round_up

CONTEXT_RANKS = "decode-context-parallel-size"
PART_NAMES = {"mlp": "MLP", "shared": "shared expert", "experts": "experts"}
VOCAB_PADDING = 64
FINEST_BLOCK = 32
FP8_CAPABILITY = 8.9
# The CPU's shared-memory all-reduce is compiled for these group sizes only.
CPU_TP_SIZES = (1, 2, 3, 4, 8)
# Its PP groups exchange tensors through the same buffers.
CPU_LARGEST_GROUP = 8
# The model types whose classes have a shared expert, and run it in sequence parallelism.
SEQUENCE_PARALLEL = (
    "deepseek_v2", "deepseek_v3", "deepseek_v4", "glm_moe_dsa", "kimi_k2", "kimi_k3", "llama4",
    "nemotron_h", "qwen3_next", "qwen3_5",
)  # fmt: skip


def tp_sizes(platform: str | None, devices: int) -> list[int]:
    """The TP sizes that the platform takes on this many devices, whatever the model."""
    return [tp for tp in range(1, devices + 1) if platform != "cpu" or tp in CPU_TP_SIZES]


def layout_is_accepted(launch: Launch, scenario: Scenario) -> bool:
    """Whether vLLM can spread the model over the launch's ranks. It needs no estimate."""
    if group_problem(launch, scenario) or context_problem(launch, scenario.model):
        return False
    if cpu_expert_problem(launch, scenario):
        return False
    model, layout = scenario.model, Layout.of(launch)
    return not model or not (
        head_problem(model, layout)
        or pipeline_problem(model, layout, scenario.version)
        or shard_problem(model, launch, scenario)
    )


def group_problem(launch: Launch, scenario: Scenario) -> str | None:
    layout = Layout.of(launch)
    # Ranks on several machines fall back to Gloo, which takes any number.
    if scenario.platform != "cpu" or launch.number("nnodes", 1) > 1:
        return None
    if layout.tp not in CPU_TP_SIZES:
        return f"the CPU all-reduce takes 2, 3, 4 or 8 ranks, not {layout.tp}"
    if layout.pp > CPU_LARGEST_GROUP:
        return f"a CPU pipeline takes at most {CPU_LARGEST_GROUP} stages, not {layout.pp}"
    return None


def has_experts(launch: Launch, scenario: Scenario) -> bool:
    """Where the model is unknown, the flag that only such a model takes says so."""
    return bool(scenario.model.experts) if scenario.model else launch.switch(EP)


def cpu_expert_problem(launch: Launch, scenario: Scenario) -> str | None:
    """Its communicator has no all_gatherv, and its kernels ignore which experts a rank holds."""
    if scenario.platform != "cpu" or not has_experts(launch, scenario):
        return None
    layout = Layout.of(launch)
    if layout.dp > 1:
        return "on a CPU, data-parallel ranks cannot exchange the tokens of a mixture of experts"
    if layout.tp > 1 and launch.switch(EP):
        return "the CPU's kernels do not support expert parallelism"
    return None


def is_unprepared_pipeline(launch: Launch, scenario: Scenario) -> bool:
    """On a CPU, model runner V1 makes a stage's buffers in a warm-up that eager mode skips."""
    has_runner_v1 = scenario.platform == "cpu" and scenario.version < behaviour.RUNNER_V1_REMOVED
    return has_runner_v1 and Layout.of(launch).pp > 1 and launch.switch(EAGER)


def stage_layers(layers: int, launch: Launch) -> list[range]:
    """The layers of each pipeline stage. Spare ones go to the stages before the last."""
    stages = Layout.of(launch).pp
    listed = launch.env.get("VLLM_PP_LAYER_PARTITION", "").split(",")
    sizes = [int(size) for size in listed if size.strip().isdecimal()]
    if len(sizes) != stages or sum(sizes) != layers:
        base, spare = divmod(layers, stages)
        sizes = [base + (stages - 1 - spare <= stage < stages - 1) for stage in range(stages)]
    return [range(sum(sizes[:stage]), sum(sizes[: stage + 1])) for stage in range(stages)]


def head_problem(model: ModelShape, layout: Layout) -> str | None:
    tp = layout.tp
    if model.attention_heads % tp:
        return f"{model.attention_heads} attention heads do not divide by TP={tp}"
    if not model.uses_mla and model.kv_heads % tp and tp % model.kv_heads:
        return f"{model.kv_heads} KV heads neither divide by TP={tp} nor replicate across it"
    has_mlp = "mlp" in _first_layers(model)
    widths = {
        "MLP width": model.mlp_size if has_mlp else 0,
        "padded vocabulary": round_up(model.vocab_size, VOCAB_PADDING),
    }
    if model.is_bidirectional and not model.rope:
        widths["position table"] = round_up(model.position_limit or 0, VOCAB_PADDING)
    states = (cache.conv_channels for cache in model.caches if isinstance(cache, Recurrent))
    widths["state width"] = next(states, 0)
    for name, width in widths.items():
        if width % tp:
            return f"the {name} of {width:,} does not divide by TP={tp}"
    if layout.pp > len(model.layers):
        return f"{len(model.layers)} layers cannot fill PP={layout.pp} stages"
    return None


def pipeline_problem(model: ModelShape, layout: Layout, version: Version) -> str | None:
    if layout.pp > 1 and lacks_pipeline(model, version):
        return f"vLLM cannot split {model.architecture} into pipeline stages"
    taps = max((encoder.outputs - 1 for encoder in model.encoders), default=0)
    if layout.pp > 1 and len(model.layers) // layout.pp < taps:
        return f"the first stage must hold the {taps} layers that the vision tower feeds"
    return None


def context_problem(launch: Launch, model: ModelShape | None) -> str | None:
    """Decode context parallelism divides the tokens among ranks that hold the same heads."""
    ranks, tp = launch.number(CONTEXT_RANKS, 1), Layout.of(launch).tp
    if ranks == 1 or launch.number("prefill-context-parallel-size", 1) > 1:
        return None
    if tp % ranks:
        return f"TP={tp} does not divide into groups of {ranks}"
    if not model or not model.attention_heads:
        return None
    if any(cache.kind != "full" for cache in model.attention):
        return "it does not work with windowed attention"
    if not model.uses_mla and tp // model.kv_heads < ranks:
        return f"at TP={tp}, {model.kv_heads} KV heads are not each held by {ranks} ranks"
    return None


class ShardProblem(NamedTuple):
    message: str
    # Expert parallelism would leave these whole.
    is_in_experts: bool = False


@functools.lru_cache(maxsize=256)
def _first_layers(model: ModelShape) -> dict[str, int]:
    """For each part, the first layer that has it."""
    layers = reversed(list(enumerate(model.layers)))
    return {part: index for index, layer in layers for part, n in layer.parameters.items() if n}


def copies_shared_expert(model: ModelShape, layout: Layout) -> bool:
    """Whether, with expert parallelism, each rank holds it whole and takes some of the tokens."""
    return layout.dp > 1 and model.model_type.startswith(SEQUENCE_PARALLEL)


def shard_problem(model: ModelShape, launch: Launch, scenario: Scenario) -> ShardProblem | None:
    """Whether experts and quantization blocks survive being cut into shards."""
    layout, first = Layout.of(launch), _first_layers(model)
    # Without expert parallelism, vLLM cuts each expert across the DP ranks too.
    expert_ranks = layout.tp * layout.dp
    shards = {"mlp": (model.mlp_size, layout.tp)}
    if not launch.switch(EP):
        shards["experts"] = (model.expert_size, expert_ranks)
    elif 0 < model.experts < expert_ranks:
        return ShardProblem(f"{model.experts} experts cannot fill {expert_ranks} ranks")
    if "shared" in first and ("experts" in shards or not copies_shared_expert(model, layout)):
        row = (3 if model.is_gated else 2) * model.hidden_size
        shards["shared"] = (model.layers[first["shared"]].parameters["shared"] // row, layout.tp)
    for part, (width, ranks) in shards.items():
        if part in first and (message := _cut(model, part, width, ranks, scenario)):
            return ShardProblem(message, is_in_experts=part == "experts")
    return None


def _cut(model: ModelShape, part: str, width: int, ranks: int, scenario: Scenario) -> str | None:
    name, quantization = PART_NAMES[part], model.quantization
    if width % ranks:
        return f"the {name} width of {width:,} does not divide by {ranks} ranks"
    stored = quantization and quantization.format_of(_first_layers(model)[part], part)
    if not quantization or not stored or (ranks == 1 and not stored.kind.startswith("int")):
        return None
    shard = width // ranks
    # Marlin, which runs FP8 where the GPU cannot, takes no finer blocks.
    uses_marlin = any(0 < gpu.capability < FP8_CAPABILITY for gpu in scenario.gpus)
    is_strict = quantization.method in ("compressed-tensors", "quark") or (
        quantization.method == "fp8"
        and (uses_marlin or scenario.version < behaviour.FINER_EXPERT_BLOCKS)
    )
    refines = math.gcd(stored.block, shard, model.hidden_size) >= FINEST_BLOCK
    if shard % stored.block and (part != "experts" or is_strict or not refines):
        return (
            f"{ranks} rank(s) cut the {name} into shards of {shard:,}, "
            f"not a whole number of quantization blocks of {stored.block}"
        )
    return None
