"""Probes measure, figures pick a number out of a probe's readings, and rows compare figures."""

from __future__ import annotations

import operator
import statistics
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path
from typing import Callable

Reading = dict[str, float]


class Absent(Exception):
    """What a probe needs is not installed."""


class Failed(Exception):
    """A probe ran and gave no reading."""


@dataclass(frozen=True)
class Machine:
    """Where the programs are, and how to run them."""

    build: Path
    ucx_perftest: Path | None
    cpus: tuple[int, int]
    seconds: float


@dataclass(frozen=True)
class Probe:
    """One run of one program. Equal probes run once a round, where they are first needed."""

    name: str
    run: Callable[[Machine], Reading] = field(compare=False)
    steady: bool = False  # it counts, and does not time, so one round is enough
    role: str = ""  # sets apart a repeat that has to run next to what it is compared with


Readings = dict[Probe, list[Reading]]


@dataclass(frozen=True)
class Figure:
    label: str
    probe: Probe
    key: str
    convert: Callable[[float], float] = float


@dataclass(frozen=True)
class Summary:
    """A figure over the rounds."""

    label: str
    values: list[float]

    @property
    def median(self) -> float:
        return statistics.median(self.values)

    @property
    def low(self) -> float:
        return min(self.values)

    @property
    def high(self) -> float:
        return max(self.values)

    def paired_with(self, other: Summary, compare: Callable[[float, float], float]) -> Summary:
        """Round by round, since the machine's speed changes more between rounds than within one."""
        return Summary(self.label, list(map(compare, self.values, other.values)))


def summarize(figure: Figure, readings: Readings) -> Summary | None:
    values = [figure.convert(each[figure.key]) for each in readings.get(figure.probe, [])]
    return Summary(figure.label, values) if values else None


class Better(Enum):
    LOWER = "at most"
    HIGHER = "at least"


def best_of(figures: list[Figure], better: Better, readings: Readings) -> Summary | None:
    """The figure with the best median, or nothing unless all of them were measured."""
    summaries = [summarize(figure, readings) for figure in figures]
    measured = [summary for summary in summaries if summary]
    if not measured or len(measured) < len(summaries):
        return None
    pick = min if better is Better.LOWER else max
    return pick(measured, key=lambda summary: summary.median)


@dataclass(frozen=True)
class Row:
    """Our figure against a target: a multiple of the best rival, or with no rivals a plain value."""

    name: str
    unit: str
    better: Better
    ours: Figure
    target: float
    rivals: list[Figure] = field(default_factory=list)
    beside: list[list[Figure]] = field(default_factory=list)  # the best of each is shown
    excess: bool = False  # the target bounds the difference from the rival, not the ratio

    def figures(self) -> list[Figure]:
        return [*self.rivals, self.ours]

    def other_figures(self) -> list[Figure]:
        return [each for group in self.beside for each in group]


@dataclass(frozen=True)
class Outcome:
    row: Row
    ours: Summary | None
    rival: Summary | None
    beside: list[Summary]

    @property
    def scores(self) -> Summary | None:
        if not self.ours or not self.row.rivals:
            return self.ours
        if not self.rival:
            return None
        return self.ours.paired_with(self.rival, operator.sub if self.row.excess else operator.truediv)

    @property
    def score(self) -> float | None:
        """What the target applies to."""
        return self.scores.median if self.scores else None

    @property
    def verdict(self) -> str:
        score = self.score
        if score is None:
            return "not measured"
        lower = self.row.better is Better.LOWER
        met = score <= self.row.target if lower else score >= self.row.target
        return "met" if met else "missed"


def judge(row: Row, readings: Readings) -> Outcome:
    beside = [best_of(group, row.better, readings) for group in row.beside]
    return Outcome(
        row,
        summarize(row.ours, readings),
        best_of(row.rivals, row.better, readings),
        [summary for summary in beside if summary],
    )


@dataclass(frozen=True)
class Sweep:
    """A plot against size. Each curve is the best of its figures at each size."""

    name: str
    title: str
    unit: str
    better: Better
    curves: dict[str, dict[int, list[Figure]]]

    def figures(self) -> list[Figure]:
        return [each for curve in self.curves.values() for at in curve.values() for each in at]

    def measured(self, readings: Readings) -> dict[str, dict[int, Summary]]:
        curves: dict[str, dict[int, Summary]] = {}
        for label, curve in self.curves.items():
            for size, figures in curve.items():
                if summary := best_of(figures, self.better, readings):
                    curves.setdefault(label, {})[size] = summary
        return curves


class Grid(Sweep):
    """A sweep of ratios. The figures of each cell are the rival's and then ours."""

    def measured(self, readings: Readings) -> dict[str, dict[int, Summary]]:
        curves: dict[str, dict[int, Summary]] = {}
        for label, curve in self.curves.items():
            for size, figures in curve.items():
                rival, ours = (summarize(figure, readings) for figure in figures)
                if rival and ours:
                    curves.setdefault(label, {})[size] = ours.paired_with(rival, operator.truediv)
        return curves

    def figures(self) -> list[Figure]:
        """By size, so that the two sides of a ratio are measured close together."""
        cells = [cell for curve in self.curves.values() for cell in curve.items()]
        return [each for _, at in sorted(cells, key=lambda cell: cell[0]) for each in at]


@dataclass(frozen=True)
class GridScore:
    worst: float
    worst_cell: str
    geometric_mean: float
    cells: int
    cells_below_one: int


def score_grid(curves: dict[str, dict[int, Summary]]) -> GridScore:
    cells = {
        f"{label}, {size_text(size)}": ratio.median
        for label, curve in curves.items()
        for size, ratio in curve.items()
    }
    worst = min(cells, key=cells.__getitem__)
    below = sum(ratio < 1 for ratio in cells.values())
    return GridScore(cells[worst], worst, statistics.geometric_mean(cells.values()), len(cells), below)


def size_text(size: int) -> str:
    for unit, shift in (("MiB", 20), ("KiB", 10)):
        if size % (1 << shift) == 0:
            return f"{size >> shift} {unit}"
    return f"{size} B"
