"""Predict the memory budget and KV capacity that a config will get."""

import contextlib
from dataclasses import dataclass, replace

from vllm_tune.engine import behaviour, weights
from vllm_tune.engine.budget import Budget, Failure
from vllm_tune.engine.companions import Draft, draft_of, lora_bytes
from vllm_tune.engine.cpu_backend import cpu_budget
from vllm_tune.engine.cpu_placement import memory_nodes
from vllm_tune.engine.defaults import LENGTH, Effective, resolve
from vllm_tune.engine.gpu_memory import gpu_budget
from vllm_tune.engine.kv_cache import CacheLayout, lay_out
from vllm_tune.engine.layout import stage_layers
from vllm_tune.engine.overheads import FITTED, Overheads
from vllm_tune.engine.scenario import Scenario
from vllm_tune.errors import CannotEstimateError
from vllm_tune.models.shape import ModelShape
from vllm_tune.settings.launch import Launch
from vllm_tune.units import GIB, gib


@dataclass(frozen=True)
class Estimate:
    """The figures of the rank with the least room, which sets the size of every cache."""

    effective: Effective
    budget: Budget
    cache: CacheLayout
    blocks: int
    # The blocks that vLLM's start-up check counts.
    usable_blocks: int

    @property
    def max_concurrency(self) -> float:
        per_request = self.cache.request_blocks(self.effective.max_model_len)
        return self.blocks / per_request if per_request else 0.0

    @property
    def kv_cache_tokens(self) -> int:
        return int(self.max_concurrency * self.effective.max_model_len)

    @property
    def spare_bytes(self) -> int:
        """What is left of the cache after one request of the full length."""
        needed = self.cache.request_blocks(self.effective.max_model_len)
        held_back = self.blocks - self.usable_blocks
        return self.budget.kv_cache_bytes - (needed + held_back) * self.cache.block_bytes

    @property
    def sure_blocks(self) -> int:
        """The blocks that remain if the prediction is off by its whole uncertainty."""
        doubtful = self.budget.uncertainty_bytes // max(self.cache.block_bytes, 1)
        return max(self.usable_blocks - doubtful, 0)

    @property
    def longest_context(self) -> int:
        return self.cache.longest_request(self.usable_blocks, self.effective.max_model_len)

    @property
    def needs_a_block_per_sequence(self) -> bool:
        has_state = any(group.kind == "state" for group in self.cache.groups)
        return has_state and bool(self.effective.graphs.decode)

    def requests_held(self, length: int) -> int | None:
        """Requests of this length that one replica's cache holds; None without a cache."""
        per_request = self.cache.request_blocks(length, tokens_in_flight=1)
        return max(self.blocks - 1, 0) // per_request if per_request else None

    @property
    def failure(self) -> Failure | None:
        budget, effective = self.budget, self.effective
        if budget.failure:
            return budget.failure
        if budget.kv_cache_bytes <= 0 or (self.cache.groups and self.usable_blocks <= 0):
            slots = f", {gib(budget.lora_bytes)} of it LoRA slots," if budget.lora_bytes else ""
            return Failure(
                "no-memory-for-cache",
                f"each rank needs {gib(budget.weights_bytes)} for weights{slots} and has "
                f"{gib(budget.total_bytes * effective.fraction)} of {gib(budget.total_bytes)}; "
                f"with overheads that leaves {gib(budget.kv_cache_bytes)} for the KV cache",
            )
        if self.spare_bytes < 0:
            needed = budget.kv_cache_bytes - self.spare_bytes
            return Failure(
                "context-exceeds-cache",
                f"a context of {effective.max_model_len:,} tokens needs {gib(needed)} of KV cache "
                f"on each rank, and {gib(budget.kv_cache_bytes)} is left, "
                f"enough for {self.longest_context:,}",
            )
        if self.needs_a_block_per_sequence and effective.max_num_seqs > self.blocks:
            return Failure(
                "too-few-mamba-blocks",
                f"max-num-seqs is {effective.max_num_seqs:,}, "
                f"and the cache has only {self.blocks:,} Mamba blocks",
            )
        return None

    @property
    def holds_context(self) -> bool:
        """Whether one full request fits even if the prediction is off."""
        return self.spare_bytes >= self.budget.uncertainty_bytes

    @property
    def verdict(self) -> str:
        if self.failure:
            return "does not fit"
        return "fits" if self.holds_context and not self.budget.warm_up_is_tight else "tight"


