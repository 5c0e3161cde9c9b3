"""`--set`, `--unset` and `--env`: the user's own changes."""

import re
from collections.abc import Mapping, Sequence

from vllm_tune.errors import UsageError
from vllm_tune.settings.argv import split_dotted
from vllm_tune.settings.flags import Flag, FlagTable
from vllm_tune.settings.launch import TRUTH, Launch, Origin, Setting, Value, show, variable
from vllm_tune.settings.values import convert, merge, parse_nested, without


def apply_overrides(
    launch: Launch,
    table: FlagTable,
    sets: Sequence[tuple[str, str]],
    unsets: Sequence[str],
    env: Mapping[str, str],
) -> Launch:
    for name in unsets:
        launch = launch.apply([_unset(launch, table, name)])
    for name, text in sets:
        launch = launch.apply([_set(launch, table, name, text)])
    return launch.apply(variable(name, text, "--env", Origin.USER) for name, text in env.items())


def _find(table: FlagTable, name: str) -> tuple[Flag, bool] | None:
    name = name.lstrip("-").lower()
    return table.find(f"-{name}") or table.find(f"--{name}")


def _key(table: FlagTable, name: str) -> str:
    found = _find(table, name)
    return found[0].name if found else name.lstrip("-").replace("_", "-")


def _unset(launch: Launch, table: FlagTable, name: str) -> Setting:
    if name in launch.env or re.fullmatch(r"[A-Z][A-Z0-9_]+", name):
        return variable(name, None, "--unset", Origin.USER)
    option, *path = name.split(".")
    key = option if option in launch.flags else _key(table, option)
    if key not in launch.flags and key not in table.flags:
        raise UsageError(f"--unset {name} names no flag or variable", "Check its spelling.")
    return Setting(key, without(launch.flags.get(key), path), f"--unset {name}", Origin.USER)


def _set(launch: Launch, table: FlagTable, name: str, text: str) -> Setting:
    key = _key(table, name.split(".")[0])
    value: Value
    if "." in name:
        _, path, leaf = split_dotted(name, text)
        mapping = launch.flags.get(key)
        value = merge(mapping if name.endswith("+") else without(mapping, path), path, leaf)
    elif not (found := _find(table, name)):
        value = TRUTH[text.lower()] if text.lower() in ("true", "false") else text
    elif found[0].takes_list or found[0].repeats:
        value = [convert(found[0], item) for item in _items(text)]
    else:
        value = convert(found[0], text)
        value = value == found[1] if isinstance(value, bool) else value
    return Setting(key, value, "--set", Origin.USER)


def _items(text: str) -> list[str]:
    """A JSON array is several items; any other text is one."""
    items = parse_nested(text)
    return [show(item) for item in items] if isinstance(items, list) and items else [text]
