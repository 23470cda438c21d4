"""Turns what scenarios leave behind into a short report and JUnit XML."""

import re
import xml.etree.ElementTree as xml
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

SKIP_STATUS = 77
NOT_XML = re.compile("[^\t\n\r\x20-\ud7ff\ue000-\ufffd\U00010000-\U0010ffff]")


class Outcome(Enum):
    """From best to worst."""

    PASSED = "passed"
    QUIRK = "quirks"
    SKIPPED = "skipped"
    FAILED = "failed"


# The lines with which scenario.sh and CMocka announce a case.
CASE_LINES = {
    Outcome.PASSED: re.compile(r"^(?:case passed:|\[       OK \]) (.+)$", re.M),
    Outcome.SKIPPED: re.compile(r"^\[  SKIPPED \] (\w+)$", re.M),
    Outcome.FAILED: re.compile(r"^(?:case failed: (.+)|\[  FAILED  \] (\w+))$", re.M),
}


@dataclass(frozen=True)
class Case:
    name: str
    outcome: Outcome
    reason: str = ""


@dataclass
class Suite:
    """One scenario on one device."""

    name: str
    cases: list[Case] = field(default_factory=list)
    seconds: int = 0
    log: str = ""

    def count(self, outcome: Outcome) -> int:
        return sum(case.outcome is outcome for case in self.cases)


def cases_in_log(log: str) -> Iterable[Case]:
    for outcome, pattern in CASE_LINES.items():
        for match in pattern.finditer(log):
            before = log[:match.start()].splitlines()[-1:]
            reason = "".join(before) if outcome is Outcome.SKIPPED else ""
            yield Case(match[match.lastindex or 0], outcome, reason)


def cases_in_junit(file: Path) -> Iterable[Case]:
    try:
        elements = list(xml.parse(file).iter("testcase"))
    except xml.ParseError as error:
        yield Case(file.name, Outcome.FAILED, f"its report cannot be read: {error}")
        return
    for element in elements:
        name = element.get("name", "")
        outcome, reason = Outcome.PASSED, ""
        for child in element:
            text = child.get("message") or child.text or ""
            if child.tag in ("failure", "error"):
                outcome, reason = Outcome.FAILED, text
                break
            if child.tag == "skipped":
                outcome, reason = Outcome.SKIPPED, text
            elif text.startswith("quirk: "):
                outcome, reason = Outcome.QUIRK, text.removeprefix("quirk: ")
        yield Case(name, outcome, reason.strip())


def worst_of_each(cases: Iterable[Case]) -> list[Case]:
    """Both nodes report the same cases."""
    rank = list(Outcome).index
    worst: dict[str, Case] = {}
    for case in cases:
        if case.name not in worst or rank(case.outcome) > rank(worst[case.name].outcome):
            worst[case.name] = case
    return list(worst.values())


def read_suite(name: str, scenario: str, folder: Path, nodes: int) -> Suite:
    suite = Suite(name)
    cases: list[Case] = []
    for node in range(nodes):
        stem = f"{folder}/{scenario}.{node}"
        log_file, result, junit = (Path(f"{stem}.{kind}") for kind in ("log", "result", "xml"))
        log = log_file.read_text(errors="replace") if log_file.exists() else ""
        suite.log += f"=== node {node}\n{log}"
        own = list(cases_in_junit(junit) if junit.exists() else cases_in_log(log))
        cases += own
        if not result.exists():
            if not (folder / f".power-off.{node}").exists() or not log_file.exists():
                cases.append(Case(scenario, Outcome.FAILED, f"node {node} did not finish it"))
            continue
        status, seconds = map(int, result.read_text().split())
        suite.seconds = max(suite.seconds, seconds)
        if status == SKIP_STATUS:
            cases.append(Case(scenario, Outcome.SKIPPED, "".join(log.splitlines()[-1:])))
        elif status != 0 and all(case.outcome is not Outcome.FAILED for case in own):
            cases.append(Case(scenario, Outcome.FAILED, f"exit status {status} on node {node}"))
    suite.cases = worst_of_each(cases) or [Case(scenario, Outcome.PASSED)]
    return suite


def totals(suites: Sequence[Suite]) -> Counter[Outcome]:
    return Counter(case.outcome for suite in suites for case in suite.cases)


def excused_share(suites: Sequence[Suite]) -> float:
    """The share of cases that were skipped or passed only as a known quirk."""
    counts = totals(suites)
    return (counts[Outcome.QUIRK] + counts[Outcome.SKIPPED]) / max(1, sum(counts.values()))


def as_text(heading: Sequence[str], suites: Sequence[Suite]) -> str:
    def row(name: str, cells: Iterable[int | str]) -> str:
        return f"{name:<44}" + "".join(f"{cell:>9}" for cell in cells)

    lines = [*heading, "", row("scenario", [*(outcome.value for outcome in Outcome), "seconds"])]
    lines += [row(suite.name, [*map(suite.count, Outcome), suite.seconds]) for suite in suites]
    lines.append(row("total", [totals(suites)[outcome] for outcome in Outcome]))
    lines.append(f"{excused_share(suites):.1%} of the cases were skipped or quirked.")
    for outcome in (Outcome.QUIRK, Outcome.SKIPPED, Outcome.FAILED):
        by_reason: dict[tuple[str, str], list[str]] = {}
        for suite in suites:
            for case in suite.cases:
                if case.outcome is outcome:
                    by_reason.setdefault((suite.name, case.reason), []).append(case.name)
        if by_reason:
            lines += ["", f"{outcome.value.capitalize()}:"]
        for (suite_name, reason), names in by_reason.items():
            more = f" and {len(names) - 1} more" if len(names) > 1 else ""
            lines.append(f"  {suite_name}: {names[0]}{more}: {reason or 'see the log'}")
    return "\n".join(lines) + "\n"


def as_junit(suites: Sequence[Suite]) -> str:
    root = xml.Element("testsuites")
    for suite in suites:
        element = xml.SubElement(
            root, "testsuite", name=suite.name, tests=str(len(suite.cases)),
            failures=str(suite.count(Outcome.FAILED)), skipped=str(suite.count(Outcome.SKIPPED)),
            time=str(suite.seconds))
        for case in suite.cases:
            entry = xml.SubElement(element, "testcase", classname=suite.name, name=case.name)
            if case.outcome is Outcome.QUIRK:
                xml.SubElement(entry, "system-out").text = f"quirk: {case.reason}"
            elif case.outcome is not Outcome.PASSED:
                tag = "failure" if case.outcome is Outcome.FAILED else "skipped"
                xml.SubElement(entry, tag, message=case.reason)
        xml.SubElement(element, "system-out").text = suite.log
    xml.indent(root)
    return NOT_XML.sub("?", xml.tostring(root, encoding="unicode")) + "\n"
