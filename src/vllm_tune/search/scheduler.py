"""The batch width and the token budget."""

from collections.abc import Iterator

from vllm_tune.engine.defaults import LARGEST_BUDGET, SEQS, TOKENS, resolve
from vllm_tune.engine.estimate import try_estimate
from vllm_tune.engine.scenario import Scenario
from vllm_tune.settings.launch import Launch, Setting
from vllm_tune.units import ceil_div, power_of_two_above, round_up
from vllm_tune.workload import TYPICAL_OUTPUT_TOKENS

BUDGET_STEP = 1024
# Arrivals at a stated rate come in bursts.
BURST_FACTOR = 2


def batch_width(launch: Launch, scenario: Scenario) -> Iterator[Setting]:
    workload, effective = scenario.workload, resolve(launch, scenario)
    seqs, reason = effective.max_num_seqs, ""
    if requests := workload.in_flight:
        requests *= 1 if workload.concurrency else BURST_FACTOR
        seqs = ceil_div(requests, effective.layout.dp)
        shared = f", over {effective.layout.dp} replicas" if effective.layout.dp > 1 else ""
        reason = f"{requests} requests at once{shared}"
    found = try_estimate(launch.what_if({SEQS: seqs}), scenario)
    if found and seqs > effective.max_num_seqs and found.verdict != "fits":
        # The sampler's memory grows with the batch, and would take the cache's.
        seqs, reason = effective.max_num_seqs, "a wider batch does not fit in memory"
        found = try_estimate(launch, scenario)
    held = found and workload.request_tokens and found.requests_held(workload.request_tokens)
    if held and held < seqs:
        seqs, reason = (
            held,
            f"the cache holds {held} requests of {workload.request_tokens:,} tokens",
        )
    if launch.is_pinned(TOKENS) and seqs > effective.max_num_batched_tokens:
        seqs, reason = effective.max_num_batched_tokens, "may not exceed the token budget"
    if reason:
        yield Setting(SEQS, seqs, reason)


def token_budget(launch: Launch, scenario: Scenario) -> Iterator[Setting]:
    """Only ever raises the budget, and not at all against a per-token objective."""
    workload, effective = scenario.workload, resolve(launch, scenario)
    if not workload.input_tokens or workload.tpot_sla_ms:
        return
    seqs, budget = effective.max_num_seqs, effective.max_num_batched_tokens
    if not scenario.platform and TOKENS not in launch.flags:
        return  # on an unknown device, vLLM's default may be anything up to the largest
    # In a steady state, this share of the batch is replaced by new prompts in each step.
    arrivals = seqs / (workload.output_tokens or TYPICAL_OUTPUT_TOKENS) if workload.in_flight else 0
    prompts = min(max(arrivals, 1 if workload.ttft_sla_ms else 0), seqs)
    needed = min(
        round_up(seqs + round(prompts * workload.input_tokens), BUDGET_STEP), LARGEST_BUDGET
    )
    found = try_estimate(launch.what_if({TOKENS: needed}), scenario)
    if needed > budget and prompts and (not found or found.verdict == "fits"):
        reason = f"room in each step for {seqs} decodes and the prompts that arrive"
        yield Setting(TOKENS, needed, reason)


def within_memory(launch: Launch, scenario: Scenario) -> Iterator[Setting]:
    """Narrow the batch until the Mamba blocks and the sampler's warm-up can hold it."""
    seqs = before = resolve(launch, scenario).max_num_seqs
    reason = ""
    while seqs > 1 and (found := try_estimate(launch.what_if({SEQS: seqs}), scenario)):
        if found.needs_a_block_per_sequence and 0 < found.sure_blocks < seqs:
            reason = "each sequence needs a Mamba block"
        elif found.failure and found.failure.code == "warm-up-out-of-memory" and seqs > 256:
            reason = "a wider batch runs out of memory in warm-up"
        else:
            break
        seqs = power_of_two_above(seqs) // 2
    if seqs < before:
        yield Setting(SEQS, seqs, reason)


def legal_budget(launch: Launch, scenario: Scenario) -> Iterator[Setting]:
    effective = resolve(launch, scenario)
    least, reason = max(
        (effective.max_num_seqs, "every running sequence needs a token in each step"),
        (effective.item_tokens, "a multimodal item must fit in one step"),
        (0 if effective.chunked_prefill else effective.max_model_len, "prefill is not chunked"),
    )
    if effective.max_num_batched_tokens < least:
        yield Setting(TOKENS, least, reason)
