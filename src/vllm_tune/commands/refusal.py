"""The error for a launch that cannot run, or cannot meet its objectives, with what would do."""

from dataclasses import replace

from vllm_tune.commands.inputs import Target
from vllm_tune.commands.translate import before_policies
from vllm_tune.errors import CannotEstimateError, CannotRunError, TuneError
from vllm_tune.hardware.accelerators import largest_server, named_accelerator, whole_device_ids
from vllm_tune.rules.evaluation import Evaluation
from vllm_tune.rules.finding import errors
from vllm_tune.search.fixes import advised
from vllm_tune.search.knobs import Freedom
from vllm_tune.search.sizing import Sizing, smallest
from vllm_tune.settings.launch import Change
from vllm_tune.settings.ranks import TP

MOST_SHOWN = 6
SEE_SIZE = "`vllm-tune size` compares all hardware."


def refusal(evaluation: Evaluation, title: str, target: Target, may_split: bool) -> TuneError:
    """`target` has the whole host and load, of which the evaluation may have only a share."""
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
    if not evaluation.errors:  # it starts, and is too slow
        cause = "; ".join(problem.message for problem in problems)
        title += "" if scenario.workload == target.workload else ", under its share of the load"
        whole = replace(scenario, host=target.host, workload=target.workload)
        advice = _what_would_do(replace(evaluation, scenario=whole), Freedom(servers=may_split))
        return CannotRunError(f"{title}: at best {cause}", advice, first.code)
    kind = TuneError if invalid else CannotRunError
    return kind(f"{title}: {first.message}", first.fix + rest, first.code)


def _what_would_do(evaluation: Evaluation, freedom: Freedom) -> str:
    """The fewest of the target's own GPUs, else of any of that vendor's."""
    scenario = evaluation.scenario
    source = replace(evaluation, launch=before_policies(evaluation.launch, scenario.release))
    own = [largest_server(scenario.gpus[0]) if scenario.gpus else ()]
    named = map(named_accelerator, whole_device_ids())
    others = [largest_server(gpu) for gpu in named if gpu.platform == scenario.platform]
    for kinds in (own, others):
        tried = (replace(source, scenario=replace(scenario, gpus=gpus)) for gpus in kinds)
        sizings = [found for each in tried if isinstance(found := smallest(each, freedom), Sizing)]
        if best := min(sizings, key=lambda sizing: sizing.units, default=None):
            gpus = best.server.source.scenario.gpus
            words = [f"--gpu {gpus[0].id or gpus[0].name}:{len(gpus)}"] if gpus else []
            words += [f"--replicas {best.machines}"] if best.machines > 1 else []
            chosen = Change(tuple(s for change in best.server.changes for s in change.settings))
            words.append(chosen.applied_to(source.launch).options())
            return f"{' '.join(words).strip()} is predicted to meet it. {SEE_SIZE}"
    kind = "this vendor's GPUs" if scenario.gpus else "such hosts"
    return f"No number of {kind} is predicted to meet it, so relax it. {SEE_SIZE}"
