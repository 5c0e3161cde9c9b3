"""The files of one conversion, as they lie in their folder."""

import contextlib
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path

from vllm_tune.documents.text import read_text
from vllm_tune.errors import TuneError
from vllm_tune.formats.seal import Seal, read_seal, vouch_for
from vllm_tune.formats.writer import listing, remove_if_empty, unfinished

SEALED_SUFFIXES = (".yml", ".yaml", ".sh", ".md", ".service", ".py")
# A pair under other names, and a sweep's, may lie beside a conversion and are no part of it.
STANDS_APART = ("--config-out=", "--env-out=", ".tuned.yml, set", ".tuned.sh, set")


def text_of(path: Path) -> str | None:
    if not os.path.isfile(path):
        return None
    with contextlib.suppress(TuneError):
        return read_text(path)
    return "(not readable as text)\n"


def stands_apart(text: str) -> bool:
    header = text.partition("\n\n")[0]
    return any(sign in header for sign in STANDS_APART)


def _two_levels(folder: Path) -> Iterator[Path]:
    for path in listing(folder):
        yield path
        yield from listing(path)


def members(folder: Path, skipped: Collection[Path] = ()) -> Iterator[tuple[Path, str, Seal]]:
    """The sealed files that were written with this as their output folder."""
    for path in _two_levels(folder):
        is_likely = path.parent == folder or path.stem in ("config", "env", "serve", "kubernetes")
        if is_likely and path.suffix in SEALED_SUFFIXES and path not in skipped:
            text = text_of(path) or ""
            if (seal := read_seal(text)) and folder / seal.name == path:
                yield path, text, seal


def is_vouched(path: Path, text: str) -> bool:
    """By the serve.sh beside this JSON file, or by the one that a killed run did not put there."""
    scripts = (path.with_name("serve.sh"), *unfinished(path.parent, "serve.sh"))
    return any(vouch_for(text) in (text_of(script) or "") for script in scripts)


def tidy(folder: Path, touched: Collection[Path]) -> None:
    """Clear away what a killed run left, and the folders of processes that are gone."""
    left = (path for inner in listing(folder) for path in unfinished(inner))
    drafts = ((path, read_seal(text_of(path) or "")) for path in left)
    abandoned = {p.parent for p, seal in drafts if seal and (folder / seal.name).parent == p.parent}
    for place in abandoned.union(touched):
        for path in unfinished(place):
            with contextlib.suppress(OSError):
                path.unlink()
        if place.parent == folder != place:
            remove_if_empty(place)


def folder_of(path: Path, seal: Seal) -> Path | None:
    name = Path(seal.name).parts
    return Path(*path.parts[: -len(name)]) if path.parts[-len(name) :] == name else None


class MixedSets:
    """Looks at each output folder once."""

    def __init__(self) -> None:
        self.seen: set[Path] = set()

    def strangers(self, path: Path, text: str) -> Iterator[Path]:
        """The files of this file's conversion that are missing, or come from another run."""
        seal = read_seal(text)
        folder = seal and not stands_apart(text) and folder_of(path, seal)
        if not (seal and folder) or folder in self.seen:
            return
        self.seen.add(folder)
        found = [member for member in members(folder) if not stands_apart(member[1])]
        yield from (member for member, _, other in found if other.set_id != seal.set_id)
        for place in {folder, *(member.parent for member, _, _ in found)}:
            drafts = (draft.name for draft in unfinished(place) if draft.name.endswith("-new"))
            yield from (place / name[1:].rpartition(".")[0] for name in drafts)
        for member, script, _ in found:
            for name in re.findall(r"(?m)^# JSON checksum (?s:.*?)\$here/([\w.-]+\.json)", script):
                if vouch_for(text_of(member.with_name(name)) or "") not in script:
                    yield member.with_name(name)
