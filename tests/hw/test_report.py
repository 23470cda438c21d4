"""The harness must never turn a failure, a crash or a skip into a pass."""

import tempfile
import unittest
import xml.etree.ElementTree as xml
from pathlib import Path

import report
from report import Case, Outcome


def read(files: dict[str, str], nodes: int = 1) -> report.Suite:
    with tempfile.TemporaryDirectory() as folder:
        for name, text in files.items():
            Path(folder, name).write_text(text)
        return report.read_suite("suite", "s", Path(folder), nodes)


def outcomes(files: dict[str, str], nodes: int = 1) -> dict[str, Outcome]:
    return {case.name: case.outcome for case in read(files, nodes).cases}


class ReportTest(unittest.TestCase):
    def test_a_silent_success_is_one_case(self) -> None:
        self.assertEqual(outcomes({"s.0.result": "0 1"}), {"s": Outcome.PASSED})

    def test_a_scenario_that_never_ended_fails(self) -> None:
        self.assertEqual(outcomes({"s.0.result": "0 1"}, nodes=2), {"s": Outcome.FAILED})

    def test_losing_power_excuses_only_the_scenario_that_was_running(self) -> None:
        files = {"s.0.result": "0 1", ".power-off.1": ""}
        self.assertEqual(outcomes(files, nodes=2), {"s": Outcome.FAILED})
        self.assertEqual(outcomes({**files, "s.1.log": ""}, nodes=2), {"s": Outcome.PASSED})

    def test_a_crash_after_passing_cases_fails(self) -> None:
        self.assertEqual(outcomes({"s.0.result": "139 1", "s.0.log": "[       OK ] a\n"}),
                         {"a": Outcome.PASSED, "s": Outcome.FAILED})

    def test_the_worse_node_decides(self) -> None:
        files = {"s.0.result": "0 1", "s.0.log": "case passed: a b\n",
                 "s.1.result": "1 1", "s.1.log": "case failed: a b\n"}
        self.assertEqual(outcomes(files, nodes=2), {"a b": Outcome.FAILED})

    def test_a_skip_keeps_its_reason(self) -> None:
        self.assertEqual(read({"s.0.result": "77 0", "s.0.log": "noise\nno tool\n"}).cases,
                         [Case("s", Outcome.SKIPPED, "no tool")])

    def test_a_torn_junit_file_fails(self) -> None:
        self.assertEqual(outcomes({"s.0.result": "0 1", "s.0.xml": "<testsuite><test"}),
                         {"s.0.xml": Outcome.FAILED})

    def test_junit_round_trips_whatever_the_log_holds(self) -> None:
        cases = [Case(outcome.name, outcome, "" if outcome is Outcome.PASSED else "<why> & so")
                 for outcome in Outcome]
        suite = report.Suite("suite", cases, log="\x00\x1b[0m]]>")
        text = report.as_junit([suite])
        self.assertEqual(xml.fromstring(text)[0].get("failures"), "1")
        self.assertEqual(read({"s.0.result": "1 1", "s.0.xml": text}).cases, cases)
        self.assertEqual(report.excused_share([suite]), 0.5)


if __name__ == "__main__":
    unittest.main()
