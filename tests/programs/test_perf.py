"""rdmaproxy perf."""

from __future__ import annotations

import contextlib
import json
import os
import pty
import signal
import subprocess
from pathlib import Path
from typing import Any

from harness import ANY_PORT, DEVICE, ProgramTest, Word

PERF = ("bin/rdmaproxy", "perf")
FAULTY_PERF = ("tests/bin/faulty_perf", "perf")
LATENCY = ["send-lat", "write-lat", "read-lat", "atomic-lat"]
BANDWIDTH = ["send-bw", "write-bw", "read-bw"]
ON_HUB = ["msg-lat", "msg-bw", "stream-bw"]
TESTS = LATENCY + BANDWIDTH + ON_HUB


def sizes_for(test: str, *sizes: int) -> str:
    return "8" if test == "atomic-lat" else ",".join(map(str, sizes))


class PerfTest(ProgramTest):
    def results(self, *arguments: Word) -> list[dict[str, Any]]:
        output = self.succeeds(self.start(*PERF, *arguments, "--json"))
        return [json.loads(line) for line in output.splitlines()]


class Transfers(PerfTest):
    """What must pass on every device."""

    def test_every_byte_arrives_in_both_kinds_of_memory(self) -> None:
        for test in TESTS:
            for memory, wait in ("alloc", "poll"), ("malloc", "sleep"):
                with self.subTest(test=test, memory=memory):
                    sizes = sizes_for(test, 1, 4099, 70001)
                    options = ["--mem", memory, "--wait", wait, "--verify"]
                    results = self.results(test, "-s", sizes, "-n", 21, *options)
                    self.assertEqual(
                        [(each["size"], each["count"], each["verified"]) for each in results],
                        [(int(size), 21, True) for size in sizes.split(",")],
                    )

    def test_every_rpc_is_answered_on_its_own_channel(self) -> None:
        for options in [], ["--descriptors"]:
            with self.subTest(options=options):
                common = ["--qps", "5", "--wait", "sleep", "--verify"]
                (result,) = self.results("rpc", "-n", 203, *common, *options)
                self.assertEqual((result["size"], result["count"], result["qps"]), (128, 203, 5))
                self.assertEqual(result["descriptors"], bool(options))
                self.assertGreater(result["cpu_us"], 0)

    def test_listener_serves_the_test_that_the_client_chooses(self) -> None:
        listener, address = self.listen(*PERF, "send-lat", "--listen", ANY_PORT)
        results = self.results(
            "write-bw", "-s", "1K:3K", "-n", 50, "--verify", "--connect", address
        )
        self.assertEqual([each["size"] for each in results], [1024, 2048, 3072])
        self.succeeds(listener)


