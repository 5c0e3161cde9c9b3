"""The time of one engine step."""

import bisect
import math
from typing import NamedTuple

from vllm_tune.engine.defaults import Effective
from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.speed.device import Device
from vllm_tune.engine.speed.kernels import Kernels, Product, product
from vllm_tune.engine.speed.work import Work, work_of
from vllm_tune.models.shape import ModelShape
from vllm_tune.settings.launch import Launch

# Whole graphs for decoding, and the CPU back end's leaner layers, date from these releases.
LEAN_LAYERS = {"gpu": (0, 11, 0), "cpu": (0, 24, 0)}
# Assumed: the share of its time that a full pipeline's stage waits, and each hand-over.
PIPELINE_BUBBLE = 0.15
STAGE_HOP_S = 300e-6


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


class StepCost:
    def __init__(
        self, launch: Launch, scenario: Scenario, effective: Effective, device: Device
    ) -> None:
        model, layout, constants = scenario.model, effective.layout, device.constants
        assert model
        work = work_of(model, effective.quantization, layout.tp, range(len(model.layers)))
        spread = launch.switch("enable-expert-parallel")
        self.effective, self.constants, self.work = effective, constants, work
        self.kernels = Kernels(model, work, device, effective, spread)
        self.known_sizes: dict[int, tuple[float, float, float]] = {}
        self.width = 1 + effective.speculative_tokens
        self.stall = layout.dp**constants.lockstep if work.expert_layers else 1
        self.draft = _draft(launch, scenario, model, effective, device)
        self._price_attention(launch, device)
        self._price_layers(launch, scenario, device)

    def _price_attention(self, launch: Launch, device: Device) -> None:
        constants, is_narrow = self.constants, "fp8" in self.effective.cache_dtype
        bytes_per_s = device.bytes_per_s * constants.cache_read_speed
        element_s = self.effective.dtype_bytes / bytes_per_s
        if is_narrow:
            element_s = 1 / bytes_per_s / constants.byte_cache_read_speed
        element_s /= launch.number("decode-context-parallel-size", 1)
        flops = device.flops * constants.attention_speed
        self.reaches = [
            (
                reach.window,
                max(reach.elements * element_s, reach.decode_flops * self.width / flops),
                reach.prompt_flops / flops,
            )
            for reach in self.work.reaches
        ]
        # A state is read and written back.
        self.state_s = 2 * self.work.state_bytes * self.width / bytes_per_s
        self.scan_s = self.work.scan_flops / (device.flops * constants.scan_speed)

    def _price_layers(self, launch: Launch, scenario: Scenario, device: Device) -> None:
        work, constants = self.work, self.constants
        is_older = scenario.version < LEAN_LAYERS[device.groups[0]]
        layer_us = constants.layer_us + (constants.older_layer_us if is_older else 0)
        layer_us *= 1 if self.effective.optimization_level else constants.eager_slowdown
        self.layers_s = 1e-6 * (
            layer_us * work.blocks / 2
            + constants.expert_layer_us * work.expert_layers
            + constants.recurrent_layer_us * work.recurrent_layers
            + constants.quantized_layer_us * work.quantized_layers
        )
        self.batched_s = 1e-6 * constants.batched_layer_us * work.blocks / 2
        launches = 1e-6 * (
            work.blocks / 2
            + (constants.expert_launch_slowdown - 1) * work.expert_layers
            + (constants.recurrent_launch_slowdown - 1) * work.recurrent_layers
        )
        self.unrecorded_s = launches * constants.launch_us
        piecewise_s = launches * constants.piecewise_launch_us
        mode = str(launch.mapping("compilation-config").get("cudagraph_mode")).upper()
        is_piecewise = mode == "PIECEWISE" or self.effective.optimization_level == 1
        self.decode_launch_s = piecewise_s if is_piecewise else 0
        self.mixed_launch_s = self.unrecorded_s if mode == "FULL_DECODE_ONLY" else piecewise_s

    def seconds(self, batch: Batch) -> tuple[float, float]:
        """The step's time, and how much of it passes before the engine can plan the next."""
        parts, host_s = self._step(batch)
        return sum(parts), host_s

    def parts(self, batch: Batch) -> Parts:
        return Parts(*self._step(batch)[0])

    def _step(self, batch: Batch) -> tuple[tuple[float, ...], float]:
        stages = self.effective.layout.pp
        if stages == 1:
            return self._pass(batch)
        # Up to one batch a stage is in flight. Each request takes a pass through all the stages.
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
        fullness = (max(decode_parts, prompt_parts) - 1) / (stages - 1)
        bubble = (sum(busy) + overhead) * fullness * (longest / (1 - PIPELINE_BUBBLE) - 1)
        return (*busy, overhead + bubble + STAGE_HOP_S * (stages - 1)), host_s

    def _pass(self, batch: Batch) -> tuple[tuple[float, ...], float]:
        decoders, context, prompts, prompt_tokens, prompt_context = batch
        constants, sizes = self.constants, self.effective.capture_sizes
        tokens = round(decoders * self.width + prompt_tokens * self.stall) or 1
        is_recorded = bool(sizes) and tokens <= sizes[-1]
        if not (known := self.known_sizes.get(tokens)):
            padded = sizes[bisect.bisect_left(sizes, tokens)] if is_recorded else tokens
            known = self.known_sizes[tokens] = self.kernels.times(tokens, padded)
        weights, matrices, links = known
        sampled = decoders * self.width + prompts
        head_read, head_token = self.kernels.head
        weights += head_read + self.draft.read_s
        matrices += max(head_token * sampled - head_read, 0) + self.kernels.logits_s * sampled
        matrices += self.draft.token_s * tokens
        cache, attention = self.state_s * decoders, self.scan_s * prompt_tokens
        for window, decode_s, prompt_s in self.reaches:
            cache += decode_s * decoders * (context if context < window else window)
            attention += prompt_s * prompt_tokens * min(prompt_context, window)
        # Kernels for one row are leaner than those for a few.
        overhead = self.layers_s + self.batched_s * tokens / (tokens + 8)
        device_s = weights + cache + matrices + attention + links + overhead

        launch_s = self.unrecorded_s
        if is_recorded:
            launch_s = self.mixed_launch_s if prompts else self.decode_launch_s
        engine_s = 1e-6 * (constants.step_us + constants.sequence_us * (decoders + prompts))
        if self.effective.async_scheduling:
            overhead += max(engine_s + launch_s - device_s, 0)
        else:
            overhead += engine_s + max(launch_s - device_s, 0)
        return (weights, cache, matrices, attention, links, overhead), engine_s + launch_s


def _draft(
    launch: Launch, scenario: Scenario, model: ModelShape, effective: Effective, device: Device
) -> Product:
    """What drafting adds to a step: a pass for each drafted token, and one over the batch."""
    if not (passes := effective.speculative_tokens):
        return Product(0, 0)
    fixed_s = 1e-6 * device.constants.draft_step_us
    if not effective.speculation.has_weights:
        return Product(fixed_s, 0)
    # Without a model of its own, a draft is one more layer like the target's last.
    draft, count = scenario.draft or model, len((scenario.draft or model).layers)
    layers = range(count) if scenario.draft else range(count - 1, count)
    work: Work = work_of(draft, draft.quantization, effective.layout.tp, layers)
    matrices = {**work.dense, None: work.dense.get(None, 0) + work.head}
    once = product(matrices, device, effective.dtype_bytes, 1)
    layers_s = 1e-6 * device.constants.layer_us * work.layers
    body = product(work.dense, device, effective.dtype_bytes, 1)
    return Product(passes * (once.read_s + layers_s + fixed_s), body.token_s)
