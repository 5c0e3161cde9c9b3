"""Read a `--config` file: what its author meant, and where vLLM reads something else."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import yaml

from vllm_tune.documents.traced import NOWHERE, Span, Traced
from vllm_tune.documents.yaml_nodes import Node, pair_extent
from vllm_tune.documents.yaml_text import checked
from vllm_tune.errors import TuneError
from vllm_tune.settings.argv import MAX_WORDS, parse_argv
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch, Origin, Setting, Value, show
from vllm_tune.settings.values import convert, merge

# How an entry can mean something else to vLLM. Each is also the code of a rule.
TRAPS = {
    "dropped-false": "vLLM drops `key: false`",
    "quoted-boolean": "a switch takes a bare true, not a value",
    "null-value": 'vLLM reads an empty value as the text "None"',
    "retyped-string": "YAML changes this text before vLLM sees it",
    "list-mismatch": "vLLM passes each list item as a separate word",
    "letter-case": "vLLM's flags are lower case, without leading dashes",
}


class Entry(NamedTuple):
    """One key with its value."""

    key: str
    loaded: Any
    # The scalar, or the list's scalars, as typed; None for anything deeper.
    written: str | list[str] | None
    extent: Span | None = None
    value_extent: Span | None = None

    @property
    def at(self) -> int:
        return self.extent.start if self.extent else NOWHERE


class Reading(NamedTuple):
    entry: Entry
    key: str
    value: Value
    trap: str | None = None


def parse_entries(text: str, name: str) -> list[Entry] | None:
    """None when the document is not a mapping."""
    with checked(text, name):
        source = text if isinstance(text, Traced) else Traced(text, range(len(text)))
        root = Node(yaml.compose(str(text), yaml.CSafeLoader), source)
        if len(pairs := root.pairs()) > MAX_WORDS:
            raise TuneError(
                f"{name} has more than {MAX_WORDS:,} keys", "Check that it is a config."
            )
        return [entry_of(*pair) for pair in pairs] if root.is_mapping else None


def entry_of(key: Node, value: Node) -> Entry:
    written: str | list[str] | None = value.word
    if value.children():
        is_flat = not any(item.children() for item in value.children()) and not value.is_mapping
        written = [item.word for item in value.items()] if is_flat else None
    return Entry(key.word, value.value, written, pair_extent(key, value), value.extent)


def read_entry(entry: Entry, table: FlagTable) -> Reading:
    name = re.split("[.=]", entry.key)[0]
    tidy = name.lstrip("-").lower().strip()
    if tidy != name and table.find(f"--{tidy}"):
        reading = read_entry(entry._replace(key=tidy + entry.key[len(name) :]), table)
        return reading._replace(entry=entry, trap="letter-case")
    found = table.find(f"--{entry.key}")
    loaded = entry.loaded
    if not found:
        return _read_unknown(entry, table)
    flag, positive = found
    if loaded is None:
        harmless = flag.nullable
        return Reading(entry, flag.name, None, None if harmless else "null-value")
    if flag.arity == 0:
        meant = loaded if isinstance(loaded, bool) else convert(flag, show(loaded))
        if not isinstance(meant, bool):
            return Reading(entry, flag.name, meant)
        if loaded is False and not positive and flag.default is None:
            return Reading(entry, flag.name, None)  # "not turned off" leaves the choice to vLLM
        value = meant == positive
        dropped = loaded is False and value != flag.default
        trap = "dropped-false" if dropped else None if meant is loaded else "quoted-boolean"
        return Reading(entry, flag.name, value, trap)
    if loaded is True and flag.arity == "?":
        return Reading(entry, flag.name, True)
    if loaded == []:
        return Reading(entry, flag.name, None)
    if isinstance(loaded, list) and flag.type == "json":
        return Reading(entry, flag.name, loaded, "list-mismatch")

    items = loaded if isinstance(loaded, list) else [loaded]
    texts, trap = [show(item) if isinstance(item, dict) else str(item) for item in items], None
    typed = [entry.written] if isinstance(entry.written, str) else entry.written
    if isinstance(loaded, list) and any(isinstance(item, dict) for item in items):
        trap = "list-mismatch"
    elif flag.type == "str" and typed and (typed != texts or isinstance(loaded, bool)):
        texts, trap = typed, "retyped-string"
    values = [convert(flag, text) for text in texts]
    if flag.repeats and len(values) > 1:
        trap = "list-mismatch"
    is_list = flag.takes_list or flag.repeats or len(values) > 1
    return Reading(entry, flag.name, values if is_list else values[0], trap)


def _read_unknown(entry: Entry, table: FlagTable) -> Reading:
    """A dotted key, a `key=value` key, or a flag that this release lacks."""
    if "." in entry.key or "=" in entry.key:
        words = [f"--{entry.key}"] + ([] if "=" in entry.key else [show(entry.loaded)])
        with contextlib.suppress(TuneError, ValueError):
            ((key, value),) = parse_argv(words, table).flags.items()
            is_lost = entry.loaded is False
            return Reading(entry, key, value, "dropped-false" if is_lost else None)
    plain = isinstance(entry.loaded, bool | int | float | str | dict | list)
    return Reading(entry, entry.key.replace("_", "-"), entry.loaded if plain else entry.written)


def to_config(readings: Sequence[Reading], as_vllm_reads: bool = False) -> Launch:
    """What the author meant, with a repair for each trap; or what vLLM ends up with."""
    flags: dict[str, Value] = {}
    repairs = {}
    for entry, key, value, trap in readings:
        if as_vllm_reads and entry.loaded is False:
            continue
        adds = "." in entry.key or "=" in entry.key
        flags[key] = merge(flags.get(key), [], value) if adds else value
        if trap and not as_vllm_reads:
            repairs[key] = Setting(key, flags[key], TRAPS[trap], Origin.REPAIR)
    return Launch.of({key: value for key, value in flags.items() if value is not None}).apply(
        repairs.values()
    )
