"""`rdmaproxy run`, and two of rdma-core's programs under it."""

from __future__ import annotations

import os
import re
import shutil
import signal
import socket
import subprocess
import unittest
from pathlib import Path
from typing import Any

from harness import BUILD, DEADLINE, ProgramTest, Word

LAYER = next(BUILD.glob("lib*/**/librdmaproxy-verbs.so"))
preloads = unittest.skipIf(
    os.environ.get("RP_SANITIZE"), "a sanitized layer cannot be preloaded into an ordinary program"
)


def needs(program: str) -> Any:
    return unittest.skipUnless(shutil.which(program), f"{program} is not installed")


class RunTest(ProgramTest):
    def under_run(self, *words: Word, **variables: str) -> subprocess.Popen[str]:
        return self.start("bin/rdmaproxy", "run", *words, env={**os.environ, **variables})

    def moved(self, folder: str, *files: Path) -> Path:
        for file in BUILD / "bin/rdmaproxy", *files:
            copy = self.folder / folder / file.relative_to(BUILD)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(file, copy)
        return self.folder / folder / "bin/rdmaproxy"


class Refusals(RunTest):
    def test_no_program(self) -> None:
        self.fails(self.under_run("-d", "shm"), "name a program", 2)

    def test_what_cannot_be_run(self) -> None:
        self.fails(self.under_run("no-such-program"), "no-such-program: No such file", 127)
        self.fails(self.under_run(self.folder), "Permission denied", 126)

    def test_bad_device_or_faults(self) -> None:
        self.fails(self.under_run("-d", "nothing0", "true"), "nothing0", 125)
        self.fails(self.under_run("--faults", "port_sideways", "true"), "port_sideways", 125)

    def test_static_program(self) -> None:
        program = self.folder / "static"
        command = ["cc", "-static", "-x", "c", "-", "-o", program]
        built = subprocess.run(command, input=b"int main(void) { return 0; }", check=False)
        if built.returncode != 0:
            self.skipTest("the compiler cannot link statically")
        self.fails(self.under_run(program), "linked statically", 126)

    def test_installation_that_cannot_be_preloaded(self) -> None:
        self.fails(self.start(self.moved("bare"), "run", "true"), "librdmaproxy-verbs.so", 125)
        self.fails(self.start(self.moved("a b", LAYER), "run", "true"), "a space or a colon", 125)


@preloads
class Starting(RunTest):
    def test_arguments_input_and_status_are_the_programs(self) -> None:
        process = self.under_run("sh", "-c", 'cat; echo "$@"; exit 9', "sh", "-d", "--help")
        self.assertEqual(process.communicate("in\n", DEADLINE), ("in\n-d --help\n", ""))
        self.assertEqual(process.returncode, 9)

    def test_signals_reach_the_program(self) -> None:
        process = self.under_run("--", "sh", "-c", "echo $$; read -r line")
        assert process.stdout
        self.assertEqual(int(process.stdout.readline()), process.pid)
        process.terminate()
        self.assertEqual(process.wait(DEADLINE), -signal.SIGTERM)

    def test_children_get_the_layer_of_a_moved_installation(self) -> None:
        tool = self.moved("elsewhere", LAYER)
        maps = self.succeeds(self.start(tool, "run", "sh", "-c", "cat /proc/self/maps; true"))
        self.assertRegex(maps, r"/elsewhere/\S+/librdmaproxy-verbs.so")

    def test_other_preloads_stay(self) -> None:
        process = self.under_run("printenv", "LD_PRELOAD", LD_PRELOAD="libm.so.6")
        self.assertEqual(self.succeeds(process), f"libm.so.6:{LAYER.resolve()}\n")


@preloads
class StockPrograms(RunTest):
    def logged(self, *words: Word) -> subprocess.Popen[str]:
        return self.under_run(*words, RDMAPROXY_LOG="cm,info")

    def counted(self, process: subprocess.Popen[str]) -> dict[str, int]:
        errors = process.communicate(timeout=DEADLINE)[1]
        self.assertEqual(process.returncode, 0, errors)
        return {name: int(n) for name, n in re.findall(r"rp0 counted (\S+) (\d+)", errors)}

    @needs("ibv_rc_pingpong")
    def test_pingpong(self) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        command: list[Word] = ["ibv_rc_pingpong", "-c", "-e", "-n", 20, "-p", port]
        server = self.logged(*command)
        tables = list(Path("/proc/net").glob("tcp*"))
        listening = re.compile(f":{port:04X} 0+:0000 0A")
        self.wait_until(
            lambda: server.poll() or any(listening.search(each.read_text()) for each in tables)
        )
        for process in self.logged(*command, "127.0.0.1"), server:
            self.assertEqual(self.counted(process)["recv.bytes"], 20 * 4096)

    @needs("rping")
    def test_rping(self) -> None:
        command: list[Word] = ["rping", "-a", "127.0.0.1", "-V", "-C", 5, "-S", 1000]
        server = self.logged(*command, "-s", "-p", 0)
        assert server.stderr
        port = next(re.findall(r":(\d+) on", line) for line in server.stderr if "listening" in line)
        self.assertEqual(self.counted(self.logged(*command, "-c", "-p", *port))["send.requests"], 10)
        self.assertEqual(self.counted(server)["read.bytes"], 5 * 1000)

    @needs("ibv_devinfo")
    def test_faults_apply(self) -> None:
        self.assertIn("PORT_ACTIVE", self.succeeds(self.under_run("ibv_devinfo")))
        output = self.under_run("--faults", "port_down", "ibv_devinfo").communicate(None, DEADLINE)
        self.assertIn("PORT_DOWN", output[0])
