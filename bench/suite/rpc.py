"""An echo server with many connections, on channels and on Unix sockets."""

from __future__ import annotations

from typing import Callable

from . import process
from .model import Better, Figure, Machine, Probe, Reading, Row

SIZE = 128
CONNECTIONS = (64, 1000)


def probe(name: str, command: Callable[[Machine], process.Command]) -> Probe:
    def run(machine: Machine) -> Reading:
        result = process.json_lines(command(machine))[0]
        return {key: result[key] for key in ("msgs_per_s", "cpu_us")}

    return Probe(name, run)


def sockets(connections: int) -> Probe:
    def command(machine: Machine) -> process.Command:
        milliseconds = max(1, round(1000 * machine.seconds))
        program = machine.build / "bench/baseline"
        return [program, "socket-rpc", *machine.cpus, milliseconds, SIZE, connections]

    return probe(f"baseline socket-rpc {SIZE} {connections}", command)


def channels(connections: int, *options: str) -> Probe:
    arguments = ["perf", "rpc", "-d", "shm", "-s", str(SIZE), "--qps", str(connections), *options]

    def command(machine: Machine) -> process.Command:
        timing = ["--cpus", ",".join(map(str, machine.cpus)), "--time", str(machine.seconds)]
        return [machine.build / "bin/rdmaproxy", *arguments, *timing, "--json"]

    return probe(" ".join(["rdmaproxy", *arguments]), command)


def cpu_row(name: str, ours: Probe, rival: Probe, target: float) -> Row:
    figure, other = Figure("rdmaproxy", ours, "cpu_us"), Figure("Unix socket", rival, "cpu_us")
    return Row(f"{name}, CPU", "µs", Better.LOWER, figure, target, [other])


def rate_row(name: str, ours: Probe, rival: Probe, target: float) -> Row:
    def rate(label: str, source: Probe) -> Figure:
        return Figure(label, source, "msgs_per_s", lambda per_second: per_second / 1e6)

    return Row(name, "M/s", Better.HIGHER, rate("rdmaproxy", ours), target, [rate("Unix socket", rival)])


def rows() -> list[Row]:
    found = []
    for connections in CONNECTIONS:
        name = f"rpc {SIZE} B, {connections:,} connections"
        rival = sockets(connections)
        listed = channels(connections, "--wait", "sleep")
        described = channels(connections, "--wait", "sleep", "--descriptors")
        found += [
            rate_row(f"{name}, ready list", listed, rival, 3),
            cpu_row(f"{name}, ready list", listed, rival, 0.25),
            cpu_row(f"{name}, a descriptor each", described, rival, 1.5),
        ]
    return found
