"""`test`, `[` and `[[`: true, false, or None where only a run could tell."""

import fnmatch
import operator
import re
from collections.abc import Sequence

from vllm_tune.formats.bash.expansion import is_empty
from vllm_tune.settings.placeholders import is_deferred

LONGEST_TEST = 64
NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}


def negated(truth: bool | None) -> bool | None:
    return None if truth is None else not truth


def matches(text: str, pattern: str) -> bool | None:
    if pattern == "*":
        return True
    return None if is_deferred([text, pattern]) else fnmatch.fnmatchcase(text, pattern)


def holds(words: Sequence[str], takes_patterns: bool) -> bool | None:
    if len(words) > LONGEST_TEST:
        return None
    for joiners, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if middle := next((i for i, word in enumerate(words) if word in joiners), 0):
            sides = {holds(side, takes_patterns) for side in (words[:middle], words[middle + 1 :])}
            return decisive if decisive in sides else None if None in sides else not decisive
    match words:
        case []:
            return False
        case [text] | ["-n", text]:
            return negated(is_empty(text))
        case ["-z", text]:
            return is_empty(text)
        case [left, "=" | "==" | "!=" as relation, right] if not is_deferred([left, right]):
            is_equal = matches(left, right) if takes_patterns else left == right
            return negated(is_equal) if relation == "!=" else is_equal
        case [left, relation, right] if relation in NUMERIC:
            are_numbers = re.fullmatch(r"-?\d{1,18} -?\d{1,18}", f"{left} {right}")
            return NUMERIC[relation](int(left), int(right)) if are_numbers else None
        case ["!", *rest]:
            return negated(holds(rest, takes_patterns))
    return None
