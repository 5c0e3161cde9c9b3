"""A launch as its file has it, before any release's flags are applied to its words."""

import enum
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from vllm_tune.documents.traced import NOWHERE, Span, Traced
from vllm_tune.documents.yaml_nodes import Node
from vllm_tune.formats.config_file import Entry
from vllm_tune.settings.launch import Resources, Setting


class Kind(enum.Enum):
    # vLLM does not get what the author meant, and we cannot tell what that was.
    BROKEN = enum.auto()
    # The same, but we can tell, and we read what was meant.
    MENDED = enum.auto()
    # A setting that does not reach vLLM.
    LOST = enum.auto()
    # Settings that only a run would tell.
    UNKNOWN = enum.auto()
    # Sound where it stands, but with no place in a config.
    LEFT_OUT = enum.auto()


class Doubt(NamedTuple):
    kind: Kind
    at: int
    message: str
    fix: str = ""


class Variable(NamedTuple):
    value: Traced
    # Its name and its value together.
    extent: Span | None = None


class TextSlot(NamedTuple):
    """Where a new variable can go: its `NAME=value` between two fixed texts."""

    at: int
    before: str = ""
    after: str = " "


class YamlSlot(NamedTuple):
    """Where a new setting can go: `shape` gives what to merge into the node, or None."""

    node: Node
    shape: Callable[[Setting, Sequence[str]], object]


class Config(NamedTuple):
    """A file that `--config` names."""

    text: Traced
    # None when it is not a mapping.
    entries: Sequence[Entry] | None


class Found(NamedTuple):
    at: int = NOWHERE
    # What follows `vllm serve`.
    words: tuple[Traced, ...] = ()
    config: Config | None = None
    # Keys that a chart or an operator turns into flags.
    fields: tuple[Entry, ...] = ()
    env: Mapping[str, Variable] = {}
    # Whether it sources our lines that preload Intel OpenMP and tcmalloc.
    preloads: bool = False
    image: str = ""
    resources: Resources = Resources()
    # Each place that says how many GPUs it gets.
    gpu_counts: tuple[Traced, ...] = ()
    # The script's variables that vLLM never sees, though it may see their values.
    private: Mapping[str, str] = {}
    doubts: tuple[Doubt, ...] = ()
    slots: tuple[TextSlot | YamlSlot, ...] = ()

    def doubting(self, kind: Kind, at: int, message: str, fix: str = "") -> "Found":
        return self._replace(doubts=(*self.doubts, Doubt(kind, at, message, fix)))

    def with_env(self, env: Mapping[str, Variable]) -> "Found":
        return self._replace(env={**self.env, **env})

    def with_slots(self, *slots: TextSlot | YamlSlot) -> "Found":
        """The innermost format comes last, and its slots are tried first."""
        return self._replace(slots=(*slots, *self.slots))


def assignment(word: Traced) -> dict[str, Variable]:
    """`NAME=value` as a variable; nothing for any other word."""
    name, equals, _ = word.partition("=")
    return {name: Variable(word.cut(len(name) + 1), word.extent)} if name and equals else {}
