"""Findings, and the rules that produce them."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from vllm_tune.settings.launch import Change, Place
from vllm_tune.settings.placeholders import unmark
from vllm_tune.settings.secrets import redact

Severity = Literal["error", "warning", "note"]
Checked = TypeVar("Checked")


class Finding(NamedTuple):
    code: str
    severity: Severity
    key: str | None
    message: str
    fix: str
    path: str | None = None
    line: int | None = None
    change: Change | None = None


class Problem(NamedTuple):
    """What a rule yields. Its code comes from the rule, and so does its usual severity."""

    key: str | None
    message: str
    fix: str
    severity: Severity | None = None
    place: Place | None = None
    # Settings that may mend it. They are shown only once an evaluation says that they do.
    change: Change | None = None


class Rule(NamedTuple):
    code: str
    severity: Severity
    explanation: str
    find: Callable[[Any], Iterable[Problem]]


class RuleSet(Generic[Checked]):
    """A rule's name is its code, and its docstring is its entry in docs/rules.md."""

    def __init__(self, title: str) -> None:
        self.title = title
        self.rules: list[Rule] = []

    def rule(self, severity: Severity) -> Callable[[Callable[[Checked], Iterable[Problem]]], Rule]:
        def register(find: Callable[[Checked], Iterable[Problem]]) -> Rule:
            explanation = " ".join((find.__doc__ or "").split())
            self.rules.append(Rule(find.__name__.replace("_", "-"), severity, explanation, find))
            return self.rules[-1]

        return register

    def check(self, evaluation: Checked) -> Iterator[Finding]:
        for rule in self.rules:
            for problem in rule.find(evaluation):
                message, fix = (redact(unmark(text)) for text in (problem.message, problem.fix))
                severity = problem.severity or rule.severity
                yield Finding(
                    rule.code,
                    severity,
                    problem.key,
                    message,
                    fix,
                    path=problem.place.path if problem.place else None,
                    line=problem.place.line if problem.place else None,
                    change=problem.change,
                )


def errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]
