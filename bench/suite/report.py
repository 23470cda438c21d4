"""Turns outcomes into Markdown, whose columns line up on a terminal too, and into JSON."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from .model import GridScore, Outcome, Summary, size_text


def number(value: float) -> str:
    if abs(value) >= 99.95 or value == round(value):
        return f"{value:,.0f}"
    return f"{value:#.3g}" if abs(value) >= 0.001 else f"{value:.3f}"


def spread(summary: Summary) -> str:
    if len(summary.values) == 1:
        return ""
    return f"({number(summary.low)} to {number(summary.high)})"


def table(heading: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(heading, *rows)]
    lines = [heading, ["-" * width for width in widths], *rows]
    return "".join(
        "| " + " | ".join(cell.ljust(width) for cell, width in zip(line, widths)) + " |\n"
        for line in lines
    )


def range_of_scores(outcome: Outcome) -> str:
    scores = outcome.scores
    if not scores or not outcome.row.rivals or len(scores.values) == 1:
        return ""
    return f"({scores.low:.2f} to {scores.high:.2f})"


def outcome_cells(outcome: Outcome) -> list[str]:
    row, ours, rival, score = outcome.row, outcome.ours, outcome.rival, outcome.score
    if not row.rivals:
        shown, target = "", f"{row.target:,g} {row.unit}"
    elif row.excess:
        shown, target = f"{score or 0:+.3f} {row.unit}", f"+{row.target:g} {row.unit}"
    else:
        shown, target = f"{score or 0:.2f}×", f"{row.target:g}×"
    return [
        row.name,
        f"{number(ours.median)} {row.unit} {spread(ours)}" if ours else "",
        f"{rival.label}: {number(rival.median)} {spread(rival)}" if rival else "",
        "" if score is None else f"{shown} {range_of_scores(outcome)}",
        f"{row.better.value} {target}",
        "**missed**" if outcome.verdict == "missed" else outcome.verdict,
        "; ".join(
            f"{other.label}: {number(other.median)} ({ours.paired_with(other, operator.truediv).median:.2f}×)"
            for other in outcome.beside
            if ours
        ),
    ]


def outcome_table(outcomes: Sequence[Outcome]) -> str:
    heading = ["Test", "rdmaproxy", "Against", "Ratio", "Target", "Result", "Beside it"]
    lines = [heading, *([cell.strip() for cell in outcome_cells(each)] for each in outcomes)]
    used = [index for index in range(len(heading)) if any(line[index] for line in lines[1:])]
    heading, *rows = [[line[index] for index in used] for line in lines]
    return table(heading, rows)


def sweep_table(curves: dict[str, dict[int, Summary]]) -> str:
    sizes = sorted({size for curve in curves.values() for size in curve})
    rows = [
        [
            size_text(size),
            *(number(at[size].median) if size in at else "" for at in curves.values()),
        ]
        for size in sizes
    ]
    return table(["Size", *curves], rows)


def grid_verdict(score: GridScore) -> str:
    def verdict(value: float, target: float) -> str:
        return f"the target of {target:g} is {'met' if value >= target else '**missed**'}"

    return (
        f"The geometric mean of {score.cells} cells is {score.geometric_mean:.2f}, and "
        f"{verdict(score.geometric_mean, 1.4)}. {score.cells_below_one} cells are below 1. The "
        f"worst is {score.worst:.2f} ({score.worst_cell}), and {verdict(score.worst, 1)}.\n"
    )


def summary_json(summary: Summary | None) -> dict[str, Any] | None:
    if not summary:
        return None
    return {
        "label": summary.label,
        "median": summary.median,
        "low": summary.low,
        "high": summary.high,
        "rounds": summary.values,
    }


def outcome_json(section: str, outcome: Outcome) -> dict[str, Any]:
    row = outcome.row
    return {
        "section": section,
        "name": row.name,
        "unit": row.unit,
        "command": row.ours.probe.name,
        "ours": summary_json(outcome.ours),
        "against": summary_json(outcome.rival),
        "beside": [summary_json(other) for other in outcome.beside],
        "score_is": "difference" if row.excess else "ratio" if row.rivals else "value",
        "score": outcome.score,
        "bound": row.better.value,
        "target": row.target,
        "result": outcome.verdict,
    }
