"""The checking mode, as a user meets it. RP_CHECK_SEEDS=100 runs each case with that many seeds."""

from __future__ import annotations

import itertools
import os
import re
import shutil
import signal
import subprocess
import unittest
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from harness import BUILD, DEADLINE, ProgramTest

HERE = Path(__file__).resolve().parent
SEEDS = int(os.environ.get("RP_CHECK_SEEDS", "1"))
SANITIZED = bool(os.environ.get("RP_SANITIZE"))
NATIVE = BUILD / "tests/bin/check_native"
WITH_ASAN = BUILD / "tests/bin/check_native_asan"
GONE = BUILD / "tests/bin/check_gone"
VERBS = BUILD / "tests/bin/check_verbs"
CHECKED = [BUILD / "bin/rdmaproxy", "run", "--check"]
HAS_LAYER = VERBS.exists()
SKIPPED, MISTAKES_FOUND = 77, 123
REQUEST = r"(QP|SRQ) \d+, request 42 \([\w ]+\), \d+ bytes at 0x[0-9a-f]+: "


class Mistake(NamedTuple):
    program: Path
    case: str
    reports: list[str]  # each "SEVERITY: KIND"; the last must match the rest
    subject: str = REQUEST
    place: str = ""  # the function that the report names first; by default the case's


MISTAKES = [
    Mistake(NATIVE, "write_source_changed", ["error: source_changed"]),
    Mistake(NATIVE, "unsignaled_source_changed", ["error: source_changed"]),
    Mistake(NATIVE, "read_target_written", ["error: target_written"]),
    Mistake(NATIVE, "reads_overlap", ["error: overlap"], REQUEST + ".*request 41"),
    Mistake(NATIVE, "receives_share_buffer", ["warning: shared_buffer"]),
    Mistake(NATIVE, "send_without_fence", ["error: missing_fence"], REQUEST + ".*request 41"),
    Mistake(NATIVE, "source_unmapped", ["error: unmapped"]),
    Mistake(NATIVE, "source_unmapped_while_copied", ["error: unmapped"]),
    Mistake(NATIVE, "read_target_replaced", ["error: unmapped"]),
    Mistake(NATIVE, "region_destroyed_early", ["error: deregistered"]),
    Mistake(NATIVE, "region_overflows", ["error: overflow"], r"MR \d+, 200 bytes .* offset 200"),
    Mistake(NATIVE, "region_used_after_destroy", ["error: use_after_destroy"], r"MR \d+, 65536 "),
    Mistake(NATIVE, "nothing_signaled", ["error: no_signal"], r"QP \d+, request 42: all 8 slots"),
    Mistake(NATIVE, "cq_too_small", ["warning: small_cq"], "QP .* depth of 8,.* 16 ", r"\w+"),
    Mistake(NATIVE, "objects_left", ["warning: leak"], ".* 2 QPs, 2 MRs, 2 CQs, 1 PD at", r"\w+"),
    Mistake(VERBS, "send_source_changed", ["error: source_changed"]),
    Mistake(VERBS, "receive_written", ["error: target_written"]),
    Mistake(VERBS, "shared_receive_written", ["error: target_written"]),
    Mistake(VERBS, "receive_too_long", ["warning: long_receive"]),
    Mistake(VERBS, "filled_receive_written", ["error: target_written"]),
    Mistake(VERBS, "receives_overlap", ["error: overlap"], REQUEST + ".*request 41"),
    Mistake(VERBS, "write_without_fence", ["error: missing_fence"]),
    Mistake(VERBS, "inline_behind_fence", ["error: missing_fence"]),
    Mistake(VERBS, "posted_source_unmapped", ["error: unmapped"]),
    Mistake(VERBS, "posted_receive_unmapped", ["error: unmapped"]),
    Mistake(VERBS, "stale_registration", ["error: unmapped"]),
    Mistake(VERBS, "peer_writes_to_unmapped", ["error: unmapped"], "QP .* peer's write", r"\w+"),
    Mistake(VERBS, "never_signaled", ["error: no_signal"], r"QP \d+, request 42: all 8 slots"),
    Mistake(VERBS, "cq_overruns", ["warning: small_cq", "error: cq_overrun"], r"CQ \d+ over", r"\w+"),
    Mistake(VERBS, "region_left", ["warning: leak"], ".* 2 QPs, 2 MRs, 2 CQs, 1 PD at", r"\w+"),
    Mistake(VERBS, "event_left", ["warning: leak", "warning: unacked_event"], "the CQ at ", "-"),
]


def run(*words: str | Path, **settings: str | int) -> subprocess.CompletedProcess[str]:
    env = {**os.environ, **{f"RDMAPROXY_{k.upper()}": str(v) for k, v in settings.items()}}
    return subprocess.run(words, env=env, text=True, capture_output=True, timeout=DEADLINE)


def reports_in(text: str) -> list[str]:
    return re.findall(r"(?m)^rdmaproxy check: (\w+: \w+): ", text)


