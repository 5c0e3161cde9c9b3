"""YAML as nodes that know their place, so that a value can be reported and edited where it is."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import yaml

from vllm_tune.documents.traced import NOWHERE, Span, Traced
from vllm_tune.documents.yaml_text import checked

# For each quoting style, the source of one character. The first group is white space.
CHARACTER = {
    '"': r"(\\[ntrvfNLP_\s])|\\(?:x..|u.{4}|U.{8}|.)|\S",
    "'": r"''|\S",
}
ANCHOR_OR_TAG = re.compile(r"(?:[&!]\S*\s+)*")


class Node(NamedTuple):
    """A missing node is false and empty, so a path can be followed without a check at each step."""

    node: yaml.Node | None = None
    source: Traced = Traced()

    def __bool__(self) -> bool:
        return self.node is not None and self.node.tag != "tag:yaml.org,2002:null"

    @property
    def is_scalar(self) -> bool:
        return bool(self) and isinstance(self.node, yaml.ScalarNode)

    @property
    def is_mapping(self) -> bool:
        return isinstance(self.node, yaml.MappingNode)

    @property
    def is_text(self) -> bool:
        return self.node is not None and self.node.tag == "tag:yaml.org,2002:str"

    @property
    def is_flow(self) -> bool:
        return isinstance(self.node, yaml.CollectionNode) and bool(self.node.flow_style)

    def own_pairs(self) -> list[tuple["Node", "Node"]]:
        pairs = self.node.value if isinstance(self.node, yaml.MappingNode) else ()
        return [(Node(key, self.source), Node(value, self.source)) for key, value in pairs]

    @property
    def _merges(self) -> bool:
        pairs = self.node.value if isinstance(self.node, yaml.MappingNode) else ()
        return any(key.value == "<<" for key, _ in pairs)

    def pairs(self) -> list[tuple["Node", "Node"]]:
        """With those that `<<` merges in and the mapping does not set itself."""
        if not self._merges:
            return self.own_pairs()
        own = [(key, value) for key, value in self.own_pairs() if key.word != "<<"]
        taken = {key.word for key, _ in own}
        merged: dict[str, tuple[Node, Node]] = {}
        for base in (value for key, value in self.own_pairs() if key.word == "<<"):
            for mapping in reversed(base.items() or [base]):
                merged |= {pair[0].word: pair for pair in mapping.pairs()}
        return [*(pair for name, pair in merged.items() if name not in taken), *own]

    def items(self) -> list["Node"]:
        items = self.node.value if isinstance(self.node, yaml.SequenceNode) else ()
        return [Node(item, self.source) for item in items]

    def children(self) -> list["Node"]:
        return self.items() or [value for _, value in self.pairs()]

    def get(self, path: str) -> "Node":
        found = self
        for name in filter(None, path.split(".")):
            found = found._child(name)
        return found

    def _child(self, name: str) -> "Node":
        pairs = self.node.value if isinstance(self.node, yaml.MappingNode) else ()
        for key, value in reversed(pairs):
            if key.value == name:
                return Node(value, self.source)
        merged = self.pairs() if self._merges else ()
        return next((value for key, value in merged if key.word == name), Node())

    def each(self, path: str) -> Iterator["Node"]:
        """As `get`, where `*` stands for every child."""
        before, star, after = path.partition("*")
        if star:
            for child in self.get(before).children():
                yield from child.each(after)
        elif found := self.get(before):
            yield found

    @property
    def word(self) -> str:
        """A scalar as it was written, without the cost of its offsets."""
        return str(self.node.value) if self.node and self.is_scalar else ""

    @property
    def text(self) -> Traced:
        if not (isinstance(self.node, yaml.ScalarNode) and self):
            return Traced()
        written, style = self._written, self.node.style or ""
        if style in ("|", ">"):
            return written.cut(written.find("\n") + 1).decoded(self.word)
        inside = written.cut(1, -1) if style else written
        return inside.decoded(self.word, CHARACTER.get(style, r"\S")).written_as(written.span)

    @property
    def value(self) -> Any:
        return yaml.constructor.SafeConstructor().construct_document(self.node)

    @property
    def _end(self) -> int:
        """A block ends with its last value. The parser counts the comments after it in."""
        assert self.node
        last = self.items()[-1:] or [value for _, value in self.own_pairs()[-1:]]
        if last and not self.is_flow and last[0]._start >= self._start:
            return last[0]._end
        end = int(self.node.end_mark.index)
        while end > self._start and self.source[end - 1 : end].isspace():
            end -= 1
        return end

    @property
    def _start(self) -> int:
        return int(self.node.start_mark.index) if self.node else 0

    @property
    def _written(self) -> Traced:
        prefix = ANCHOR_OR_TAG.match(self.source, self._start, self._end)
        return self.source.cut(prefix.end() if prefix else self._start, self._end)

    @property
    def extent(self) -> Span | None:
        return self._written.span if self.node else None

    @property
    def at(self) -> int:
        offsets = self.source.offsets
        return offsets[self._start] if self.node and self._start < len(offsets) else NOWHERE


def pair_extent(key: Node, value: Node) -> Span:
    """From a key to the end of its value, or of the colon if the value is empty or an alias."""
    own = value.extent
    key_end = key.extent.end if key.extent else key.at
    return Span(key.at, own.end if own and own.start >= key_end else key_end + 1)


def documents(text: Traced, name: str) -> list[Node]:
    with checked(text, name):
        return [Node(root, text) for root in yaml.compose_all(str(text), yaml.CSafeLoader)]
