"""Charts on round axes, as text for a terminal and as SVG in a self-contained page."""

import math
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import NamedTuple

WIDTH, HEIGHT, LEFT, RIGHT, TOP, BOTTOM = 460, 300, 56, 24, 14, 44
MOST_INTERVALS = 6


class Dot(NamedTuple):
    x: float
    y: float
    tip: str = ""


class Series(NamedTuple):
    label: str
    # A class of page.css: blue, green, amber or grey.
    colour: str
    dots: Sequence[Dot]
    has_line: bool = True
    dot_radius: float = 3


def ticks(largest: float) -> list[float]:
    """From 0 to at least `largest`, in steps of 1, 2 or 5 times a power of ten."""
    largest = largest if largest > 0 else 1
    power = 10.0 ** math.floor(math.log10(largest / MOST_INTERVALS))
    step = next(n * power for n in (1, 2, 5, 10) if n * power * MOST_INTERVALS >= largest)
    return [float(f"{step * n:.3g}") for n in range(math.ceil(largest / step - 1e-9) + 1)]


def text_bar(value: float, largest: float, width: int, mark: float | None = None) -> str:
    """`value` on a scale up to `largest`, with a `|` at the mark if that is on the scale."""
    cells = list(("#" * math.ceil(width * value / (largest or 1)))[:width].ljust(width))
    if mark and mark <= largest:
        cells[min(int(width * mark / largest), width - 1)] = "|"
    return "".join(cells)


def svg_chart(
    title: str, x_title: str, series: Sequence[Series], objective: float | None = None
) -> str:
    """A figure with its caption and legend. The objective is a level to stay under."""
    dots = [dot for one in series for dot in one.dots]
    x_ticks = ticks(max((dot.x for dot in dots), default=0))
    y_ticks = ticks(max([1.05 * (objective or 0), *(dot.y for dot in dots)]))

    def across(x: float) -> int:
        return round(LEFT + x / x_ticks[-1] * (WIDTH - LEFT - RIGHT))

    def down(y: float) -> int:
        return round(HEIGHT - BOTTOM - y / y_ticks[-1] * (HEIGHT - BOTTOM - TOP))

    def level(y: float, kind: str) -> str:
        return f'<path class="{kind}" d="M{LEFT} {down(y)}H{WIDTH - RIGHT}"/>'

    parts = [level(y, "grid") + _text(LEFT - 6, down(y) + 4, f"{y:,.10g}", "end") for y in y_ticks]
    parts += (_text(across(x), HEIGHT - BOTTOM + 16, f"{x:,.10g}", "middle") for x in x_ticks)
    parts.append(_text((LEFT + WIDTH - RIGHT) // 2, HEIGHT - 6, x_title, "middle"))
    parts += [level(objective, "objective")] if objective else []
    for one in series:
        places = [(across(dot.x), down(dot.y)) for dot in one.dots]
        if one.has_line:
            line = " ".join(f"{x},{y}" for x, y in places)
            parts.append(f'<polyline class="{one.colour}" points="{line}"/>')
        parts += (
            f'<circle class="{one.colour}" cx="{x}" cy="{y}" r="{one.dot_radius}">'
            f"<title>{escape(dot.tip)}</title></circle>"
            for dot, (x, y) in zip(one.dots, places, strict=True)
        )
    keys = [(one.label, one.colour) for one in series if one.dots]
    return (
        f"<figure><figcaption>{escape(title)}</figcaption>"
        f'<svg viewBox="0 0 {WIDTH} {HEIGHT}" role="img" aria-label="{escape(title)}">'
        f"{''.join(parts)}</svg>{legend(keys + ([('objective', 'red')] if objective else []))}"
        "</figure>"
    )


def _text(x: int, y: int, text: str, anchor: str) -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'


def legend(keys: Iterable[tuple[str, str]]) -> str:
    spans = (f'<span class="{colour}">{escape(label)}</span>' for label, colour in keys)
    return f'<p class="legend">{"".join(spans)}</p>'


def stacked_bar(parts: Sequence[tuple[str, str, float]]) -> str:
    """A whole, as its parts: each a label, a colour and a size."""
    whole = sum(size for *_, size in parts) or 1
    cells = (
        f'<div class="{colour}" style="width:{size / whole:.2%}" title="{escape(label)}"></div>'
        for label, colour, size in parts
    )
    return f'<div class="bar">{"".join(cells)}</div>{legend(part[:2] for part in parts)}'


def html_table(heading: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    def row(cells: Sequence[str], tag: str) -> str:
        return f"<tr>{''.join(f'<{tag}>{escape(cell)}</{tag}>' for cell in cells)}</tr>"

    body = "\n".join(row(cells, "td") for cells in rows)
    return f'<div class="scroll"><table>{row(heading, "th")}\n{body}</table></div>'


def html_page(title: str, body: str) -> str:
    """`body` is HTML. The page loads nothing else, and runs nothing."""
    return (
        '<!doctype html>\n<html lang="en">\n<meta charset="utf-8">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        '<meta name="generator" content="vllm-tune">\n'
        f"<title>{escape(title)}</title>\n"
        f"<style>\n{Path(__file__).with_name('page.css').read_text()}</style>\n"
        f"<h1>{escape(title)}</h1>\n{body}\n</html>\n"
    )