class Mistakes(unittest.TestCase):
    def judge(self, mistake: Mistake, seed: int, device: str = "shm") -> None:
        prefix = CHECKED if mistake.program == VERBS and not SANITIZED else []
        settings = {"check": int(not prefix), "check_seed": seed, "device": device}
        wrong, right = (
            run(*prefix, mistake.program, mistake.case, twin, tcp_interface="lo", **settings)
            for twin in ("wrong", "right")
        )
        if wrong.returncode == SKIPPED:
            self.skipTest("this kernel offers no userfaultfd")
        self.assertEqual((right.returncode, right.stderr), (0, ""))
        self.assertEqual(reports_in(wrong.stderr), mistake.reports, wrong.stderr)
        fails = prefix and mistake.reports[-1].startswith("error")
        self.assertEqual(wrong.returncode, MISTAKES_FOUND if fails else 0, wrong.stderr)
        place = rf"\. \w+ at {mistake.place or mistake.case}\S* \(\S*/check_\w+\+0x[0-9a-f]+\)"
        place = "" if mistake.place == "-" else place
        ending = rf"Cure: .* check_seed {seed}\]"
        self.assertRegex(
            wrong.stderr, f"{mistake.reports[-1]}: {mistake.subject}.*{place}.*{ending}"
        )

    def test_each_is_reported_and_its_twin_is_not(self) -> None:
        with ThreadPoolExecutor(2) as pool:
            for mistake in MISTAKES:
                with self.subTest(mistake.case):
                    if not mistake.program.exists():
                        self.skipTest("this build has no verbs layer")
                    seeds = [*range(SEEDS)] * 2
                    devices = ["shm"] * SEEDS + ["tcp"] * SEEDS
                    list(pool.map(self.judge, [mistake] * len(seeds), seeds, devices))

    @unittest.skipUnless(HAS_LAYER and SEEDS > 1, "it waits 10 s, so it needs RP_CHECK_SEEDS")
    def test_destroy_that_would_hang(self) -> None:
        mistake = Mistake(VERBS, "destroy_with_event", ["error: blocked_destroy"], "ibv_d", "-")
        with ThreadPoolExecutor(SEEDS) as pool:
            list(pool.map(self.judge, [mistake] * SEEDS, range(SEEDS)))

    @unittest.skipUnless(shutil.which("addr2line"), "addr2line is not installed")
    def test_place_is_the_line_of_the_post(self) -> None:
        report = run(NATIVE, "reads_overlap", "wrong", check=1).stderr
        offset = re.findall(r"check_native\+(0x\w+)", report)[0]
        line = re.findall(r"native\.c:(\d+)", run("addr2line", "-e", NATIVE, offset).stdout)
        if not line:
            self.skipTest("the program has no line numbers")
        source = (HERE / "native.c").read_text().splitlines()
        self.assertIn("POST(42, RP_OP_READ", source[int(line[0]) - 1])


class GoneMemory(unittest.TestCase):
    """Registered memory that is taken away fails the request, on whichever path its data moves."""

    DEVICES = (
        {"device": "shm"},
        {"device": "shm", "shm_cross_process_copy": "off"},
        {"device": "tcp", "tcp_interface": "lo"},
    )

    def expect_reports(self, requests: str, sides: str, moments: str, **settings: int) -> None:
        def attempt(case: tuple[dict[str, str], str, str, str, str]) -> str:
            device, *words = case
            done = run(GONE, *words, check=1, **device, **settings)
            reported = set(reports_in(done.stderr)) == {"error: unmapped"}
            return "" if reported and done.returncode == 0 else f"{case}: {done}"

        choices = (text.split() for text in (requests, sides, moments, "short long"))
        cases = itertools.product(self.DEVICES, *choices)
        with ThreadPoolExecutor(2) as pool:
            self.assertEqual([problem for problem in pool.map(attempt, cases) if problem], [])

    def test_posted_buffer_is_protected(self) -> None:
        self.expect_reports("write read", "requester", "before after")
        self.expect_reports("send", "responder", "before after")

    def test_target_of_a_peer_is_protected(self) -> None:
        self.expect_reports("write heap-write uc-write read atomic", "responder", "before")

    def test_target_of_a_peer_is_unmapped_during_traffic(self) -> None:
        self.expect_reports("write heap-write read", "responder", "during")

    def test_posted_buffer_is_unmapped_during_traffic(self) -> None:
        self.expect_reports("write read", "requester", "during", check_safe_access=1)
        self.expect_reports("send", "responder", "during", check_safe_access=1)


