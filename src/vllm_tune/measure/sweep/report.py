"""A sweep's outcome in words, and as JSON."""

from typing import Any

from vllm_tune.documents.records import as_json
from vllm_tune.measure.sweep.search import Search
from vllm_tune.measure.sweep.space import decisions
from vllm_tune.measure.sweep.trial import Candidate, Trial
from vllm_tune.settings.launch import show

FORMAT_VERSION = 1


def describe(candidate: Candidate) -> str:
    changes = (f"{k} unset" if v is None else f"{k}={show(v)}" for k, v in candidate.items())
    return ", ".join(changes) or "the input"


def reproducing_options(candidate: Candidate) -> str:
    return " ".join(decision.option() for decision in decisions(candidate))


def outcome(search: Search, trial: Trial) -> str:
    if trial.failure:
        return f"failed: {trial.failure}"
    has_goodput = trial.runs[0].good_requests_per_s is not None
    goodput = f", {trial.mean('good_requests_per_s'):.2f} good requests/s" if has_goodput else ""
    predicted = search.predicted(trial.step)
    beside = f" (predicted {predicted.output_tokens_per_s:,.1f})" if predicted else ""
    return f"{trial.mean('output_tokens_per_s'):,.1f} tokens/s{beside}{goodput}"


def _confirmed_rate(search: Search, candidate: Candidate) -> float:
    own = [t for t in search.confirmed if t.step.candidate == candidate and not t.failure]
    return sum(trial.mean("output_tokens_per_s") for trial in own) / len(own)


def speedup(search: Search) -> float:
    return (
        _confirmed_rate(search, search.winner) / _confirmed_rate(search, {})
        if search.winner
        else 1.0
    )


def conclusions(search: Search) -> list[str]:
    verdict, workload = search.verdict, search.space.workload
    unit = "good requests/s" if workload.objectives else "tokens/s"
    figures = (
        f"{verdict.challenger_score:,.2f} against the input's {verdict.input_score:,.2f} {unit} in "
        f"{verdict.rounds} fresh round(s), where noise could explain {verdict.noise:,.2f}"
    )
    if search.winner:
        lines = [
            f"Measured {speedup(search):.2f}x the input's tokens/s with {describe(search.winner)}.",
            f"It scored {figures}.",
        ]
    elif len(search.screened) == 1:
        lines = ["Only the input was measured."]
    else:
        lines = ["The input is already as good as anything that was tried."]
        lines += [f"The best challenger scored {figures}."] if verdict.rounds else []
    if untried := search.untried_moves():
        lines.append(f"{untried} move(s) did not fit the budget.")
    if search.space.finds_concurrency:
        met, missed = search.concurrency_bounds()
        beyond = f"{missed} did not" if missed else "the budget allowed no more"
        lines.append(
            f"Highest concurrency that met the objectives at p99: {met or 'none'}; {beyond}."
        )
    if search.space.contexts:
        length = search.longest_context()
        lines.append(
            "Longest context that served: "
            f"{f'{length:,} tokens' if length else 'none was confirmed'}."
        )
    return lines


def results(search: Search) -> dict[str, Any]:
    return {
        "format_version": FORMAT_VERSION,
        "improved": bool(search.winner),
        "speedup": speedup(search),
        "winner": search.winner,
        "options": reproducing_options(search.winner),
        "confirmation": search.verdict._asdict(),
        "highest_concurrency": search.concurrency_bounds()[0]
        if search.space.finds_concurrency
        else None,
        "longest_context": search.longest_context(),
        "server_starts": sum(trial.start_s > 0 for trial in search.trials),
        "workload": search.space.workload._asdict(),
        "conclusions": conclusions(search),
        "trials": [
            {**as_json(t), "predicted": as_json(search.predicted(t.step))} for t in search.trials
        ],
    }
