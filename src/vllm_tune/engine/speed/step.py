"""The time of one engine step."""

import bisect
import math
from typing import NamedTuple

from vllm_tune.engine.defaults import Effective
from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.speed.device import Device
from vllm_tune.engine.speed.kernels import Kernels, Product, product
from vllm_tune.engine.speed.work import Reach, work_of
from vllm_tune.engine.weights import Loading, loading_of
from vllm_tune.settings.launch import Launch

# Assumed: the share of its time that a full pipeline's stage waits, and each hand-over.
PIPELINE_BUBBLE = 0.15
STAGE_HOP_S = 300e-6
# Kernels for one row are leaner than those for a batch. At this many, half the difference is paid.
FEW_ROWS = 8


class Batch(NamedTuple):
    decoders: float = 0
    # The mean tokens behind a decoder, and behind a prompt's token.
    context: float = 0
    prompts: float = 0
    prompt_tokens: float = 0
    prompt_context: float = 0


class Parts(NamedTuple):
    """A step's seconds."""

    weight_reads: float
    cache_reads: float
    matrix_arithmetic: float
    attention_arithmetic: float
    collectives: float
    # Fixed time in each layer, and whatever the device waits for the host.
    overhead: float


class Fixed(NamedTuple):
    """The seconds of a step that depend on its tokens alone, and not on their contexts."""

    weight_reads: float
    matrix_arithmetic: float
    collectives: float
    layers: float
    # The host's: scheduling and bookkeeping, and launching what no graph has recorded.
    engine: float
    launch: float