class Behaviour(ProgramTest):
    def test_correct_programs(self) -> None:
        cases = "data_moves_late data_moves_without_polls reply_frees_source drain_delivers"
        cases += " long_transfers"
        for case in cases.split():
            done = run(NATIVE, case, "right", check=1)
            self.assertEqual((done.returncode, done.stderr), (0, ""), case)

    def test_seed_repeats_the_delays(self) -> None:
        def commonest(seed: int) -> str:
            """A run that is descheduled for a millisecond has the timer start a request."""
            seen: list[str] = []
            while len(seen) < 30 and len(set(seen)) == len(seen):
                seen.append(run(NATIVE, "count_polls", "right", check=1, check_seed=seed).stdout)
            self.assertLess(len(set(seen)), len(seen), seen)
            return seen[-1]

        self.assertNotEqual(commonest(1), commonest(2))

    def test_mode_is_off_by_default(self) -> None:
        done = run(NATIVE, "write_source_changed", "wrong")
        self.assertEqual((done.returncode, done.stderr), (0, ""))

    def test_kinds_can_be_ignored(self) -> None:
        for ignored, reports in ("leak, overlap", []), ("leak", ["error: overlap"]):
            done = run(NATIVE, "reads_overlap", "wrong", check=1, check_ignore=ignored)
            self.assertEqual((done.returncode, reports_in(done.stderr)), (0, reports))
        done = run(BUILD / "bin/rdmaproxy", "perf", "send-lat", check=1, check_ignore="overlaps")
        self.assertIn('"overlaps" is no kind of mistake; the nearest is overlap', done.stderr)

    def test_reports_go_to_the_log_and_errors_to_the_file(self) -> None:
        log, errors = self.folder / "log", self.folder / "errors"
        for case in "reads_overlap", "objects_left":
            done = run(NATIVE, case, "wrong", check=1, log_file=str(log), check_file=str(errors))
            self.assertEqual(done.stderr, "")
        self.assertEqual(reports_in(log.read_text()), ["error: overlap", "warning: leak"])
        self.assertEqual(reports_in(errors.read_text()), ["error: overlap"])

    def test_every_kind_is_documented(self) -> None:
        source = (HERE.parents[1] / "src/soft/check/report.c").read_text()
        page = (HERE.parents[1] / "docs/checking.md").read_text()
        kinds = re.findall(r'\{"(\w+)", (true|false),', source)
        rows = re.findall(r"(?m)^\| `(\w+)` \| (error|warning) \|", page)
        self.assertEqual(rows, [(k, "error" if e == "true" else "warning") for k, e in kinds])
        self.assertGreater(len(rows), 10)


@unittest.skipUnless(HAS_LAYER and not SANITIZED, "a shell needs an uninstrumented verbs layer")
class Run(ProgramTest):
    def test_status(self) -> None:
        wrong = f"{VERBS} receives_overlap wrong"
        for script, status in (
            ("true", 0),
            ("exit 7", 7),
            (f"{wrong} 2>/dev/null; true", MISTAKES_FOUND),
            (f"{NATIVE} reads_overlap wrong", MISTAKES_FOUND),
            (f"{wrong}; exit 7", 7),
            (f"RDMAPROXY_CHECK_IGNORE=overlap {wrong}", 0),
            ("kill -USR1 $$", -signal.SIGUSR1),
        ):
            done = run("env", f"TMPDIR={self.folder}", *CHECKED, "sh", "-c", script)
            self.assertEqual(done.returncode, status, script)
        self.assertEqual(list(self.folder.iterdir()), [])
        self.assertEqual(run(*CHECKED, self.folder / "missing").returncode, 127)

    def test_signals_reach_the_program(self) -> None:
        script = "trap 'exit 9' TERM; echo ready; while :; do sleep 0.02; done"
        process = self.start(*CHECKED, "sh", "-c", script)
        assert process.stdout
        process.stdout.readline()
        process.terminate()
        self.assertEqual(process.wait(DEADLINE), 9)


class Tools(unittest.TestCase):
    def expect_exact_lines(self, tool: list[str | Path], complaint: str) -> None:
        source = (HERE / "native.c").read_text().splitlines()
        for case, mark in ("read_too_early", "the early read"), ("read_past_region", "past the"):
            line = next(i for i, text in enumerate(source, 1) if mark in text)
            errors = run(*tool, case, "wrong", check=1).stderr
            if "unhandled dwarf" in errors or "debuginfo reader" in errors:
                self.skipTest("valgrind cannot read this compiler's debugging information")
            self.assertRegex(errors, rf"{complaint}[\s\S]*?{case}.*native\.c:{line}\b")
        done = run(*tool, "peer_fills_heap", "right", check=1)
        self.assertEqual(done.returncode, 0, done.stderr)

    @unittest.skipUnless(WITH_ASAN.exists(), "this build has no program with AddressSanitizer")
    def test_address_sanitizer(self) -> None:
        self.expect_exact_lines([WITH_ASAN], "use-after-poison")

    @unittest.skipUnless(shutil.which("valgrind"), "valgrind is not installed")
    @unittest.skipIf(SANITIZED, "valgrind cannot run a program that has a sanitizer")
    def test_valgrind(self) -> None:
        self.expect_exact_lines(["valgrind", "-q", "--error-exitcode=9", NATIVE], "Invalid read")
