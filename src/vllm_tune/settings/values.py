"""Turn a flag's words into its value, as vLLM's converters do."""

import contextlib
import re

from vllm_tune.documents.text import parse_json
from vllm_tune.errors import TuneError
from vllm_tune.settings.flags import Flag
from vllm_tune.settings.launch import TRUTH, Value

SUFFIXED = r"(\d+(?:\.\d+)?)([kKmMgGtT])"
PYTHON_TYPES = {
    "bool": bool,
    "int": int,
    "size": int,
    "length": int,
    "float": float,
    "json": dict | list,
}


def parse_size(text: str) -> int:
    """`8k` is 8,000 and `8K` is 8,192."""
    if not (match := re.fullmatch(SUFFIXED, text.strip())):
        return int(text)
    number, suffix = match.groups()
    power = "kmgt".index(suffix.lower()) + 1
    return int(float(number) * 1000**power if suffix.islower() else int(number) * 1024**power)


def parse_nested(text: str) -> Value:
    """The value of a dotted key: JSON, else a size, else text."""
    with contextlib.suppress(TuneError):
        return parse_json(text, "the value")
    with contextlib.suppress(ValueError, OverflowError):
        return parse_size(text)
    return text


def _parse_json_option(text: str) -> Value:
    sizes_outside_strings = rf'"(?:[^"\\]|\\.)*"|\b{SUFFIXED}\b'
    text = re.sub(sizes_outside_strings, lambda m: str(parse_size(m[0])) if m[1] else m[0], text)
    value = parse_json(text, "the value")
    return value if isinstance(value, dict | list) else text


def convert(flag: Flag, text: str) -> Value:
    """The typed value. Text that vLLM would refuse stays text, for the rules to report."""
    with contextlib.suppress(ValueError, OverflowError, TuneError):
        if flag.type == "bool":
            return TRUTH.get(text.lower(), text)
        if flag.type == "int":
            return int(text)
        if flag.type == "float":
            return float(text)
        if flag.type == "length" and text.strip().lower() in ("auto", "-1"):
            return "auto"
        if flag.type in ("size", "length"):
            return parse_size(text)
        if flag.type == "json" or (flag.type == "json-or-str" and text.lstrip().startswith("{")):
            return _parse_json_option(text)
    return text


def is_well_typed(flag: Flag, value: Value) -> bool:
    if (flag.nullable and value in ("", "None")) or (flag.type == "length" and value == "auto"):
        return True
    if flag.type == "json-or-str":
        return not (isinstance(value, str) and value.lstrip().startswith("{"))
    expected = dict if flag.keys is not None else PYTHON_TYPES.get(flag.type, object)
    return isinstance(value, expected) and (not flag.choices or value in flag.choices)


def merge(mapping: Value, path: list[str], value: Value) -> Value:
    """A copy of `mapping` with `value` at `path`: mappings merge and lists grow."""
    if path:
        base = mapping if isinstance(mapping, dict) else {}
        return {**base, path[0]: merge(base.get(path[0]), path[1:], value)}
    if isinstance(mapping, dict) and isinstance(value, dict):
        return mapping | {key: merge(mapping.get(key), [], item) for key, item in value.items()}
    if isinstance(mapping, list) and isinstance(value, list):
        return mapping + value
    return value


def without(mapping: Value, path: list[str]) -> Value:
    """A copy of `mapping` that lacks `path`; None when nothing is left."""
    if not path:
        return None
    if not isinstance(mapping, dict) or path[0] not in mapping:
        return mapping
    rest = {**mapping, path[0]: without(mapping[path[0]], path[1:])}
    if rest[path[0]] is None:
        del rest[path[0]]
    return rest or None


def look_up(mapping: Value, path: list[str]) -> Value:
    for key in path:
        mapping = mapping.get(key) if isinstance(mapping, dict) else None
    return mapping
