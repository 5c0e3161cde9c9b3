"""Which code a release runs a model with, as scripts/update-architectures recorded it."""

import enum
import functools
import json
import re
from pathlib import Path
from typing import Any

from vllm_tune.models.shape import ModelShape
from vllm_tune.settings.release import Version, format_version, known_releases, require_version

# vLLM runs a class with another of these endings through the one that it has.
TASK = re.compile(
    r"(For(CausalLM|ConditionalGeneration|TextEncoding|\w+Classification|RewardModeling)"
    r"|(Chat|LMHead|Embedding|Reward)?Model)$"
)


class Implementation(enum.Enum):
    NATIVE = enum.auto()
    # vLLM tries the class in Transformers, or in the model's own repository.
    FALLBACK = enum.auto()
    MISSING = enum.auto()
    # The config names no class, or the release is not one of those recorded.
    UNKNOWN = enum.auto()


@functools.cache
def _table() -> dict[str, Any]:
    return dict(json.loads(Path(__file__).with_name("architectures.json").read_bytes()))


@functools.lru_cache(maxsize=1024)
def _holds(kind: str, name: str, version: Version) -> bool:
    span = _table()[kind].get(name)
    return bool(span) and require_version(span[0]) <= version <= require_version(span[1])


def _nearest(version: Version) -> Version:
    releases = known_releases()
    return max((release for release in releases if release <= version), default=releases[0])


@functools.lru_cache(maxsize=256)
def _native_name(architecture: str, version: Version) -> str | None:
    stem = TASK.sub("", architecture)
    siblings = (name for name in _table()["native"] if name.startswith(stem))
    names = (architecture, *(name for name in siblings if TASK.sub("", name) == stem))
    return next((name for name in names if _holds("native", name, version)), None)


def has_config_class(model: ModelShape, version: Version) -> bool:
    """Whether vLLM or Transformers can read the config without the model's own code."""
    name = model.model_type
    return name in _table()["transformers"] or _holds("configs", name, _nearest(version))


def implementation(model: ModelShape, version: Version) -> Implementation:
    release = _nearest(version)
    if _native_name(model.architecture, release):
        return Implementation.NATIVE
    if not model.architecture or release[:2] != version[:2]:
        return Implementation.UNKNOWN
    # The fallback serves plain attention only.
    is_plain = not (model.has_recurrent_state or any(c.kind == "cross" for c in model.attention))
    is_retired = _holds("removed", model.architecture, release)
    has_code = model.model_type in _table()["transformers"] or (
        model.has_remote_config and not is_retired
    )
    return Implementation.FALLBACK if is_plain and has_code else Implementation.MISSING


def releases_with(architecture: str) -> str | None:
    """The recorded releases that have this class, in words."""
    if not (span := _table()["native"].get(architecture)):
        return None
    is_current = span[1] == format_version(known_releases()[-1])
    return f"{span[0]} or later" if is_current else f"{span[0]} to {span[1]}"


def _is_listed(kind: str, model: ModelShape, version: Version) -> bool:
    name = _native_name(model.architecture, _nearest(version))
    return name is not None and _holds(kind, name, _nearest(version))


def lacks_pipeline(model: ModelShape, version: Version) -> bool:
    return _is_listed("no_pipeline", model, version)


def lacks_lora(model: ModelShape, version: Version) -> bool:
    return _is_listed("no_lora", model, version)


def runs_on_transformers(model: ModelShape, version: Version) -> bool:
    """Whether vLLM's own registry hands the class to its Transformers back end."""
    return _is_listed("via_transformers", model, version)
