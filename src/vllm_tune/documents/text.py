"""Bytes to text, and text to JSON."""

import json
import os
import sys
from pathlib import Path
from typing import Any

from vllm_tune.errors import TuneError
from vllm_tune.units import MIB

MAX_BYTES = 16 * MIB
SMALL_BYTES = 1 << 16
MAX_DEPTH = 64


class WrittenFloat(float):
    """A number that remembers its spelling, so that the name `1.10` is not `1.1`."""

    def __init__(self, text: str) -> None:
        self.text = text

    def __str__(self) -> str:
        return self.text


def read_bytes(path: str | Path) -> bytes:
    """The content of a file, or of standard input for `-`."""
    if path == "-" and not sys.stdin:
        raise TuneError("standard input is closed", "Name a file.")
    try:
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            start = file.read(SMALL_BYTES)  # a buffer of the full limit costs more than the read
            return start + file.read(MAX_BYTES) if len(start) == SMALL_BYTES else start
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", error)
        raise TuneError(f"cannot read {path}: {reason}", "Check the path.") from None


def decode(data: bytes, name: str | Path) -> str:
    if len(data) > MAX_BYTES:
        raise TuneError(
            f"{name} is larger than the limit of {MAX_BYTES // MIB} MiB",
            "Check that it is the file that you meant.",
        )
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError:
        raise TuneError(f"{name} is not UTF-8 text", "Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: str | Path) -> str:
    return decode(read_bytes(path), path)


def too_deep(name: str | Path) -> TuneError:
    return TuneError(f"{name} nests deeper than the limit of {MAX_DEPTH} levels", "Flatten it.")


def syntax_hint(text: str, otherwise: str) -> str:
    """What a web page may have added, which the parser's own message would not name."""
    if text.lstrip().startswith("```"):
        return "Remove the Markdown fence around it."
    return "Replace its non-breaking spaces with plain ones." if "\xa0" in text else otherwise


def parse_json(text: str, name: str | Path) -> Any:
    if text.lstrip().startswith("<"):
        raise TuneError(f"{name} is an HTML page, not JSON", "Get the raw file, not its web page.")
    try:
        document = json.loads(text, parse_float=WrittenFloat, strict=False)
        if "\\ud" in text.lower():
            json.dumps(document, ensure_ascii=False).encode()
    except UnicodeEncodeError:
        raise TuneError(f"{name} has a \\u escape that is not text", "Remove it.") from None
    except RecursionError:
        raise too_deep(name) from None
    except ValueError as error:
        raise TuneError(
            f"{name} is not valid JSON: {error}",
            syntax_hint(text, "Check that it is complete, with no comment or trailing comma."),
        ) from None
    level = [document]
    for _ in range(MAX_DEPTH + 1):
        containers = [item for item in level if isinstance(item, dict | list)]
        if not containers:
            return document
        level = [v for item in containers for v in (item.values() if type(item) is dict else item)]
    raise too_deep(name)


def as_mapping(document: object, name: str | Path) -> dict[str, Any]:
    if not isinstance(document, dict):
        raise TuneError(
            f"{name} must be a mapping of keys to values", "Check that it is the right file."
        )
    return document


def read_json(path: str | Path) -> dict[str, Any]:
    return as_mapping(parse_json(read_text(path), path), path)


def check_format_version(document: dict[str, Any], known: int, name: str | Path) -> None:
    version = document.get("format_version", known)
    if str(version) != str(known):
        raise TuneError(
            f"{name} has format_version {version}, and this vllm-tune reads {known}",
            "Upgrade vllm-tune.",
        )


def beside(file: str | Path, relative: str) -> str:
    """The path that `relative` means when `file` names it."""
    return os.path.normpath(os.path.join(os.path.dirname(file), relative))
