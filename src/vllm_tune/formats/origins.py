"""Read back the comments with which our files say where each value came from."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from vllm_tune.formats.seal import DECISION, Seal, mark_of, read_seal
from vllm_tune.settings.launch import Origin

REMARK = re.compile(
    r"^# (?P<origin>repair|policy|measured|user): (?:(?P<removed>[\w.-]+) is left out; )?"
    r"(?P<reason>.*?)(?: \(was (?P<was>.*)\))?\n"
    # A value follows its comment, after the lines that check the variables which it needs.
    r"(?(removed)|(?:\[ -n .*\n)*(?:export )?(?P<key>\w[\w.-]*))",
    re.MULTILINE,
)


class Remark(NamedTuple):
    key: str
    is_variable: bool
    origin: Origin
    reason: str
    # What the source had, as it is typed; None if it had nothing.
    was: str | None


def read_remarks(text: str, is_env: bool) -> Iterator[Remark]:
    """A remark on a value that was edited since says nothing of it."""
    seal = read_seal(text)
    for match in REMARK.finditer(text):
        origin, key = Origin[match["origin"].upper()], match["removed"] or match["key"]
        if not seal or seal.is_intact or _still_holds(match, key, seal):
            yield Remark(key, is_env, origin, match["reason"], match["was"])


def _still_holds(remark: re.Match[str], key: str, seal: Seal) -> bool:
    name = re.escape(key.removeprefix("no-")).replace("\\-", "[-_]")
    times = len(re.findall(rf"(?m)^(?:export |no[-_])?{name}[.:=]", remark.string))
    if remark["removed"]:
        return times == 0
    decision = DECISION.match(remark.string, remark.start())
    is_unchanged = decision is not None and mark_of(decision) in seal.decided and times == 1
    return is_unchanged or remark["origin"] == "user"
