"""Compare the files that we would write with the ones that are there."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from vllm_tune.documents.text import read_text
from vllm_tune.errors import TuneError
from vllm_tune.formats.config_file import parse_entries, read_entry, to_config
from vllm_tune.formats.env_file import parse_env
from vllm_tune.formats.seal import FORMAT_VERSION, SEAL, read_seal, vouch_for
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Setting, variable
from vllm_tune.settings.placeholders import unmark
from vllm_tune.settings.secrets import redact

GENERATED_SUFFIXES = (".yml", ".sh", ".md", ".service")


class Change(NamedTuple):
    path: Path
    # None for a file that is not there, or that should no longer be.
    old: str | None
    new: str | None

    def diff(self) -> str:
        import difflib

        # A seal differs whenever anything in its set does, which says nothing new.
        texts = [SEAL.sub("", text or "") for text in (self.old, self.new)]
        old, new = (text.splitlines() for text in texts)
        if old == new:
            return f"{self.path}: only its seal would change\n"
        lines = difflib.unified_diff(old, new, str(self.path), f"{self.path} (new)", lineterm="")
        return redact("\n".join(lines)) + "\n"

    @property
    def objection(self) -> str | None:
        """Why replacing the file would lose something."""
        if self.old is None or not self.old.strip():
            return None
        if self.path.suffix == ".json":
            script = self.path.with_name("serve.sh")
            is_ours = script.is_file() and vouch_for(self.old) in read_text(script)
            return None if is_ours else "was edited, or not written by vllm-tune"
        if not (seal := read_seal(self.old)):
            return "was not written by vllm-tune"
        if seal.format_version > FORMAT_VERSION:
            return "was written by a newer vllm-tune"
        return None if seal.is_intact else "was edited since it was written"


def _current(path: Path) -> str | None:
    if not os.path.isfile(path):
        return None
    try:
        return read_text(path)
    except TuneError:
        return "(not readable as text)\n"


def compare(files: Mapping[Path, str], folder: Path) -> list[Change]:
    changes = [Change(path, _current(path), text) for path, text in files.items()]
    changes = [change for change in changes if change.old != change.new]
    sets = {seal.set_id for change in changes if change.old and (seal := read_seal(change.old))}
    return changes + list(_left_over(files, folder, sets)) if sets else changes


def _left_over(files: Mapping[Path, str], folder: Path, sets: set[str]) -> Iterator[Change]:
    """Unedited files that were written with the ones being replaced, and have no successor."""
    for path in (*folder.glob("*"), *folder.glob("*/*")):
        if path.suffix in GENERATED_SUFFIXES and path not in files and (old := _current(path)):
            seal = read_seal(old)
            if seal and seal.is_intact and seal.set_id in sets and folder / seal.name == path:
                yield Change(path, old, None)


def options_to_keep(change: Change, is_env: bool, table: FlagTable) -> list[str]:
    """The options that would carry a file's own values into the new one."""
    with contextlib.suppress(TuneError):
        old, new = (_values(text or "", is_env, table) for text in (change.old, change.new))
        make = variable if is_env else Setting
        differing = [key for key in old | new if old.get(key) != new.get(key)]
        return [redact(unmark(make(key, old.get(key), "").option())) for key in differing]
    return []


def _values(text: str, is_env: bool, table: FlagTable) -> dict[str, object]:
    if is_env:
        return dict(parse_env(text, "env.sh").variables)
    entries = parse_entries(text, "config.yml") or ()
    return dict(to_config([read_entry(entry, table) for entry in entries]).flags)
