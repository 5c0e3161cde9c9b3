"""Predict the memory, real defaults and, given a workload, the speed that a config will get.

examples:
  vllm-tune explain config.yml --gpu h100:2
  vllm-tune explain qwen3-8b-h100 --gpu l4 --set kv-cache-dtype=fp8
  vllm-tune explain config.yml --cpu xeon6 --concurrency 48 --tpot-sla-ms 100 --format html"""

import argparse
from collections.abc import Sequence

from vllm_tune.cli import console, explain_page, options, speed_text
from vllm_tune.commands.explain import ExplainOptions, Explanation, explain
from vllm_tune.commands.inputs import Inputs
from vllm_tune.documents.charts import text_bar, ticks
from vllm_tune.engine.speed.curve import LoadPoint
from vllm_tune.engine.speed.performance import Performance
from vllm_tune.rules.finding import errors
from vllm_tune.settings.launch import show
from vllm_tune.units import figure, gib

USAGE = "%(prog)s [SOURCE] [options]"
BAR_WIDTH, CURVE_WIDTH = 60, 18
MEMORY_MARKS = (("#", "blue"), ("+", "yellow"), ("=", "green"), (".", "dim"))


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_options(parser, ExplainOptions.declared())
    options.add_format(parser, "html")


def run(args: argparse.Namespace) -> int:
    report = explain(options.read(ExplainOptions, args), Inputs(console.choose))
    for text in report.notes:
        console.note(text)
    if args.format == "json":
        console.print_json(report)
    elif args.format == "html":
        print(console.plain(explain_page.render(report)), end="")
    else:
        console.say(f"{report.title}, {report.layout}, vLLM {report.vllm_version}")
        _print_memory(report)
        _print_verdict(report)
        if report.performance:
            _print_speed(report, report.performance)
            _print_curve(report.load_curve, report.performance)
        elif report.no_performance:
            console.say(f"\nSpeed is not predicted: {report.no_performance}.")
        _print_settings(report)
    return 3 if errors(report.findings) else 0


def _print_memory(report: Explanation) -> None:
    detail = f"activations {gib(report.activation_bytes)}, graphs {gib(report.graph_bytes)}"
    details = {
        "weights": f"with {gib(report.lora_bytes)} of LoRA slots" if report.lora_bytes else "",
        "overhead": detail if report.activation_bytes else "",
        "KV cache": f"{report.kv_cache_blocks:,} blocks",
    }
    whole, bar, rows = sum(report.memory_parts.values()), "", []
    for (name, size), (mark, style) in zip(report.memory_parts.items(), MEMORY_MARKS, strict=True):
        bar += console.paint(mark * round(BAR_WIDTH * size / whole), style)
        rows.append((f"{mark} {name}", gib(size).rjust(11), details.get(name, "")))
    console.say(f"\nMemory of each rank, predicted, of {gib(report.total_bytes)}:")
    print(f"  [{bar}]")
    console.table(rows)


def _print_verdict(report: Explanation) -> None:
    style = "red" if report.fits is False else "green" if report.verdict == "fits" else "yellow"
    spare = f"{gib(abs(report.spare_bytes))} {'to spare' if report.spare_bytes >= 0 else 'short'}"
    detail = f"cache {spare}, give or take {gib(report.uncertainty_bytes)}"
    if report.verdict == "refused" or (report.fits is False and report.spare_bytes >= 0):
        detail = "vLLM would not serve this; the errors below say why"
    print(f"\n{console.paint(report.verdict.capitalize(), style)}: {detail}.")
    if report.kv_cache_tokens and report.verdict != "refused":
        console.say(
            f"  {report.kv_cache_tokens:,} KV tokens; maximum concurrency for "
            f"{report.max_model_len:,} tokens per request: {report.max_concurrency:.2f}x"
        )
    if (load := report.workload).requests_at_once is not None:
        console.say(
            f"  {load.requests_at_once:,} requests of {load.request_tokens:,} tokens fit at once; "
            f"a prompt takes {load.prefill_steps_under_load} step(s)."
        )
    for gap in report.unmodelled:
        console.say(f"  not evaluated: {gap}", "    ")
    for finding in report.findings:
        is_listed = finding.severity == "error" and report.fixes
        advice = "" if is_listed else finding.fix
        console.say(f"  {finding.severity}: {finding.message}. {advice}".rstrip(), "    ")
    if report.fixes:
        console.say("\nNearest fixes:")
        for fix in report.fixes:
            console.say(f"  {fix}", "    ")


def _print_speed(report: Explanation, found: Performance) -> None:
    console.say(f"\nSpeed, predicted, for {speed_text.load_line(report, found)}:")
    console.say(f"  {speed_text.throughput_line(found)}")
    console.table(_flush_right([speed_text.LATENCY_HEADING, *speed_text.latency_rows(found)]))
    shares = sorted(speed_text.step_shares(found), key=lambda part: -part[1])
    console.say(f"  {speed_text.limit_line(found)}")
    console.say(f"  A step's time: {', '.join(f'{name} {share:.0%}' for name, share in shares)}.")
    for text in (*(f"{caveat}." for caveat in found.caveats), speed_text.BAND):
        console.say(f"  {text}")


def _print_curve(curve: Sequence[LoadPoint], found: Performance) -> None:
    unit = "tokens/s" if found.output_tokens > 1 else "requests/s"
    rows = [[speed_text.load_name(curve[0]), unit]]
    rows += ([f"{point.load:,g}", figure(point.output_tokens_per_s)] for point in curve)
    rows = _flush_right(rows, first=0, last=2)
    # Two latencies fit a line, and those with an objective come first.
    names = sorted(speed_text.shown_latencies(found), key=lambda name: name not in found.objectives)
    for name in names[:2]:
        values = [getattr(point, f"{name}_ms").p99 for point in curve]
        objective = found.objectives.get(name)
        top = ticks(max(values))[-1]
        rows[0].append(f"{speed_text.LATENCIES[name]} p99, 0 to {top:,.10g} ms")
        for row, value in zip(rows[1:], values, strict=True):
            row.append(f"{figure(value):>6} {text_bar(value, top, CURVE_WIDTH, objective)}")
    key = " (| is the objective)" if found.objectives else ""
    console.say(f"\nLatency against load, in a steady state up to saturation{key}:")
    console.table(rows)


def _flush_right(rows: Sequence[Sequence[str]], first: int = 1, last: int = 5) -> list[list[str]]:
    """With the figures in these columns lined up by their last digit."""
    widths = {column: max(len(row[column]) for row in rows) for column in range(first, last)}
    return [[cell.rjust(widths.get(n, 0)) for n, cell in enumerate(row)] for row in rows]


def _print_settings(report: Explanation) -> None:
    console.say("\nEffective settings (* from the config or --set; the rest are vLLM's defaults):")
    cells = [
        f"{key} {show(value)}{'' if origin == 'default' else '*'}"
        for key, (value, origin) in report.settings.items()
    ]
    console.table(list(zip(cells[: len(cells) // 2], cells[len(cells) // 2 :], strict=True)))
    console.say(f"\n{report.basis}.", "")
