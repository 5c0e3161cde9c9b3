"""Print an installed vLLM's flag table as JSON.

This file runs as a script in vLLM's own Python, never in our process, so it
imports nothing from vllm_tune.
"""

import argparse
import contextlib
import dataclasses
import enum
import json
import logging
import os
import pathlib
import re
import sys
import types
import typing
from collections.abc import Iterator
from typing import Any

# vLLM wraps its converters in closures, so each is recognised by what it returns.
TELLTALES: list[tuple[str, str, object]] = [
    ("length", "auto", -1),
    ("size", "1k", 1000),
    ("json", "[1]", [1]),
    ("json-or-str", '{"a": 1}', {"a": 1}),
    ("float", "0.5", 0.5),
    ("int", "2000", 2000),
]
DIRECT_READ = re.compile(r'(?:environ\.get|getenv)\(\s*"(VLLM_\w+)"')
NESTED_TYPES = {bool: "bool", int: "int", float: "float", str: "str"}


def serve_parser() -> argparse.ArgumentParser:
    os.environ.update(VLLM_NO_USAGE_STATS="1", DO_NOT_TRACK="1", HF_HUB_OFFLINE="1")
    logging.disable(logging.CRITICAL)
    import vllm.platforms

    if not vllm.platforms.current_platform.device_type:
        from vllm.platforms.cpu import CpuPlatform

        vllm.platforms.current_platform = CpuPlatform()

    from vllm.entrypoints.cli.serve import ServeSubcommand
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    commands = FlexibleArgumentParser().add_subparsers()
    parser: argparse.ArgumentParser = ServeSubcommand().subparser_init(commands)
    return parser


def converts(action: argparse.Action, text: str, expected: object) -> bool:
    try:
        result = action.type(text) if callable(action.type) else text
    except Exception:
        return False
    return type(result) is type(expected) and result == expected


def alternatives(hint: Any) -> Iterator[Any]:
    origin, members = typing.get_origin(hint), typing.get_args(hint)
    if origin is typing.Annotated:
        yield from alternatives(members[0])
    elif origin in (typing.Union, types.UnionType):
        for member in members:
            yield from alternatives(member)
    elif hint is not type(None):
        yield hint


def describe_field(hint: Any, depth: int) -> dict[str, Any]:
    options = list(alternatives(hint))
    if len(options) != 1:
        return {}
    (only,) = options
    if typing.get_origin(only) is typing.Literal:
        return {"choices": list(typing.get_args(only))}
    if dataclasses.is_dataclass(only):
        return {"keys": describe_keys(only, depth + 1)} if depth < 2 else {}
    if isinstance(only, type) and not issubclass(only, enum.Enum) and only in NESTED_TYPES:
        return {"type": NESTED_TYPES[only]}
    return {}


def describe_keys(config_class: Any, depth: int = 0) -> dict[str, Any]:
    # These hold vLLM's own resolved state, which no user writes.
    internal = ("_model_config", "_parallel_config")
    return {
        field.name: {} if field.name.endswith(internal) else describe_field(field.type, depth)
        for field in dataclasses.fields(config_class)
    }


def config_classes() -> dict[str, Any]:
    """The dataclass behind each JSON option, by its argparse destination."""
    import vllm.config

    found = {}
    owners = [value for value in vars(vllm.config).values() if dataclasses.is_dataclass(value)]
    for owner in owners:
        for field in dataclasses.fields(owner):
            options = list(alternatives(field.type))
            if len(options) == 1 and dataclasses.is_dataclass(options[0]):
                found[field.name] = options[0]
    return found


def describe_switch(parser: argparse.ArgumentParser, action: argparse.Action) -> dict[str, Any]:
    on: list[str] = []
    off: list[str] = []
    for spelling, owner in parser._option_string_actions.items():
        if owner is action:
            namespace = argparse.Namespace()
            action(parser, namespace, None, spelling)
            (on if getattr(namespace, action.dest, True) else off).append(spelling)
    entry: dict[str, Any] = {"type": "bool", "arity": 0, "spellings": on or off}
    if on and off:
        entry["negations"] = off
    if on and action.default in (True, False):
        entry["default"] = action.default
    return entry


def describe_option(action: argparse.Action, config_class: Any) -> dict[str, Any]:
    kind = next((kind for kind, text, value in TELLTALES if converts(action, text, value)), "str")
    entry: dict[str, Any] = {"type": kind, "spellings": action.option_strings}
    if config_class:
        entry.update(type="json", keys=describe_keys(config_class))
    if action.nargs is not None:
        entry["arity"] = action.nargs
    if isinstance(action, argparse._AppendAction):
        entry["repeats"] = True
    if action.choices:
        entry["choices"] = [choice for choice in action.choices if choice is not None]
    if converts(action, "None", None):
        entry["nullable"] = True
    return entry


def variables() -> list[str]:
    """Those that vLLM lists, and those that its code reads without listing."""
    import vllm.envs

    names = {name for name in vllm.envs.environment_variables if name.startswith("VLLM_")}
    for source in pathlib.Path(vllm.envs.__file__).parent.rglob("*.py"):
        names.update(DIRECT_READ.findall(source.read_text(errors="replace")))
    return sorted(names)


def table() -> dict[str, Any]:
    parser = serve_parser()
    import vllm

    classes = config_classes()
    flags = {}
    for action in parser._actions:
        if not action.option_strings or action.dest == "help":
            continue
        if action.nargs == 0:
            entry = describe_switch(parser, action)
        else:
            entry = describe_option(action, classes.get(action.dest))
        spellings = entry.pop("spellings")
        name = next(spelling for spelling in spellings if spelling.startswith("--"))
        if aliases := [spelling for spelling in spellings if spelling != name]:
            entry["aliases"] = aliases
        flags[name[2:]] = entry
    return {
        "version": vllm.__version__,
        "flags": dict(sorted(flags.items())),
        "variables": variables(),
    }


def one_entry_per_line(document: dict[str, Any]) -> str:
    """JSON that diffs well between releases."""
    flags = ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in document["flags"].items())
    variables = json.dumps(document["variables"], indent=0)
    version = json.dumps(document["version"])
    return f'{{"version": {version},\n"flags": {{\n{flags}\n}},\n"variables": {variables}}}'


if __name__ == "__main__":
    with contextlib.redirect_stdout(sys.stderr):
        found = table()
    print(one_entry_per_line(found))
