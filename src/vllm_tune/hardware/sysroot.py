"""Read sysfs and procfs under any root. A missing file reads as empty."""

import os
import re
from typing import NamedTuple

from vllm_tune.units import parse_ids


class Mount(NamedTuple):
    point: str
    type: str
    options: list[str]


class Sysroot:
    def __init__(self, path: str) -> None:
        self.path = path
        self.is_live = os.path.realpath(path) == "/"

    def locate(self, path: str) -> str:
        return os.path.join(self.path, path.lstrip("/"))

    def text(self, path: str) -> str:
        try:
            with open(self.locate(path), errors="replace") as file:
                return file.read().strip("\0 \n")
        except OSError:
            return ""

    def number(self, path: str) -> int | None:
        text = self.text(path)
        return int(text) if text.removeprefix("-").isdigit() else None

    def ids(self, path: str) -> tuple[int, ...]:
        return parse_ids(self.text(path))

    def numbered(self, folder: str, prefix: str) -> list[int]:
        """The numbers of entries such as `cpu0` and `cpu12`."""
        try:
            names = os.listdir(self.locate(folder))
        except OSError:
            return []
        return sorted(int(m[1]) for name in names if (m := re.fullmatch(rf"{prefix}(\d+)", name)))

    def meminfo(self, path: str) -> dict[str, int]:
        sizes = re.findall(r"(\S+):\s+(\d+) kB", self.text(path))
        return {name: int(kilobytes) * 1024 for name, kilobytes in sizes}

    def mounts(self) -> list[Mount]:
        table = self.text("proc/self/mounts") or self.text("proc/mounts")
        rows = (line.split() for line in table.splitlines())
        return [Mount(row[1], row[2], row[3].split(",")) for row in rows if len(row) > 3]
