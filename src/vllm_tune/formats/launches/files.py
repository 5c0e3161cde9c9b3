"""The files that one reading touches, and how a process sees them."""

import bisect
import os
import posixpath
import re
from collections.abc import Callable, Mapping
from typing import NamedTuple

from vllm_tune.documents.text import read_text
from vllm_tune.documents.traced import Span, Traced
from vllm_tune.errors import TuneError
from vllm_tune.formats.launches.found import Variable
from vllm_tune.settings.launch import Place
from vllm_tune.settings.placeholders import NAME, is_deferred, unmark

DOTENV_LINE = re.compile(
    rf"""(?m)^[ \t]*(?:export +)?({NAME}) *= *(?:"([^"]*)"|'([^']*)'|((?:\S|[ \t]+(?=[^\s#]))*))"""
)
Open = Callable[[str], Traced | None]


class Files:
    """Their offsets run on from one file to the next, so an offset names its file too."""

    def __init__(self, drafts: Mapping[str, str] = {}) -> None:
        # Texts that stand in for what is on disk.
        self.drafts = drafts
        self.texts: dict[str, Traced] = {}
        self._starts: list[int] = []
        self._line_starts: dict[str, list[int]] = {}
        self._end = 0

    def add(self, path: str, text: str) -> Traced:
        text = self.drafts.get(path, text)
        start, self._end = self._end, self._end + len(text) + 1
        self._starts.append(start)
        self.texts[path] = Traced(text, range(start, start + len(text)))
        return self.texts[path]

    def open(self, path: str) -> Traced | None:
        path = os.path.normpath(path)
        if path not in self.texts and os.path.isfile(path):
            self.add(path, read_text(path))
        return self.texts.get(path)

    def locate(self, offset: int) -> tuple[str, int]:
        """A file, and the offset within it. What stands nowhere is at the start of the first."""
        index = max(bisect.bisect(self._starts, offset) - 1, 0)
        return list(self.texts)[index], max(offset - self._starts[index], 0)

    def place(self, offset: int) -> Place:
        path, index = self.locate(offset)
        if path not in self._line_starts:
            self._line_starts[path] = [match.end() for match in re.finditer("\n", self.texts[path])]
        return Place(path, bisect.bisect(self._line_starts[path], index) + 1)

    def error(self, offset: int, problem: str, fix: str) -> TuneError:
        path, line = self.place(offset)
        return TuneError(f"{path}, line {line}: {unmark(problem)}", fix)

    def view_from(self, path: str) -> "View":
        """What a script sees when it is run from its own folder, or else from ours."""
        folder = os.path.dirname(os.path.abspath(path))

        def open_file(name: str) -> Traced | None:
            shown = name if os.path.isabs(path) else os.path.relpath(name)
            inside = os.path.relpath(name, folder)
            text = self.open(shown)
            return self.open(inside) if text is None and not inside.startswith("..") else text

        return View(open_file, folder)


class View(NamedTuple):
    """A file system, and the working folder in it."""

    open_file: Open = lambda _: None
    folder: str = "/"
    # Whether a script that the process runs is part of its launch. On disk it is read by itself.
    follows_scripts: bool = False

    def path(self, name: str) -> str:
        return posixpath.normpath(posixpath.join(self.folder, name))

    def open(self, name: str) -> Traced | None:
        path = self.path(name)
        return None if is_deferred(path) or "\0" in path else self.open_file(path)

    def mounted(self, name: str) -> Open:
        """This file or folder, for `container_view`."""
        return lambda rest: self.open(posixpath.join(name, rest))


def container_view(mounts: Mapping[str, Open], folder: str = "") -> View:
    """Each mount is asked for the path below its own."""
    # The working folder of vLLM's images.
    base = View(folder=posixpath.join("/vllm-workspace", folder), follows_scripts=True)
    points = {base.path(point): mount for point, mount in mounts.items()}

    def open_file(path: str) -> Traced | None:
        for point in sorted(points, key=len, reverse=True):
            is_below = f"{path}/".startswith(f"{point.rstrip('/')}/")
            if is_below and (text := points[point](path[len(point) :].lstrip("/"))) is not None:
                return text
        return None

    return base._replace(open_file=open_file)


def dotenv(text: Traced | None) -> dict[str, Variable]:
    """The `NAME=value` lines that Docker, Compose and systemd read. Nothing in them expands."""
    if not text:
        return {}
    start = text.offsets[0]
    return {
        line[1]: Variable(
            text.group(line, line.lastindex or 0), Span(start + line.start(1), start + line.end())
        )
        for line in DOTENV_LINE.finditer(text)
    }
