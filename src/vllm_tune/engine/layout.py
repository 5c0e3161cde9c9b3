"""How a model is spread over ranks, and which spreads vLLM refuses."""

import math

from vllm_tune.engine import behaviour
from vllm_tune.engine.scenario import Scenario
from vllm_tune.models.shape import ModelShape, Recurrent
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.ranks import Layout
from vllm_tune.settings.release import Version
from vllm_tune.units import round_up

VOCAB_PADDING = 64
FINEST_BLOCK = 32
# The CPU's shared-memory all-reduce is compiled for these group sizes only.
CPU_TP_SIZES = (1, 2, 3, 4, 8)
# Its PP groups exchange tensors through the same buffers.
CPU_LARGEST_GROUP = 8


def tp_sizes(platform: str | None, devices: int) -> list[int]:
    """The TP sizes that the platform takes on this many devices, whatever the model."""
    return [tp for tp in range(1, devices + 1) if platform != "cpu" or tp in CPU_TP_SIZES]


def layout_is_accepted(launch: Launch, scenario: Scenario) -> bool:
    """Whether vLLM can spread the model over the launch's ranks. It needs no estimate."""
    if group_problem(launch, scenario):
        return False
    model = scenario.model
    return not model or not (
        head_problem(model, Layout.of(launch)) or shard_problem(model, launch, scenario.version)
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
    has_mlp = any("mlp" in layer.parameters for layer in model.layers)
    widths = {
        "MLP width": model.mlp_size if has_mlp else 0,
        "padded vocabulary": round_up(model.vocab_size, VOCAB_PADDING),
    }
    states = (cache.conv_channels for cache in model.caches if isinstance(cache, Recurrent))
    widths["state width"] = next(states, 0)
    for name, width in widths.items():
        if width % tp:
            return f"the {name} of {width:,} does not divide by TP={tp}"
    if layout.pp > len(model.layers):
        return f"{len(model.layers)} layers cannot fill PP={layout.pp} stages"
    return None


def shard_problem(model: ModelShape, launch: Launch, version: Version) -> str | None:
    """Whether experts and quantization blocks survive being cut into shards."""
    layout = Layout.of(launch)
    # Without expert parallelism, vLLM cuts each expert across the DP ranks too.
    expert_ranks = layout.tp * layout.dp
    shards = {"mlp": (model.mlp_size, layout.tp)}
    if not launch.switch("enable-expert-parallel"):
        shards["experts"] = (model.expert_size, expert_ranks)
    elif 0 < model.experts < expert_ranks:
        return f"{model.experts} experts cannot fill {expert_ranks} ranks"
    quantization = model.quantization
    for part, (width, ranks) in shards.items():
        index = next((i for i, layer in enumerate(model.layers) if part in layer.parameters), None)
        if index is None or ranks == 1:
            continue
        if width % ranks:
            return f"the {part} width of {width:,} does not divide by {ranks} ranks"
        if not quantization or not (stored := quantization.format_of(index, part)):
            continue
        shard = width // ranks
        is_strict = quantization.method in ("compressed-tensors", "quark") or (
            quantization.method == "fp8" and version < behaviour.FINER_EXPERT_BLOCKS
        )
        refines = math.gcd(stored.block, shard, model.hidden_size) >= FINEST_BLOCK
        if shard % stored.block and (part == "mlp" or is_strict or not refines):
            return (
                f"{ranks} ranks cut the {part} into shards of {shard:,}, "
                f"not a whole number of quantization blocks of {stored.block}"
            )
    return None
