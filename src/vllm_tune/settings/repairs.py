"""Flags that a release refuses: those with one certain meaning, and hints for the rest."""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import TRUTH, Launch, Origin, Setting, Value
from vllm_tune.settings.release import Version
from vllm_tune.settings.values import look_up, merge, without


class Repair(NamedTuple):
    path: str
    reason: str
    # The settings that replace a value, or None where its meaning is not certain.
    replace: Callable[[Value], Mapping[str, Value] | None]
    # The first release for which the source confirms the reason.
    since: Version = (0, 0, 0)


def _is_on(value: Value) -> bool:
    return TRUTH.get(str(value).lower(), False)


REPAIRS = (
    Repair(
        "tool-call-parser-plugin",
        "tool-call-parser-plugin is a misspelling of tool-parser-plugin",
        lambda value: {"tool-parser-plugin": value},
    ),
    Repair(
        "attention-config.use_fp4_indexer_cache",
        "use_fp4_indexer_cache became indexer_kv_dtype: mxfp4",
        lambda value: {"attention-config.indexer_kv_dtype": "mxfp4"} if _is_on(value) else {},
        since=(0, 30, 0),
    ),
    Repair(
        "compilation-config.use_inductor",
        "use_inductor became backend: inductor or eager",
        lambda value: {"compilation-config.backend": "inductor" if _is_on(value) else "eager"},
        since=(0, 12, 0),
    ),
    Repair(
        "disable-cascade-attn",
        "this release has no cascade attention to disable",
        lambda value: {} if value is True else None,
        since=(0, 35, 0),
    ),
    Repair(
        "mamba-cache-mode",
        "the Mamba cache mode now follows enable-prefix-caching",
        lambda value: {} if value in ("align", "none") else None,
        since=(0, 35, 0),
    ),
    Repair(
        "disable-log-requests",
        "requests are not logged unless enable-log-requests is set",
        lambda value: {} if value is True else None,
        since=(0, 17, 0),
    ),
)

# Flags that left before our oldest table: a release known to refuse each, and what to do.
REMOVED: dict[str, tuple[Version, str]] = {
    "disable-log-requests": ((0, 17, 0), "Remove it: requests are not logged by default."),
    "enable-reasoning": ((0, 26, 0), "Remove it: reasoning-parser alone turns reasoning on."),
    "guided-decoding-backend": ((0, 26, 0), "Use structured-outputs-config.backend."),
    "rope-scaling": ((0, 13, 0), "Put rope_parameters in hf-overrides."),
    "rope-theta": ((0, 26, 0), "Put rope_parameters in hf-overrides."),
    "swap-space": ((0, 18, 0), "Remove it, or see kv-offloading-size."),
    "task": ((0, 26, 0), "Use runner: pooling, with convert: embed or classify if needed."),
}
# Variables that left before our oldest table, by the start of their names.
BECAME_FLAGS = {
    "VLLM_ATTENTION_BACKEND": "attention-backend",
    "VLLM_USE_TRTLLM_ATTENTION": "attention-config.use_trtllm_attention",
    "VLLM_(USE_FLASHINFER_MOE|FLASHINFER_MOE_BACKEND)": "moe-backend",
}
# Variables that a release no longer reads, and yet refuses unless they have this value.
RETIRED: dict[str, tuple[Version, str]] = {"VLLM_USE_V2_MODEL_RUNNER": ((0, 36, 0), "1")}


def repair(launch: Launch, table: FlagTable) -> Launch:
    for known in REPAIRS:
        key, *path = known.path.split(".")
        value = look_up(launch.flags.get(key), path)
        if value is not None and table.version >= known.since and not table.takes(known.path):
            launch = launch.apply(_rewrite(launch, known, value))
    limits = launch.text("limit-mm-per-prompt")
    if re.fullmatch(r"\w+=\d+(, ?\w+=\d+)*", limits):
        counts = {name: int(count) for name, count in re.findall(r"(\w+)=(\d+)", limits)}
        reason = "key=value lists became JSON"
        launch = launch.apply([Setting("limit-mm-per-prompt", counts, reason, Origin.REPAIR)])
    return launch


def _rewrite(launch: Launch, known: Repair, value: Value) -> Iterator[Setting]:
    if (replacement := known.replace(value)) is None:
        return
    old_key, *old_path = known.path.split(".")
    changed = {old_key: without(launch.flags[old_key], old_path)}
    for name, new_value in replacement.items():
        key, *path = name.split(".")
        current = changed.get(key, launch.flags.get(key))
        if look_up(current, path) not in (None, new_value):
            return  # old and new disagree, so the meaning is not certain
        changed[key] = merge(current, path, new_value)
    for key, new_value in changed.items():
        yield Setting(key, new_value, known.reason, Origin.REPAIR)
