"""The line that marks a file as ours, and shows whether it was edited since."""

import re
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

FORMAT_VERSION = 1
SEAL = re.compile(
    r"^(?:#|<!--) vllm-tune: format (\d+), file (.+), set (\w+), checksum (\w+)"
    r"(?:, decided ([\w ]+))?(?: -->)?\n",
    re.MULTILINE,
)
# A value of ours: its comment, the lines that check the variables which it needs, and its own.
DECISION = re.compile(
    r"^# (?:repair|policy|measured): (?![\w.-]+ is left out;).*\n"
    r"(?:\[ -n .*\n)*[A-Za-z].*(?:\n[ -].*)*",
    re.MULTILINE,
)


class Seal(NamedTuple):
    format_version: int
    # The file's place in its set, such as `head/config.yml`.
    name: str
    # Shared by the files that were written together.
    set_id: str
    is_intact: bool
    # A mark for each value that we decided, which tells after an edit whether it still is ours.
    decided: Sequence[str] = ()


def checksum(text: str) -> str:
    """Blind to what editors do unasked: trailing spaces and blank lines at the end."""
    lines = "\n".join(line.rstrip() for line in text.rstrip().split("\n"))
    return f"{zlib.crc32(lines.encode(errors='replace')):08x}"


def mark_of(decision: re.Match[str]) -> str:
    return checksum(decision[0])[:4]


def vouch_for(text: str) -> str:
    """JSON has no comments, so this line in the script beside it stands in for its seal."""
    return f"# JSON checksum {checksum(text)}\n"


def seal_all(texts: Mapping[str, str]) -> dict[str, str]:
    set_id = checksum("".join(texts.values()))
    return {name: _sealed(name, text, set_id) for name, text in texts.items()}


def _sealed(name: str, text: str, set_id: str) -> str:
    if name.endswith(".json"):
        return text
    facts = (
        f"vllm-tune: format {FORMAT_VERSION}, file {name}, set {set_id}, checksum {checksum(text)}"
    )
    if marks := " ".join(map(mark_of, DECISION.finditer(text))):
        facts += f", decided {marks}"
    line = f"<!-- {facts} -->\n" if name.endswith(".md") else f"# {facts}\n"
    start = text.index("\n") + 1 if text.startswith("#!") else 0
    return text[:start] + line + text[start:]


def read_seal(text: str) -> Seal | None:
    if not (match := SEAL.search(text, 0, 4096)):
        return None
    body = text[: match.start()] + text[match.end() :]
    return Seal(
        int(match[1]), match[2], match[3], checksum(body) == match[4], (match[5] or "").split()
    )
