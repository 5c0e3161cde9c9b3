"""The time of the kernels that depend only on how many tokens a step holds."""

from collections.abc import Mapping
from typing import NamedTuple

from vllm_tune.engine.defaults import Effective
from vllm_tune.engine.speed.device import Device
from vllm_tune.engine.speed.work import Work
from vllm_tune.hardware.gpu_speeds import Link
from vllm_tune.models.shape import Format, ModelShape


class Product(NamedTuple):
    """Some matrices: the time to read them once, and to multiply one token by them."""

    read_s: float
    token_s: float

    def split(self, read_share: float, tokens: float, overlap: float) -> tuple[float, float]:
        """Their time, divided between reading and arithmetic by which of the two dominates."""
        read, compute = (self.read_s * read_share) ** overlap, (self.token_s * tokens) ** overlap
        each = (read + compute) ** (1 / overlap - 1) if read else 0
        return read * each, compute * each


def _arithmetic(stored: Format, device: Device) -> str | None:
    """The narrow instructions that multiply by these weights; None if they are unpacked first."""
    if stored.bits == 8:
        return next((name for name in ("fp8", "int8") if name in device.narrow_flops), None)
    is_float4 = stored.bits in (4.25, 4.5) and stored.block in (1, 16)
    return "fp4" if is_float4 and "fp4" in device.narrow_flops else None


def product(
    parameters: Mapping[Format | None, float], device: Device, dtype_bytes: int, unpacking: float
) -> Product:
    read_s = token_s = 0.0
    for stored, count in parameters.items():
        bytes_per_s, flops = device.bytes_per_s, device.flops
        if stored and (narrow := _arithmetic(stored, device)):
            flops = device.narrow_flops[narrow]
        elif stored:
            bytes_per_s *= device.constants.unpacking_read_speed
            flops *= unpacking
        read_s += count * (stored.bits / 8 if stored else dtype_bytes) / bytes_per_s
        token_s += 2 * count / flops
    return Product(read_s, token_s)


class Kernels:
    def __init__(
        self, model: ModelShape, work: Work, device: Device, effective: Effective, spread: bool
    ) -> None:
        """With `spread`, each rank holds whole experts, as under expert parallelism."""
        self.work, self.device, self.layout = work, device, effective.layout
        constants, element = device.constants, effective.dtype_bytes
        self.dense = product(work.dense, device, element, constants.unpacking_matmul_speed)
        self.head = product({None: work.head}, device, element, 1)
        self.chosen_share = model.experts_per_token / model.experts if model.experts else 0
        experts = product(work.experts, device, element, constants.expert_unpacking_speed)
        ranks = self.layout.tp * self.layout.dp
        uneven = constants.expert_parallel_slowdown ** (1 - 1 / ranks) if spread else 1
        self.experts = Product(
            read_s=experts.read_s * uneven / constants.expert_read_speed / self.layout.dp,
            token_s=experts.token_s * uneven * self.chosen_share / constants.expert_matmul_speed,
        )
        self.state_bytes = model.hidden_size * element
        # Cut experts see every routed token on every rank; whole ones see only their own.
        routed = model.experts_per_token * (1 / self.layout.tp if spread else self.layout.dp)
        passes = constants.state_passes * work.blocks / 2
        passes *= 1 if effective.optimization_level else constants.eager_slowdown
        passes += constants.expert_state_passes * routed * work.expert_layers
        self.token_s = passes * self.state_bytes / device.bytes_per_s
        self.logits_s = constants.logit_passes * 4 * work.head / model.hidden_size
        self.logits_s *= self.layout.tp / device.bytes_per_s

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
