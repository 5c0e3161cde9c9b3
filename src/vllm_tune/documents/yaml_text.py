"""YAML in and out, safe from deep nesting and alias bombs."""

import contextlib
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import yaml

from vllm_tune.documents.text import MAX_DEPTH, WrittenFloat, syntax_hint, too_deep
from vllm_tune.errors import TuneError

MAX_NODES = 500_000
MAX_CHARACTERS = 64_000_000


class AsWrittenLoader(yaml.CSafeLoader):
    """Leaves `no`, `010`, `12:30` and dates as the text that their author meant."""

    def construct_plain(self, node: yaml.ScalarNode) -> object:
        text = node.value
        if text.lower() in ("true", "false"):
            return text.lower() == "true"
        if re.fullmatch(r"0|-?[1-9]\d*", text):
            return int(text)
        return WrittenFloat(text) if re.fullmatch(r"-?\d+\.\d+([eE][-+]\d+)?", text) else text

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<" and key.value in seen:
                problem = f"the key {key.value} appears twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)


for _tag in ("bool", "int", "float", "timestamp"):
    AsWrittenLoader.add_constructor(f"tag:yaml.org,2002:{_tag}", AsWrittenLoader.construct_plain)


class Dumper(yaml.CSafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def represent_text(self, text: str) -> yaml.ScalarNode:
        # Quote what YAML 1.2 would read as a number, though PyYAML's 1.1 does not.
        numeric = re.fullmatch(r"[-+]?(\d+\.?\d*|\.\d+)[eE][-+]?\d+|0o?\d+|[yYnN]", text)
        has_odd_break = re.search("[\x85\u2028\u2029]", text)
        style = (
            '"'
            if numeric or has_odd_break
            else "|"
            if text.endswith("\n") and text.strip()
            else None
        )
        return self.represent_scalar("tag:yaml.org,2002:str", text, style)


Dumper.add_representer(str, Dumper.represent_text)
Dumper.add_representer(WrittenFloat, lambda dumper, number: dumper.represent_float(float(number)))


def dump(*documents: object) -> str:
    try:
        return yaml.dump_all(
            documents, Dumper=Dumper, sort_keys=False, width=1 << 30, allow_unicode=True
        )
    except UnicodeEncodeError:
        raise TuneError("a value is not UTF-8 text", "Check the terminal's encoding.") from None


def _refuse_excess(text: str, name: str | Path) -> None:
    """Walk the events, which builds nothing, and measure what aliases would expand to."""
    nodes = characters = 0
    open_nodes: list[tuple[str | None, int, int]] = []
    anchors: dict[str | None, tuple[int, int, int]] = {}
    deepest = 0
    for event in yaml.parse(str(text), yaml.CSafeLoader):
        depth = len(open_nodes)
        if isinstance(event, yaml.ScalarEvent):
            nodes, characters = nodes + 1, characters + len(event.value)
            anchors[event.anchor] = (1, len(event.value), 0)
        elif isinstance(event, yaml.AliasEvent):
            # An alias inside its own anchor has no size yet, and would never end.
            size = anchors.get(event.anchor, (MAX_NODES, 0, 0))
            nodes, characters, depth = nodes + size[0], characters + size[1], depth + size[2]
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, nodes, characters))
            anchors.pop(event.anchor, None)
            nodes += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, nodes_before, characters_before = open_nodes.pop()
            height = deepest - len(open_nodes)
            anchors[anchor] = (nodes - nodes_before, characters - characters_before, height)
        deepest = max(deepest, depth)
        if deepest > MAX_DEPTH:
            raise too_deep(name)
        if nodes > MAX_NODES or characters > MAX_CHARACTERS:
            raise TuneError(
                f"{name} expands past the limit of {MAX_NODES:,} values",
                "Look for aliases that multiply or name no anchor, or split the file.",
            )


@contextlib.contextmanager
def checked(text: str, name: str | Path) -> Iterator[None]:
    """Guard a block that loads `text`, and report its YAML errors as ours."""
    try:
        _refuse_excess(text, name)
        yield
    except yaml.MarkedYAMLError as error:
        # str(error) may quote the line, and the line may hold a secret.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        problem = re.sub(r"(?<=tag) '.*", " after `!`", str(error.problem))
        raise TuneError(
            f"{name}, line {line}, is not valid YAML: {problem}",
            syntax_hint(text, "Correct that line, and indent with spaces, not tabs."),
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise TuneError(f"{name} is not valid YAML: {error}", "Correct the file.") from None


def load(text: str, name: str | Path) -> Any:
    with checked(text, name):
        return yaml.load(text, AsWrittenLoader)
