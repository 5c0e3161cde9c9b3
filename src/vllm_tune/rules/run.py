"""Run every rule that applies to an evaluation."""

from collections.abc import Iterator

from vllm_tune.rules import combinations, spelling
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Finding


def start_rules(evaluation: Evaluation) -> Iterator[Finding]:
    yield from spelling.RULES.check(evaluation)
    yield from combinations.RULES.check(evaluation)
    if evaluation.scenario.is_blank:
        return
    from vllm_tune.rules import cpu, fit, loading  # these load the engine

    yield from loading.RULES.check(evaluation)
    yield from fit.RULES.check(evaluation)
    if evaluation.scenario.cpu_host:
        yield from cpu.RULES.check(evaluation)


def speed_rules(evaluation: Evaluation) -> Iterator[Finding]:
    if evaluation.scenario.workload and not evaluation.errors:
        from vllm_tune.rules import speed

        yield from speed.RULES.check(evaluation)
