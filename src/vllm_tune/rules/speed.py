"""Whether the predicted speed meets the workload's objectives."""

from collections.abc import Iterator

from vllm_tune.engine.speed.figures import QUEUE_SHARE
from vllm_tune.engine.speed.performance import Performance
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import Problem, RuleSet
from vllm_tune.units import figure

RULES: RuleSet[Evaluation] = RuleSet("Speed, given a workload")
LATENCY_NAMES = {"ttft": "TTFT", "tpot": "TPOT", "itl": "gap"}
MORE_HARDWARE = "Relax it, or see what `vllm-tune size` lists."


@RULES.rule("error")
def rate_not_sustained(evaluation: Evaluation) -> Iterator[Problem]:
    """Requests arrive faster than the server is predicted to finish them, so the queue grows
    without end. A warning when the shortfall is within the prediction's error."""
    rate, found = evaluation.scenario.workload.target_qps, evaluation.performance
    if rate and found and found.sustained is False:
        is_near = found.requests_per_s * (1 + found.error.output_tokens_per_s) >= rate
        message = f"it keeps up {figure(found.requests_per_s)} of {rate:,g} requests/s (predicted)"
        yield Problem(None, message, MORE_HARDWARE, "warning" if is_near else None)


@RULES.rule("error")
def objective_missed(evaluation: Evaluation) -> Iterator[Problem]:
    """A predicted p99 latency is above its objective. A warning when it is within the
    prediction's error of it."""
    if not (found := evaluation.performance):
        return
    for name in found.missed:
        if name == "ttft" and found.sustained is False:
            continue  # the wait grows without end, which rate-not-sustained reports
        p99, objective = found.latency(name).p99, found.objectives[name]
        is_near = p99 <= objective * (1 + getattr(found.error, name))
        message = (
            f"the p99 {LATENCY_NAMES[name]} is {figure(p99)} ms (predicted), "
            f"and the objective is {objective:,g}"
        )
        yield Problem(None, message, MORE_HARDWARE, "warning" if is_near else None)


@RULES.rule("warning")
def objectives_unverified(evaluation: Evaluation) -> Iterator[Problem]:
    """Objectives or a rate were stated, and there is no prediction of speed to hold them to."""
    workload = evaluation.scenario.workload
    if (workload.objectives or workload.target_qps) and (gap := evaluation.speed_gap):
        fix = gap.next_step or "Measure it with `vllm-tune sweep`."
        yield Problem(None, f"the objectives were not evaluated: {gap.cause}", fix)


@RULES.rule("note")
def requests_queue(evaluation: Evaluation) -> Iterator[Problem]:
    """Under the stated load, many requests are predicted to wait before they start."""
    found = evaluation.performance
    if found and found.sustained is not False and is_queueing(found):
        message = (
            f"{found.waiting:,.0f} of {found.running + found.waiting:,.0f} requests wait in the "
            f"queue, for a first token after {figure(found.ttft_ms.p50)} ms (predicted)"
        )
        yield Problem(None, message, "More replicas or more memory would shorten the wait.")


def is_queueing(performance: Performance) -> bool:
    return performance.waiting >= max(QUEUE_SHARE * (performance.running + performance.waiting), 1)
