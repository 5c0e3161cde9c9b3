"""An explanation as one self-contained HTML page."""

from collections.abc import Iterable, Iterator, Sequence
from html import escape

from vllm_tune.cli import speed_text
from vllm_tune.commands.explain import Explanation
from vllm_tune.documents.charts import Dot, Series, html_page, html_table, stacked_bar, svg_chart
from vllm_tune.engine.speed.curve import LoadPoint
from vllm_tune.engine.speed.performance import Performance
from vllm_tune.settings.launch import show
from vllm_tune.units import figure, gib

MEMORY_COLOURS = ("blue", "amber", "green", "grey")
STEP_COLOURS = ("blue", "cyan", "amber", "violet", "green", "grey")
# A stated load this far beyond the curve would squeeze the curve out of sight.
FARTHEST_DOT = 2


def render(report: Explanation) -> str:
    return html_page(report.title, "\n".join(_sections(report)))


def _paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def _list(items: Iterable[str]) -> str:
    return f"<ul>{''.join(f'<li>{escape(item)}</li>' for item in items)}</ul>"


def _sections(report: Explanation) -> Iterator[str]:
    yield _paragraph(f"{report.layout}, vLLM {report.vllm_version}. Every figure is a prediction.")
    yield f"<h2>Memory of each rank: {escape(report.verdict)}</h2>"
    parts = zip(report.memory_parts.items(), MEMORY_COLOURS, strict=True)
    yield stacked_bar([(f"{name} {gib(size)}", colour, size) for (name, size), colour in parts])
    yield _paragraph(
        f"{report.kv_cache_tokens:,} KV tokens, give or take {gib(report.uncertainty_bytes)}. "
        f"{report.basis}."
    )
    remarks = [f"{found.severity}: {found.message}. {found.fix}" for found in report.findings]
    remarks += (f"not evaluated: {gap}" for gap in report.unmodelled)
    remarks += (f"fix: {fix}" for fix in report.fixes)
    if remarks:
        yield f"<h2>Findings</h2>{_list(remarks)}"
    if report.performance:
        yield from _speed(report, report.performance)
    elif report.no_performance:
        yield f"<h2>Speed</h2>{_paragraph(f'Not predicted: {report.no_performance}.')}"
    yield "<h2>Effective settings</h2>"
    settings = ((key, show(value), origin) for key, (value, origin) in report.settings.items())
    yield html_table(("Setting", "Value", "From"), settings)


def _speed(report: Explanation, found: Performance) -> Iterator[str]:
    yield f"<h2>Speed for {escape(speed_text.load_line(report, found))}</h2>"
    yield _paragraph(f"{speed_text.throughput_line(found)} {speed_text.limit_line(found)}")
    yield html_table(speed_text.LATENCY_HEADING, speed_text.latency_rows(found))
    yield _paragraph(speed_text.BAND) + (_list(found.caveats) if found.caveats else "")
    yield "<h2>Where a step's time goes</h2>"
    shares = zip(speed_text.step_shares(found), STEP_COLOURS, strict=False)
    yield stacked_bar([(f"{name} {share:.0%}", colour, share) for (name, share), colour in shares])
    load = found.target_qps or report.stated_workload.concurrency
    charts = "".join(_charts(report.load_curve, found, load))
    yield f'<h2>Latency against load, in a steady state</h2><div class="charts">{charts}</div>'


def _charts(curve: Sequence[LoadPoint], found: Performance, load: float | None) -> Iterator[str]:
    axis = speed_text.load_name(curve[0])

    def line(label: str, colour: str, values: Iterable[float]) -> Series:
        dots = [
            Dot(point.load, value, f"{point.load:,g} {axis}: {figure(value)}")
            for point, value in zip(curve, values, strict=True)
        ]
        return Series(label, colour, dots)

    def own(label: str, value: float) -> Series:
        is_shown = load and load <= FARTHEST_DOT * curve[-1].load and found.sustained is not False
        dots = [Dot(load, value, figure(value))] if load and is_shown else []
        return Series(label, "amber", dots, has_line=False, dot_radius=5)

    for name in speed_text.shown_latencies(found):
        latencies = [getattr(point, f"{name}_ms") for point in curve]
        series = [
            line("p99", "blue", (latency.p99 for latency in latencies)),
            line("p50", "grey", (latency.p50 for latency in latencies)),
            own("this workload's p99", found.latency(name).p99),
        ]
        title = f"{speed_text.LATENCIES[name]} (ms)"
        yield svg_chart(title, axis, series, found.objectives.get(name))
    rates = line("predicted", "green", (point.output_tokens_per_s for point in curve))
    title = "Output tokens/s" if found.output_tokens > 1 else "Requests/s"
    yield svg_chart(title, axis, [rates, own("this workload", found.output_tokens_per_s)])
