"""The terms of a GPU's memory that are fitted to real starts, and how far they can be trusted."""

from typing import NamedTuple

from vllm_tune.engine.defaults import Effective
from vllm_tune.engine.scenario import Scenario
from vllm_tune.hardware.host import Accelerator
from vllm_tune.units import GIB, MIB


class Overheads(NamedTuple):
    """benchmarks/gpu_accuracy.py refits these with each model left out."""

    non_torch_bytes: float = 232 * MIB
    rocm_non_torch_bytes: float = 512 * MIB
    # What TP adds outside torch where all-reduces run on vLLM's and FlashInfer's own kernels.
    all_reduce_bytes: float = 1900 * MIB
    # And where they run on NCCL alone.
    nccl_bytes: float = 900 * MIB
    # Hidden-state tensors alive beside the MLP's: its input, its output and the residual.
    hidden_tensors: float = 3
    # Bytes for each logit in a full sampling pass: float32 copies, a sort and its indices.
    sampler_logit_bytes: float = 14.5
    # For each layer of each captured graph.
    graph_bytes: float = 0.28 * MIB


FITTED = Overheads()
MEASURED_GPUS, MEASURED_RELEASE = ("h100", "h200"), (0, 26, 0)
# Taken before vLLM looks at what is free: CUDA's context, and each kind of NCCL group.
CONTEXT_BYTES, PEER_CONTEXT_BYTES, EXPERT_CONTEXT_BYTES = 527 * MIB, 1040 * MIB, 490 * MIB
# Generations of CUDA devices whose servers link them with NVLink.
NVLINK_CAPABILITIES = (8.0, 9.0, 10.0, 10.3)
# Without it, NCCL keeps a few channels, not dozens.
PCIE_SHARE = 0.25
# The margin that the cache size is given: a share of the GPU, and more for each unmeasured part.
MEASURED_MARGIN, OTHER_MARGIN = 0.011, 0.03
# Where the CPU shares the memory, whatever the host allocates meanwhile counts too.
UNIFIED_MARGIN = 0.045
PEERS_MARGIN_BYTES, EXPERT_PEERS_MARGIN = GIB // 2, 0.01


def link_share(gpu: Accelerator) -> float:
    """How much of the H100's communication buffers a GPU of this kind holds."""
    is_linked = gpu.capability in NVLINK_CAPABILITIES or gpu.platform == "rocm"
    return 1 if is_linked else PCIE_SHARE


def is_measured(scenario: Scenario, effective: Effective) -> bool:
    is_known = scenario.gpus[0].id in MEASURED_GPUS and scenario.version == MEASURED_RELEASE
    return is_known and effective.layout.ranks == 1


def margin_bytes(gpu: Accelerator, scenario: Scenario, effective: Effective) -> int:
    if is_measured(scenario, effective):
        return round(MEASURED_MARGIN * gpu.memory_bytes)
    share = UNIFIED_MARGIN if gpu.unified_memory else OTHER_MARGIN
    has_peers = effective.layout.replica_ranks > 1
    if effective.layout.ranks > 1 and scenario.model and scenario.model.experts:
        share += EXPERT_PEERS_MARGIN
    return round(share * gpu.memory_bytes) + (PEERS_MARGIN_BYTES if has_peers else 0)
