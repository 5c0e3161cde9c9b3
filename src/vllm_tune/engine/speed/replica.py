"""One replica of a server: its steps, its scheduler's limits and its share of the API servers."""

import math
from typing import NamedTuple

from vllm_tune.engine.api_servers import RUST_FRONT_END
from vllm_tune.engine.defaults import Effective
from vllm_tune.engine.estimate import Estimate
from vllm_tune.engine.scenario import Scenario
from vllm_tune.engine.speed.constants import Factors
from vllm_tune.engine.speed.cpu_device import cpu_device
from vllm_tune.engine.speed.device import Device, gpu_device
from vllm_tune.engine.speed.scheduler import Limits
from vllm_tune.engine.speed.step import StepCost
from vllm_tune.errors import CannotEstimateError
from vllm_tune.models.shape import Recurrent
from vllm_tune.settings.launch import Launch
from vllm_tune.workload import TYPICAL_INPUT_TOKENS, TYPICAL_OUTPUT_TOKENS

TYPICAL_ACCEPTANCE_RATE = 0.5
CONNECTOR = "kv-transfer-config"
# `kv_both` tells no role.
KV_ROLES = {"kv_producer": "prefill", "kv_consumer": "decode"}


class FrontEnd(NamedTuple):
    """Seconds of the API servers' time, which they spend on one thing after another."""

    request_s: float
    # For each decoder in a step.
    output_s: float
    # What a request waits besides.
    transit_s: float
    # Steps to a streamed chunk.
    chunk_steps: int


class Replica(NamedTuple):
    device: Device
    cost: StepCost
    limits: Limits
    front_end: FrontEnd
    # How many such replicas have work.
    copies: int
    input_tokens: int
    output_tokens: int
    # Whether a step is planned while the one before it runs.
    plans_ahead: bool
    unvalidated: tuple[str, ...]

    @property
    def decode_steps(self) -> float:
        return (self.output_tokens - 1) / self.limits.stride

    @property
    def front_end_s(self) -> float:
        """All the time that one request takes of the API servers."""
        return self.front_end.request_s + self.front_end.output_s * (self.decode_steps + 1)

    @property
    def new_tokens(self) -> int:
        """The part of a prompt that is not already cached."""
        return 1 if self.limits.received_prompts else self.input_tokens - self.limits.shared_tokens

    @property
    def seats(self) -> float:
        """The requests that can run at once, each of them half way through its reply."""
        limits = self.limits
        tokens = self.input_tokens - limits.shared_tokens + self.output_tokens / 2
        each = limits.request_blocks + limits.token_blocks * tokens
        return max(min(limits.width, limits.blocks / each if each > 0 else math.inf), 1)


def replica_of(launch: Launch, scenario: Scenario, estimate: Estimate, fit: Factors) -> Replica:
    workload, effective = scenario.workload, estimate.effective
    count = min(effective.layout.dp, workload.concurrency or effective.layout.dp)
    if scenario.cpu_host:
        device = cpu_device(launch, scenario, effective, fit, count)
    else:
        device = gpu_device(launch, scenario, effective, fit)
    role = scenario.role or KV_ROLES.get(str(launch.mapping(CONNECTOR).get("kv_role")))
    ends_at_prompt = effective.is_pooling or role == "prefill"
    input_tokens, output_tokens = _lengths(scenario, estimate, ends_at_prompt)
    limits = _limits(launch, scenario, estimate, input_tokens, output_tokens)
    if role == "decode":  # its prompts arrive computed
        limits = limits._replace(received_prompts=True)
    return Replica(
        device=device,
        cost=StepCost(launch, scenario, effective, device),
        limits=limits,
        front_end=_front_end(launch, estimate, device, count, input_tokens, limits.stride),
        copies=count,
        input_tokens=input_tokens,
        output_tokens=output_tokens,
        plans_ahead=effective.async_scheduling,
        unvalidated=(*device.unvalidated, *_caveats(launch, scenario, effective, role)),
    )


