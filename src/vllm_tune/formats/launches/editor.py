"""Change settings in a user's own files. An edit stands only if a reread finds what was wanted."""

import codecs
import contextlib
import difflib
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from vllm_tune.documents.text import read_bytes
from vllm_tune.errors import TuneError
from vllm_tune.formats.launches.meaning import Meaning, meaning
from vllm_tune.formats.launches.proposals import Proposal, Proposer
from vllm_tune.formats.launches.survey import Survey
from vllm_tune.settings.argv import to_words
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Origin, Setting, Value

# A setting's value, and whether vLLM would misread the way it is written.
State = Mapping[tuple[bool, str], tuple[Value, bool]]
ABSENT = (None, False)


class Snapshot(NamedTuple):
    settings: State
    # What no edit of a setting may change.
    frame: object
    doubts: Counter[object]

    @classmethod
    def of(cls, read: Meaning) -> "Snapshot":
        found, launch = read.found, read.launch
        settings = {
            (s.is_variable, s.key): (s.value, s.origin is Origin.REPAIR) for s in launch.settings
        }
        has_mapping = found.config and found.config.entries is not None
        frame = (found.image, found.resources._replace(gpus=None), has_mapping)
        return cls(settings, frame, Counter(doubt.kind for doubt in read.doubts))


class Editor:
    """`tables` and `wanted` have an item for each launch of the survey."""

    def __init__(
        self,
        survey: Survey,
        tables: Sequence[FlagTable],
        wanted: Sequence[Sequence[Setting]],
        drafts: Mapping[str, str] = {},
    ) -> None:
        self.tables, self.drafts = tables, dict(drafts)
        self.wanted = wanted
        self.goals = [
            {(s.is_variable, s.key): _state(s, table) for s in settings}
            for settings, table in zip(wanted, tables, strict=True)
        ]
        self.survey = survey.again(survey.given, self.drafts) if drafts else survey
        self.meanings = self._meanings(self.survey)

    def _meanings(self, survey: Survey) -> list[Meaning]:
        pairs = zip(survey.launches, self.tables, strict=True)
        return [meaning(found, survey.files, table, survey.given) for found, table in pairs]

    def apply(self) -> list[Setting]:
        """Returns the settings that could not be made. Those with one reason go in together."""
        failed: list[Setting] = []
        for index, settings in enumerate(self.wanted):
            for reason in dict.fromkeys(setting.reason for setting in settings):
                group = [setting for setting in settings if setting.reason == reason]
                before = (self.drafts, self.survey, self.meanings)
                # Additions come first, while the words that they follow are still there.
                in_order = sorted(group, key=lambda setting: setting.value is None)
                if not all(self._make(index, setting) for setting in in_order):
                    self.drafts, self.survey, self.meanings = before
                    failed += group
        return failed

    def set_gpus(self, index: int, count: int) -> bool:
        for position in range(len(self.meanings[index].found.gpu_counts)):
            read = self.meanings[index]
            old = read.found.gpu_counts[position]
            proposals = Proposer(read, self.tables[index]).new_value(old, str(count))
            if old != str(count) and not any(map(self._accept, proposals)):
                return False
        return self.meanings[index].launch.resources.gpus == count

    def _make(self, index: int, setting: Setting) -> bool:
        key = (setting.is_variable, setting.key)

        def is_made(meanings: Sequence[Meaning]) -> bool:
            return Snapshot.of(meanings[index]).settings.get(key, ABSENT) == self.goals[index][key]

        if is_made(self.meanings):
            return True
        tried = set()
        for proposal in map(
            tuple, Proposer(self.meanings[index], self.tables[index]).proposals(setting)
        ):
            if proposal not in tried and self._accept(proposal, is_made):
                return True
            tried.add(proposal)
        return False

    def _accept(
        self, proposal: Proposal, is_made: Callable[[Sequence[Meaning]], bool] = bool
    ) -> bool:
        files, drafts = self.survey.files, dict(self.drafts)
        for (start, end), text in sorted(proposal, reverse=True):
            path, offset = files.locate(start)
            old = drafts.get(path, files.texts[path])
            drafts[path] = old[:offset] + text + old[offset + end - start :]
        with contextlib.suppress(TuneError):
            survey = self.survey.again(self.survey.given, drafts)
            is_alike = len(survey.launches) == len(self.meanings)
            if is_alike and bool(survey.unread) <= bool(self.survey.unread):
                meanings = self._meanings(survey)
                if is_made(meanings) and all(map(_only_nears, self.meanings, meanings, self.goals)):
                    self.drafts, self.survey, self.meanings = drafts, survey, meanings
                    return True
        return False


def _state(setting: Setting, table: FlagTable) -> tuple[Value, bool]:
    """A switch with no negation is turned off by leaving it out."""
    is_unsaid = setting.value is False and not to_words(setting.key, False, table)
    return ABSENT if is_unsaid else (setting.value, False)


def _only_nears(old: Meaning, new: Meaning, goal: State) -> bool:
    """Launches may share a file, a variable or an anchor, so every one of them is compared."""
    before, after = Snapshot.of(old), Snapshot.of(new)
    changed = {
        key: after.settings.get(key, ABSENT)
        for key in {*before.settings, *after.settings}
        if before.settings.get(key, ABSENT) != after.settings.get(key, ABSENT)
    }
    # A variable that only hands its value to a changed flag changes with it.
    handed = {
        (str(before.settings[key][0]), str(state[0]))
        for key, state in changed.items()
        if key in goal and key in before.settings
    }
    return (
        before.frame == after.frame
        and not after.doubts - before.doubts
        and all(
            goal.get(key) == state
            or (key[0] and (before.settings.get(key, ABSENT)[0], state[0]) in handed)
            for key, state in changed.items()
        )
    )


def as_saved(drafts: Mapping[str, str]) -> dict[Path, bytes]:
    """Each text in its file's own encoding, where every line that stays keeps its own ending."""
    saved = {}
    for path, text in drafts.items():
        data = read_bytes(path)
        encoding = json.detect_encoding(data)
        if encoding == "utf-16":  # keeps the byte order, and the mark as a character
            encoding = "utf-16-le" if data.startswith(codecs.BOM_UTF16_LE) else "utf-16-be"
        old = data.decode(encoding)
        mark = "\ufeff" if old.startswith("\ufeff") else ""
        saved[Path(path)] = (mark + "".join(_lines(old[len(mark) :], text))).encode(encoding)
    return saved


def _lines(old: str, new: str) -> Iterable[str]:
    old_lines, new_lines = (re.findall(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+", t) for t in (old, new))
    endings = Counter(re.findall(r"\r\n?|\n", old))
    if len(endings) < 2:
        return [new.replace("\n", next(iter(endings), "\n"))]
    lines = [line.replace("\n", endings.most_common(1)[0][0]) for line in new_lines]
    plain = [re.sub(r"\r\n?", "\n", line) for line in old_lines]
    for start, new_start, size in difflib.SequenceMatcher(
        None, plain, new_lines, False
    ).get_matching_blocks():
        lines[new_start : new_start + size] = old_lines[start : start + size]
    return lines
