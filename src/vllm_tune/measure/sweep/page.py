"""A sweep's trials as one self-contained HTML page."""

from collections.abc import Iterator, Sequence
from html import escape

from vllm_tune.documents.charts import Dot, Series, html_page, html_table, svg_chart
from vllm_tune.measure.sweep.report import conclusions, describe, reproducing_options
from vllm_tune.measure.sweep.search import Search
from vllm_tune.measure.sweep.trial import Trial
from vllm_tune.units import figure

LATENCIES = {"ttft": "Time to first token, p99 (ms)", "tpot": "Time per output token, p99 (ms)"}
FIGURES = {"output_tokens_per_s": "Tokens/s", "ttft_p99_ms": "TTFT", "tpot_p99_ms": "TPOT"}


def render(search: Search, model: str) -> str:
    options = reproducing_options(search.winner)
    heading = ("#", "Phase", "Changes", "At once", *FIGURES.values(), "Limit")
    sections = (
        f"<p><code>{escape(' '.join(search.space.workload.options()))}</code></p>",
        *(f"<p>{escape(line)}</p>" for line in conclusions(search)),
        f"<pre>{escape(options)}</pre>" if options else "",
        "<h2>Latency against throughput</h2>",
        f'<div class="charts">{"".join(_chart(search, name) for name in LATENCIES)}</div>',
        "<h2>Trials</h2><p>Measured (and predicted). Latencies are p99, in ms.</p>",
        html_table(heading, (_row(search, *numbered) for numbered in enumerate(search.trials, 1))),
    )
    return html_page(f"Sweep of {model}", "\n".join(sections))


def _row(search: Search, number: int, trial: Trial) -> list[str]:
    step, predicted = trial.step, search.predicted(trial.step)
    cells = [str(number), step.phase, describe(step.candidate), str(step.concurrency)]
    for name in FIGURES:
        measured = "failed" if trial.failure else figure(trial.mean(name))
        cells.append(f"{measured} ({figure(getattr(predicted, name))})" if predicted else measured)
    return [*cells, trial.failure or trial.limit or ""]


def _chart(search: Search, latency: str) -> str:
    name = f"{latency}_p99_ms"
    dots: dict[str, list[Dot]] = {"predicted": [], "other": [], "input": [], "winner": []}
    for number, trial in enumerate(search.trials, 1):
        step = trial.step
        if trial.failure or step.phase == "context":
            continue
        tip = f"{number}: {describe(step.candidate)}, {step.concurrency} at once"
        kind = "winner" if step.candidate == search.winner else "other"
        dot = Dot(trial.mean("output_tokens_per_s"), trial.mean(name), tip)
        dots[kind if step.candidate else "input"].append(dot)
        if predicted := search.predicted(step):
            dots["predicted"].append(
                Dot(predicted.output_tokens_per_s, getattr(predicted, name), tip)
            )
    measured = [*dots["other"], *dots["input"], *dots["winner"]]
    series = [
        Series("frontier", "blue", list(_frontier(measured)), dot_radius=0),
        Series("predicted", "violet", dots.pop("predicted"), has_line=False),
        *(
            Series(kind, colour, own, has_line=False, dot_radius=5)
            for (kind, own), colour in zip(dots.items(), ("grey", "amber", "green"), strict=True)
        ),
    ]
    objective = search.space.workload.objectives.get(latency)
    return svg_chart(LATENCIES[latency], "output tokens/s", series, objective)


def _frontier(dots: Sequence[Dot]) -> Iterator[Dot]:
    """Those that no other beats on both throughput and latency."""
    lowest = float("inf")
    for dot in sorted(dots, key=lambda dot: (-dot.x, dot.y)):
        if dot.y < lowest:
            lowest = dot.y
            yield dot
