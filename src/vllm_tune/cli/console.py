"""Results go to stdout; notes and progress to stderr."""

import contextlib
import functools
import json
import os
import re
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from vllm_tune.catalogue.client import MOST_CHOICES, refuse_to_choose
from vllm_tune.documents.records import as_json
from vllm_tune.errors import TuneError
from vllm_tune.settings.placeholders import map_text, unmark
from vllm_tune.settings.secrets import redact

STYLES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "blue": 34, "cyan": 36}
# Text from a recipe or a log must not drive the terminal.
CONTROL_CHARACTERS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
WIDEST = 100


def paint(text: str, style: str, stream: TextIO | None = None) -> str:
    is_colourful = (stream or sys.stdout).isatty() and not os.getenv("NO_COLOR")
    return f"\x1b[{STYLES[style]}m{text}\x1b[0m" if is_colourful and text else text


def plain(text: str) -> str:
    """Every text that we print passes through here or through `print_json`."""
    return CONTROL_CHARACTERS.sub("?", _safe(text))


def _safe(text: str) -> str:
    return redact(unmark(text))


def wrap(text: str, stream: TextIO, indent: str = "  ") -> str:
    """Fit a terminal. Piped text keeps its lines whole, for grep."""
    if not stream.isatty():
        return plain(text)
    import textwrap

    width = min(os.get_terminal_size(stream.fileno()).columns or WIDEST, WIDEST) - 1
    wrapper = textwrap.TextWrapper(
        width, subsequent_indent=indent, break_long_words=False, break_on_hyphens=False
    )
    return "\n".join(map(wrapper.fill, plain(text).split("\n")))


def say(text: str = "", indent: str = "  ") -> None:
    print(wrap(text, sys.stdout, indent))


def labelled(label: str, style: str, text: str) -> None:
    message = wrap(f"{label}: {text}", sys.stderr).removeprefix(label)
    print(paint(label, style, sys.stderr) + message, file=sys.stderr)


def note(text: str) -> None:
    labelled("note", "cyan", text)


def report(error: TuneError) -> None:
    labelled("error", "red", error.cause)
    if error.next_step:
        print(wrap(f"  {error.next_step}", sys.stderr), file=sys.stderr)


def print_json(document: object) -> None:
    print(json.dumps(map_text(functools.cache(_safe), as_json(document)), indent=2, default=str))


def table(rows: Sequence[Sequence[str]], indent: str = "  ") -> None:
    """Aligned columns; the last one may wrap."""
    widths = [max(len(row[column]) for row in rows) + 2 for column in range(len(rows[0]) - 1)]
    for row in rows:
        cells = "".join(cell.ljust(width) for cell, width in zip(row, widths, strict=False))
        say(f"{indent}{cells}{row[-1]}".rstrip(), indent + " " * min(sum(widths), 44))


def choose(what: str, choices: Sequence[str], given: str | None = None) -> str:
    """A menu on a terminal; elsewhere, an error that lists the choices."""
    if not (sys.stdin and sys.stdin.isatty() and sys.stderr.isatty()):
        return refuse_to_choose(what, choices, given)
    shown = choices
    while True:
        for number, choice in enumerate(shown[:MOST_CHOICES], 1):
            print(f"{number:>3}. {plain(choice)}", file=sys.stderr)
        narrow = f", or text to search all {len(choices)}" if len(choices) > MOST_CHOICES else ""
        print(f"Which {what}? Type a number{narrow}: ", end="", file=sys.stderr, flush=True)
        if not (answer := sys.stdin.readline()):
            raise TuneError(f"no {what} was chosen", f"Name one with --{what}.")
        if answer.strip().isdecimal() and 1 <= int(answer) <= min(len(shown), MOST_CHOICES):
            return shown[int(answer) - 1]
        shown = [
            choice for choice in choices if answer.strip().lower() in choice.lower()
        ] or choices


@contextlib.contextmanager
def progress(title: str) -> Iterator[Callable[..., None]]:
    """Yields `update(done, total, title=None)`. The bar shows on a terminal only."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress, TimeElapsedColumn

    columns = (*Progress.get_default_columns()[:3], TimeElapsedColumn())
    with Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=None)

        def update(done: float, total: float, text: str = title) -> None:
            bar.update(task, completed=done, total=total, description=escape(text))

        yield update