def _caveats(
    launch: Launch, scenario: Scenario, effective: Effective, role: str | None
) -> list[str]:
    model, method = scenario.model, effective.speculation.method
    assert model
    is_plain = not (effective.quantization or model.experts or model.has_recurrent_state)
    is_mamba = any(isinstance(cache, Recurrent) and cache.groups for cache in model.caches)
    notes = {
        "Pipeline parallelism was not measured": effective.layout.pp > 1,
        f"It is predicted as a {role} server, a role that was not measured": role,
        "Moving the cache to or from other servers is not counted": launch.mapping(CONNECTOR),
        "Pooling models were not measured": effective.is_pooling,
        "Mamba-2 layers were not measured": is_mamba,
        "Encoding images or audio is not counted": model.encoder_parameters
        and model.is_encoder_decoder,
        "The Rust front end is taken to be as slow as Python's": launch.is_on(RUST_FRONT_END),
        "LoRA adapters are not counted": launch.switch("enable-lora"),
        "Offloaded weights are not counted": launch.flags.get("cpu-offload-gb"),
        "No quantized, expert or hybrid model was measured on a server CPU": scenario.cpu_host
        and not is_plain,
        f"Speculation by {method} was not measured": method and method != "draft_model",
        f"{TYPICAL_ACCEPTANCE_RATE:.0%} of drafted tokens are taken to be accepted": (
            effective.speculative_tokens and scenario.workload.acceptance_rate is None
        ),
    }
    return [note for note, applies in notes.items() if applies]


def _lengths(scenario: Scenario, estimate: Estimate, ends_at_prompt: bool) -> tuple[int, int]:
    """A length that was left out is a typical one, or what the context leaves room for."""
    workload, context = scenario.workload, estimate.effective.max_model_len
    prompt, reply = workload.input_tokens, 1 if ends_at_prompt else workload.output_tokens
    reply = reply or max(min(TYPICAL_OUTPUT_TOKENS, context - (prompt or context * 4 // 5)), 1)
    typical = TYPICAL_INPUT_TOKENS + (workload.shared_prefix_tokens or 0)
    prompt = prompt or max(min(typical, context - reply), 1)
    held = estimate.requests_held(prompt + reply)
    if estimate.budget.kv_cache_bytes <= 0 or held == 0:
        raise CannotEstimateError(f"the cache cannot hold a request of {prompt + reply:,} tokens")
    return prompt, reply


def _limits(
    launch: Launch, scenario: Scenario, estimate: Estimate, prompt: int, reply: int
) -> Limits:
    effective, workload = estimate.effective, scenario.workload
    drafted, acceptance = effective.speculative_tokens, workload.acceptance_rate
    budget = effective.max_num_batched_tokens * effective.layout.pp
    block = max((group.block_size for group in estimate.cache.groups), default=0) or 1
    shared = min(workload.shared_prefix_tokens or 0, prompt - 1) // block * block
    # Blocks as a line through the lengths that occur, averaged over a block's rounding.
    first, last = (
        sum(estimate.cache.request_blocks(length + block * n // 4, 1) for n in range(4)) / 4
        for length in (prompt, prompt + max(reply, block))
    )
    token_blocks = (last - first) / max(reply, block)
    return Limits(
        token_budget=budget,
        width=max(min(effective.max_num_seqs, budget // (1 + drafted)), 1),
        long_prefill_threshold=launch.number("long-prefill-token-threshold"),
        chunked_prefill=effective.chunked_prefill,
        blocks=estimate.blocks - 1 if estimate.cache.groups else math.inf,
        request_blocks=first - token_blocks * (prompt + block * 3 / 8),
        token_blocks=token_blocks,
        prefix_caching=effective.prefix_caching,
        shared_tokens=shared if effective.prefix_caching else 0,
        decode_tokens=1 + drafted,
        stride=1 + drafted * (TYPICAL_ACCEPTANCE_RATE if acceptance is None else acceptance),
    )


def _front_end(
    launch: Launch, estimate: Estimate, device: Device, replicas: int, prompt: int, stride: float
) -> FrontEnd:
    constants = device.constants
    servers = max(estimate.effective.api_servers, 1)
    if launch.switch("headless") or launch.number("nnodes", 1) > 1:
        servers = max(servers, replicas)
    share = min(servers, device.spare_cores or servers) / replicas
    chunk_steps = math.ceil(launch.number("stream-interval", 1) / stride)
    request_s = 1e-3 * constants.request_ms + 1e-6 * constants.prompt_token_us * prompt
    output_s = 1e-6 * (constants.chunk_us / chunk_steps + constants.token_us * stride)
    return FrontEnd(
        request_s=request_s / share,
        output_s=output_s / share,
        # More servers take more requests, and none of them sooner.
        transit_s=1e-3 * constants.transit_ms
        + 1e-6 * constants.older_tokenizing_us * prompt
        + max(request_s - request_s / share, 0),
        chunk_steps=chunk_steps,
    )
