"""`rdmaproxy stat --pid`: what it shows, who may see it, and that the process is left alone."""

from __future__ import annotations

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import unittest
from pathlib import Path
from typing import Any

from harness import BUILD, ProgramTest, Word

SUBJECT = BUILD / "tests/bin/stat_subject"
SANITIZER = os.environ.get("RP_SANITIZE", "")
ODD_NAME = b'a"b\\c\nd\te\x1b[2J{}=,# \xff\xc3 \xc3\xa9'
ODD_NAME_SHOWN = r'a"b\c\x0ad\x09e\x1b[2J{}=,# \xff\xc3 ' + "\xe9"
NO_DEVICE = "has no rdmaproxy device open, or its `stat` setting is off"
STRANGER = 54321


class StatTest(ProgramTest):
    def subject(self, *orders: str, name: bytes = b"subject", **options: Any) -> int:
        self.process = subprocess.Popen(
            [name], executable=SUBJECT, stdin=subprocess.PIPE, stdout=subprocess.PIPE, **options
        )
        self.addCleanup(self.process.__exit__, None, None, None)
        self.addCleanup(self.process.kill)
        return self.order(*orders)

    def order(self, *orders: str) -> int:
        """Gives the pid of the process that obeyed the last order."""
        assert self.process.stdin and self.process.stdout
        for order in orders:
            self.process.stdin.write(order.encode() + b"\n")
            self.process.stdin.flush()
            pid = int(self.process.stdout.readline())
        return pid

    def stat(self, pid: int, *words: Word) -> subprocess.Popen[str]:
        return self.start("bin/rdmaproxy", "stat", "--pid", pid, *words, encoding="utf-8")

    def as_json(self, pid: int) -> Any:
        return json.loads(self.succeeds(self.stat(pid, "--json")))

    def socket_names(self, pid: int) -> set[str]:
        return set(re.findall(rf"@(rdmaproxy/stat/{pid}/\w+)", Path("/proc/net/unix").read_text()))


class Contents(StatTest):
    def test_regions_qps_and_counters(self) -> None:
        pid = self.subject("open", "write", "write")
        shown = self.as_json(pid)
        self.assertEqual((shown["pid"], shown["name"], shown["failures"]), (pid, "subject", []))
        [device], [region], [first, second] = shown["devices"], shown["regions"], shown["qps"]
        self.assertEqual((device["device"], device["counters"]["objects.qp"]), ("shm", 2))
        self.assertEqual((region["length"], region["origin"]), (4096, "allocated"))
        self.assertEqual((first["state"], first["peer_qp"]), ("RTS", second["qp"]))
        self.assertEqual(first["counters"]["write.bytes"], 200)
        served = {"served_write.requests": 2, "served_write.bytes": 200}
        self.assertEqual(second["counters"], served)

    def test_latest_failures(self) -> None:
        pid = self.subject("open", "fail")
        target, requester = self.as_json(pid)["failures"]
        self.assertRegex(target["cause"], "^the peer's RDMA write: .* ends 1 byte past the 4096")
        self.assertEqual(requester["status"], "RP_WC_REM_ACCESS_ERR")
        table = self.succeeds(self.stat(pid))
        self.assertRegex(table, r"ERROR .*\n +request 7 \(RDMA write\): the peer refused it")
        self.assertIn("errors.rem_access_err=1", table)

    def test_hubs_and_channels(self) -> None:
        pid = self.subject("channel")
        ends = {end["end"]: end["counters"] for end in self.as_json(pid)["channels"]}
        self.assertEqual(ends["connected"]["sent.messages"], 3)
        self.assertEqual(ends["connected"]["sent.bytes"], 3000)
        self.assertEqual(ends["accepted"]["received.bytes"], 3000)
        self.order("hang up")
        [hub] = self.as_json(pid)["hubs"]
        self.assertEqual(hub["counters"]["sent.bytes"], 3000)
        self.assertEqual(hub["counters"]["received.messages"], 3)
        self.order("close hub")
        self.fails(self.stat(pid), NO_DEVICE)

    def test_odd_names_stay_text(self) -> None:
        pid = self.subject("open", name=ODD_NAME)
        self.assertEqual(self.as_json(pid)["name"], ODD_NAME_SHOWN)
        self.assertIn(f"process {pid}: {ODD_NAME_SHOWN}, with", self.succeeds(self.stat(pid)))

    @unittest.skipUnless(shutil.which("promtool"), "promtool is not installed")
    def test_promtool_accepts_the_metrics(self) -> None:
        pid = self.subject("open", "write", "fail", "channel", name=ODD_NAME)
        metrics = self.succeeds(self.stat(pid, "--prometheus"))
        promtool = str(shutil.which("promtool"))
        self.succeeds(self.start(promtool, "check", "metrics", encoding="utf-8"), metrics)
        self.assertIn(ODD_NAME_SHOWN.replace("\\", "\\\\").replace('"', '\\"'), metrics)
        self.assertRegex(metrics, r'(?m)^rdmaproxy_qp_served_write_bytes_total\{.*qp="\d+"} 100$')
        series = [line.rpartition(" ")[0] for line in metrics.splitlines() if line[0] != "#"]
        self.assertEqual(len(series), len(set(series)))

    @unittest.skipIf(SANITIZER, "a sanitized layer cannot be preloaded into an ordinary program")
    @unittest.skipUnless(list(BUILD.glob("lib*/**/librdmaproxy-verbs.so")), "the layer is not built")
    @unittest.skipUnless(shutil.which("rping"), "rping is not installed")
    def test_an_unmodified_program(self) -> None:
        program = self.start("bin/rdmaproxy", "run", "--", "rping", "-s", "-a", "127.0.0.1", "-p", 0)

        # `run` tries the device itself before it becomes rping, so the first socket may be its own.
        def shows_rping() -> bool:
            shown = json.loads(self.stat(program.pid, "--json").communicate()[0] or "{}")
            return shown.get("name") == "rping" and bool(shown["devices"])

        self.wait_until(shows_rping)
        self.assertEqual(self.as_json(program.pid)["devices"][0]["device"], "shm")


