"""`--set`, `--unset` and `--env`: the user's own changes."""

import re
from collections.abc import Mapping, Sequence

from vllm_tune.errors import UsageError
from vllm_tune.settings.argv import split_dotted
from vllm_tune.settings.config import Config, Decision, Origin, Value, show, variable
from vllm_tune.settings.flags import Flag, FlagTable
from vllm_tune.settings.values import TRUTH, convert, merge, parse_nested, without


def apply_overrides(
    config: Config,
    table: FlagTable,
    sets: Sequence[tuple[str, str]],
    unsets: Sequence[str],
    env: Mapping[str, str],
) -> Config:
    for name in unsets:
        config = config.apply([_unset(config, table, name)])
    for name, text in sets:
        config = config.apply([_set(config, table, name, text)])
    return config.apply(variable(name, text, "--env", Origin.USER) for name, text in env.items())


def _find(table: FlagTable, name: str) -> tuple[Flag, bool] | None:
    name = name.lstrip("-").lower()
    return table.find(f"-{name}") or table.find(f"--{name}")


def _key(table: FlagTable, name: str) -> str:
    found = _find(table, name)
    return found[0].name if found else name.lstrip("-").replace("_", "-")


def _unset(config: Config, table: FlagTable, name: str) -> Decision:
    if name in config.env or re.fullmatch(r"[A-Z][A-Z0-9_]+", name):
        return variable(name, None, "--unset", Origin.USER)
    option, *path = name.split(".")
    key = option if option in config.flags else _key(table, option)
    if key not in config.flags and key not in table.flags:
        raise UsageError(f"--unset {name} names no flag or variable", "Check its spelling.")
    return Decision(key, without(config.flags.get(key), path), f"--unset {name}", Origin.USER)


def _set(config: Config, table: FlagTable, name: str, text: str) -> Decision:
    key = _key(table, name.split(".")[0])
    value: Value
    if "." in name:
        _, path, leaf = split_dotted(name, text)
        mapping = config.flags.get(key)
        value = merge(mapping if name.endswith("+") else without(mapping, path), path, leaf)
    elif not (found := _find(table, name)):
        value = TRUTH[text.lower()] if text.lower() in ("true", "false") else text
    elif found[0].takes_list or found[0].repeats:
        value = [convert(found[0], item) for item in _items(text)]
    else:
        value = convert(found[0], text)
        value = value == found[1] if isinstance(value, bool) else value
    return Decision(key, value, "--set", Origin.USER)


def _items(text: str) -> list[str]:
    """A JSON array is several items; any other text is one."""
    items = parse_nested(text)
    return [show(item) for item in items] if isinstance(items, list) and items else [text]
