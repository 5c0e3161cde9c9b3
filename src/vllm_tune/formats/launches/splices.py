"""Ways to change a span of text. Each is a guess at the syntax around it, which a reread tests."""

import json
import re
import shlex
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from vllm_tune.documents import yaml_text
from vllm_tune.documents.traced import Span
from vllm_tune.documents.yaml_nodes import Node
from vllm_tune.formats.launches.files import Files

# Quoted text is skipped, so that a `#` inside it is no comment.
COMMENT = re.compile(r"""(?m)"(?:[^"\\\n]|\\.)*"|'[^'\n]*'|(?:^|\s)(#.*)""")
INTRODUCER = r"-|export|ENV|Environment=|-e|--env"
SAFE = r"[\w@%+=:,./-]+"


class Splice(NamedTuple):
    span: Span
    text: str = ""


class Surroundings(NamedTuple):
    """A span, with the text before and after it as far as an edit looks."""

    span: Span
    before: str
    inside: str
    after: str

    @classmethod
    def of(cls, files: Files, span: Span) -> "Surroundings":
        path, start = files.locate(span.start)
        text, end = files.texts[path], start + span.end - span.start
        if re.search(r"(?<!\\)\\$", text[start:end]):  # it ends in the middle of an escape
            end, span = end + 1, Span(span.start, span.end + 1)
        return cls(
            span, text[max(start - 4096, 0) : start], text[start:end], text[end : end + 4096]
        )

    @property
    def line_start(self) -> str:
        return self.before.rpartition("\n")[2]

    @property
    def line_end(self) -> str:
        return self.after.partition("\n")[0]

    @property
    def indent(self) -> str:
        return self.line_start[: len(self.line_start) - len(self.line_start.lstrip())]

    def widened(self, left: int = 0, right: int = 0, text: str = "") -> Splice:
        return Splice(Span(self.span.start - left, self.span.end + right), text)


def comments(text: str) -> list[str]:
    return [match[1] for match in COMMENT.finditer(text) if match[1]]


def removals(place: Surroundings) -> Iterator[Splice]:
    """With its line, or with one separator. Comments stay."""
    previous = place.before.removesuffix(place.line_start).rstrip()[-1:]
    is_first = re.fullmatch(rf"[ \t]*(?:(?:{INTRODUCER})[ \t]*)?", place.line_start)
    ending = re.fullmatch(r"[ \t]*(,?[ \t]*\\?)[ \t]*(#.*)?", place.line_end)
    # The line before must not be left to continue into nothing.
    if is_first and ending and (previous not in (",", "\\") or previous in ending[1]):
        kept = "".join(f"{place.indent}{c}\n" for c in comments(place.inside + place.line_end))
        if "\n" in place.after:
            yield place.widened(len(place.line_start), len(place.line_end) + 1, kept)
        else:
            kept = f"\n{kept}"[:-1]
            yield place.widened(len(place.line_start) + 1, len(place.line_end), kept)
    if comments(place.inside):
        return
    gap = re.search(r"(?:,|(?<!\S)(?:-e|--env))?(?:\s|\\\n)*\Z", place.before[-400:])
    backwards = place.widened(left=len(gap[0]) if gap else 0)
    separator = re.match(r"[ \t]*(,?)[ \t]*", place.after)
    forwards = place.widened(right=len(separator[0]) if separator else 0)
    goes_forwards = (separator and separator[1]) or (is_first and not ending)
    yield from (forwards, backwards) if goes_forwards else (backwards, forwards)


def _double(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _single(text: str) -> str:
    return "'{}'".format(text.replace("'", "''"))


def spellings(words: Sequence[str], like: str) -> Iterator[list[str]]:
    """The words with each kind of quoting, starting with the kind that `like` has."""
    needed: list[Callable[[str], str]] = [
        shlex.quote,
        _double,
        lambda word: _double(shlex.quote(word))[1:-1],
        lambda word: _single(shlex.quote(word))[1:-1],
        lambda word: _single(shlex.quote(word)) if like[:1] == "'" else _double(shlex.quote(word)),
    ]
    if like[:1] in ("'", '"'):
        yield [(_single if like[0] == "'" else _double)(word) for word in words]
    for quote in needed:
        yield [word if re.fullmatch(SAFE, word) else quote(word) for word in words]
    yield [word if re.fullmatch(r"-[\w-]+", word) else _double(word) for word in words]
    yield list(map(_double, words))


def flow(data: object, is_json: bool = False) -> str:
    """On one line, and without the brackets around it."""
    if isinstance(data, dict) and not is_json:
        return ", ".join(
            f"{key}: {json.dumps(value, ensure_ascii=False)}" for key, value in data.items()
        )
    return json.dumps(data, ensure_ascii=False)[1:-1]


def block(data: object, indent: str) -> str:
    """Its first line has no indent."""
    text = yaml_text.dump(data).replace("\n...\n", "\n").removesuffix("\n")
    return text.replace("\n", f"\n{indent}")


def additions(files: Files, node: Node, data: object) -> Iterator[Splice]:
    """Merge `data` into a mapping or a list, at the deepest level that is there already."""
    for key, child in node.own_pairs() if isinstance(data, dict) and len(data) == 1 else ():
        if isinstance(data, dict) and key.word in data:
            if child and not child.is_scalar:
                yield from additions(files, child, data[key.word])
            elif key.extent and not child:
                end = key.extent.end + 1
                yield Splice(
                    Span(end, child.extent.end if child.extent else end),
                    f" {json.dumps(data[key.word])}",
                )
            return
    if not node.extent:
        return
    place = Surroundings.of(files, node.extent)
    if node.is_flow:
        content = place.inside[:-1].rstrip()
        at, is_empty = node.extent.start + len(content), content[-1] in "[{,"
        text = flow(data, is_json=content[1:].lstrip().startswith('"'))
        yield Splice(Span(at, at), text if is_empty else f", {text}")
    else:
        at, indent = node.extent.end + len(place.line_end), " " * len(place.line_start)
        yield Splice(Span(at, at), f"\n{indent}{block(data, indent)}")