class Refusals(StatTest):
    def test_wrong_usage(self) -> None:
        self.fails(self.stat(0), "from 1 to", 2)
        self.fails(self.stat(1, "--json", "--prometheus"), "does not go with --json", 2)
        self.fails(self.stat(1, "--socket", "x"), "do not go together", 2)
        self.fails(self.start("bin/rdmaproxy", "stat", "--prometheus"), "needs --pid", 2)

    def test_an_absent_process(self) -> None:
        self.fails(self.stat(2**31 - 1), "there is no process 2147483647")

    def test_a_stopped_process(self) -> None:
        pid = self.subject("open", start_new_session=True)
        os.kill(pid, signal.SIGSTOP)
        os.waitpid(pid, os.WUNTRACED)
        self.fails(self.stat(pid), f"process {pid} is stopped")
        os.kill(pid, signal.SIGCONT)
        self.assertEqual(self.as_json(self.order("write"))["pid"], pid)

    def test_the_setting_leaves_no_socket(self) -> None:
        pid = self.subject("open", "channel", env={**os.environ, "RDMAPROXY_STAT": "off"})
        self.assertEqual(self.socket_names(pid), set())
        self.fails(self.stat(pid), NO_DEVICE)

    def test_a_likely_name_of_another_process_is_passed_over(self) -> None:
        pid = self.subject("nothing")
        with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as other:
            other.bind(f"\0rdmaproxy/stat/{pid}/0")
            other.listen()
            self.fails(self.stat(pid), NO_DEVICE)
            self.assertEqual(self.as_json(self.order("open"))["name"], "subject")

    @unittest.skipUnless(os.geteuid() == 0, "only root can start another user's process")
    @unittest.skipIf(SANITIZER, "sanitizers need to read the build folder")
    def test_only_the_same_user_and_root(self) -> None:
        self.folder.chmod(0o755)
        tool, subject = (shutil.copy(file, self.folder) for file in (BUILD / "bin/rdmaproxy", SUBJECT))
        self.process = self.start(subject, user=STRANGER, cwd="/")
        assert self.process.stdin and self.process.stdout
        print("open", file=self.process.stdin, flush=True)
        pid = int(self.process.stdout.readline())
        self.assertEqual(self.as_json(pid)["pid"], pid)
        self.succeeds(self.start(tool, "stat", "--pid", pid, user=STRANGER, cwd="/"))
        refused = self.start(tool, "stat", "--pid", pid, user=STRANGER + 1, cwd="/")
        self.fails(refused, "answers only its own user and root")


class LeftAlone(StatTest):
    def test_readers_that_never_read_hold_nothing_up(self) -> None:
        pid = self.subject("open")
        [name] = self.socket_names(pid)
        for _ in range(40):
            reader = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
            self.addCleanup(reader.close)
            reader.connect("\0" + name)
        self.order("write")
        self.assertEqual(self.as_json(pid)["devices"][0]["counters"]["write.requests"], 1)
        self.order("close")
        self.assertEqual(os.listdir(f"/proc/{pid}/fd"), ["0", "1", "2"])
        self.assertEqual(self.as_json(self.order("open"))["devices"][0]["handle"], 2)

    def test_objects_come_and_go_during_snapshots(self) -> None:
        pid = self.subject("open", "churn")
        for _ in range(10):
            self.assertGreaterEqual(len(self.as_json(pid)["qps"]), 2)
        self.order("churn", "close")

    @unittest.skipIf("thread" in SANITIZER, "ThreadSanitizer cannot start threads after a fork")
    def test_a_forked_child_answers_for_itself(self) -> None:
        parent = self.subject("open", "write")
        child = self.order("fork")
        self.fails(self.stat(child), NO_DEVICE)
        self.order("open")
        self.assertEqual(self.as_json(child)["devices"][0]["counters"]["write.requests"], 0)
        self.assertEqual(self.order("close", "exit"), parent)
        self.assertEqual(self.as_json(parent)["devices"][0]["counters"]["write.requests"], 1)
