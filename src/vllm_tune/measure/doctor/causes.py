"""The known causes of a failed start, and the settings that mend each."""

import functools
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import yaml

from vllm_tune.engine.defaults import DEFAULT_FRACTION
from vllm_tune.measure.doctor.log import Event, Start
from vllm_tune.settings.launch import Change, Setting, Value, variable
from vllm_tune.units import power_of_two_above, round_lengths

LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
# What a logged maximum is cut by, so that the next start has room to differ.
LENGTH_SHARE, FRACTION_STEP = 0.97, 0.05
# vLLM's functions for each stage of a start.
PROFILING = {"profile_run", "determine_available_memory", "determine_num_available_blocks"}
ENCODING = {"embed_multimodal", "get_multimodal_embeddings"}
WARMING_UP = {"initialize_from_config", "compile_or_warm_up_model", "capture_model"}
SERVING = {"run_busy_loop", "_process_engine_step"}
SMALLER_STEPS = {"max-num-seqs": "{fewer_seqs}", "max-num-batched-tokens": "{fewer_tokens}"}


class Cause(NamedTuple):
    """An entry of causes.yml."""

    code: str
    fix: str
    signs: Sequence[str] = ()
    raised_in: Sequence[str] = ()
    source: str = ""
    key: str | None = None
    change: Mapping[str, Value] = {}
    is_last_resort: bool = False

    def shows_in(self, line: str) -> bool:
        return any(re.search(sign, line) for sign in self.signs)

    def arises_in(self, frame: str) -> bool:
        return any(re.search(place, frame) for place in self.raised_in)


@functools.cache
def known_causes() -> list[Cause]:
    entries = yaml.safe_load(Path(__file__).with_name("causes.yml").read_bytes())
    return [Cause(**entry) for entry in entries]


def out_of_memory(error: Event, start: Start) -> Cause:
    """What to change depends on how far the start had come. A tail shows that by its traceback."""
    key, called = "gpu-memory-utilization", {frame.rpartition(":")[2] for frame in error.frames}
    is_loaded = start.all("weights_gib") or called & PROFILING
    if start.ready or called & SERVING:
        fix = "Memory ran out while serving. Leave more of it free, or lower the token budget."
        return Cause("serving-out-of-memory", fix, key=key, change={key: "{lower_fraction}"})
    if start.all("kv_cache_tokens") or start.all("kv_cache_gib") or called & WARMING_UP:
        fix = "Graph capture or warm-up had no room. Leave more free, or lower max-num-seqs."
        return Cause("warm-up-out-of-memory", fix, key=key, change={key: "{lower_fraction}"})
    if is_loaded and (start.all("encoder_profile") or called & ENCODING):
        fix = (
            "Profiling the largest image or video ran out of memory. Bound them with "
            "limit-mm-per-prompt and mm-processor-kwargs, or --set language-model-only=true."
        )
        return Cause("encoder-out-of-memory", fix, key="limit-mm-per-prompt")
    if is_loaded:
        fix = "The profile run had no room."
        return Cause("no-memory-for-cache", fix, key="max-num-batched-tokens", change=SMALLER_STEPS)
    fix = (
        "The weights do not fit while loading. Raise tensor-parallel-size, or use a quantized "
        "checkpoint."
    )
    return Cause("weights-out-of-memory", fix, key="tensor-parallel-size")


def change_for(cause: Cause, line: str, start: Start) -> Change | None:
    """None when the cause has no settings, or the log lacks a figure that they need."""
    figures, settings = _figures(line, start), []
    for key, value in cause.change.items():
        is_figure = isinstance(value, str) and value.startswith("{")
        if is_figure and (value := figures[value.strip("{}")]) is None:
            return None
        settings.append(variable(key, value) if key.isupper() else Setting(key, value))
    return Change(tuple(settings), cause.fix) if settings else None


def _figures(line: str, start: Start) -> dict[str, Value]:
    def number(pattern: str) -> int:
        return int(match[1]) if (match := re.search(pattern, line)) else 0

    longest = number(r"(?:maximum model length is |stored in KV cache \()(\d{1,12})")
    blocks, rank = number(r"cache blocks \((\d{1,12})"), number(r"LoRA rank (\d{1,12})")
    tp = number(r"(?:parallel size \(|divisible by |world size: )(\d{1,6})")
    size = number(r"(?:heads \(|Error: )(\d{1,12})") or power_of_two_above(tp)
    memory = re.search(r"\((\d+\.?\d*)/([1-9]\d*\.?\d*) GiB\)", line)
    given = start.flags()
    fraction = min(given.get("gpu-memory-utilization", DEFAULT_FRACTION), 0.95)
    return {
        "length": next(iter(round_lengths(int(longest * LENGTH_SHARE))), "auto"),
        "fraction": memory and max(int(100 * float(memory[1]) / float(memory[2])) - 5, 1) / 100,
        "lower_fraction": round(fraction - FRACTION_STEP, 2),
        "fewer_seqs": min(max(int(given.get("max-num-seqs", 512)) // 2, 1), 256),
        "fewer_tokens": min(max(int(given.get("max-num-batched-tokens", 4096)) // 2, 256), 2048),
        "seqs": power_of_two_above(blocks + 1) // 2 or None,
        "lora_rank": next((allowed for allowed in LORA_RANKS if allowed >= rank > 0), None),
        "item": number(r"max_tokens_per_mm_item \((\d{1,12})") or None,
        # The largest power of two below the refused size that divides what it did not.
        "tp": min(size & -size, power_of_two_above(tp) // 2) or None,
    }
