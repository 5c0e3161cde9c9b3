"""Names and values that the target release does not take."""

import functools
import math
import re
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Problem, RuleSet
from vllm_tune.settings.flags import Flag, FlagTable, releases_reading, releases_taking
from vllm_tune.settings.launch import TRUTH, Value, show
from vllm_tune.settings.placeholders import is_deferred
from vllm_tune.settings.ranks import DP, MOST_RANKS, PP, TP, is_past_limit
from vllm_tune.settings.release import Version, format_version, known_releases
from vllm_tune.settings.repairs import BECAME_FLAGS, REMOVED, REPAIRS, RETIRED
from vllm_tune.settings.values import is_well_typed

RULES: RuleSet[Evaluation] = RuleSet("Names and values")
EXPECTED = {
    "bool": "true or false",
    "int": "a whole number",
    "size": "a whole number, such as 8192 or 8K",
    "length": "a whole number or auto",
    "float": "a number",
    "json": "valid JSON",
    "json-or-str": "valid JSON",
}
AT_LEAST_ONE = re.compile(
    r".*-parallel-size|max-model-len|max-num-(seqs|batched-tokens)|block-size|nnodes"
    r"|stream-interval"
)
# The parser takes any text for these, and the engine refuses it later.
LATE_CHOICES = {"optimization-level": ("0", "1", "2", "3")}


@functools.lru_cache(maxsize=1024)
def _suggestion(name: str, known: Collection[str], closeness: float = 0.75) -> str:
    import difflib

    close = difflib.get_close_matches(name, sorted(known), 1, closeness)
    return f"Did you mean {close[0]}? " if close else ""


def _listed(releases: list[Version]) -> str:
    known = known_releases()
    is_unbroken = known.index(releases[-1]) - known.index(releases[0]) == len(releases) - 1
    names = list(map(format_version, releases))
    return f"{names[0]} to {names[-1]}" if is_unbroken and len(names) > 2 else ", ".join(names)


@functools.lru_cache(maxsize=1024)
def _unknown(path: str, siblings: tuple[str, ...], table: FlagTable) -> Problem:
    key = path.partition(".")[0]
    refused_since, hint = REMOVED.get(path, (None, ""))
    is_old = bool(refused_since and refused_since <= table.version < known_releases()[0])
    if not table.verified and not is_old:
        message = f"{path} is unverified: we have no flag table for vLLM {table.label}"
        fix = "With that vLLM on PATH, check it with --vllm-version installed."
        return Problem(key, message, fix, "warning")
    releases = releases_taking(path)
    takers = f"{_listed(releases)} take it" if releases else "no release that we know takes it"
    hint = hint or next((f"{r.reason.capitalize()}." for r in REPAIRS if r.path == path), "")
    hint = f"{hint} " if hint else _suggestion(path.rpartition(".")[2], siblings)
    message = f"vLLM {table.label} does not take {path}; {takers}"
    return Problem(
        key, message, f"{hint}To go on without it, remove it (in convert: --unset {path})."
    )


@RULES.rule("error")
def unknown_flag(evaluation: Evaluation) -> Iterator[Problem]:
    """The target release has no such flag, so vLLM exits at once. Underscores and unique
    abbreviations are fine. For a release that we have no table for, this is a warning."""
    for key in evaluation.launch.flags:
        if key not in evaluation.scenario.release.flags:
            yield _unknown(
                key, tuple(evaluation.scenario.release.flags), evaluation.scenario.release
            )


def _nested(
    path: str, value: Value, keys: Mapping[str, Any]
) -> Iterator[tuple[str, Value, Any, Any]]:
    """Each nested key's path, value, description (None if unknown) and siblings."""
    for name, item in value.items() if isinstance(value, dict) else ():
        described = keys.get(name)
        yield f"{path}.{name}", item, described, keys
        if described and "keys" in described:
            yield from _nested(f"{path}.{name}", item, described["keys"])


def _all_nested(evaluation: Evaluation) -> Iterator[tuple[str, Value, Any, Any]]:
    for key, value in evaluation.launch.flags.items():
        if (flag := evaluation.scenario.release.flags.get(key)) and flag.keys is not None:
            yield from _nested(key, value, flag.keys)


@RULES.rule("error")
def unknown_nested_key(evaluation: Evaluation) -> Iterator[Problem]:
    """A JSON option, such as `compilation-config`, has a key that the target release refuses."""
    for path, _, described, siblings in _all_nested(evaluation):
        if described is None:
            yield _unknown(path, tuple(siblings), evaluation.scenario.release)


