"""Sizes and CPU lists, as people and the kernel write them."""

import itertools
import re
from collections.abc import Iterable

MIB = 1 << 20
GIB = 1 << 30
MAX_CPU_ID = 65_535


def gib(size_bytes: float) -> str:
    return f"{size_bytes / GIB:,.2f} GiB"


def parse_size(text: str) -> int:
    """Bytes, from `128Gi`, `128GiB` or `137G`. Raises ValueError with what it expects."""
    match = re.fullmatch(r"(\d{1,9}(?:\.\d+)?) ?([mgt])(i?)b?", text.strip().lower())
    size = (
        float(match[1]) * (1024 if match[3] else 1000) ** ("kmgt".index(match[2]) + 1)
        if match
        else 0
    )
    if size < MIB:
        raise ValueError("a size such as 128Gi")
    return int(size)


def figure(value: float) -> str:
    """A measured or predicted figure, with no more digits than it deserves."""
    return f"{value:,.0f}" if value >= 10 else f"{value:.2g}"


def round_lengths(longest: int) -> list[int]:
    """Powers of two and the halfway points between them, from `longest` down to 512."""
    lengths = (step << shift for shift in range(8, longest.bit_length()) for step in (2, 3))
    return sorted((length for length in lengths if length <= longest), reverse=True)


def ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)


def round_up(value: int, step: int) -> int:
    return ceil_div(value, step) * step


def power_of_two_above(value: int) -> int:
    """The smallest power of two that is at least `value`."""
    return 1 << max(value - 1, 0).bit_length()


def parse_ids(text: str) -> tuple[int, ...]:
    """`0-2,8` as (0, 1, 2, 8). Raises ValueError on anything else."""
    ids: set[int] = set()
    for span in filter(None, text.strip("\0 \n").split(",")):
        first, _, last = span.partition("-")
        if not int(first) <= int(last or first) <= MAX_CPU_ID:
            raise ValueError(f"{span} is not a range of CPU ids")
        ids.update(range(int(first), int(last or first) + 1))
    return tuple(sorted(ids))


def format_ids(ids: Iterable[int]) -> str:
    spans = []
    for _, run in itertools.groupby(enumerate(sorted(ids)), lambda pair: pair[1] - pair[0]):
        first, *rest = (member for _, member in run)
        spans.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ",".join(spans)
