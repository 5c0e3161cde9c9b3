"""Run every rule that applies to a server's settings."""

from vllm_tune.rules import combinations, spelling
from vllm_tune.rules.finding import Finding, Subject


def check_settings(subject: Subject) -> list[Finding]:
    findings = [*spelling.RULES.check(subject), *combinations.RULES.check(subject)]
    return findings + check_target(subject)


def check_target(subject: Subject) -> list[Finding]:
    if not subject.facts:
        return []
    from vllm_tune.rules import cpu, fit  # these load the engine, which a translation never needs

    on_cpu = list(cpu.RULES.check(subject)) if subject.facts.cpu_host else []
    return [*fit.RULES.check(subject), *on_cpu]
