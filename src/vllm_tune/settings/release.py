"""vLLM's version numbers, and finding the vLLM that is installed."""

import contextlib
import functools
import os
import re
import shutil
import sys
from pathlib import Path

from vllm_tune.errors import UsageError

Version = tuple[int, int, int]
TABLES = Path(__file__).with_name("tables")


def parse_version(text: str) -> Version | None:
    """The release that `text` is or leads to; `0.32.0+cpu` and `v0.32` are 0.32.0."""
    match = re.fullmatch(r"[vV]?(\d{1,4})\.(\d{1,4})(?:\.(\d{1,4}))?[\w.+-]*", text.strip())
    return (int(match[1]), int(match[2]), int(match[3] or 0)) if match else None


def require_version(text: str) -> Version:
    if version := parse_version(text):
        return version
    raise UsageError(f"--vllm-version {text} is not a version", "Write it like 0.36.0.")


def format_version(version: Version) -> str:
    return ".".join(map(str, version))


@functools.cache
def known_releases() -> list[Version]:
    names = (name for name in os.listdir(TABLES) if name.endswith(".json"))
    return sorted(require_version(name.removesuffix(".json")) for name in names)


def _metadata_in(folder: str | Path) -> Path | None:
    with contextlib.suppress(OSError):
        names = (name for name in os.listdir(folder) if name.startswith("vllm-"))
        found = [name for name in names if name[5:6].isdigit() and name.endswith(".dist-info")]
        return Path(folder, max(found)) if found else None
    return None


def metadata_beside(executable: str) -> Path | None:
    folders = Path(executable).resolve().parent.parent.glob("lib/python3*/*-packages")
    return max(filter(None, map(_metadata_in, folders)), default=None)


@functools.cache
def installed_metadata() -> Path | None:
    """The dist-info of the `vllm` on PATH, else of the one beside us.

    importlib.metadata sees only our own environment, and takes longer to
    import than a whole conversion.
    """
    executable = shutil.which("vllm")
    own = (_metadata_in(folder) for folder in sys.path if folder)
    on_path = metadata_beside(executable) if executable else None
    return on_path or next(filter(None, own), None)


def version_of(metadata: Path) -> str:
    return metadata.stem.removeprefix("vllm-").partition("+")[0]


def default_version() -> str:
    metadata = installed_metadata()
    return version_of(metadata) if metadata else format_version(known_releases()[-1])
