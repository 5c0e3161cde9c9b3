"""Configs for vLLM that start the first time, run fast and explain themselves."""

import importlib
from typing import TYPE_CHECKING, Any

from vllm_tune.errors import (
    CannotEstimateError,
    CannotRunError,
    TuneError,
    UnreachableError,
    UsageError,
)

if TYPE_CHECKING:
    from vllm_tune.api import check, convert, diagnose, explain, size

__version__ = "0.2.0"
__all__ = [
    "CannotEstimateError",
    "CannotRunError",
    "TuneError",
    "UnreachableError",
    "UsageError",
    "check",
    "convert",
    "diagnose",
    "explain",
    "size",
]


def __getattr__(name: str) -> Any:
    """The API loads every command, and the command line, which passes through here, needs one."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module("vllm_tune.api"), name)
