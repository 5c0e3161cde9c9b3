"""Read back the comments with which our files say where each value came from."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from vllm_tune.formats.seal import read_seal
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
    """In an edited file any value may be the editor's, so only the user's own keep their remark."""
    seal = read_seal(text)
    for match in REMARK.finditer(text):
        origin = Origin[match["origin"].upper()]
        if origin is Origin.USER or not seal or seal.is_intact:
            key = match["removed"] or match["key"]
            yield Remark(key, is_env, origin, match["reason"], match["was"])
