"""Name why a server failed to start, or the limit that binds it, and the change that lifts it.

examples:
  kubectl logs deploy/llama | vllm-tune doctor --log -
  vllm-tune doctor --url http://127.0.0.1:8000 --config config.yml --detect-hardware
  vllm-tune doctor --url http://127.0.0.1:8000 http://127.0.0.1:8001 --workload-out load.yml"""

import argparse
from collections.abc import Iterator, Mapping

from vllm_tune.cli import console, options
from vllm_tune.cli.findings import print_findings
from vllm_tune.commands.diagnose import DiagnoseOptions, Diagnosis, diagnose
from vllm_tune.measure.doctor.symptoms import Figure
from vllm_tune.rules.finding import errors

USAGE = "%(prog)s [--log FILE] [--url URL... | --metrics FILE...] [options]"
SPEED_LABELS = {
    "ttft_ms": "Mean TTFT (ms)",
    "tpot_ms": "Mean TPOT (ms)",
    "output_tokens_per_s": "Output tokens/s",
}


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_options(parser, DiagnoseOptions.declared())
    options.add_format(parser)


def run(args: argparse.Namespace) -> int:
    with console.progress("Examining") as update:
        report = diagnose(options.read(DiagnoseOptions, args), update)
    for text in report.notes:
        console.note(text)
    if args.format == "json":
        console.print_json(report)
    else:
        _print(report)
    return 1 if errors(report.findings) else 0


def _print(report: Diagnosis) -> None:
    if logged := report.log:
        predicted = report.predicted or {}
        labels = {
            "weights_gib": "Weights (GiB a rank)",
            "kv_cache_gib": "KV cache (GiB a rank)",
            "kv_cache_tokens": "KV tokens",
            "max_model_len": "Context",
            "max_concurrency": "Maximum concurrency",
            "max_num_batched_tokens": "Token budget",
        }
        console.say(
            "The server started." if logged["started"] else "The log shows no finished start."
        )
        rows = [
            (
                label,
                f"{logged[key]:,}",
                f"predicted: {predicted[key]:,}" if key in predicted else "",
            )
            for key, label in labels.items()
            if logged[key] is not None
        ]
        if rows:
            console.table(rows)
    if report.speed:
        console.table([("", "observed", "predicted"), *_speed_rows(report.speed)])
    print_findings(report.findings, "text")
    if report.workload:
        console.say(f"Observed workload: {report.workload}")


def _speed_rows(speed: Mapping[str, Figure]) -> Iterator[tuple[str, ...]]:
    for key, label in SPEED_LABELS.items():
        yield label, *("unknown" if value is None else f"{value:,.1f}" for value in speed[key])
