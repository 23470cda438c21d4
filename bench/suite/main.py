"""The command line of bench/run, and its rounds."""

from __future__ import annotations

import argparse
import dataclasses
import json
import os
import platform
import re
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

from . import plot, process, report, rows, stock, tcp
from .model import Absent, Failed, Grid, Machine, Probe, Readings, Row, Sweep, judge, score_grid

ROOT = Path(__file__).resolve().parents[2]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="bench/run",
        description="Measures rdmaproxy beside UCX, libfabric, Unix sockets and the machine's "
        "physical limits, on the same two cores. Peers that are not installed are left out.",
        epilog="Exit status: 0 done, whether targets are met or not; 1 a measurement failed; "
        "2 wrong usage.",
    )
    add = parser.add_argument
    add("--only", metavar="PATTERN", default="", help="run the rows whose names match this regex")
    add("--list", action="store_true", help="print the names of the rows, and run nothing")
    add("--rounds", metavar="N", type=int, default=5, help="default: 5")
    add(
        "--time",
        metavar="SECONDS",
        type=float,
        default=0.15,
        help="of a measurement (default: 0.15)",
    )
    add("--fine", action="store_true", help="sweep every power of two, not every third one")
    add("--cpus", metavar="A,B", help="default: the first two cores allowed")
    add(
        "--ucx",
        metavar="PREFIX",
        type=Path,
        default=os.environ.get("UCX_PREFIX"),
        help="where UCX is installed (default: $UCX_PREFIX, else found on the PATH)",
    )
    add(
        "--build",
        metavar="FOLDER",
        type=Path,
        help="use this build as it is (default: make build/)",
    )
    add("--out", metavar="FOLDER", type=Path, help="default: bench-results/ in the build folder")
    arguments = parser.parse_args()

    if arguments.rounds < 1 or not 0.001 <= arguments.time <= 10:
        parser.error("--rounds must be at least 1, and --time 0.001 to 10 seconds")
    try:
        arguments.only = re.compile(arguments.only)
    except re.error as error:
        parser.error(f"--only: {error}")
    if arguments.ucx and not (arguments.ucx / "bin/ucx_perftest").exists():
        parser.error(f"{arguments.ucx} has no bin/ucx_perftest")
    allowed = [str(cpu) for cpu in sorted(os.sched_getaffinity(0))]
    cpus = arguments.cpus.split(",") if arguments.cpus else first_two_cores(allowed)
    if len(cpus) != 2 or not set(cpus) <= set(allowed):
        parser.error(f"--cpus takes two of {', '.join(allowed)}")
    arguments.cpus = (int(cpus[0]), int(cpus[1]))
    return arguments


def first_two_cores(allowed: list[str]) -> list[str]:
    """Two threads of one core would share its caches, and flatter everything."""

    def core_of(cpu: str) -> str:
        path = Path(f"/sys/devices/system/cpu/cpu{cpu}/topology/thread_siblings_list")
        return path.read_text() if path.exists() else cpu

    others = [cpu for cpu in allowed if core_of(cpu) != core_of(allowed[0])]
    return [allowed[0], others[0] if others else allowed[-1]]


def make_build() -> Path:
    build = ROOT / "build"
    commands: list[list[str | Path]] = [
        [ROOT / "scripts/lib/need-packages", "build", "ucx"],
        ["cmake", "-S", ROOT, "-B", build],
        ["cmake", "--build", build, "--parallel", str(os.cpu_count()), "--target", "benchmarks"],
    ]
    print("Building...", file=sys.stderr)
    for command in commands:
        if subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode != 0:
            sys.exit("bench/run: the build failed")
    return build


def find_ucx(prefix: Path | None) -> Path | None:
    found = shutil.which("ucx_perftest", path=str(prefix / "bin") if prefix else None)
    return Path(found) if found else None


def ucx_version(machine: Machine) -> str | None:
    if not machine.ucx_perftest:
        return None
    try:
        words = process.output_of([machine.ucx_perftest.with_name("ucx_info"), "-v"])
    except Failed:
        words = ""
    version = re.search(r"\d+\.\d+\.\d+", words)
    return version[0] if version else "of unknown version"


def describe(machine: Machine, rounds: int) -> dict[str, Any]:
    model = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": model[1] if model else platform.machine(),
        "kernel": platform.release(),
        "cpus": machine.cpus,
        "rounds": rounds,
        "seconds": machine.seconds,
        "ucx": ucx_version(machine),
    }


def introduction(about: dict[str, Any]) -> str:
    ucx = about["ucx"]
    peer = f"UCX {ucx}" if ucx else "UCX not installed"
    if ucx and not ucx.startswith("1.22."):
        peer += " (the targets are set against 1.22)"
    return (
        f"{about['processor']}, cores {about['cpus'][0]} and {about['cpus'][1]}, "
        f"Linux {about['kernel']}, {peer}. Medians of {about['rounds']} interleaved rounds, "
        "with the lowest and the highest in brackets. Each ratio is the median of "
        "the rounds' own ratios, ours over the other's.\n"
    )


