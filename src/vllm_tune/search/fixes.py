"""The nearest changes that make a launch work. Each has been evaluated."""

from typing import NamedTuple

from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding


class Fix(NamedTuple):
    options: str
    outcome: str
    changes_quality: bool = False

    def __str__(self) -> str:
        caution = "; check output quality" if self.changes_quality else ""
        return f"{self.options} ({self.outcome}{caution})"


def fixes(evaluation: Evaluation) -> tuple[Fix, ...]:
    from vllm_tune.engine.remedies import remedies

    if not (found := evaluation.estimate) or not found.failure:
        return ()
    scenario = evaluation.scenario
    return tuple(
        Fix(*fix) for fix in remedies(evaluation.launch, scenario, found, scenario.variants)
    )


def advised(evaluation: Evaluation) -> tuple[Finding, ...]:
    """The evaluation's findings, with the fixes that work in place of general advice."""
    if not (found := fixes(evaluation)):
        return evaluation.findings
    first, advice = evaluation.errors[0], f"Try {'; or '.join(map(str, found))}."
    return tuple(f._replace(fix=advice) if f is first else f for f in evaluation.findings)
