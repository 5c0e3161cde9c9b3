"""How vLLM groups the layers' pages into blocks, and how many blocks a request takes."""

import bisect
import functools
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass

from vllm_tune.engine import behaviour
from vllm_tune.engine.defaults import Effective
from vllm_tune.engine.pages import Group, Page, Storage, pages_of, storage_of
from vllm_tune.engine.scenario import Scenario
from vllm_tune.models.shape import Attention, ModelShape, Recurrent
from vllm_tune.settings.launch import Launch
from vllm_tune.units import ceil_div

# Kinds of layer whose counts differ by less than this are padded to the larger, not split.
PADDED_RATIO = 1.5


@dataclass(frozen=True)
class CacheLayout:
    effective: Effective
    # How many groups there are of each kind.
    groups: Mapping[Group, int]
    block_bytes: int
    # Decode context parallelism spreads a request's tokens over this many ranks.
    context_ranks: int = 1
    # What a request holds in each group of recurrent layers.
    state_blocks: int = 1

    def request_blocks(self, length: int, tokens_in_flight: int | None = None) -> int:
        """The most blocks that one request of this length can hold."""
        if tokens_in_flight is None:
            tokens_in_flight = self.effective.tokens_in_flight
        return sum(
            count * self._group_blocks(group, length, tokens_in_flight)
            for group, count in self.groups.items()
        )

    def _group_blocks(self, group: Group, length: int, in_flight: int) -> int:
        if group.kind == "state":
            return self.state_blocks
        if group.kind == "sliding":  # a window need not start on a block's edge
            return ceil_div(min(group.window - 1 + in_flight, length), group.block_size) + 1
        if group.kind == "chunked":
            return ceil_div(min(group.window + in_flight, length), group.block_size)
        if group.kind == "cross":
            return ceil_div(
                max(group.window, self.effective.max_num_batched_tokens), group.block_size
            )
        return ceil_div(ceil_div(length, self.context_ranks), group.block_size)

    def longest_request(self, blocks: int, at_most: int) -> int:
        return bisect.bisect_right(range(1, at_most + 1), blocks, key=self.request_blocks)


def lay_out(
    launch: Launch,
    scenario: Scenario,
    effective: Effective,
    stage: range,
    drafts: tuple[Attention | Recurrent, ...],
) -> CacheLayout:
    """The groups are those of the whole model, and a block holds this stage's part of one."""
    model = scenario.model
    assert model
    groups, block_bytes = _plan(model, drafts, storage_of(launch, scenario, effective), stage)
    context_ranks = launch.number("decode-context-parallel-size", 1)
    return CacheLayout(
        effective, groups, block_bytes, context_ranks, _state_blocks(model, scenario, effective)
    )


def _state_blocks(model: ModelShape, scenario: Scenario, effective: Effective) -> int:
    blocks = 1 + effective.speculative_tokens
    if not effective.prefix_caching:
        return blocks
    states = [cache for cache in model.caches if isinstance(cache, Recurrent)]
    is_mamba = any(state.groups for state in states)
    since = behaviour.MAMBA_CHECKPOINTS if is_mamba else behaviour.STATE_CHECKPOINTS
    is_convolution = not any(state.state_elements for state in states)
    has_checkpoint = scenario.version >= since and not (is_convolution and scenario.cpu_host)
    return blocks + (2 if has_checkpoint else 1)


@functools.lru_cache(maxsize=1024)
def _plan(
    model: ModelShape, drafts: tuple[Attention | Recurrent, ...], storage: Storage, stage: range
) -> tuple[Mapping[Group, int], int]:
    layers = [layer.caches for layer in model.layers]
    layers[-1] += drafts
    buckets = defaultdict(list)
    for page in pages_of(layers, storage):
        buckets[page.group].append(page)
    tables = list(buckets.values())
    if len(tables) > 1:
        tables = _packed(tables) if model.is_compressed else _equalised(tables)
    own = (sum(page.size_bytes for page in table if page.layer in stage) for table in tables)
    return Counter(table[0].group for table in tables), max(own, default=0)


def _equalised(buckets: list[list[Page]]) -> list[list[Page]]:
    """Every page gets the same size, and every table the same number of them."""
    size = max(page.size_bytes for bucket in buckets for page in bucket)
    widened = defaultdict(list)
    for page in (page for bucket in buckets for page in bucket):
        # A narrower layer gets longer blocks where they fill the page, and else padding.
        ratio, rest = divmod(size, page.size_bytes)
        group = page.group._replace(block_size=page.group.block_size * (1 if rest else ratio))
        widened[group].append(Page(group, size, page.layer))
    fewest, most = min(map(len, widened.values())), max(map(len, widened.values()))
    each = most if most < PADDED_RATIO * fewest else fewest
    return [table for pages in widened.values() for table in _dealt(pages, each)]


def _dealt(pages: list[Page], each: int) -> list[list[Page]]:
    tables = ceil_div(len(pages), each)
    return [pages[first::tables] for first in range(tables)]


def _packed(buckets: list[list[Page]]) -> list[list[Page]]:
    """Pages keep their sizes. A table repeats its bucket's pattern of sizes, as often as wastes
    least; a bucket with no even pattern stays whole."""
    patterns = [_by_size(bucket) for bucket in buckets]
    repeats = [len(sizes[0]) if len(set(map(len, sizes))) == 1 else 0 for sizes in patterns]
    least = max(
        (n for n, sizes in zip(repeats, patterns, strict=True) if len(sizes) > 1), default=0
    )
    candidates = range(max(repeats), max(least, 1) - 1, -1)
    each = min(candidates, key=lambda size: sum(-n % size for n in repeats), default=1)
    tables = []
    for sizes, repeat in zip(patterns, repeats, strict=True):
        number = ceil_div(repeat, each) or 1
        tables += [[page for pages in sizes for page in pages[i::number]] for i in range(number)]
    return tables


def _by_size(pages: list[Page]) -> list[list[Page]]:
    sizes = defaultdict(list)
    for page in pages:
        sizes[page.size_bytes].append(page)
    return list(sizes.values())