def measure(probes: list[Probe], machine: Machine, rounds: int) -> tuple[Readings, list[str]]:
    """Runs every probe once a round, in alternating order so that drift favours none."""
    readings: Readings = {probe: [] for probe in probes}
    failures: list[str] = []
    absences: set[str] = set()
    clear = "\r\033[K" if sys.stderr.isatty() else ""
    for number in range(1, rounds + 1):
        if not clear:
            print(f"round {number} of {rounds}", file=sys.stderr)
        for probe in list(readings)[:: 1 if number % 2 else -1]:
            if probe.steady and number > 1:
                continue
            if clear:
                print(
                    f"{clear}round {number} of {rounds}: {probe.name[:55]}",
                    end="",
                    file=sys.stderr,
                    flush=True,
                )
            try:
                readings[probe].append(probe.run(machine))
            except Absent as absence:
                del readings[probe]
                absences.add(str(absence))
            except Failed as failure:
                del readings[probe]
                failures.append(f"{probe.name}: {failure}")
                print(f"{clear}bench/run: {failures[-1]}", file=sys.stderr)
    print(clear, end="", file=sys.stderr)
    for why in sorted(absences):
        print(f"bench/run: left out: {why}", file=sys.stderr)
    return readings, failures


def write_results(
    out: Path,
    about: dict[str, Any],
    sections: dict[str, list[Row]],
    sweeps: list[Sweep],
    readings: Readings,
) -> str:
    """Writes the JSON, the plots and the Markdown, and returns the last."""
    pages = [introduction(about)]
    results: dict[str, Any] = {**about, "rows": [], "sweeps": {}}
    for section, members in sections.items():
        outcomes = [judge(row, readings) for row in members]
        pages.append(f"### {section.capitalize()}\n\n{report.outcome_table(outcomes)}")
        results["rows"] += [report.outcome_json(section, outcome) for outcome in outcomes]
    for sweep in sweeps:
        if curves := sweep.measured(readings):
            (out / f"{sweep.name}.svg").write_text(plot.draw(sweep, curves), encoding="utf-8")
            pages.append(f"### {sweep.title} ({sweep.unit})\n\n{report.sweep_table(curves)}")
            results["sweeps"][sweep.name] = {
                "unit": sweep.unit,
                "curves": {
                    label: {size: report.summary_json(at) for size, at in curve.items()}
                    for label, curve in curves.items()
                },
            }
            if isinstance(sweep, Grid):
                score = score_grid(curves)
                pages.append(report.grid_verdict(score))
                results["sweeps"][sweep.name].update(dataclasses.asdict(score))
    results["readings"] = {
        probe.name + (f" (as {probe.role})" if probe.role else ""): each
        for probe, each in readings.items()
    }
    (out / "results.json").write_text(json.dumps(results, indent=1) + "\n")
    (out / "results.md").write_text("\n".join(pages), encoding="utf-8")
    return "\n".join(pages)


def main() -> int:
    arguments = parse_arguments()
    names: list[str] = []

    def chosen(section: str, name: str) -> bool:
        if not arguments.only.search(f"{section}: {name}"):
            return False
        names.append(f"{section}: {name}")
        return True

    every_section = {**rows.sections(), "stock": stock.stock_rows(), "tcp": tcp.tcp_rows()}
    sections = {
        section: picked
        for section, members in every_section.items()
        if (picked := [row for row in members if chosen(section, row.name)])
    }
    sweeps = [sweep for sweep in rows.sweeps(arguments.fine) if chosen("sweep", sweep.name)]
    if not names:
        print("bench/run: no row matches --only; --list names them", file=sys.stderr)
        return 2
    if arguments.list:
        print(*names, sep="\n")
        return 0

    build = (arguments.build or make_build()).resolve()
    machine = Machine(build, find_ucx(arguments.ucx), arguments.cpus, arguments.time)
    out: Path = arguments.out or build / "bench-results"
    every_row = [row for members in sections.values() for row in members]
    figures = [
        *(figure for row in every_row for figure in row.figures()),
        *(figure for row in every_row for figure in row.other_figures()),
        *(figure for sweep in sweeps for figure in sweep.figures()),
    ]
    probes = [figure.probe for figure in figures]
    try:
        out.mkdir(parents=True, exist_ok=True)
        readings, failures = measure(probes, machine, arguments.rounds)
        about = {**describe(machine, arguments.rounds), "failures": failures}
        print(write_results(out, about, sections, sweeps, readings))
    except OSError as error:
        sys.exit(f"bench/run: {error}")
    except KeyboardInterrupt:
        return 130
    print(f"The results are in {out}", file=sys.stderr)
    return 1 if failures else 0
