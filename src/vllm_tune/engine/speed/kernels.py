"""The time of the kernels that depend only on how many tokens a step holds."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_tune.engine.speed.device import Device
from vllm_tune.engine.speed.work import Work
from vllm_tune.engine.weights import Loading
from vllm_tune.hardware.gpu_speeds import Link
from vllm_tune.models.shape import Format, ModelShape

INSTRUCTIONS = {"fp8": "fp8", "mxfp8": "fp8", "int8": "int8", "nvfp4": "fp4", "mxfp4": "fp4"}
# Assumed of a model whose generation_config.json is not at hand: about half of them set top-p.
TOP_P_SHARE = 0.5


class Product(NamedTuple):
    """Some matrices: the time to read them once, and to multiply one token by them."""

    read_s: float
    token_s: float

    def split(self, read_share: float, tokens: float, overlap: float) -> tuple[float, float]:
        """Their time, divided between reading and arithmetic by which of the two dominates."""
        read = (self.read_s * read_share) ** overlap
        # The first token is multiplied as the weights stream past.
        compute = (self.token_s * (tokens - 1)) ** overlap
        each = (read + compute) ** (1 / overlap - 1) if read else 0
        return read * each, compute * each


def _instructions(stored: Format, device: Device, is_expert: bool) -> str | None:
    """The narrow instructions that multiply by these weights; None if they are unpacked first."""
    # Integers with a scale for each group, and MXFP4 experts, come with 16-bit activations.
    if (stored.kind == "int8" and stored.bits > 8) or (stored.kind == "mxfp4" and is_expert):
        return None
    return name if (name := INSTRUCTIONS.get(stored.kind)) in device.narrow_flops else None


def product(
    parameters: Mapping[Format | None, float], device: Device, element: int, is_expert: bool = False
) -> Product:
    constants = device.constants
    plain, unpacked = device.flops, device.half_flops * constants.unpacking_matmul_speed
    if is_expert:
        plain = device.own_kernel_flops
        unpacked = device.half_flops * constants.expert_unpacking_speed
    read_s = token_s = 0.0
    for stored, count in parameters.items():
        bytes_per_s, flops = device.bytes_per_s, plain
        if stored and (narrow := _instructions(stored, device, is_expert)):
            flops = device.narrow_flops[narrow]
        elif stored:
            bytes_per_s, flops = bytes_per_s * constants.unpacking_read_speed, unpacked
        read_s += count * (stored.bits / 8 if stored else element) / bytes_per_s
        token_s += 2 * count / flops
    return Product(read_s, token_s)


class Kernels:
    def __init__(
        self, model: ModelShape, work: Work, device: Device, loading: Loading, is_compiled: bool
    ) -> None:
        self.work, self.device, self.layout = work, device, loading.layout
        constants, element, (tp, _, dp) = device.constants, loading.dtype_bytes, loading.layout
        self.dense = product(work.dense, device, element)
        self.head = product({None: work.head}, device, element)
        self.chosen_share = model.experts_per_token / model.experts if model.experts else 0
        experts = product(work.experts, device, element, is_expert=True)
        # Cut experts see every routed token on every rank. Whole ones see their own, unevenly.
        routed, uneven = float(model.experts_per_token * dp), 1.0
        if loading.expert_parallel:
            routed /= tp * dp
            uneven = constants.expert_parallel_slowdown ** (1 - 1 / (tp * dp))
        self.experts = Product(
            read_s=experts.read_s * uneven / constants.expert_read_speed,
            token_s=experts.token_s
            * uneven
            * self.chosen_share
            * dp
            / constants.expert_matmul_speed,
        )
        self.state_bytes = model.hidden_size * element
        passes = constants.state_passes * work.blocks / 2
        passes *= 1 if is_compiled else constants.eager_slowdown
        passes += constants.expert_state_passes * routed * work.expert_layers
        self.token_s = passes * self.state_bytes / device.bytes_per_s
        logit_s = constants.logit_passes * 4 / device.bytes_per_s + 1e-9 * constants.logit_ns
        self.logits_s = logit_s * model.vocab_size if work.head else 0
        sorts = TOP_P_SHARE if model.uses_top_p is None else model.uses_top_p
        self.sort_s = 1e-9 * constants.older_sort_ns * model.vocab_size * sorts if work.head else 0

    def sampling_s(self, rows: float) -> float:
        return self.logits_s * rows + self.sort_s * max(rows / self.device.cores, 1)

    def times(self, tokens: float, padded: float) -> tuple[float, float, float]:
        """Seconds of reading weights, of arithmetic, and of collectives."""
        constants, layout = self.device.constants, self.layout
        read, compute = self.dense.split(1, padded, constants.overlap)
        compute += self.token_s * padded
        links = 0.0
        if layout.tp > 1:
            links = self.work.blocks * self._all_reduce_s(self.device.link, padded)
        if self.work.expert_layers:
            routed = (tokens * layout.dp) ** constants.routing_evenness
            touched = 1 - (1 - self.chosen_share) ** routed
            expert_read, expert_compute = self.experts.split(touched, padded, constants.overlap)
            read, compute = read + expert_read, compute + expert_compute
            if layout.dp > 1:  # a gather and a scatter, which move what one all-reduce would
                exchange = self._all_reduce_s(self.device.expert_link, padded * layout.dp / 2)
                links += 2 * self.work.expert_layers * exchange
        return read, compute, links

    def _all_reduce_s(self, link: Link, tokens: float) -> float:
        constants = self.device.constants
        latency = link.latency_s * constants.link_latency_slowdown
        transfer = tokens * self.state_bytes / link.bytes_per_s * constants.link_transfer_slowdown
        # Middling sizes reach neither the best latency nor the best rate.
        return float(latency + transfer + (latency * transfer) ** 0.5)
