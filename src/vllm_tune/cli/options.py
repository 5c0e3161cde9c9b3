"""Between argparse and the commands' options."""

import argparse
from collections.abc import Iterable
from typing import Any, TypeVar

from vllm_tune.commands.option import Option, Options

AnyOptions = TypeVar("AnyOptions", bound=Options)


def add_options(parser: argparse.ArgumentParser, options: Iterable[Option]) -> None:
    groups: dict[str, Any] = {}
    for option in options:
        if option.is_positional:
            count = "+" if option.repeats else "?"
            parser.add_argument(option.field, nargs=count, metavar=option.metavar, help=option.help)
            continue
        if option.group not in groups:
            groups[option.group] = parser.add_argument_group(option.group)
        names = sorted((f"--{option.name}", *option.aliases), key=len)
        groups[option.group].add_argument(
            *names, dest=option.field, help=option.help, default=None, **_manner(option)
        )


def _manner(option: Option) -> dict[str, Any]:
    if not option.metavar:
        return {"action": argparse.BooleanOptionalAction if option.default else "store_true"}
    if option.metavar.endswith("..."):
        return {"metavar": option.metavar.removesuffix("..."), "action": "extend", "nargs": "+"}
    return {"metavar": option.metavar, "action": "append" if option.repeats else "store"}


def add_format(parser: argparse.ArgumentParser, *others: str) -> None:
    parser.add_argument("--format", choices=("text", "json", *others), default="text")


def read(kind: type[AnyOptions], args: argparse.Namespace) -> AnyOptions:
    values = {option.field: getattr(args, option.field) for option in kind.declared()}
    return kind(**{field: value for field, value in values.items() if value is not None})
