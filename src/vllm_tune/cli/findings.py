"""Print findings as text, or as GitHub's annotations."""

import sys
from collections.abc import Iterable

from vllm_tune.cli import console
from vllm_tune.rules.finding import Finding

STYLES = {"error": "red", "warning": "yellow", "note": "cyan"}


def print_findings(findings: Iterable[Finding], format_name: str) -> None:
    for finding in findings:
        print(_annotation(finding) if format_name == "github" else _text(finding))


def _text(finding: Finding) -> str:
    place = ":".join(str(part) for part in (finding.path, finding.line) if part)
    label = f"{finding.severity}[{finding.code}]"
    text = f"{place}: {label} {finding.message}" if place else f"{label} {finding.message}"
    if finding.fix:
        text += f"\n    {finding.fix}"
    painted = console.paint(label, STYLES[finding.severity])
    return console.wrap(text, sys.stdout, "    ").replace(label, painted, 1)


def _annotation(finding: Finding) -> str:
    def escape(text: object, also: str = "") -> str:
        return "".join(f"%{ord(c):02X}" if c in f"%\r\n{also}" else c for c in str(text))

    place = {"file": finding.path, "line": finding.line, "title": finding.code}
    properties = ",".join(f"{key}={escape(value, ':,')}" for key, value in place.items() if value)
    level = "notice" if finding.severity == "note" else finding.severity
    message = console.plain(f"{finding.message}. {finding.fix}")
    return f"::{level} {properties}::{escape(message)}"
