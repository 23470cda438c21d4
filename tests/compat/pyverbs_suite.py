"""Runs rdma-core's own Python tests on rp0, each in a process of its own.

tests/compat/run starts it beside the unpacked package. Arguments select tests by part of a name.
"""

from __future__ import annotations

import importlib
import os
import signal
import sys
import unittest
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

STAGE = Path(__file__).resolve().parent
TESTS = STAGE / "usr/share/doc/rdma-core/tests"
OUTCOMES = {0: "passed", 77: "skipped"}
SECONDS_EACH = 60


def flatten(suite: Any) -> Iterator[unittest.TestCase]:
    for each in suite:
        yield from flatten(each) if isinstance(each, unittest.TestSuite) else [each]


def load() -> list[unittest.TestCase]:
    sys.path[:0] = map(str, [STAGE / "usr/lib/python3/dist-packages", TESTS, TESTS.parent])
    sys.argv[1:] = ["--dev", "rp0"]
    importlib.import_module("args_parser").parser.parse_args()
    package = importlib.import_module("tests")

    # The rdma_cm tests look for the device's network interface in sysfs, which does not know rp0.
    def use_loopback(test: Any, device: str, port: int, gid_index: int) -> None:
        test.args.append([device, port, gid_index, "127.0.0.1", "00:00:00:00:00:00"])

    importlib.import_module("tests.base").RDMACMBaseTest._get_ip_mac = use_loopback
    return list(flatten(unittest.defaultTestLoader.loadTestsFromModule(package)))


def outcome_of(test: unittest.TestCase, must_pass: bool) -> str:
    if child := os.fork():
        return OUTCOMES.get(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), "failed")
    signal.alarm(SECONDS_EACH)
    result = unittest.TestResult()
    test.run(result)
    for _, text in result.errors + result.failures + (result.skipped if must_pass else []):
        print(f"{test.id()}: {text}", flush=True)
    os._exit(1 if not result.wasSuccessful() else 77 if result.skipped else 0)


def main() -> int:
    os.environ.pop("RDMAPROXY_LOG", None)
    wanted = sys.argv[1:] or [""]
    lines = (STAGE / "pyverbs_expected.txt").read_text().splitlines()
    reasons = dict(line.partition(" ")[::2] for line in lines if line and not line.startswith("#"))
    required = {name for name, reason in reasons.items() if not reason}
    outcomes = {name: "missing" for name in required if any(part in name for part in wanted)}
    for test in load():
        name = test.id().removeprefix("tests.")
        if any(part in name for part in wanted):
            outcomes[name] = outcome_of(test, name in required)
    wrong = [
        f"{name} {outcome}"
        for name, outcome in outcomes.items()
        if (outcome != "passed" if name in required else outcome == "failed" and name not in reasons)
    ]
    print(dict(Counter(outcomes.values())), *wrong or ["as expected"], sep="\n")
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
