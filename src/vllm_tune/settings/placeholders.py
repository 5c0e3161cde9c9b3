"""`$NAME` placeholders.

Readers mark them once, at the edge, between two Unicode noncharacters. From then on
every other `$` is plain text, whether it was quoted in a shell or came from `--var`.
"""

import re
from collections.abc import Callable, Mapping

from vllm_tune.settings.launch import Value

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
WRITTEN = re.compile(rf"\$(?:({NAME})|\{{({NAME})\}})")
MARKED = re.compile(f"\ufdd0({NAME})\ufdd1")


def placeholder(name: str) -> str:
    return f"\ufdd0{name}\ufdd1"


def map_text(change: Callable[[str], str], value: Value) -> Value:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: map_text(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(change, item) for item in value]
    return value


def mark(text: str) -> str:
    return WRITTEN.sub(lambda m: placeholder(m[1] or m[2]), text) if "$" in text else text


def unmark(text: str) -> str:
    return MARKED.sub(r"${\1}", text)


def fill(text: str, values: Mapping[str, str]) -> str:
    return MARKED.sub(lambda match: values.get(match[1], match[0]), text) if values else text


def names_in(value: Value) -> list[str]:
    if isinstance(value, str):
        return MARKED.findall(value)
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return [name for item in items for name in names_in(item)]
    return []
