"""Text that is known only at launch: `$NAME` placeholders and shell expressions.

Readers mark it once, at the edge, between two Unicode noncharacters. From then on
every other `$` is plain text, whether it was quoted in a shell or came from `--var`.
"""

import re
from collections.abc import Callable, Iterator, Mapping

from vllm_tune.settings.launch import Value

NAME = r"[A-Za-z_][A-Za-z0-9_]*"
WRITTEN = re.compile(rf"\$(?:({NAME})|\{{({NAME})\}})")
MARKED = re.compile(f"\ufdd0({NAME})\ufdd1")
EXPRESSION = re.compile("\ufdd2([^\ufdd0-\ufdd3]*)\ufdd1")
UNKNOWN = re.compile("\ufdd3([^\ufdd0-\ufdd3]*)\ufdd1")
DEFERRED = re.compile("[\ufdd0\ufdd2\ufdd3][^\ufdd0-\ufdd3]*\ufdd1")


def placeholder(name: str) -> str:
    return f"\ufdd0{name}\ufdd1"


def expression(source: str) -> str:
    """Shell text, such as `$(nproc)`, that means the same between double quotes in env.sh."""
    return f"\ufdd2{unmark(source)}\ufdd1"


def unknown(source: str) -> str:
    """A value that only running its own script would tell, such as `$1`."""
    return f"\ufdd3{unmark(source)}\ufdd1"


def map_text(change: Callable[[str], str], value: Value) -> Value:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, dict):
        return {key: map_text(change, item) for key, item in value.items()}
    if isinstance(value, list):
        return [map_text(change, item) for item in value]
    return value


def texts_in(value: Value) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from texts_in(item)


def mark(text: str) -> str:
    """For text in which only `$NAME` is special. It cannot bring an expression of its own."""
    text = text.replace("\ufdd2", "")
    return WRITTEN.sub(lambda m: placeholder(m[1] or m[2]), text) if "$" in text else text


def unmark(text: str) -> str:
    return DEFERRED.sub(lambda match: match[0][1:-1], MARKED.sub(r"${\1}", text))


def fill(text: str, values: Mapping[str, str]) -> str:
    if not values:
        return text
    text = MARKED.sub(lambda match: values.get(match[1], match[0]), text)
    with_default = f"\ufdd2\\$\\{{({NAME}):?-[^\ufdd1]*\ufdd1"
    return re.sub(with_default, lambda match: values.get(match[1]) or match[0], text)


def names_in(value: Value) -> list[str]:
    """The variables that must be set at launch."""
    return [name for text in texts_in(value) for name in MARKED.findall(text)]


def is_deferred(value: Value) -> bool:
    """Whether any of it is known only at launch."""
    return any(map(DEFERRED.search, texts_in(value)))