def _expectation(flag: Flag, value: Value) -> str | None:
    """What the flag takes, if `value` is not that."""
    if flag.takes_list or flag.repeats:
        if len(value) > 1 and flag.takes_list and any(str(item).startswith("--") for item in value):
            return "items that do not look like flags"
        items = value
    elif isinstance(value, list) and flag.type != "json":
        return "a single value"
    else:
        items = [value]
    if flag.name == "lora-modules" and any(re.match(r"[^{=]+=\S+\s+\S+=", str(i)) for i in items):
        return "a list with one name=path in each item"
    if flag.name == "compilation-config" and value in LATE_CHOICES["optimization-level"]:
        return f"optimization-level {value} (-O{value}); this flag takes a JSON mapping"
    flag = flag._replace(choices=LATE_CHOICES[flag.name]) if flag.name in LATE_CHOICES else flag
    if not all(is_well_typed(flag, item) for item in items):
        return (
            f"one of {', '.join(map(str, flag.choices))}" if flag.choices else EXPECTED[flag.type]
        )
    if AT_LEAST_ONE.fullmatch(flag.name) and type(value) is int and not 1 <= value < 1 << 40:
        return "a whole number of at least 1"
    if flag.name == "gpu-memory-utilization" and type(value) is float and not 0 < value <= 1:
        return "a fraction above 0 and at most 1"
    if flag.name == "port" and type(value) is int and not 0 <= value <= 65535:
        return "a port from 0 to 65535"
    return "a finite number" if type(value) is float and math.isnan(value) else None


def _nested_expectation(described: Mapping[str, Any], value: Value) -> str | None:
    if choices := described.get("choices"):
        # Several of vLLM's validators fold case and dashes before they compare.
        fits = _fold(value) in map(_fold, choices)
        return None if fits else f"one of {', '.join(map(str, choices))}"
    kind, text = described.get("type"), str(value).lower()
    if kind == "bool" and text not in TRUTH:
        return EXPECTED[kind]
    if kind in ("int", "float") and not isinstance(value, int | float):
        return None if text.lstrip("-").replace(".", "", 1).isdecimal() else EXPECTED[kind]
    return "a mapping" if "keys" in described and not isinstance(value, dict) else None


def _fold(value: Value) -> str:
    return str(value).lower().replace("-", "_")


@RULES.rule("error")
def invalid_value(evaluation: Evaluation) -> Iterator[Problem]:
    """A value has the wrong type, is out of range, or is not one of the flag's choices."""
    release = evaluation.scenario.release
    if is_past_limit(evaluation.launch):
        key = max((TP, PP, DP), key=evaluation.launch.number)
        yield Problem(key, f"the layout is past our limit of {MOST_RANKS:,} ranks", "Use fewer.")
    flags = release.flags
    checked = [
        (key, value, flags[key], _expectation(flags[key], value))
        for key, value in evaluation.launch.flags.items()
        if key in flags
    ]
    checked += [
        (path, value, flags[path.partition(".")[0]], _nested_expectation(described, value))
        for path, value, described, _ in _all_nested(evaluation)
        if described and value is not None
    ]
    for path, value, flag, expected in checked:
        if expected and (isinstance(value, dict | list) or not is_deferred(value)):
            # A later release may have added the choice.
            is_unsure = expected.startswith("one of") and not release.verified
            # Text that should have been JSON may hold a secret, in a field that we cannot see.
            shown = (
                "malformed JSON"
                if show(value)[:1] == "{" and isinstance(value, str)
                else show(value)[:80]
            )
            message = f"{path} is {shown}, which vLLM {release.label} cannot use"
            yield Problem(flag.name, message, f"Use {expected}.", "warning" if is_unsure else None)


@RULES.rule("warning")
def unknown_variable(evaluation: Evaluation) -> Iterator[Problem]:
    """The target release does not read this `VLLM_*` variable. Unless a plug-in does, the setting
    has no effect. `convert` says so as it writes a file, so `check` repeats it for an unedited
    file only where a later release has dropped the variable."""
    table = evaluation.scenario.release
    for name, value in evaluation.launch.env.items():
        since, accepted = RETIRED.get(name, (table.version, value))
        if table.version >= since and value != accepted and not is_deferred(value):
            message = f"vLLM {table.label} refuses to start with {name}={value}"
            yield Problem(name, message, f"Remove it (in convert: --unset {name}).", "error")
        elif name.upper().startswith("VLLM_") and table.verified and name not in table.variables:
            yield _unread_variable(name, table)


@functools.lru_cache(maxsize=1024)
def _unread_variable(name: str, table: FlagTable) -> Problem:
    releases = releases_reading(name)
    message = f"vLLM {table.label} does not read {name}"
    successor = next((flag for old, flag in BECAME_FLAGS.items() if re.match(old, name)), None)
    if successor and table.takes(successor):
        hint = f"The flag {successor} makes this choice now. "
    else:
        hint = "" if releases else _suggestion(name.upper(), table.variables, closeness=0.9)
    message += f"; {_listed(releases)} did" if releases and releases[-1] < table.version else ""
    return Problem(name, message, f"{hint}Remove it (in convert: --unset {name}).")
