"""The batch sizes that vLLM captures as CUDA graphs."""

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from vllm_tune.engine import behaviour
from vllm_tune.engine.scenario import Scenario
from vllm_tune.settings.launch import Launch
from vllm_tune.units import ceil_div

LARGEST, WIDE, BLACKWELL_LARGEST = 512, 1024, 8192
# Whether a mode captures mixed steps, and decoding steps. The others capture both.
MODES = {"NONE": (False, False), "PIECEWISE": (True, False), "FULL_DECODE_ONLY": (False, True)}
MODES |= {"0": MODES["NONE"], "1": MODES["PIECEWISE"]}


class Graphs(NamedTuple):
    """By the tokens in a step."""

    # For steps that hold a prefill, captured piece by piece.
    mixed: tuple[int, ...] = ()
    # For steps that only decode, captured whole.
    decode: tuple[int, ...] = ()

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(sorted({*self.mixed, *self.decode}))


def captured(launch: Launch, scenario: Scenario, tokens: int, seqs: int, drafts: int) -> Graphs:
    compilation = Launch.of(launch.mapping("compilation-config"))
    mode = str(compilation.flags.get("cudagraph_mode", "")).upper()
    has_mixed, has_decode = MODES.get(mode, (True, True))
    has_mixed &= not (scenario.model and scenario.model.is_encoder_decoder)
    mixed, decode = _sizes(launch, compilation, scenario, tokens, seqs, 1 + drafts)
    return Graphs(mixed if has_mixed else (), decode if has_decode else ())


def _sizes(
    launch: Launch, compilation: Launch, scenario: Scenario, tokens: int, seqs: int, query: int
) -> Graphs:
    listed = launch.flags.get("cudagraph-capture-sizes")
    listed = listed or compilation.flags.get("cudagraph_capture_sizes")
    largest = launch.number("max-cudagraph-capture-size")
    largest = largest or compilation.number("max_cudagraph_capture_size")
    is_blackwell = behaviour.generation(scenario) == behaviour.BLACKWELL
    is_interactive = launch.text("performance-mode") == "interactivity"
    # vLLM widens the default for this class.
    is_wide = scenario.model is not None and scenario.model.model_type == "gpt_oss"
    if isinstance(listed, list):
        shared = tuple(
            sorted({size for size in listed if type(size) is int and 0 < size <= tokens})
        )
    else:
        default = WIDE if is_wide else min(2 * seqs * query, WIDE if is_blackwell else LARGEST)
        shared = _even_grid(min(largest or default, tokens, 1 << 16), is_interactive)
    requests = {min(ceil_div(size, query), seqs) for size in shared}
    most_tokens = max(shared, default=0)
    if not (listed or largest):
        if is_blackwell and scenario.version >= behaviour.BLACKWELL_CAPTURES_PREFILLS:
            most_tokens = min(tokens, BLACKWELL_LARGEST)
            shared, requests = _widening_grid(most_tokens, _prefill_step), set(_decode_grid(seqs))
        elif is_wide and scenario.version >= behaviour.GPT_OSS_DECODE_GRID:
            requests = set(_decode_grid(min(seqs, WIDE // query)))
        elif scenario.version < behaviour.SPECULATIVE_CAPTURE_SIZES:
            return Graphs(shared, tuple(size for size in shared if size <= seqs * query))
        elif query > 1:
            requests |= set(_even_grid(min(seqs, most_tokens), is_dense=False))
    if prefill := compilation.number("max_prefill_cudagraph_capture_tokens"):
        shared = _widening_grid(min(prefill, tokens), _prefill_step)
    decode = sorted(count * query for count in requests if count * query <= most_tokens)
    return Graphs(shared, tuple(decode))


@functools.lru_cache(maxsize=256)
def _even_grid(largest: int, is_dense: bool) -> tuple[int, ...]:
    small = range(1, 33) if is_dense else (1, 2, 4)
    sizes = {*small, *range(8, 256, 8), *range(256, largest + 1, 16)}
    return tuple(sorted(size for size in sizes if size <= largest))


def _prefill_step(size: int) -> float:
    return min(size, max(8, size / 4), 0.07 * max(size, 4096))


def _decode_step(size: int) -> float:
    return 0.65 * math.pow(size, 2 / 3)


def _decode_grid(largest: int) -> tuple[int, ...]:
    return _widening_grid(largest, _decode_step)


@functools.lru_cache(maxsize=256)
def _widening_grid(largest: int, step: Callable[[int], float]) -> tuple[int, ...]:
    """Each size is the next multiple of its step, rounded down to a power of two."""
    sizes = [1]
    while sizes[-1] < largest:
        stride = 1 << int(math.log2(max(step(sizes[-1]), 1)))
        sizes.append(min((sizes[-1] // stride + 1) * stride, largest))
    return tuple(sizes)
