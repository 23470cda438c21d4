"""Starts the built programs on the device that the environment names."""

from __future__ import annotations

import os
import subprocess
import tempfile
import time
import unittest
from pathlib import Path
from typing import Any, Callable, Union

ROOT = Path(__file__).resolve().parents[2]
BUILD = Path(os.environ.get("RP_BUILD", ROOT / "build"))
DEVICE = os.environ.setdefault("RDMAPROXY_DEVICE", "shm")
ANY_PORT = os.environ.get("RP_TEST_HOST", "127.0.0.1") + ":0"
DEADLINE = 120 * float(os.environ.get("RP_TEST_TIME_SCALE", "1"))

Word = Union[str, int, Path]


class ProgramTest(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def start(self, *command: Word, **options: Any) -> subprocess.Popen[str]:
        """A relative program is one of the build folder. It is killed when the test ends."""
        pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
        words = [str(BUILD / str(command[0])), *map(str, command[1:])]
        process = subprocess.Popen(words, text=True, **{**pipes, **options})
        self.addCleanup(process.__exit__, None, None, None)
        self.addCleanup(process.kill)
        return process

    def listen(self, *command: Word, **options: Any) -> tuple[subprocess.Popen[str], str]:
        """Starts a program that prints "listening on ADDRESS", and gives the address too."""
        process = self.start(*command, **options)
        assert process.stdout
        line = process.stdout.readline()
        self.assertRegex(line, "^listening on ", line or process.communicate()[1])
        return process, line.split()[2]

    def succeeds(self, process: subprocess.Popen[str], given: str | None = None) -> str:
        output, errors = process.communicate(given, timeout=DEADLINE)
        self.assertEqual((process.returncode, errors), (0, ""), process.args)
        return output

    def fails(
        self,
        process: subprocess.Popen[str],
        complaint: str,
        status: int = 1,
        given: str | None = None,
    ) -> None:
        errors = process.communicate(given, timeout=DEADLINE)[1]
        self.assertRegex(errors, complaint, process.args)
        self.assertEqual(process.returncode, status, errors)

    def wait_until(self, condition: Callable[[], object]) -> None:
        deadline = time.monotonic() + DEADLINE
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)
