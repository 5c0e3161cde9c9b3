"""Compare the files that we would write with the ones that are there."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from vllm_tune.errors import TuneError
from vllm_tune.formats.seal import FORMAT_VERSION, SEAL, read_seal
from vllm_tune.formats.sets import is_vouched, members, stands_apart, text_of
from vllm_tune.settings.flags import FlagTable, load_table
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.placeholders import unmark
from vllm_tune.settings.secrets import redact
from vllm_tune.settings.withholding import withheld_values


class Change(NamedTuple):
    path: Path
    # None for a file that is not there, or that should no longer be.
    old: str | None
    new: str | None

    def diff(self, secrets: Iterable[str] = (), context: int = 3) -> str:
        import difflib

        # A seal differs whenever anything in its set does, which says nothing new.
        texts = [SEAL.sub("", text or "") for text in (self.old, self.new)]
        if texts[0] == texts[1]:
            return f"{self.path}: only its seal would change\n"
        known = {*secrets, *self._old_secrets()}
        old, new = (
            redact(text, known).removesuffix("\n").split("\n") if text else [] for text in texts
        )
        names = str(self.path), f"{self.path} (new)"
        lines = list(difflib.unified_diff(old, new, *names, n=context, lineterm=""))
        return "\n".join(lines or [f"{self.path}: a secret would change"]) + "\n"

    def _old_secrets(self) -> Iterator[str]:
        """Someone's own text may hold any secret, so only harmless values are shown."""
        seal = read_seal(self.old or "")
        for launch, private in () if seal and seal.is_intact else _launches(self.path, self.old):
            yield from withheld_values(launch, private)

    @property
    def objection(self) -> str | None:
        """Why replacing the file would lose something."""
        if self.old is None or not self.old.strip():
            return None
        if self.path.suffix == ".json":
            is_ours = is_vouched(self.path, self.old)
            return None if is_ours else "was edited, or not written by vllm-tune"
        if not (seal := read_seal(self.old)):
            return "was not written by vllm-tune"
        if seal.format_version > FORMAT_VERSION:
            return "was written by a newer vllm-tune"
        return None if seal.is_intact else "was edited since it was written"


def compare(files: Mapping[Path, str], folder: Path) -> list[Change]:
    changes = [Change(path, text_of(path), text) for path, text in files.items()]
    changes = [change for change in changes if change.old != change.new]
    replaced = {seal.set_id for c in changes if c.old and (seal := read_seal(c.old))}
    owns_folder = not any(map(stands_apart, files.values()))
    for path, text, seal in members(folder, skipped=files):
        is_ours = seal.set_id in replaced or (owns_folder and not stands_apart(text))
        if is_ours and seal.is_intact:
            changes += [*_json_beside(path, files), Change(path, text, None)]
    # A JSON file changes before the script that vouches for it, so a kill leaves it vouched for.
    return sorted(changes, key=lambda change: change.path.suffix != ".json")


def _json_beside(script: Path, files: Mapping[Path, str]) -> Iterator[Change]:
    for path in script.parent.glob("*.json") if script.name == "serve.sh" else ():
        if path not in files and (text := text_of(path)) and is_vouched(path, text):
            yield Change(path, text, None)


def _launches(
    path: Path, text: str | None, table: FlagTable | None = None, is_env: bool | None = None
) -> list[tuple[Launch, Mapping[str, str]]]:
    """Those in this one text, as far as it can be read, each with its script's own variables."""
    from vllm_tune.formats.launches.meaning import meaning  # only edited files need reading
    from vllm_tune.formats.launches.recognise import Format
    from vllm_tune.formats.launches.survey import survey

    is_env = path.suffix == ".sh" and "vllm serve" not in (text or "") if is_env is None else is_env
    with contextlib.suppress(TuneError):
        read = survey(path.name, text or "", Format.ENV if is_env else None, is_remote=True)
        meanings = (meaning(found, read.files, table or load_table()) for found in read.launches)
        return [(each.launch, each.found.private) for each in meanings]
    return []


def options_to_keep(change: Change, is_env: bool, table: FlagTable) -> list[str]:
    """The options that would carry a file's own values into the new one."""
    sides = [_launches(change.path, text, table, is_env) for text in (change.old, change.new)]
    if not all(sides):
        return []
    old, new = ({s.key: s for s in side[0][0].settings} for side in sides)
    secrets = withheld_values(sides[0][0][0])
    kept = (old.get(key) or new[key]._replace(value=None) for key in old | new)
    return [
        redact(unmark(setting.option()), secrets)
        for setting in kept
        if setting.key not in new or new[setting.key].value != setting.value
    ]
