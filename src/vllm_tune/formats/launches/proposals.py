"""The edits that might give one launch one new setting, the smallest first."""

import itertools
import json
import re
from collections.abc import Iterator, Sequence

from vllm_tune.documents.traced import Span, Traced
from vllm_tune.documents.yaml_nodes import documents
from vllm_tune.formats.config_file import Reading
from vllm_tune.formats.launches.files import Files
from vllm_tune.formats.launches.found import TextSlot
from vllm_tune.formats.launches.meaning import Meaning
from vllm_tune.formats.launches.splices import (
    Splice,
    Surroundings,
    additions,
    block,
    comments,
    flow,
    removals,
    spellings,
)
from vllm_tune.settings.argv import to_entries, to_words
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Setting, show
from vllm_tune.settings.placeholders import map_text, unmark

Proposal = Sequence[Splice]
# What may stand between two words: spaces, a comma, a continued line, or a new item.
GAP = re.compile(r",?[ \t]*\\?(\n[ \t]*(- +)?)?")


class Proposer:
    def __init__(self, meaning: Meaning, table: FlagTable) -> None:
        self.meaning, self.found, self.table = meaning, meaning.found, table
        self.files: Files = meaning.files

    def around(self, span: Span) -> Surroundings:
        return Surroundings.of(self.files, span)

    def proposals(self, setting: Setting) -> Iterator[Proposal]:
        setting = setting._replace(value=map_text(unmark, setting.value))
        if setting.is_variable:
            return self._variable(setting)
        words = [] if setting.value is None else to_words(setting.key, setting.value, self.table)
        return self._flag(setting, words)

    def _variable(self, setting: Setting) -> Iterator[Proposal]:
        old = self.found.env.get(setting.key)
        if setting.value is None:
            yield from self._removed([old.extent if old else None])
            return
        if old:
            yield from self.new_value(old.value, setting.value)
        yield from self._in_slots(setting, [])

    def _flag(self, setting: Setting, words: list[str]) -> Iterator[Proposal]:
        uses = [
            self.found.words[r.start : r.stop]
            for r in self.meaning.arguments.spans.get(setting.key, ())
        ]
        keyed = [r for r in (*self.meaning.readings, *self.meaning.fields) if r.key == setting.key]
        keyed = [reading for reading in keyed if reading.entry.extent]
        if (not words and uses) or setting.value is None:
            yield from self._removed([*map(_extent, uses), *(r.entry.extent for r in keyed)])
        elif uses:
            earlier = next(self._removed([_extent(use) for use in uses[:-1]]), ())
            yield from ((*earlier, *new) for new in self._new_words(uses[-1], words))
        elif keyed:
            yield from self._new_entry(keyed[-1], setting)
            yield from self._appended(words)
        else:
            yield from self._in_slots(setting, words)
            yield from self._appended(words)
            yield from self._in_config(setting)

    def _removed(self, spans: Sequence[Span | None]) -> Iterator[Proposal]:
        if all(spans):
            ways = (removals(self.around(span)) for span in spans if span)
            yield from itertools.islice(itertools.product(*ways), 16)

    def new_value(self, old: Traced, text: str) -> Iterator[Proposal]:
        """Where its characters stand, perhaps in a variable's assignment; else as a word."""
        if old.span and self.around(old.span).inside == old and re.fullmatch(r"[\w.,:/-]+", text):
            yield [Splice(old.span, text)]
        if old.extent:
            place = self.around(old.extent)
            for (spelt,) in spellings([text], like=place.inside):
                yield [place.widened(text=spelt)]

    def _new_words(self, old: Sequence[Traced], new: Sequence[str]) -> Iterator[Proposal]:
        is_joined = len(old) == 1 and "=" in old[0]
        if len(old) == 1 and not old[0].startswith("-"):  # the model
            yield from self.new_value(old[0], new[-1])
        elif len(new) == 2 and (is_joined or len(old) == 2) and "." not in old[0].split("=")[0]:
            value = old[0].cut(old[0].index("=") + 1) if is_joined else old[1]
            yield from self.new_value(value, new[1])
        if span := _extent(old):
            place = self.around(span)
            for text in () if comments(place.inside) else self._spelt(new, place):
                yield [place.widened(text=text)]

    def _gaps(self, before_flags: bool) -> list[str]:
        """How the file last separates a flag, or a value, from the word before it."""
        pairs = [
            Span(one.extent.end, other.extent.start)
            for one, other in itertools.pairwise(self.found.words)
            if one.extent and other.extent and other.startswith("-") == before_flags
        ]
        own = (self.around(gap).inside for gap in reversed(pairs) if 0 < gap.end - gap.start < 200)
        return [gap for gap in own if GAP.fullmatch(gap)][:1]

    def _spelt(
        self, words: Sequence[str], like: Surroundings, leads: bool = False
    ) -> Iterator[str]:
        """`like` is a word whose style to follow. With `leads`, a separator comes first."""
        usual = [f"\n{like.indent}- "] if like.line_start.lstrip().startswith("- ") else []
        usual += [" ", ", "]
        flags = [word for word in self.found.words if word.startswith("--")]
        if len(words) == 2 and any("=" in word for word in flags[-1:]) and words[0] != "--config":
            words = ["=".join(words)]
        own = itertools.product(self._gaps(True), self._gaps(False) or [" "])
        for first, between in (*own, *((gap, gap) for gap in usual)):
            for spelt in spellings(words, like.inside):
                yield (first if leads else "") + between.join(spelt)

    def _appended(self, words: Sequence[str]) -> Iterator[Proposal]:
        spans = [span for spans in self.meaning.arguments.spans.values() for span in spans]
        spans.sort(key=lambda span: -span.stop)
        for span in dict.fromkeys([*spans[:2], *spans[-1:]]):  # the last may be in a variable
            first, last = self.found.words[span.start], self.found.words[span.stop - 1]
            if first.extent and last.extent:
                place = self.around(last.extent)
                for text in self._spelt(words, self.around(first.extent), leads=True):
                    # A new item goes below the comment on this one.
                    is_item = text.startswith("\n") and place.line_end.lstrip().startswith("#")
                    at = place.span.end + (len(place.line_end) if is_item else 0)
                    yield [Splice(Span(at, at), text)]

    def _new_entry(self, reading: Reading, setting: Setting) -> Iterator[Proposal]:
        entry, is_field = reading.entry, reading in self.meaning.fields
        new = (
            {entry.key: setting.value}
            if is_field
            else to_entries(setting.key, setting.value, self.table)
        )
        if not new or not entry.extent:
            yield from self._removed([entry.extent])
            return
        place = self.around(entry.extent)
        keeps_key = is_field or list(new) == [entry.key.replace("_", "-")]
        if keeps_key and entry.value_extent and "\n" not in place.inside:
            (value,) = new.values()
            old = self.around(entry.value_extent)
            own_quotes = (
                [json.dumps(show(value))] if old.inside[:1] == '"' and not reading.trap else []
            )
            for text in (*own_quotes, block(value, ""), flow([value])):
                if ("\n" not in text and not isinstance(value, dict | list)) or text[0] in "[{":
                    yield [old.widened(text=text)]
        indent = " " * len(place.line_start)
        kept = "".join(f"{comment}\n{indent}" for comment in comments(place.inside))
        if not is_field:
            yield [place.widened(text=kept + block(new, indent))]
            yield [place.widened(text=kept + flow(new, is_json=place.inside.startswith('"')))]

    def _in_slots(self, setting: Setting, words: Sequence[str]) -> Iterator[Proposal]:
        for slot in self.found.slots:
            if not isinstance(slot, TextSlot):
                if data := slot.shape(setting, words):
                    yield from ([splice] for splice in additions(self.files, slot.node, data))
            elif setting.is_variable and slot.at >= 0:
                place = self.around(Span(slot.at, slot.at))
                if (
                    "\n" not in slot.after
                    or place.line_start == place.indent
                    or "\n" in slot.before
                ):
                    after = slot.after.replace(
                        "\n", "\n" + ("" if "\n" in slot.before else place.indent)
                    )
                    for (value,) in spellings([setting.value], like=""):
                        yield [place.widened(text=f"{slot.before}{setting.key}={value}{after}")]

    def _in_config(self, setting: Setting) -> Iterator[Proposal]:
        if self.found.config and self.found.config.entries is not None:
            (root,) = documents(self.found.config.text, "the config")
            entries = to_entries(setting.key, setting.value, self.table)
            yield from ([splice] for splice in additions(self.files, root, entries))


def _extent(words: Sequence[Traced]) -> Span | None:
    """Of words that stand together."""
    extents = [word.extent for word in words if word.extent]
    gaps = (after.start - before.end for before, after in itertools.pairwise(extents))
    is_together = len(extents) == len(words) and all(0 <= gap < 200 for gap in gaps)
    return Span(extents[0].start, extents[-1].end) if is_together else None
