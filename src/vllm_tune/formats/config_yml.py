"""Render `config.yml`."""

import functools
import json
import re

from vllm_tune.documents import yaml_text
from vllm_tune.settings.argv import to_entries
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch, Origin, Setting, Value, show
from vllm_tune.settings.placeholders import names_in, unmark

PASSED_AT_LAUNCH = r"(?m)^# (\S+) needs .*, so serve\.sh passes it at launch$"


def comment(text: str) -> str:
    """One comment line. No character in `text` can end it."""
    unsafe = "[\0-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff\ufeff\ufffe\uffff]"
    line = text if text.isprintable() else re.sub(unsafe, lambda m: ascii(m[0])[1:-1], unmark(text))
    return f"# {line}\n"


def explanation(decision: Setting, given: Launch) -> str:
    """The origin and reason of a value that is not the recipe's."""
    before = (given.env if decision.is_variable else given.flags).get(decision.key)
    before = decision.was if before in (None, decision.value) else before
    was = ""
    if before is not None and before != decision.value and len(show(before)) <= 40:
        was = f" (was {show(before)})"
    removed = f"{decision.key} is left out; " if decision.value is None else ""
    origin = "" if decision.origin is Origin.SECRET else f"{decision.origin.label}: "
    return comment(f"{origin}{removed}{decision.reason}{was}")


def removals(launch: Launch, given: Launch, variables: bool) -> str:
    return "".join(
        explanation(decision, given)
        for decision in launch.decisions.values()
        if decision.value is None and decision.is_variable == variables
    )


def entry_text(key: str, value: Value, table: FlagTable) -> str:
    entries = to_entries(key, value, table)
    return _dump(json.dumps(entries, default=str)) if entries else ""


@functools.lru_cache(maxsize=8192)
def _dump(entries: str) -> str:
    # The emitter marks the end of a document after some block scalars; ours goes on.
    return yaml_text.dump(json.loads(entries)).replace("\n...\n", "\n")


def launch_flags(launch: Launch) -> dict[str, Value]:
    """The flags that hold a placeholder. YAML expands nothing, so serve.sh passes them."""
    return {key: value for key, value in launch.flags.items() if names_in(value)}


def render_config(launch: Launch, given: Launch, table: FlagTable) -> str:
    deferred = launch_flags(launch)
    parts, has_entries = [], False
    for key, value in launch.flags.items():
        if decision := launch.decisions.get(key):
            parts.append(explanation(decision, given))
        if key in deferred:
            names = ", ".join(f"${name}" for name in dict.fromkeys(names_in(value)))
            parts.append(comment(f"{key} needs {names}, so serve.sh passes it at launch"))
        elif entry := entry_text(key, value, table):
            parts.append(entry)
            has_entries = True
    # vLLM crashes on a file that holds only comments.
    return (
        "".join(parts) + ("" if has_entries else "{}\n") + removals(launch, given, variables=False)
    )
