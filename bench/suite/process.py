"""Runs the measured programs, and leaves none of them behind."""

from __future__ import annotations

import contextlib
import json
import os
import socket
import subprocess
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Union

from .model import Failed

Command = Sequence[Union[str, int, Path]]
TIMEOUT_SECONDS = 120


@contextlib.contextmanager
def started(
    command: Command, env: Mapping[str, str] | None = None, cpu: int | None = None
) -> Iterator[subprocess.Popen[str]]:
    try:
        process = subprocess.Popen(
            [str(word) for word in command],
            env={**os.environ, **(env or {})},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            preexec_fn=None if cpu is None else lambda: os.sched_setaffinity(0, {cpu}),
        )
    except OSError as error:
        raise Failed(f"cannot run {command[0]}: {error.strerror}") from error
    with process:
        try:
            yield process
        finally:
            process.kill()


def finish(process: subprocess.Popen[str]) -> str:
    """Waits for success, and returns the output."""
    try:
        output, errors = process.communicate(timeout=TIMEOUT_SECONDS)
    except subprocess.TimeoutExpired as error:
        raise Failed(f"no result in {TIMEOUT_SECONDS} s") from error
    if process.returncode != 0:
        raise Failed(f"exit status {process.returncode}: {(errors or output).strip()[-400:]}")
    return output


def output_of(
    command: Command, env: Mapping[str, str] | None = None, cpu: int | None = None
) -> str:
    with started(command, env, cpu) as process:
        return finish(process)


def json_lines(command: Command, env: Mapping[str, str] | None = None) -> list[dict[str, Any]]:
    return [json.loads(line) for line in output_of(command, env).splitlines()]


def await_line(process: subprocess.Popen[str]) -> None:
    """Waits for a program that prints a line when it is ready."""
    assert process.stdout
    if not process.stdout.readline():
        finish(process)
        raise Failed("it ended before it was ready")


def free_port() -> int:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return int(probe.getsockname()[1])


def await_listener(process: subprocess.Popen[str], port: int) -> None:
    """Looks in /proc, as a trial connection would be taken for the server's one client."""
    listening = "0A"
    deadline = time.monotonic() + TIMEOUT_SECONDS
    while process.poll() is None and time.monotonic() < deadline:
        for line in Path(f"/proc/{process.pid}/net/tcp").read_text().splitlines():
            fields = line.split()
            if fields[1].endswith(f":{port:04X}") and fields[3] == listening:
                return
        time.sleep(0.005)
    raise Failed(f"its server did not listen on port {port}")
