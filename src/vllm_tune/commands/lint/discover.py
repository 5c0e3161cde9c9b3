"""Which files under some paths may hold a launch."""

import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from vllm_tune.documents.text import decode, read_bytes
from vllm_tune.errors import TuneError
from vllm_tune.formats.launches.recognise import (
    MENTIONS_VLLM,
    YAML_SUFFIXES,
    Format,
    format_of,
    is_worth_opening,
)

SKIPPED_FOLDERS = ("node_modules", "site-packages")


class Candidate(NamedTuple):
    path: str
    text: str = ""
    format: Format = Format.OTHER
    is_named: bool = False
    error: TuneError | None = None


def discover(paths: Iterable[str]) -> list[Candidate]:
    found: dict[str, Candidate] = {}
    for path in paths:
        if os.path.isdir(path):
            found = {file.path: file for file in _walk(path)} | found
        elif path != "-" and not os.path.exists(path):
            raise TuneError(f"{path} does not exist", "Name files, or folders that hold them.")
        else:
            for name in _configs_beside(path) or [os.path.normpath(path)]:
                found[name] = _opened(name, is_named=True) or Candidate(name, is_named=True)
    return sorted(found.values(), key=lambda file: file.path)


def _configs_beside(path: str) -> list[str]:
    names = (os.path.join(os.path.dirname(path), f"config{suffix}") for suffix in YAML_SUFFIXES)
    is_env = os.path.basename(path) == "env.sh"
    return [os.path.normpath(name) for name in names if is_env and os.path.isfile(name)]


def _walk(folder: str) -> Iterator[Candidate]:
    failures: list[OSError] = []
    for parent, folders, names in os.walk(folder, onerror=failures.append):
        folders[:] = [name for name in folders if name[0] != "." and name not in SKIPPED_FOLDERS]
        for name in filter(is_worth_opening, names):
            path = os.path.normpath(os.path.join(parent, name))
            if name != "env.sh" and os.path.isfile(path) and (file := _opened(path, False)):
                yield file
    for failure in failures:
        path = os.path.normpath(failure.filename)
        cause = f"cannot read the folder {path}: {failure.strerror}"
        yield Candidate(path, error=TuneError(cause, "Check its permissions."))


def _opened(path: str, is_named: bool) -> Candidate | None:
    """None for a file that has nothing to do with vLLM."""
    data = None
    try:
        data = read_bytes(path)
        text = decode(data, path)
    except TuneError as error:
        is_foreign = data is not None and not is_named and (b"vllm" not in data or b"\0" in data)
        return None if is_foreign else Candidate(path, is_named=is_named, error=error)
    file_format = format_of(path, text, is_named)
    is_ours = file_format is Format.CONFIG or (
        MENTIONS_VLLM.search(text.lower()) and "\0" not in text
    )
    return Candidate(path, text, file_format, is_named) if is_ours else None