class Options(PerfTest):
    def test_json_has_the_documented_keys_and_they_agree(self) -> None:
        for test in TESTS:
            with self.subTest(test=test):
                threads = "safe" if test in ON_HUB else "single"
                [result] = self.results(test, "-s", 8, "-n", 100, "--threads", threads)
                self.assertEqual((result["test"], result["device"]), (test, DEVICE))
                self.assertEqual((result["size"], result["count"]), (8, 100))
                self.assertAlmostEqual(result["bytes_per_s"] / result["msgs_per_s"], 8, 3)
                messages = result["msgs_per_s"] * result["seconds"]
                both_ways = test.endswith("-lat") and not test.startswith(("read", "atomic"))
                self.assertAlmostEqual(messages, 200 if both_ways else 100, 1)
                self.assertEqual("mean_us" in result, test.endswith("-lat"))
                if "mean_us" in result:
                    self.assertAlmostEqual(result["mean_us"] * result["msgs_per_s"] / 1e6, 1, 3)
                    self.assertTrue(0 < result["p50_us"] <= result["p99_us"])

    def test_windows_batches_and_qps_of_awkward_sizes(self) -> None:
        for test in BANDWIDTH:
            for depth, batch, qps in (1, 1, 1), (7, 7, 3), (9, 4, 2), (512, 16, 1):
                with self.subTest(test=test, depth=depth, batch=batch, qps=qps):
                    shape: list[Word] = ["--depth", depth, "--batch", batch, "--qps", qps]
                    count = 5 * depth + 2
                    [result] = self.results(test, "-s", 100, "-n", count, *shape, "--verify")
                    self.assertEqual((result["count"], result["depth"]), (count, depth))

    def test_idle_qps_and_both_sides_on_one_core(self) -> None:
        cpu = min(os.sched_getaffinity(0))
        [result] = self.results("send-lat", "-n", 20, "--qps", 50, "--cpus", f"{cpu},{cpu}")
        self.assertEqual(result["qps"], 50)

    def test_time_decides_the_count(self) -> None:
        [result] = self.results("read-lat", "--time", "0.05")
        self.assertGreaterEqual(result["seconds"], 0.05)

    def test_table_goes_to_stdout_and_progress_to_a_terminal(self) -> None:
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        process = self.start(*PERF, "send-bw", "-s", "512:2K", "-n", 10, stderr=terminal)
        os.close(terminal)
        shown = b""
        with contextlib.suppress(OSError):
            while chunk := os.read(screen, 4096):
                shown += chunk
        title, heading, *rows = process.communicate()[0].splitlines()
        self.assertIn(b"2 KiB  measuring", shown)
        self.assertTrue(title.startswith(f"send-bw on {DEVICE}"))
        self.assertEqual(heading.split(), ["size", "count", "MiB/s", "messages/s"])
        self.assertEqual([row[:12].strip() for row in rows], ["512 B", "1 KiB", "2 KiB"])

    def test_help_names_every_test(self) -> None:
        text = self.succeeds(self.start(*PERF, "--help"))
        self.assertEqual([test for test in TESTS if test not in text], [])

    def test_wrong_usage(self) -> None:
        for arguments, complaint in {
            "": "name a test",
            "send-fast": "unknown test",
            "send-bw extra": "unexpected argument",
            "send-bw --fast": "unknown option --fast",
            "send-bw -s": "needs a value",
            "send-bw -s 0": "--size",
            "send-bw -s 8,": "--size",
            "send-bw -s 4K:1K": "--size",
            "send-bw -s 1T": "--size",
            "send-bw -s " + "1:1G," * 9 + "1": "at most 256 sizes",
            "send-bw -n -1": "--count",
            "send-bw -n 5 --time 1": "do not go together",
            "send-bw --time nan": "--time",
            "send-bw --mem stack": "alloc, malloc or moved",
            "send-bw --cpus 0,x": "--cpus",
            "send-bw --qps 0": "--qps",
            "send-bw --depth 4 --batch 8": "does not fit",
            "send-bw -s 1G --depth 64 --verify": "bytes in flight",
            "send-bw --listen :0 --connect :0": "do not go together",
            "send-lat --batch 2": "bandwidth tests",
            "msg-bw --qps 2": "not for channels",
            "msg-bw -s 2G": "the size must be",
            "rpc -s 9K": "an RPC's size must be",
            "msg-bw --descriptors": "only rpc",
            "atomic-lat -s 16": "8 bytes",
        }.items():
            with self.subTest(arguments=arguments):
                self.fails(self.start(*PERF, *arguments.split()), complaint, status=2)


