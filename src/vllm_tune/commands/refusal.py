"""The error for a launch that cannot run, or cannot meet its objectives, with what would do."""

from vllm_tune.errors import CannotEstimateError, CannotRunError, TuneError
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import errors
from vllm_tune.search.fixes import advised
from vllm_tune.settings.ranks import TP

MOST_SHOWN = 6


def refusal(evaluation: Evaluation, title: str) -> TuneError:
    problems = errors(advised(evaluation))
    # A value of the wrong kind is bad input; the rest could run elsewhere.
    invalid = [finding for finding in problems if finding.code == "invalid-value"]
    first, *others = invalid or problems
    rest = "".join(f"\nAlso: {other.message}. {other.fix}" for other in others[: MOST_SHOWN - 1])
    scenario = evaluation.scenario
    if (gap := scenario.model_gap) and first.code in ("too-few-devices", "no-memory-for-cache"):
        unknown = f"Choosing another layout needs the model's shape. {gap.cause}. {gap.next_step}"
        has_memory = sum(gpu.memory_bytes for gpu in scenario.gpus) >= scenario.least_weights_bytes
        if has_memory and first.code == "no-memory-for-cache":
            cause = f"{title}: the weights need more ranks than {evaluation.effective.layout} has"
            return CannotEstimateError(cause, f"{unknown} Or --set {TP}=N.", "cannot-estimate")
        rest += f"\n{unknown}"
    kind = TuneError if invalid else CannotRunError
    return kind(f"{title}: {first.message}", first.fix + rest, first.code)