class StepCost:
    def __init__(
        self, launch: Launch, scenario: Scenario, effective: Effective, device: Device
    ) -> None:
        model, constants = scenario.model, device.constants
        assert model
        loading = loading_of(launch, scenario, effective)
        self.work = work = work_of(model, loading, range(len(model.layers)))
        self.effective, self.constants = effective, constants
        self.kernels = Kernels(model, work, device, loading, effective.optimization_level > 0)
        self.known: dict[tuple[int, int, int], Fixed] = {}
        self.query_tokens = 1 + effective.speculative_tokens
        self.stall = effective.layout.dp**constants.lockstep if work.expert_layers else 1
        self.draft, draft_reaches = _draft(scenario, effective, device, loading)
        self._price_attention(launch, device, draft_reaches)
        self._price_layers()

    def _price_attention(self, launch: Launch, device: Device, draft: list[Reach]) -> None:
        constants = self.constants
        bytes_per_s = device.bytes_per_s * constants.cache_read_speed
        element_s = self.effective.dtype_bytes / bytes_per_s
        if "fp8" in self.effective.cache_dtype:
            element_s = 1 / bytes_per_s / constants.byte_cache_read_speed
        element_s /= launch.number("decode-context-parallel-size", 1)
        flops = device.own_kernel_flops * constants.attention_speed
        self.reaches = [
            (
                reach.window,
                max(reach.elements * element_s, reach.decode_flops * self.query_tokens / flops),
                reach.prompt_flops / flops,
            )
            for reach in (*self.work.reaches, *draft)
        ]
        # A state is read, and written back for each token that may be kept.
        self.state_s = (1 + self.query_tokens) * self.work.state_bytes / bytes_per_s
        self.scan_s = self.work.scan_flops / (device.own_kernel_flops * constants.scan_speed)

    def _price_layers(self) -> None:
        work, constants, layers = self.work, self.constants, self.work.blocks / 2
        layer_us = constants.layer_us
        layer_us *= 1 if self.effective.optimization_level else constants.eager_slowdown
        self.layers_s = 1e-6 * (
            layer_us * layers
            + constants.expert_layer_us * work.expert_layers
            + constants.recurrent_layer_us * work.recurrent_layers
            + constants.latent_layer_us * work.latent_layers
            + constants.quantized_layer_us * work.quantized_layers
            + constants.quantized_expert_layer_us * work.quantized_expert_layers
            + constants.block_scaled_layer_us * work.block_scaled_layers
        )
        self.batched_s = 1e-6 * constants.batched_layer_us * layers
        self.launches = (
            layers
            + (constants.expert_launch_slowdown - 1) * work.expert_layers
            + (constants.recurrent_launch_slowdown - 1) * work.recurrent_layers
        )

    def seconds(self, batch: Batch) -> tuple[float, float]:
        """The step's time, and how much of it passes before the engine can plan the next."""
        parts, host_s = self._pass(batch) if self.effective.layout.pp == 1 else self._piped(batch)
        return sum(parts), host_s

    def parts(self, batch: Batch) -> Parts:
        return Parts(*self._piped(batch)[0])

    def _piped(self, batch: Batch) -> tuple[tuple[float, ...], float]:
        """Each stage holds a batch of its own, and each request passes through all the stages."""
        stages = self.effective.layout.pp
        chunks = math.ceil(batch.prompt_tokens / self.effective.max_num_batched_tokens)
        decode_parts = max(min(stages, batch.decoders), 1)
        prompt_parts = max(min(stages, max(chunks, batch.prompts)), 1)
        (*busy, overhead), host_s = self._pass(
            batch._replace(
                decoders=batch.decoders / decode_parts,
                prompts=batch.prompts / prompt_parts,
                prompt_tokens=batch.prompt_tokens / prompt_parts,
            )
        )
        longest = math.ceil(self.work.layers / stages) * stages / self.work.layers
        fullness = (max(decode_parts, prompt_parts) - 1) / max(stages - 1, 1)
        bubble = (sum(busy) + overhead) * fullness * (longest / (1 - PIPELINE_BUBBLE) - 1)
        return (*busy, overhead + bubble + STAGE_HOP_S * (stages - 1)), host_s

    def _pass(self, batch: Batch) -> tuple[tuple[float, ...], float]:
        decoders, context, prompts, prompt_tokens, prompt_context = batch
        key = (round(decoders), math.ceil(prompts), round(prompt_tokens))
        if not (fixed := self.known.get(key)):
            fixed = self.known[key] = self._fixed(*key)
        weights, matrices, links, overhead, engine_s, launch_s = fixed
        cache, attention = self.state_s * decoders, self.scan_s * prompt_tokens
        for window, decode_s, prompt_s in self.reaches:
            cache += decode_s * decoders * (context if context < window else window)
            if prompt_tokens:
                attention += prompt_s * prompt_tokens * min(prompt_context, window)
        device_s = weights + cache + matrices + attention + links + overhead
        if not self.effective.async_scheduling:
            overhead += engine_s + max(launch_s - device_s, 0)
        elif engine_s + launch_s > device_s:
            overhead += engine_s + launch_s - device_s
        return (weights, cache, matrices, attention, links, overhead), engine_s + launch_s

    def _fixed(self, decoders: int, prompts: int, prompt_tokens: int) -> Fixed:
        constants, kernels = self.constants, self.kernels
        tokens = round(decoders * self.query_tokens + prompt_tokens * self.stall) or 1
        padded, launch_us = self._graph(tokens, is_mixed=prompts > 0)
        weights, matrices, links = kernels.times(tokens, padded)
        sampled = decoders * self.query_tokens + prompts
        head_read, head_compute = kernels.head.split(1, max(sampled, 1), constants.overlap)
        matrices += head_compute + kernels.sampling_s(sampled) + self.draft.token_s * tokens
        engine_us = constants.sequence_us * (decoders + prompts) + constants.prompt_us * prompts
        return Fixed(
            weight_reads=weights + head_read + self.draft.read_s,
            matrix_arithmetic=matrices,
            collectives=links,
            layers=self.layers_s + self.batched_s * tokens / (tokens + FEW_ROWS),
            engine=1e-6 * (constants.step_us + engine_us),
            launch=1e-6 * launch_us * self.launches,
        )

    def _graph(self, tokens: int, is_mixed: bool) -> tuple[int, float]:
        """The size that the step is padded to, and what launching each layer then takes."""
        mixed, decode = self.effective.graphs
        if not is_mixed and decode and tokens <= decode[-1]:
            return decode[bisect.bisect_left(decode, tokens)], 0
        if mixed and tokens <= mixed[-1]:
            return mixed[bisect.bisect_left(mixed, tokens)], self.constants.piecewise_launch_us
        return tokens, self.constants.launch_us


def _draft(
    scenario: Scenario, effective: Effective, device: Device, loading: Loading
) -> tuple[Product, list[Reach]]:
    """What drafting adds to a step: a pass for each drafted token, and one over the batch."""
    passes, pass_s = effective.speculative_tokens, 1e-6 * device.constants.draft_step_us
    draft = scenario.draft or scenario.model
    if not (draft and passes and effective.speculation.has_weights):
        return Product(pass_s if passes else 0, 0), []
    # Without a model of its own, a draft is one more layer like the target's last.
    layers = range(0 if scenario.draft else len(draft.layers) - 1, len(draft.layers))
    work = work_of(draft, loading._replace(quantization=draft.quantization), layers)
    body = product(work.dense, device, effective.dtype_bytes)
    pass_s += body.read_s + product({None: work.head}, device, effective.dtype_bytes).read_s
    pass_s += 1e-6 * device.constants.layer_us * work.layers
    reaches = [reach._replace(elements=passes * reach.elements) for reach in work.reaches]
    return Product(passes * pass_s, body.token_s), reaches
