"""Text that remembers where in a file each of its characters stands.

A word may be quoted in a script, inside a YAML string, and come there from a variable.
Its offsets survive all that, which gives a finding its line and an edit its span.
"""

import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

# The offset of a character that stands in no file.
NOWHERE = -1


class Span(NamedTuple):
    start: int
    end: int


class Unreadable(Exception):
    """A fault at an offset. Whoever knows the files turns it into an error with a line."""

    def __init__(self, at: int, problem: str, fix: str) -> None:
        self.at, self.problem, self.fix = at, problem, fix


class Traced(str):
    """The methods of `str` give plain text; these keep the offsets."""

    offsets: Sequence[int]
    _extent: Span | None

    def __new__(
        cls, text: str = "", offsets: Sequence[int] | None = None, extent: Span | None = None
    ) -> "Traced":
        self = super().__new__(cls, text)
        self.offsets = (NOWHERE,) * len(text) if offsets is None else offsets
        self._extent = extent
        return self

    @property
    def extent(self) -> Span | None:
        """The word or value as it was written, with its quotes. By default, its own characters."""
        return self._extent or self.span

    @property
    def span(self) -> Span | None:
        """From the first character to the last, if they stand in that order."""
        if self and NOWHERE < self.offsets[0] <= self.offsets[-1]:
            return Span(self.offsets[0], self.offsets[-1] + 1)
        return None

    @property
    def at(self) -> int:
        return self.extent.start if self.extent else NOWHERE

    def cut(self, start: int, end: int | None = None) -> "Traced":
        return Traced(self[start:end], self.offsets[start:end])

    def group(self, match: re.Match[str], group: int | str = 0) -> "Traced":
        return self.cut(*match.span(group)) if match[group] else Traced()

    def matches(self, pattern: str) -> Iterator["Traced"]:
        return (self.group(match) for match in re.finditer(pattern, self))

    def written_as(self, extent: Span | None) -> "Traced":
        return Traced(self, self.offsets, extent)

    def stand_in(self, text: str) -> "Traced":
        """Other text, which takes this one's place."""
        start, end = self.extent or (NOWHERE, NOWHERE + 1)
        offsets = (*(start,) * (len(text) - 1), end - 1) if text else ()
        return Traced(text, offsets, self.extent)

    def sub(
        self, pattern: str | re.Pattern[str], replace: Callable[[re.Match[str]], str]
    ) -> "Traced":
        """A replacement that has no offsets of its own stands where the match did."""
        parts, position = [], 0
        for match in re.finditer(pattern, self):
            new = replace(match)
            traced = new if isinstance(new, Traced) else self.group(match).stand_in(new)
            parts += [self.cut(position, match.start()), traced]
            position = match.end()
        return joined([*parts, self.cut(position)]).written_as(self.extent) if parts else self

    def decoded(self, text: str, character: str = r"\S") -> "Traced":
        """`text`, which a parser read from this source by dropping quotes, escapes and indents.

        `character` matches the source of one character that is not white space; a match of
        its first group is skipped.
        """
        if (start := self.find(text)) >= 0:
            return self.cut(start, start + len(text))
        sources = [match.start() for match in re.finditer(character, self) if not match.lastindex]
        if len(sources) != len("".join(text.split())):
            return self.stand_in(text)
        remaining, index, offsets = iter(sources), -1, []
        for letter in text:
            index = min(index + 1, len(self) - 1) if letter.isspace() else next(remaining)
            offsets.append(self.offsets[index])
        return Traced(text, offsets)


class Unsplit(Traced):
    """A variable's unknown value without quotes around it, which may be any number of words."""


def joined(parts: Iterable[Traced], separator: str = "") -> Traced:
    pieces = [piece for part in parts for piece in (Traced(separator), part)][1:]
    if len(pieces) == 1:
        return pieces[0]
    return Traced("".join(pieces), tuple(itertools.chain(*(piece.offsets for piece in pieces))))
