"""Draws a sweep as SVG, with both axes logarithmic."""

from __future__ import annotations

import math
from html import escape

from .model import Grid, Summary, Sweep, size_text

WIDTH, HEIGHT = 890, 460
LEFT, RIGHT, TOP, BOTTOM = 80, 660, 50, 400
# These stay apart for readers with any common colour blindness.
COLOURS = ["#0072b2", "#56b4e9", "#d55e00", "#009e73", "#cc79a7", "#666666"]


def text(x: float, y: float, words: str, anchor: str = "middle", extra: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}"{extra}>{escape(words)}</text>'


def line(x1: float, y1: float, x2: float, y2: float, colour: str, width: int = 1) -> str:
    return (
        f'<path d="M{x1:.1f} {y1:.1f}L{x2:.1f} {y2:.1f}" stroke="{colour}" stroke-width="{width}"/>'
    )


def draw(sweep: Sweep, curves: dict[str, dict[int, Summary]]) -> str:
    """Each point is a median, and its bar runs from the lowest round to the highest."""
    summaries = [summary for curve in curves.values() for summary in curve.values()]
    base = 2.0 if isinstance(sweep, Grid) else 10.0
    lowest = math.floor(math.log(min(summary.low for summary in summaries), base))
    highest = math.floor(math.log(max(summary.high for summary in summaries), base)) + 1
    widest = max(size for curve in curves.values() for size in curve).bit_length() - 1

    def x_of(size: int) -> float:
        return LEFT + (RIGHT - LEFT) * math.log2(size) / widest

    def y_of(value: float) -> float:
        return BOTTOM - (BOTTOM - TOP) * (math.log(value, base) - lowest) / (highest - lowest)

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {HEIGHT}" '
        'font-family="sans-serif" font-size="13">',
        f"<title>{escape(sweep.title)}</title>",
        f'<rect width="{WIDTH}" height="{HEIGHT}" fill="white"/>',
        text(LEFT, 28, f"{sweep.title} ({sweep.unit})", "start", ' font-size="17"'),
        text((LEFT + RIGHT) / 2, BOTTOM + 45, "message size"),
    ]
    level = 1 if isinstance(sweep, Grid) else None
    for value in (base**power for power in range(lowest, highest + 1)):
        parts.append(line(LEFT, y_of(value), RIGHT, y_of(value), "#000000" if value == level else "#dddddd"))
        parts.append(text(LEFT - 8, y_of(value) + 4, f"{value:,.10g}", "end"))
    for size in (1 << shift for shift in range(widest % 4, widest + 1, 4)):
        parts.append(line(x_of(size), TOP, x_of(size), BOTTOM, "#dddddd"))
        parts.append(text(x_of(size), BOTTOM + 20, size_text(size)))
    for index, (label, curve) in enumerate(curves.items()):
        colour = COLOURS[list(sweep.curves).index(label) % len(COLOURS)]
        points = " ".join(f"{x_of(size):.1f},{y_of(at.median):.1f}" for size, at in curve.items())
        parts.append(
            f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>'
        )
        for size, at in curve.items():
            parts.append(line(x_of(size), y_of(at.low), x_of(size), y_of(at.high), colour))
        y = TOP + 10 + 22 * index
        parts.append(line(RIGHT + 12, y, RIGHT + 32, y, colour, 3))
        parts.append(text(RIGHT + 38, y + 4, label, "start"))
    return "\n".join([*parts, "</svg>\n"])
