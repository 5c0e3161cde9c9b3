"""Rewrite the lines whose meaning is certain, and leave every other byte alone."""

import codecs
import re
from collections.abc import Collection
from pathlib import Path

from vllm_tune.documents.text import decode, read_bytes
from vllm_tune.formats.config_file import Reading, parse_entries, read_entry, to_config
from vllm_tune.formats.config_yml import entry_text
from vllm_tune.rules.finding import Finding
from vllm_tune.settings.flags import FlagTable
from vllm_tune.settings.launch import Launch
from vllm_tune.settings.repairs import repair

REPAIRED_CODES = ("unknown-flag", "unknown-nested-key", "invalid-value")
# Quoted text is skipped, so that a `#` inside it is no comment.
COMMENT = re.compile(r""""(?:[^"\\]|\\.)*"|'[^']*'|(?:^|\s)(#.*)""")


def fixed_files(findings: Collection[Finding], table: FlagTable) -> dict[Path, str]:
    """New text for each file of one config's findings that can be repaired."""
    fixed = {}
    for path in dict.fromkeys(finding.path or "" for finding in findings):
        own = [finding for finding in findings if finding.path == path]
        if own[0].code == "unreadable":
            continue
        data = read_bytes(path)
        text = new = decode(data, path)
        if not path.endswith(".sh"):
            new = _fix_config(text, path, own, table)
        if any(finding.code == "file-encoding" for finding in own):
            fixed[Path(path)] = new
        elif new != text:
            mark = "\ufeff" if data.startswith(codecs.BOM_UTF8) else ""
            fixed[Path(path)] = mark + (new.replace("\n", "\r\n") if b"\r\n" in data else new)
    return fixed


def _fix_config(text: str, path: str, findings: list[Finding], table: FlagTable) -> str:
    readings = [read_entry(entry, table) for entry in parse_entries(text, path) or ()]
    reported = {(finding.line, finding.code) for finding in findings}
    keys = [reading.key for reading in readings]
    lines = text.removesuffix("\n").split("\n")
    for reading in reversed(readings):
        entry = reading.entry
        block = lines[entry.line - 1 : entry.last_line]
        # Anchors, flow mappings and repeated flags tie a line to others.
        stands_alone = block[0].lstrip("\"'").startswith(entry.key) and keys.count(reading.key) == 1
        if not stands_alone or re.search(r"(?<!\S)&\w", "\n".join(block)):
            continue
        meant = _meaning(reading, reported, table)
        if meant is not None and not (meant.flags.keys() - {reading.key}) & set(keys):
            new = "".join(entry_text(key, value, table) for key, value in meant.flags.items())
            lines[entry.line - 1 : entry.last_line] = _with_comments(new.splitlines(), block)
    new_text = "\n".join(lines) + "\n" * text.endswith("\n")
    return new_text if parse_entries(new_text, path) else text


def _meaning(
    reading: Reading, reported: set[tuple[int | None, str]], table: FlagTable
) -> Launch | None:
    line, written = reading.entry.line, to_config([reading])
    if any((line, code) in reported for code in REPAIRED_CODES):
        repaired = repair(written, table)
        return repaired if repaired.flags != written.flags else None
    is_certain = reading.trap != "null-value" and "." not in reading.entry.key
    return written if is_certain and (line, reading.trap) in reported else None


def _with_comments(new: list[str], old: list[str]) -> list[str]:
    comments = [match[1] for line in old for match in COMMENT.finditer(line) if match[1]]
    if len(old) == len(new) == len(comments) == 1:
        return [f"{new[0]}  {comments[0]}"]
    return [*comments, *new]
