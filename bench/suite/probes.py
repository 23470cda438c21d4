"""How each program is run. A speed probe reads messages a second, keyed by size."""

from __future__ import annotations

import contextlib
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from . import process
from .model import Absent, Failed, Machine, Probe, Reading

SWEEP_SHARE = 0.15  # of a single measurement's time, for each size of a sweep


def seconds_each(machine: Machine, sizes: Sequence[int]) -> float:
    return max(0.001, machine.seconds * (1 if len(sizes) == 1 else SWEEP_SHARE))


def listed(sizes: Sequence[int]) -> str:
    return ",".join(map(str, sizes))


def iterations(seconds: float, overhead_ns: float, size: int) -> int:
    """For programs that take a count: about as many as fit, if bytes move at 10 GB/s."""
    return max(4, int(seconds * 1e9 / (overhead_ns + size / 10)))


@contextlib.contextmanager
def daemon(machine: Machine) -> Iterator[tuple[int, dict[str, str]]]:
    """Serves `shm` with a worker on the second core. Gives the pid, and a client's environment."""
    with tempfile.TemporaryDirectory() as folder:
        socket = f"{folder}/socket"
        command: process.Command = [
            machine.build / "bin/rdmaproxyd",
            "--socket",
            socket,
            "--device",
            "shm",
        ]
        with process.started(command, {"RDMAPROXY_WORKER_CPUS": str(machine.cpus[1])}) as server:
            process.await_line(server)
            yield server.pid, {"RDMAPROXY_PROXY": socket}


def perf(
    test: str,
    sizes: Sequence[int],
    *options: str,
    one_core: bool = False,
    proxy: bool = False,
    spin: bool = True,
    pinned: bool = True,
    check: bool = False,
) -> Probe:
    """Through the proxy, the client and its sleeping target leave the second core to the daemon."""
    device = "proxy:shm" if proxy else "shm"
    arguments = ["perf", test, "-d", device, "-s", listed(sizes), *options]

    def run(machine: Machine) -> Reading:
        cpus = [machine.cpus[0]] * 2 if one_core or proxy else machine.cpus
        command: process.Command = [machine.build / "bin/rdmaproxy", *arguments, "--json"]
        timing = ["--cpus", listed(cpus) if pinned else "any", "--time", str(seconds_each(machine, sizes))]
        with contextlib.ExitStack() as stack:
            env = stack.enter_context(daemon(machine))[1] if proxy else {}
            if not spin:
                env["RDMAPROXY_WAIT_SPIN"] = "0"
            if check:
                env["RDMAPROXY_CHECK"] = "1"
            results = process.json_lines([*command, *timing], env)
        return {str(result["size"]): result["msgs_per_s"] for result in results}

    notes = (" on one core" if one_core else "") + ("" if spin else " with no spinning")
    notes += ("" if pinned else " unpinned") + (" checked" if check else "")
    return Probe(" ".join(["rdmaproxy", *arguments]) + notes, run)


def baseline(test: str, sizes: Sequence[int], one_core: bool = False) -> Probe:
    def run(machine: Machine) -> Reading:
        cpus = [machine.cpus[0]] * 2 if one_core else machine.cpus
        milliseconds = round(1000 * seconds_each(machine, sizes))
        command: process.Command = [machine.build / "bench/baseline", test, *cpus, milliseconds]
        return {str(size): process.json_lines([*command, size])[0]["msgs_per_s"] for size in sizes}

    return Probe(f"baseline {test} {listed(sizes)}" + (" on one core" if one_core else ""), run)


def parse_ucx(output: str, count: int) -> list[float]:
    """Each test of a batch gives a line of CSV, from its name to its overall message rate."""
    lines = [line.split(",") for line in output.splitlines()]
    rates = {fields[0]: fields[-1] for fields in lines}
    try:
        return [float(rates[str(index)]) for index in range(count)]
    except (KeyError, ValueError) as error:
        raise Failed(f"unexpected output: {output.strip()[-400:]}") from error


def ucx_key(test: str, size: int) -> str:
    return f"-t {test} -s {size}"


def ucx(tests: Sequence[str], sizes: Sequence[int]) -> Probe:
    """Each test is a name and its options. They share one run, as ucx_perftest starts slowly."""
    runs = [(test, size) for test in tests for size in sizes]

    def batch_line(machine: Machine, test: str, size: int) -> str:
        overhead_ns = 1500 if "sleep" in test else 400 if "_lat" in test else 50
        count = iterations(seconds_each(machine, sizes), overhead_ns, size)
        return f"{ucx_key(test, size)} -n {count} -w {count // 4}"

    def run(machine: Machine) -> Reading:
        if not machine.ucx_perftest:
            raise Absent("ucx_perftest is not on the PATH; --ucx names its prefix")
        env = {"UCX_TLS": "sm,self"}
        port = process.free_port()
        with tempfile.NamedTemporaryFile("w") as batch:
            for index, each in enumerate(runs):
                print(index, batch_line(machine, *each), file=batch, flush=True)
            command: process.Command = [machine.ucx_perftest, "-p", port, "-b", batch.name, "-fv"]
            with process.started([*command, "-c", machine.cpus[1]], env) as server:
                process.await_listener(server, port)
                output = process.output_of([*command, "-c", machine.cpus[0], "127.0.0.1"], env)
                process.finish(server)
        return {ucx_key(*each): rate for each, rate in zip(runs, parse_ucx(output, len(runs)))}

    return Probe(f"ucx_perftest -s {listed(sizes)}: {'; '.join(tests)}", run)


