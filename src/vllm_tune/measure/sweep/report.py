"""A sweep's outcome in words, as JSON, and as one self-contained HTML page."""

from collections.abc import Sequence
from html import escape
from pathlib import Path
from string import Template
from typing import Any

from vllm_tune.documents.records import as_json
from vllm_tune.measure.sweep.search import Search
from vllm_tune.measure.sweep.space import decisions
from vllm_tune.measure.sweep.trial import Candidate, Trial
from vllm_tune.settings.launch import show

FORMAT_VERSION = 1
WIDTH, HEIGHT, LEFT, BOTTOM, PAD = 460, 320, 64, 44, 16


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


def _kind(search: Search, trial: Trial) -> str:
    if not trial.step.candidate:
        return "input"
    return "winner" if trial.step.candidate == search.winner else "other"


def _frontier(points: Sequence[tuple[float, float]]) -> list[tuple[float, float]]:
    """The points that no other beats on both throughput and latency."""
    kept: list[tuple[float, float]] = []
    for point in sorted(points, key=lambda point: (-point[0], point[1])):
        if not kept or point[1] < kept[-1][1]:
            kept.append(point)
    return kept


def _chart(search: Search, figure: str, title: str, objective: float | None) -> str:
    shown = {
        n: t for n, t in enumerate(search.trials, 1) if not t.failure and t.step.phase != "context"
    }
    points = {n: (t.mean("output_tokens_per_s"), t.mean(figure)) for n, t in shown.items()}
    most_x = 1.1 * max(x for x, _ in points.values()) or 1
    most_y = 1.1 * max(objective or 0, *(y for _, y in points.values())) or 1

    def place(x: float, y: float) -> tuple[int, int]:
        return (
            round(LEFT + x / most_x * (WIDTH - LEFT - PAD)),
            round(HEIGHT - BOTTOM - y / most_y * (HEIGHT - BOTTOM - PAD)),
        )

    parts = []
    for quarter in range(5):
        x_value, y_value = (float(f"{most * quarter / 4.2:.2g}") for most in (most_x, most_y))
        x, y = place(x_value, y_value)
        parts.append(f'<path class="grid" d="M{LEFT} {y}H{WIDTH - PAD}"/>')
        parts.append(f'<text x="{LEFT - 6}" y="{y + 4}" text-anchor="end">{y_value:,g}</text>')
        parts.append(
            f'<text x="{x}" y="{HEIGHT - BOTTOM + 16}" text-anchor="middle">{x_value:,g}</text>'
        )
    if objective:
        parts.append(
            f'<path class="objective" d="M{LEFT} {place(0, objective)[1]}H{WIDTH - PAD}"/>'
        )
    line = " ".join("{},{}".format(*place(*point)) for point in _frontier(list(points.values())))
    parts.append(f'<polyline class="frontier" points="{line}"/>')
    for number, trial in shown.items():
        x, y = place(*points[number])
        tip = escape(
            f"{number}: {describe(trial.step.candidate)}, {trial.step.concurrency} at once"
        )
        parts.append(
            f'<circle class="{_kind(search, trial)}" cx="{x}" cy="{y}" '
            f'r="5"><title>{tip}</title></circle>'
        )
    parts.append(
        f'<text x="{WIDTH // 2}" y="{HEIGHT - 6}" text-anchor="middle">output tokens/s</text>'
    )
    svg = (
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" '
        f'aria-label="{title}">{"".join(parts)}</svg>'
    )
    return f"<figure><figcaption>{title}</figcaption>{svg}</figure>"


def _row(search: Search, number: int, trial: Trial) -> str:
    latencies = [
        "" if trial.failure else f"{trial.mean(f):,.0f}" for f in ("ttft_p99_ms", "tpot_p99_ms")
    ]
    cells = (
        number,
        trial.step.phase,
        describe(trial.step.candidate),
        trial.step.concurrency,
        outcome(search, trial),
        *latencies,
        trial.limit or "",
    )
    row = "".join(f"<td>{escape(str(cell))}</td>" for cell in cells)
    return f'<tr class="{_kind(search, trial)}">{row}</tr>'


def render_html(search: Search, model: str) -> str:
    workload = search.space.workload
    options = reproducing_options(search.winner)
    return Template(Path(__file__).with_name("report.html").read_text()).substitute(
        model=escape(model),
        workload=escape(" ".join(workload.options())),
        conclusions="".join(f"<p>{escape(line)}</p>" for line in conclusions(search)),
        options=f"<pre>{escape(options)}</pre>" if options else "",
        charts=_chart(search, "ttft_p99_ms", "Time to first token, p99 (ms)", workload.ttft_sla_ms)
        + _chart(search, "tpot_p99_ms", "Time per output token, p99 (ms)", workload.tpot_sla_ms),
        rows="\n".join(
            _row(search, number, trial) for number, trial in enumerate(search.trials, 1)
        ),
    )
