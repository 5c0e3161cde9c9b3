"""Lint every vLLM launch in configs, scripts, manifests, units and charts. Needs no network.

examples:
  vllm-tune check deploy/
  vllm-tune check deploy/ --vllm-version 0.36.0 --fix
  helm template . | vllm-tune check -
  vllm-tune check config.yml --gpu h100:2"""

import argparse
from collections import Counter

from vllm_tune.cli import console, options
from vllm_tune.cli.findings import print_findings
from vllm_tune.commands.check import CheckOptions, check

USAGE = "%(prog)s PATH... [options]"


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_options(parser, CheckOptions.declared())
    options.add_format(parser, "github")


def run(args: argparse.Namespace) -> int:
    result = check(options.read(CheckOptions, args))
    counts = Counter(finding.severity for finding in result.findings)
    if args.format == "json":
        console.print_json(result)
    else:
        print_findings(result.findings, args.format)
        tally = [f"{n} {kind}{'s' if n > 1 else ''}" for kind, n in sorted(counts.items())]
        repaired = f" Fixed {len(result.fixed)} file(s)." if args.fix else ""
        console.say(
            f"Checked {result.launches} launch(es) in {result.files} file(s) "
            f"for vLLM {result.vllm_version}: "
            f"{', '.join(tally) or 'no findings'}.{repaired}"
        )
    return 1 if counts["error"] else 0
