"""The fitted constants of the speed model. benchmarks/fit_speed.py writes constants.json."""

import functools
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from vllm_tune.settings.release import Version

# Measurements of earlier releases differ enough to need the `older_` constants.
LEANER_FROM = {"gpu": (0, 11, 0), "cpu": (0, 25, 0)}
# By group of hardware. A device multiplies those of its groups: gpu, cuda, hopper.
Factors = Mapping[str, Mapping[str, float]]


class Constants(NamedTuple):
    """A share is of the figure in hardware/; a speed or a slowdown is relative to dense 16-bit."""

    # Matrix products.
    bandwidth_share: float = 1
    matmul_share: float = 1
    # The exponent of the norm that joins reading to computing: 1 adds them, more overlaps them.
    overlap: float = 1
    byte_matmul_speed: float = 1
    nibble_matmul_speed: float = 1
    unpacking_read_speed: float = 1
    unpacking_matmul_speed: float = 1
    # Experts. n tokens touch as many as n ** routing_evenness would by chance.
    expert_read_speed: float = 1
    expert_matmul_speed: float = 1
    expert_unpacking_speed: float = 1
    routing_evenness: float = 1
    expert_parallel_slowdown: float = 1
    # Data-parallel experts step together, so a prompt stalls dp ** lockstep replicas' worth.
    lockstep: float = 1
    # Attention and recurrence.
    cache_read_speed: float = 1
    byte_cache_read_speed: float = 1
    attention_speed: float = 1
    scan_speed: float = 1
    # How often norms, activations and routing pass over a token's state, and sampling over logits.
    state_passes: float = 1
    expert_state_passes: float = 1
    logit_passes: float = 1
    # The part of sampling that more cores do not shorten.
    logit_ns: float = 0
    # For top-p, older releases on a CPU sort the logits, each row on one thread.
    older_sort_ns: float = 0
    # The device's fixed time for each layer, and what some kinds of layer add.
    layer_us: float = 1
    expert_layer_us: float = 1
    recurrent_layer_us: float = 1
    latent_layer_us: float = 0
    quantized_layer_us: float = 1
    block_scaled_layer_us: float = 0
    quantized_expert_layer_us: float = 0
    batched_layer_us: float = 1
    older_layer_us: float = 1
    eager_slowdown: float = 1
    # Collectives, against a benchmark of the link alone.
    link_latency_slowdown: float = 1
    link_transfer_slowdown: float = 1
    # The engine's own time on the host, and that of launching a layer outside a whole graph.
    step_us: float = 1
    sequence_us: float = 1
    prompt_us: float = 0
    launch_us: float = 1
    piecewise_launch_us: float = 1
    older_launch_slowdown: float = 1
    expert_launch_slowdown: float = 1
    recurrent_launch_slowdown: float = 1
    draft_step_us: float = 1
    # The API server.
    transit_ms: float = 1
    # What the host's unevenness adds to the p99 gap.
    jitter_ms: float = 0
    older_jitter_share: float = 1
    request_ms: float = 1
    prompt_token_us: float = 1
    # The runs of older releases sent text, which is tokenized beside the server's other work.
    older_tokenizing_us: float = 0
    chunk_us: float = 1
    token_us: float = 1
    # A CPU's bandwidth: what one core reads, what a chiplet's cores can, and what a node's can.
    core_gb_s: float = 1
    chiplet_gb_s: float = 1
    node_gb_s: float = 1
    # Arithmetic grows as cores ** core_scaling.
    core_scaling: float = 1
    float32_share: float = 1
    # 16-bit arithmetic without instructions for it, against float32's peak.
    emulated_share: float = 1
    older_emulated_speed: float = 1
    emulated_read_speed: float = 1
    shared_core_speed: float = 1
    # What the API server and the engine take from workers that leave them no core.
    front_end_cores: float = 0


@functools.cache
def _file() -> dict[str, Any]:
    return dict(json.loads(Path(__file__).with_name("constants.json").read_bytes()))


def fitted() -> Factors:
    return dict(_file()["factors"])


def held_out_errors(basis: str) -> Mapping[str, list[float]]:
    """The median and the 90th percentile of each figure's error, on points left out of the fit."""
    return dict(_file()["errors"][basis])


def constants_of(groups: Sequence[str], version: Version, factors: Factors) -> Constants:
    values: dict[str, float] = {}
    for group in groups:
        for name, factor in factors.get(group, {}).items():
            values[name] = values.get(name, 1) * factor
    found = Constants(**values)
    if version >= LEANER_FROM[groups[0]]:
        return found._replace(older_sort_ns=0, older_tokenizing_us=0)
    return found._replace(
        layer_us=found.layer_us + found.older_layer_us,
        launch_us=found.launch_us * found.older_launch_slowdown,
        piecewise_launch_us=found.piecewise_launch_us * found.older_launch_slowdown,
        jitter_ms=found.jitter_ms * found.older_jitter_share,
        emulated_share=found.emulated_share * found.older_emulated_speed,
    )
