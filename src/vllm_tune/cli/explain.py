"""Predict the memory budget, KV capacity and real defaults that a config gets on its first start.

examples:
  vllm-tune explain config.yml --gpu h100:2
  vllm-tune explain qwen3-8b-h100 --gpu l4 --set kv-cache-dtype=fp8"""

import argparse

from vllm_tune.cli import console, options
from vllm_tune.commands.explain import ExplainOptions, Explanation, explain
from vllm_tune.commands.inputs import Inputs
from vllm_tune.settings.launch import show
from vllm_tune.units import gib

USAGE = "%(prog)s [SOURCE] [options]"
BAR_WIDTH = 60


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_options(parser, ExplainOptions.declared())
    options.add_format(parser)


def run(args: argparse.Namespace) -> int:
    report = explain(options.read(ExplainOptions, args), Inputs(console.choose))
    for text in report.notes:
        console.note(text)
    if args.format == "json":
        console.print_json(report)
    else:
        console.say(f"{report.title}, {report.layout}, vLLM {report.vllm_version}")
        _print_memory(report)
        _print_verdict(report)
        _print_settings(report)
    return 3 if report.fits is False else 0


def _print_memory(report: Explanation) -> None:
    overhead = report.activation_bytes + report.runtime_bytes + report.graph_bytes
    cache = max(report.kv_cache_bytes, 0)
    unused = max(report.total_bytes - report.weights_bytes - overhead - cache, 0)
    detail = f"activations {gib(report.activation_bytes)}, graphs {gib(report.graph_bytes)}"
    parts = [
        ("#", "blue", "weights", report.weights_bytes, ""),
        ("+", "yellow", "overhead", overhead, detail if report.activation_bytes else ""),
        ("=", "green", "KV cache", cache, f"{report.kv_cache_blocks:,} blocks"),
        (".", "dim", "left free", unused, ""),
    ]
    whole = sum(part[3] for part in parts)
    bar = (
        console.paint(mark * round(BAR_WIDTH * size / whole), style)
        for mark, style, _, size, _ in parts
    )
    console.say(f"\nMemory of each rank, predicted, of {gib(report.total_bytes)}:")
    print(f"  [{''.join(bar)}]")
    console.table(
        [(f"{mark} {name}", gib(size).rjust(11), text) for mark, _, name, size, text in parts]
    )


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


def _print_settings(report: Explanation) -> None:
    console.say("\nEffective settings (* from the config or --set; the rest are vLLM's defaults):")
    cells = [
        f"{key} {show(value)}{'' if origin == 'default' else '*'}"
        for key, (value, origin) in report.settings.items()
    ]
    console.table(list(zip(cells[: len(cells) // 2], cells[len(cells) // 2 :], strict=True)))
    console.say(f"\n{report.basis}.", "")
