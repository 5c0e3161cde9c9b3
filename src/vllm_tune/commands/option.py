"""An option, declared once for the command line, manifests and the Python API."""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

from vllm_tune.errors import UsageError
from vllm_tune.settings.launch import TRUTH, show
from vllm_tune.units import parse_size


class Option(NamedTuple):
    group: str
    # Empty for a switch.
    metavar: str
    help: str
    # From text, or a Python value, to the field's value. Raises ValueError with what it expects.
    parse: Callable[[Any], Any]
    aliases: tuple[str, ...] = ()
    is_path: bool = False
    is_positional: bool = False
    # These two come from the field.
    field: str = ""
    default: Any = None

    @property
    def name(self) -> str:
        return self.field.replace("_", "-")

    @property
    def repeats(self) -> bool:
        return isinstance(self.default, tuple | dict)


def text(value: object) -> str:
    if isinstance(value, dict | list | tuple):
        raise ValueError("a single value")
    # A number that came from a file keeps its spelling, so that `1.10` is not `1.1`.
    return str(value) if isinstance(value, float | os.PathLike) else show(value)


def switch(value: object) -> bool:
    if (is_on := TRUTH.get(str(value).lower())) is None:
        raise ValueError("true or false")
    return is_on


def number(kind: type, most: float, least: float = 0) -> Callable[[Any], Any]:
    """Above `least`, and up to `most`."""

    def parse(value: object) -> Any:
        try:
            parsed = kind(str(value))
        except ValueError:
            parsed = math.nan
        if not least < parsed <= most:
            sort = "positive " if least == 0 else "non-negative "
            raise ValueError(f"a {sort}{'whole ' if kind is int else ''}number up to {most:,.10g}")
        return parsed

    return parse


def duration(value: object) -> float:
    """Seconds, from `90`, `90s`, `30m` or `1h30m`."""
    part, typed = r"(\d+(?:\.\d+)?)(h|min|m|s|$)", str(value).lower()
    parts = re.findall(part, typed) if re.fullmatch(f"(?:{part})+", typed) else []
    seconds = sum(float(count) * {"h": 3600, "m": 60}.get(unit[:1], 1) for count, unit in parts)
    if not 0 < seconds <= 7 * 24 * 3600:
        raise ValueError("a time such as 90s, 30m or 2h, up to a week")
    return seconds


def size(value: object) -> str:
    """Kept as it was typed, for the header of a generated file."""
    parse_size(str(value))
    return str(value)


def several(value: object) -> tuple[str, ...]:
    return tuple(map(text, value if isinstance(value, list | tuple) else [value]))


def among(*choices: str) -> Callable[[Any], tuple[str, ...]]:
    def parse(value: object) -> tuple[str, ...]:
        chosen = tuple(item.lower() for item in several(value))
        if not set(chosen) <= set(choices):
            raise ValueError(f"one of {', '.join(choices)}")
        return chosen

    return parse


def _as_typed(name: str, value: object) -> str:
    if not isinstance(value, dict | list | tuple):
        return text(value)
    # A flag's own list is of words; one inside a JSON option keeps its types.
    is_words = "." not in name and not isinstance(value, dict)
    return show([str(i) if isinstance(i, float) else i for i in value] if is_words else value)


def assignments(value: object) -> dict[str, str]:
    """From a mapping, or from `NAME=VALUE` words."""
    if isinstance(value, Mapping):
        return {str(k): _as_typed(str(k), item) for k, item in value.items() if item is not None}
    assigned: dict[str, str] = {}
    for word in several(value):
        name, equals, item = word.partition("=")
        if not (name := name.strip()) or not equals:
            raise ValueError("NAME=VALUE")
        earlier = assigned.pop(name, None)
        # vLLM's `flag.key+` adds to a list.
        assigned[name] = f"{earlier},{item}" if earlier and name.endswith("+") else item
    return assigned


def group(title: str) -> Callable[..., Any]:
    """Declares the dataclass fields that `--help` lists under `title`."""

    def declare(
        metavar: str,
        help: str,
        parse: Callable[[Any], Any] = text,
        default: Any = None,
        **more: Any,
    ) -> Any:
        option = Option(title, metavar, help, parse, **more)
        manner: Any = {"metadata": {"option": option}, "kw_only": not option.is_positional}
        if parse is assignments:
            return dataclasses.field(default_factory=dict, **manner)
        return dataclasses.field(default=default, **manner)

    return declare


class Options:
    """A dataclass of options, which checks and tidies whatever it is given."""

    def __post_init__(self) -> None:
        for option in self.declared():
            given = getattr(self, option.field)
            if given is option.default or given == {}:
                continue
            try:
                value = option.default if given is None else option.parse(given)
            except ValueError as expected:
                cause = f"--{option.name}: expected {expected}"
                raise UsageError(cause, "Correct it.", "invalid-option") from None
            object.__setattr__(self, option.field, value)

    @classmethod
    def declared(cls) -> list[Option]:
        if cls not in _DECLARED:
            _DECLARED[cls] = [
                field.metadata["option"]._replace(
                    field=field.name,
                    default={} if field.default is dataclasses.MISSING else field.default,
                )
                for field in dataclasses.fields(cls)  # type: ignore[arg-type]
            ]
        return _DECLARED[cls]

    def given(self) -> Iterator[tuple[Option, Any]]:
        """The options that are not at their defaults."""
        values = ((option, getattr(self, option.field)) for option in self.declared())
        return ((option, value) for option, value in values if value != option.default)


_DECLARED: dict[type, list[Option]] = {}
