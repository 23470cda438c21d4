"""Runs one case's programs on its hosts, and leaves none of them behind."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import time
from pathlib import Path
from typing import Callable

from hosts import PATH, Host, Network, Word

HERE = Path(__file__).resolve().parent
ROOT = HERE.parents[1]
BUILD = Path(os.environ.get("RP_BUILD", ROOT / "build")).resolve()
DEADLINE = 240 * float(os.environ.get("RP_TEST_TIME_SCALE", "1"))


class Failed(Exception):
    """A case did not show what it must."""


class Program:
    """A command in a process group of its own, with its output in a file."""

    def __init__(self, name: str, command: list[str], env: dict[str, str], log: Path) -> None:
        self.name = name
        self.log = log
        with log.open("w") as file:
            self.process = subprocess.Popen(
                command,
                env=env,
                cwd=log.parent,
                stdin=subprocess.DEVNULL,
                stdout=file,
                stderr=file,
                start_new_session=True,
            )

    def output(self) -> str:
        return self.log.read_text(errors="replace")

    def await_ready(self, is_ready: Callable[[], object] | None = None) -> None:
        """By default, a program is ready once it has said so."""
        deadline = time.monotonic() + DEADLINE
        while not (is_ready() if is_ready else "ready" in self.output()):
            if self.process.poll() is not None or time.monotonic() > deadline:
                raise Failed(f"{self.name} did not get ready")
            time.sleep(0.02)

    def succeeds(self, prints: str = "") -> re.Match[str]:
        """Waits for exit status 0, and finds a pattern in the output."""
        try:
            status = self.process.wait(DEADLINE)
        except subprocess.TimeoutExpired as error:
            raise Failed(f"{self.name} did not end in {DEADLINE:.0f} s") from error
        if status != 0:
            raise Failed(f"{self.name} ended with status {status}")
        match = re.search(prints, self.output())
        if not match:
            raise Failed(f"{self.name} did not print {prints!r}")
        return match

    def kill(self) -> None:
        if self.process.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process.pid, signal.SIGKILL)
            self.process.wait()


class Lab(Network):
    """A network, a scratch folder and the programs that run there."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self.folder = folder
        self.programs: list[Program] = []

    def start(self, host: Host, *words: Word, **variables: str) -> Program:
        """The build's programs come first in PATH, and the caller's settings are left out."""
        inherited = [item for item in os.environ.items() if not item[0].startswith("RDMAPROXY_")]
        env = {
            **dict(inherited),
            "PATH": f"{BUILD}/bin:{BUILD}/tests/bin:{PATH}",
            "RP_BUILD": str(BUILD),
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder),
            **variables,
        }
        log = self.folder / f"{len(self.programs)}.log"
        program = Program(f"{words[0]} on {host.name}", host.command(*words), env, log)
        self.programs.append(program)
        self.callback(program.kill)
        return program