def estimate(launch: Launch, scenario: Scenario, terms: Overheads = FITTED) -> Estimate:
    model = scenario.model
    if not model or model.unknown_layout:
        raise CannotEstimateError(
            (model and model.unknown_layout) or "the model's shape is unknown"
        )
    effective = resolve(launch, scenario)
    if effective.layout.pp > len(model.layers):
        raise CannotEstimateError("there are more pipeline stages than layers")
    loading = weights.loading_of(launch, scenario, effective)
    draft = draft_of(effective.speculation, model, scenario.draft, loading)
    stages = [
        _stage(launch, scenario, effective, loading, draft, index, layers, terms)
        for index, layers in enumerate(stage_layers(len(model.layers), launch))
    ]
    # A stage with no cached layer sets no limit, unless its weights do not fit.
    limiting = [s for s in stages if s.cache.block_bytes or s.budget.kv_cache_bytes <= 0] or stages
    found = min(limiting, key=lambda s: (not s.budget.failure, s.max_concurrency, s.spare_bytes))
    if launch.flags.get(LENGTH) == "auto" and found.cache.groups and found.longest_context:
        effective = replace(effective, max_model_len=found.longest_context)
        return replace(found, effective=effective)
    return found


def try_estimate(launch: Launch, scenario: Scenario) -> Estimate | None:
    with contextlib.suppress(CannotEstimateError):
        return estimate(launch, scenario)
    return None


def _stage(
    launch: Launch,
    scenario: Scenario,
    effective: Effective,
    loading: weights.Loading,
    draft: Draft,
    index: int,
    layers: range,
    terms: Overheads,
) -> Estimate:
    model = scenario.model
    assert model
    slots = lora_bytes(launch, model, loading, layers)
    weight_bytes = weights.rank_bytes(model, loading, layers) + slots
    weight_bytes += draft.weights_bytes if index == effective.layout.pp - 1 else 0
    budgets = _budgets(launch, scenario, model, effective, weight_bytes, index, layers, terms)
    if not budgets:
        raise CannotEstimateError("we have no memory model for this target")
    budget = min(budgets, key=lambda b: (not b.failure, b.kv_cache_bytes))._replace(
        lora_bytes=slots
    )
    cache = lay_out(launch, scenario, effective, layers, draft.caches)
    if override := launch.number("num-gpu-blocks-override"):
        budget = budget._replace(kv_cache_bytes=override * cache.block_bytes, uncertainty_bytes=0)
    blocks = max(budget.kv_cache_bytes, 0) // cache.block_bytes if cache.block_bytes else 0
    reserved = 1 if blocks and scenario.version >= behaviour.NULL_BLOCK_RESERVED else 0
    return Estimate(effective, budget, cache, blocks, blocks - reserved)


def _budgets(
    launch: Launch,
    scenario: Scenario,
    model: ModelShape,
    effective: Effective,
    weight_bytes: int,
    index: int,
    layers: range,
    terms: Overheads,
) -> list[Budget]:
    """One for the smallest node, or for each distinct GPU, that this stage runs on."""
    layout = effective.layout

    def in_stage(rank: int) -> bool:
        return rank // layout.tp % layout.pp == index

    if host := scenario.cpu_host:
        nodes = memory_nodes(launch, host, scenario.version) or host.memory_nodes[:1]
        own_nodes = {node for rank, node in enumerate(nodes) if in_stage(rank)} or nodes
        smallest = min(own_nodes, key=lambda node: node.memory_bytes, default=None)
        return [cpu_budget(smallest, host, model, effective, weight_bytes)] if smallest else []
    if not scenario.on_gpus:
        return []
    offloaded = launch.flags.get("cpu-offload-gb")
    weight_bytes -= min(int(offloaded * GIB), weight_bytes) if type(offloaded) is float else 0
    gpus = scenario.visible_gpus(launch)[: layout.ranks] or scenario.gpus
    return [
        gpu_budget(gpu, launch, scenario, effective, weight_bytes, layers, terms)
        for gpu in {gpu for rank, gpu in enumerate(gpus) if in_stage(rank)} or set(gpus)
    ]
