"""The `vllm-tune` command."""

import argparse
import contextlib
import errno
import functools
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from vllm_tune import __version__
from vllm_tune.cli import console
from vllm_tune.errors import TuneError

# Each has a module of the same name, with `configure(parser)` and `run(args)`.
COMMANDS = {
    "convert": "turn a recipe into config.yml and env.sh",
    "serve": "convert, then start vLLM on the result",
    "size": "list the hardware, and how much of it, that serves a workload",
    "recipes": "search, show or mirror the recipe catalogue",
    "detect": "show or save this host's facts",
    "explain": "predict a config's memory, KV capacity and real defaults",
    "check": "lint every vLLM launch in a repository",
    "doctor": "name a server's binding limit from its log and metrics",
    "sweep": "find a faster config by measuring real servers",
    "completion": "print a shell completion script",
}
EXAMPLE = """example:
  vllm-tune convert smollm2-cpu --detect-hardware
  source env.sh && vllm serve --config config.yml"""
INTERRUPTED = 130


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(console.plain(message))  # it repeats the words that it does not know


@functools.cache
def build_parser(*loaded: str) -> argparse.ArgumentParser:
    """Imports only the `loaded` commands. With none, it lists them all, without options."""
    raw = argparse.RawDescriptionHelpFormatter
    parser = _Parser(
        "vllm-tune",
        description="Configs for vLLM that start the first time, run fast and explain themselves.",
        epilog=EXAMPLE,
        formatter_class=raw,
    )
    parser.add_argument("--version", action="version", version=f"vllm-tune {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name in loaded or COMMANDS:
        command = commands.add_parser(name, help=COMMANDS[name], formatter_class=raw)
        if loaded:
            module = importlib.import_module(f"vllm_tune.cli.{name}")
            command.description, _, command.epilog = (module.__doc__ or "").partition("\n\n")
            command.usage = getattr(module, "USAGE", None)
            module.configure(command)
            command.set_defaults(run=module.run)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else argv
    for name in ("stdout", "stderr"):
        if isinstance(stream := getattr(sys, name), io.TextIOWrapper):
            stream.reconfigure(errors="replace")
        elif stream is None:  # closed by the caller, who wants none of it
            setattr(sys, name, io.StringIO())
    args = build_parser(*COMMANDS.keys() & words[:1]).parse_args(words)
    try:
        status = _run(args)
        sys.stdout.flush()
        return status
    except KeyboardInterrupt:
        return INTERRUPTED
    except OSError as error:
        if error.filename or error.errno not in (errno.EPIPE, errno.ENOSPC, errno.EBADF):
            raise
        # Python flushes once more as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if error.errno != errno.EPIPE:
            with contextlib.suppress(OSError):
                cause = f"cannot write the output: {error.strerror}"
                console.report(TuneError(cause, "Check where it is sent."))
        return 1


def run_program() -> int:
    """The process's entry point. A run makes few cycles, so looking for them is mostly waste."""
    gc.set_threshold(200_000)
    status = main()
    gc.freeze()  # spares the collection at exit
    return status


def _run(args: argparse.Namespace) -> int:
    try:
        return int(args.run(args))
    except UnicodeEncodeError as error:
        cause = f"{error.object[:200]!a} cannot be written in this locale ({error.encoding})"
        failure = TuneError(cause, "Set LC_ALL=C.UTF-8.")
    except TuneError as error:
        failure = error
    console.report(failure)
    if getattr(args, "format", None) == "json":
        described = {"code": failure.code, "message": failure.cause, "fix": failure.next_step}
        console.print_json({**failure.partial_result, "error": described})
    return failure.exit_code