def pattern(name: str) -> Probe:
    def run(machine: Machine) -> Reading:
        milliseconds = round(1000 * machine.seconds)
        program = machine.build / "bench/patterns"
        command: process.Command = [program, name, *machine.cpus, milliseconds]
        return process.json_lines(command, {"RDMAPROXY_DEVICE": "shm"})[0]

    return Probe(f"bench/patterns {name}", run)


def ucx_application(test: str, size: int, pinned: bool = True) -> Probe:
    """Runs on the library that lies beside ucx_perftest, whichever it was built against."""

    def run(machine: Machine) -> Reading:
        program = machine.build / "bench/ucx"
        if not machine.ucx_perftest or not program.exists():
            raise Absent("the application rows need UCX, and its headers when bench/ is built")
        library = machine.ucx_perftest.parents[1] / "lib"
        env = {"UCX_TLS": "sm,self", "LD_LIBRARY_PATH": str(library), "UCX_LOG_LEVEL": "error"}
        cpus = machine.cpus if pinned else ("any", "any")
        command: process.Command = [program, test, *cpus, round(1000 * machine.seconds), size]
        return {"msgs_per_s": process.json_lines(command, env)[0]["msgs_per_s"]}

    return Probe(f"bench/ucx {test} {size}" + ("" if pinned else " unpinned"), run)


def parse_pingpong(output: str) -> float:
    """fi_pingpong's last line has the microseconds for each transfer as its last number but one."""
    try:
        return 1e6 / float(output.split()[-2])
    except (IndexError, ValueError) as error:
        raise Failed(f"unexpected output: {output.strip()[-400:]}") from error


def libfabric(sizes: Sequence[int]) -> Probe:
    def run_one(machine: Machine, size: int) -> float:
        # It has no warm-up, so a short run would be mostly its start.
        count = iterations(machine.seconds / 2, 1000, size)
        command: process.Command = [
            "fi_pingpong",
            "-p",
            "shm",
            "-e",
            "rdm",
            "-S",
            size,
            "-I",
            count,
        ]
        port = process.free_port()
        with process.started([*command, "-B", port], cpu=machine.cpus[1]) as server:
            process.await_listener(server, port)
            output = process.output_of([*command, "-P", port, "127.0.0.1"], cpu=machine.cpus[0])
            process.finish(server)
        return parse_pingpong(output)

    def run(machine: Machine) -> Reading:
        if not shutil.which("fi_pingpong"):
            raise Absent("fi_pingpong is not on the PATH")
        return {str(size): run_one(machine, size) for size in sizes}

    return Probe(f"fi_pingpong -p shm -S {listed(sizes)}", run)


def program(path: str, *arguments: str | int) -> Probe:
    """A program of the build folder that prints one JSON object. A and B stand for the cores."""

    def run(machine: Machine) -> Reading:
        cores: dict[str | int, int] = {"A": machine.cpus[0], "B": machine.cpus[1]}
        words = [cores.get(word, word) for word in arguments]
        return process.json_lines([machine.build / path, *words])[0]

    return Probe(" ".join([path, *map(str, arguments)]), run)


VERBS_CASES_APART = {"post_datagram": "datagram", "poll_write_imm": "completion with an immediate"}


def verbs_cost() -> Probe:
    def run(machine: Machine) -> Reading:
        if not shutil.which("valgrind") or not (machine.build / "tests/bin/verbs_cost").exists():
            raise Absent("the verbs rows need valgrind, CMocka and rdma-core's headers")
        script = Path(__file__).parents[1] / "verbs-cost"
        rows = process.json_lines([script, "--build", machine.build, "--json"])
        worst: Reading = {
            "provider_calls": max(row["provider_calls"] for row in rows),
            "allocations": sum(row["allocations"] for row in rows),
        }
        for row in rows:
            usual = "completion" if "poll" in row["operation"] else "request"
            key = f"{VERBS_CASES_APART.get(row['operation'], usual)} {row['batch']}"
            worst[key] = max(worst.get(key, 0), row["added_instructions"])
        return worst

    return Probe("bench/verbs-cost", run, steady=True)


def cpu_time_ns(pid: int) -> int:
    threads = Path(f"/proc/{pid}/task").iterdir()
    return sum(int((thread / "schedstat").read_text().split()[0]) for thread in threads)


def resident_bytes(pid: int) -> int:
    status = Path(f"/proc/{pid}/status").read_text()
    return 1024 * int(status.split("VmRSS:")[1].split()[0])


def idle_daemon(clients: int) -> Probe:
    def run(machine: Machine) -> Reading:
        with daemon(machine) as (pid, env):
            before = resident_bytes(pid)
            command: process.Command = [machine.build / "bench/idle_clients", "proxy:shm", clients]
            with process.started(command, env) as holder:
                process.await_line(holder)
                time.sleep(0.2)  # its workers spin for a moment after the last request
                start, cpu_start = time.monotonic_ns(), cpu_time_ns(pid)
                time.sleep(1)
                share = (cpu_time_ns(pid) - cpu_start) / (time.monotonic_ns() - start)
                growth = resident_bytes(pid) - before
                process.finish(holder)
        return {"cpu_percent": 100 * share, "bytes_per_client": growth / clients}

    return Probe(f"rdmaproxyd with {clients} idle clients", run)
