"""Lint vLLM configs, the env.sh beside each, and the scripts that start them. Needs no network.

examples:
  vllm-tune check deploy/
  vllm-tune check deploy/ --vllm-version 0.36.0 --fix
  vllm-tune check config.yml --gpu h100:2"""

import argparse
from collections import Counter
from pathlib import Path

from vllm_tune.cli import console, options
from vllm_tune.cli.findings import print_findings
from vllm_tune.cli.inputs import Inputs
from vllm_tune.commands.lint.check import check_config, check_launcher, reporting_errors
from vllm_tune.commands.lint.discover import Found, discover
from vllm_tune.commands.lint.fix import fixed_files
from vllm_tune.deploy.request import Target
from vllm_tune.errors import TuneError
from vllm_tune.formats.writer import locked, write_all
from vllm_tune.rules.finding import Finding

USAGE = "%(prog)s PATH... [options]"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("paths", nargs="+", metavar="PATH", help="files, or folders to search")
    parser.add_argument("--fix", action="store_true", help="apply the repairs that are certain")
    options.add_options(parser, {"target": options.TARGET, "workload": options.WORKLOAD})
    options.add_format(parser, "github")


def run(args: argparse.Namespace) -> int:
    target = Inputs().target(args, online=False)
    if not (found := discover(args.paths, target.table)):
        raise TuneError(f"no vLLM config was found in {', '.join(args.paths)}", "Name the files.")
    fixed = _fix([file for file in found if file.is_config], target) if args.fix else []
    findings = list(dict.fromkeys(finding for file in found for finding in _check(file, target)))
    counts = Counter(finding.severity for finding in findings)
    if args.format == "json":
        listed = [finding._asdict() for finding in findings]
        console.print_json({"findings": listed, "files": len(found), "fixed": fixed})
    else:
        print_findings(findings, args.format)
        tally = ", ".join(
            f"{count} {kind}{'s' * (count > 1)}" for kind, count in sorted(counts.items())
        )
        repaired = f" Fixed {len(fixed)} file(s)." if args.fix else ""
        console.say(
            f"Checked {len(found)} file(s) for vLLM {target.table.label}: "
            f"{tally or 'no findings'}.{repaired}"
        )
    return 1 if counts["error"] else 0


def _check(file: Found, target: Target) -> list[Finding]:
    findings = reporting_errors(
        check_config if file.is_config else check_launcher, file.path, target
    )
    return sorted(findings, key=lambda finding: (finding.path, finding.line))


def _fix(configs: list[Found], target: Target) -> list[Path]:
    with locked(Path(file.path) for file in configs):
        texts: dict[Path, str] = {}
        for file in configs:
            texts |= fixed_files(_check(file, target), target.table)
        write_all(texts)
    return list(texts)