class Failures(PerfTest):
    def test_set_up_failures_name_their_cause(self) -> None:
        self.fails(self.start(*PERF, "send-lat", "-d", "nosuch0"), "nosuch0")
        self.fails(self.start(*PERF, "send-lat", "--cpus", "1023,1023"), "CPU 1023")
        self.fails(self.start(*PERF, "send-lat", "--connect", "no-port"), "no-port")
        _, address = self.listen(*PERF, "--listen", ANY_PORT)
        self.fails(self.start(*PERF, "--listen", address), "in use")

    def test_verify_finds_one_wrong_byte(self) -> None:
        for test in TESTS:
            with self.subTest(test=test):
                arguments: list[Word] = [test, "-s", sizes_for(test, 1001), "-n", 30, "--verify"]
                env = {**os.environ, "FAULT": "hub" if test in ON_HUB else "data"}
                process = self.start(*FAULTY_PERF, *arguments, env=env)
                self.fails(process, "verification failed")

    def test_touch_reads_what_it_wrote(self) -> None:
        for test in "send-lat", "send-bw", *ON_HUB:
            with self.subTest(test=test):
                arguments: list[Word] = [test, "-s", "3,1001,70001", "-n", 200, "--touch"]
                output = self.succeeds(self.start(*PERF, *arguments, "--cpus", "any", "--json"))
                results = [json.loads(line) for line in output.splitlines()]
                self.assertEqual([(each["count"], each["touched"]) for each in results],
                                 [(200, True)] * 3)
                env = {**os.environ, "FAULT": "hub" if test in ON_HUB else "data"}
                self.fails(self.start(*FAULTY_PERF, *arguments, env=env), "verification failed")
        self.fails(self.start(*PERF, "write-bw", "--touch"), "--touch is for", status=2)

    def test_listener_refuses_a_plan_over_its_limits(self) -> None:
        listener, address = self.listen(*PERF, "--listen", ANY_PORT)
        env = {**os.environ, "FAULT": "plan"}
        client = self.start(*FAULTY_PERF, "send-bw", "--connect", address, env=env)
        self.fails(client, "the peer failed: the depth must be 1 to 16384")
        self.fails(listener, "the depth must be 1 to 16384")

    def test_listener_outlasts_a_stranger(self) -> None:
        listener, address = self.listen(*PERF, "--listen", ANY_PORT)
        self.fails(self.start("bin/pingpong", address), "reject")
        self.results("send-lat", "-n", 1, "--connect", address)
        self.succeeds(listener)

    def busy_pair(self, test: str, *options: str) -> list[subprocess.Popen[str]]:
        """A listener and a client that have done one size, and have very many to go."""
        listener, address = self.listen(*PERF, "--listen", ANY_PORT, *options)
        sizes = ",".join(["8"] * 256)
        arguments = [test, "-s", sizes, "--time", "0.05", "--json", "--connect", address]
        client = self.start(*PERF, *arguments, *options)
        assert client.stdout
        self.assertIn(test, client.stdout.readline())
        return [listener, client]

    def test_either_side_reports_a_dead_peer(self) -> None:
        for test, victim in (
            ("send-bw", 0),
            ("write-lat", 0),
            ("write-lat", 1),
            ("read-bw", 1),
            ("msg-bw", 0),
        ):
            with self.subTest(test=test, victim=victim):
                pair = self.busy_pair(test)
                pair[victim].kill()
                self.fails(pair[1 - victim], "^rdmaproxy perf: ")

    def test_a_stopped_peer_times_out(self) -> None:
        # The kernel would continue the listener if this process group were orphaned.
        listener, address = self.listen(*PERF, "--listen", ANY_PORT, start_new_session=True)
        arguments = ["send-lat", "--time", "1000", "--timeout", "0.3", "--connect", address]
        client = self.start(*PERF, *arguments)
        self.wait_until(lambda: cpu_ticks(listener.pid) >= 20 or client.poll() is not None)
        listener.send_signal(signal.SIGSTOP)
        self.fails(client, "silent for 0.3 s")

    def test_own_peer_ends_with_the_tool(self) -> None:
        process = self.start(*PERF, "send-lat", "--time", "1000", "--wait", "sleep")
        self.wait_until(lambda: cpu_ticks(process.pid) >= 5)
        process.kill()
        # The peer holds the pipes too, so this returns only when it has gone.
        self.fails(process, "^$", status=-signal.SIGKILL)


def cpu_ticks(pid: int) -> int:
    fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
    return int(fields[11]) + int(fields[12])
