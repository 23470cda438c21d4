"""What the preloaded verbs layer costs: stock perftest beside `rdmaproxy perf`."""

from __future__ import annotations

import shutil

from . import probes, process
from .model import Absent, Failed, Figure, Machine, Probe, Reading, Row
from .rows import KIB, LOWER, MIB, Case

WITHIN = 1.25


def perftest(program: str, case: Case, *run_options: str) -> Figure:
    latency = case.better is LOWER

    def run(machine: Machine) -> Reading:
        if not shutil.which(program):
            raise Absent(f"{program} is not on the PATH; it is in the package perftest")
        count = max(1000, probes.iterations(machine.seconds, 400 if latency else 50, case.size))
        port = process.free_port()
        # `rdmaproxy perf` warms up too, which keeps the first touch of each page out of its figure.
        # perftest's warm-up waits for a completion of each request, and small ones are unsignalled.
        warm_up = ["--perform_warm_up"] if case.size > 8 * KIB else []
        bandwidth = ["--output=message_rate", "--noPeak", *warm_up]
        command: process.Command = [
            *[machine.build / "bin/rdmaproxy", "run", "-d", "shm", *run_options, "--", program],
            *["-F", "-p", port, "-s", case.size, "-n", count],
            *(["--output=latency"] if latency else bandwidth),
        ]
        with process.started(command, cpu=machine.cpus[1]) as server:
            process.await_listener(server, port)
            output = process.output_of([*command, "127.0.0.1"], cpu=machine.cpus[0])
            process.finish(server)
        try:
            figure = float(output.split()[-1])  # microseconds, or millions of messages a second
        except (IndexError, ValueError) as error:
            raise Failed(f"unexpected output: {output.strip()[-400:]}") from error
        return {str(case.size): 1e6 / figure if latency else 1e6 * figure}

    name = " ".join(["rdmaproxy run", *run_options, program, f"-s {case.size}"])
    return case.figure(program, Probe(name, run))


def stock_rows() -> list[Row]:
    def on_heap(program: str, case: Case) -> Row:
        rival = case.ours("--mem", "malloc", label="rdmaproxy perf")
        target = WITHIN if case.better is LOWER else 1 / WITHIN
        return case.row(f", {program}", perftest(program, case), target, [rival])

    large = Case("write-bw", MIB)
    moved = perftest("ib_write_bw", large, "--move-pages")
    return [
        on_heap("ib_send_lat", Case("send-lat", 8)),
        on_heap("ib_write_bw", Case("write-bw", 8)),
        on_heap("ib_write_bw", Case("write-bw", 64 * KIB)),
        large.row(", ib_write_bw on moved pages", moved, 0.9, [large.again("allocated memory")]),
    ]
