"""Convert, then become `vllm serve` on the files just written. Fit for a container's entry point.

example:
  vllm-tune serve smollm2-cpu --detect-hardware --set host=127.0.0.1"""

import argparse
import os
import signal
import sys

from vllm_tune.cli import console, options, summary
from vllm_tune.commands.inputs import Inputs
from vllm_tune.commands.serve import ServeOptions, prepare

USAGE = "%(prog)s [SOURCE] [options]"


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_options(parser, ServeOptions.declared())
    options.add_format(parser)


def run(args: argparse.Namespace) -> int:
    result, command = prepare(options.read(ServeOptions, args), Inputs(console.choose))
    summary.print_notes(result)
    if args.format == "json":
        console.print_json(result)
    sys.stdout.flush()
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and exec would pass that on
    os.execvp(command[0], command)
