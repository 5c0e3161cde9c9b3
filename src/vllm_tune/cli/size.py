"""List the smallest deployment of each kind of hardware that serves a workload.

example:
  vllm-tune size qwen3-8b-h100 --concurrency 200 --input-tokens 2000 --output-tokens 300 \\
      --ttft-sla-ms 1000 --tpot-sla-ms 40 --price h100=2.5 --price l40s=1"""

import argparse
import shlex

from vllm_tune.cli import console, options
from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.size import Offer, SizeOptions, Sizes, size
from vllm_tune.units import figure

USAGE = "%(prog)s [SOURCE] [options]"
MOST_REASONS = 6


def configure(parser: argparse.ArgumentParser) -> None:
    hidden = ("detect_hardware", "host_file")
    options.add_options(parser, (o for o in SizeOptions.declared() if o.field not in hidden))
    parser.set_defaults(**dict.fromkeys(hidden))
    options.add_format(parser)


def run(args: argparse.Namespace) -> int:
    sizes = size(options.read(SizeOptions, args), Inputs(console.choose))
    for text in sizes.notes:
        console.note(text)
    if args.format == "json":
        console.print_json(sizes)
    else:
        _print(sizes)
    return 0


def _print(sizes: Sizes) -> None:
    rows = list(map(_row, sizes.options))
    heading = [name for name in rows[0] if any(row[name] for row in rows)]
    console.say(
        "Predicted. Latencies are p99, in ms; room is the tightest objective over its p99.", ""
    )
    console.table([heading, *([row[name] for name in heading] for row in rows)])
    caveats: dict[str, list[str]] = {}
    for offer in sizes.options:
        for text in (
            *(f"Not evaluated: {gap}" for gap in offer.unmodelled),
            *offer.performance.caveats,
        ):
            caveats.setdefault(text, []).append(offer.hardware)
    is_long = len(sizes.ruled_out) > MOST_REASONS
    for name, reason in sizes.ruled_out.items():
        why = "--format json says why" if is_long else reason
        caveats.setdefault(f"Ruled out: {why}", []).append(name)
    console.say()
    for text, names in caveats.items():
        console.say(f"{text} ({', '.join(names)}).")
    console.say("To write the first (--format json has the command for each):")
    print(f"  {console.plain(shlex.join(sizes.options[0].convert))}")


def _row(offer: Offer) -> dict[str, str]:
    found = offer.performance
    streams = found.output_tokens > 1
    return {
        "Hardware": offer.hardware,
        "Count": str(offer.count),
        "Servers x layout": f"{offer.servers} x {offer.layout}",
        "Requests/s": "" if streams else figure(found.requests_per_s),
        "Tokens/s": figure(found.output_tokens_per_s) if streams else "",
        "TTFT": figure(found.ttft_ms.p99),
        "TPOT": figure(found.tpot_ms.p99) if streams else "",
        "Gap": figure(found.itl_ms.p99) if streams else "",
        "Room": f"{offer.headroom:.2f}x" if offer.headroom else "",
        "Per hour": _money(offer.cost_per_hour),
        "Per M tokens": _money(offer.cost_per_million_tokens),
    }


def _money(cost: float | None) -> str:
    return "" if not cost else f"{cost:,.2f}" if cost >= 0.1 else f"{cost:.2g}"
