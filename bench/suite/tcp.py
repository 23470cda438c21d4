"""The tcp device beside UCX, libfabric and a bare socket, between two namespaces on a veth pair."""

from __future__ import annotations

import json
import shutil
import sys
from pathlib import Path
from typing import Callable

from . import probes, process
from .model import Absent, Failed, Figure, Machine, Probe, Reading, Row
from .rows import LOWER, MIB, Case, reading

sys.path.append(str(Path(__file__).resolve().parents[2] / "tests/net"))
import hosts  # noqa: E402

PORT = 7471
UCX_TESTS = {
    "send-lat": ["tag_lat", "ucp_am_lat"],
    "send-bw": ["tag_bw", "ucp_am_bw -y"],
    "write-bw": ["ucp_put_bw"],
    "read-bw": ["ucp_get"],
}

Commands = Callable[[str], tuple[process.Command, process.Command]]


def across(machine: Machine, commands: Commands, env: dict[str, str] | None = None) -> list[str]:
    """`commands` gives a client's and a server's for the server's address. Returns their output."""
    try:
        with hosts.Network() as network:
            near, far = network.pair()
            client, server = commands(far.ipv4)
            with process.started(far.command(*server), env, machine.cpus[1]) as serving:
                process.await_listener(serving, PORT)
                output = process.output_of(near.command(*client), env, machine.cpus[0])
                return [output, process.finish(serving)]
    except hosts.Unavailable as error:
        raise Absent(f"the tcp rows need network namespaces: {error}") from error


def count_for(machine: Machine, case: Case) -> int:
    """For programs that take a count: about as many as fit, at 10 µs each and 2 GB/s."""
    return max(100, int(machine.seconds * 1e9 / (10000 + case.size / 2)))


def ours(case: Case) -> Figure:
    def run(machine: Machine) -> Reading:
        perf: process.Command = [machine.build / "bin/rdmaproxy", "perf", "-d", "tcp"]
        test: process.Command = [case.test, "-s", case.size, "--time", str(machine.seconds), "--json"]
        output, _ = across(
            machine,
            lambda ip: ([*perf, *test, "--connect", f"{ip}:{PORT}"], [*perf, "--listen", f"{ip}:{PORT}"]),
        )
        return {str(case.size): json.loads(output)["msgs_per_s"]}

    return case.figure("rdmaproxy", Probe(f"rdmaproxy perf -d tcp {case.name}", run))


def bare_socket(case: Case) -> Figure:
    shape = "lat" if case.better is LOWER else "bw"

    def run(machine: Machine) -> Reading:
        def command(role: str, ip: str) -> process.Command:
            milliseconds = round(1000 * machine.seconds)
            return [machine.build / "bench/tcp_socket", role, ip, PORT, shape, milliseconds, case.size]

        output, _ = across(machine, lambda ip: (command("connect", ip), command("listen", ip)))
        return {str(case.size): json.loads(output)["msgs_per_s"]}

    return case.figure("bare socket", Probe(f"bench/tcp_socket {case.name}", run))


def ucx(case: Case) -> list[Figure]:
    def figure(test: str) -> Figure:
        def run(machine: Machine) -> Reading:
            if not machine.ucx_perftest:
                raise Absent("ucx_perftest is not on the PATH; --ucx names its prefix")
            count = count_for(machine, case)
            server: process.Command = [machine.ucx_perftest, "-p", PORT]
            options = f"-t {test} -s {case.size} -n {count} -w {count // 4} -f -v".split()
            env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": hosts.INTERFACE}
            output, _ = across(machine, lambda ip: ([*server, *options, ip], server), env)
            try:
                return {str(case.size): float(output.strip().split(",")[-1])}
            except ValueError as error:
                raise Failed(f"unexpected output: {output.strip()[-400:]}") from error

        name = f"ucx_perftest over TCP -t {test} -s {case.size}"
        return case.figure(f"UCX {test.split()[0]}", Probe(name, run))

    return [figure(test) for test in UCX_TESTS[case.test]]


def libfabric(case: Case) -> Figure:
    def run(machine: Machine) -> Reading:
        if not shutil.which("fi_pingpong"):
            raise Absent("fi_pingpong is not on the PATH")
        command = f"fi_pingpong -p tcp -e msg -S {case.size} -I {count_for(machine, case)}".split()
        output, _ = across(machine, lambda ip: ([*command, "-P", PORT, ip], [*command, "-B", PORT]))
        return {str(case.size): probes.parse_pingpong(output)}

    return case.figure("libfabric", Probe(f"fi_pingpong -p tcp -S {case.size}", run))


def many(peers: int, qps_each: int) -> Probe:
    def run(machine: Machine) -> Reading:
        def command(role: str, ip: str) -> process.Command:
            milliseconds = round(1000 * machine.seconds)
            program = machine.build / "bench/tcp_peers"
            return [program, role, f"{ip}:{PORT}", milliseconds, peers, qps_each]

        client, server = across(machine, lambda ip: (command("connect", ip), command("listen", ip)))
        return {**json.loads(client), **json.loads(server.splitlines()[-1])}

    return Probe(f"bench/tcp_peers {peers} {qps_each}", run)


def flat_cost_rows() -> list[Row]:
    """Each cost against that at a tenth of the number."""
    costs = {
        "connect_us": ("connecting one", "µs", 1.0),
        "latency_us": ("send latency beside the idle ones", "µs", 1.0),
        "bytes_per_qp": ("the server's memory for each", "KiB", 1 / 1024),
    }
    scales = {"500 peers": (many(500, 1), many(50, 1)), "10,000 QPs": (many(1, 10000), many(1, 1000))}
    return [
        Row(
            f"{scale}: {name}",
            unit,
            LOWER,
            reading(large, key, factor),
            1.25,
            [reading(small, key, factor, label="a tenth as many")],
        )
        for scale, (large, small) in scales.items()
        for key, (name, unit, factor) in costs.items()
    ]


def tcp_rows() -> list[Row]:
    latency, rate, read = Case("send-lat", 8), Case("send-bw", 8), Case("read-bw", MIB)
    rows = [
        latency.row(", against UCX", ours(latency), 1, ucx(latency)),
        latency.row(", against libfabric", ours(latency), 1, [libfabric(latency)]),
        latency.row(", against a socket", ours(latency), 1.15, [bare_socket(latency)]),
        rate.row(", against UCX", ours(rate), 5, ucx(rate)),
    ]
    for case in (Case("send-bw", MIB), Case("write-bw", MIB)):
        rows += [
            case.row(", against UCX", ours(case), 1, ucx(case)),
            case.row(", against a socket", ours(case), 0.9, [bare_socket(case)]),
        ]
    return [*rows, read.row(", against UCX", ours(read), 2, ucx(read)), *flat_cost_rows()]
