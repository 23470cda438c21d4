"""bench/run: its arithmetic, and that its programs run. No speed is asserted."""

from __future__ import annotations

import json
import os
import sys
import unittest
from xml.etree import ElementTree

from harness import BUILD, DEADLINE, ROOT, ProgramTest, Word

sys.path.append(str(ROOT / "bench"))

from suite import plot, probes, report, rows
from suite.model import Better, Failed, Figure, Grid, Probe, Readings, Row, Sweep, judge, score_grid

RUN = ROOT / "bench/run"


class Judging(unittest.TestCase):
    def setUp(self) -> None:
        self.readings: Readings = {}

    def figure(self, label: str, *values: float) -> Figure:
        probe = Probe(label, lambda machine: {})
        self.readings[probe] = [{"value": value} for value in values]
        return Figure(label, probe, "value")

    def test_medians_meet_the_best_rival(self) -> None:
        ours = self.figure("ours", 3, 100, 2)
        rivals = [self.figure("low", 2, 4, 2), self.figure("high", 6, 1, 6)]
        for better, target, expected in [
            (Better.LOWER, 1.5, ("low", 1.5, "met")),
            (Better.LOWER, 1.4, ("low", 1.5, "missed")),
            (Better.HIGHER, 0.5, ("high", 0.5, "met")),
            (Better.HIGHER, 0.6, ("high", 0.5, "missed")),
        ]:
            outcome = judge(Row("row", "µs", better, ours, target, rivals), self.readings)
            assert outcome.rival
            self.assertEqual((outcome.rival.label, outcome.score, outcome.verdict), expected)
        self.assertIn("3 µs (2 to 100)", report.outcome_table([outcome]))

    def test_ratios_are_taken_round_by_round(self) -> None:
        ours, rival = self.figure("ours", 1, 3, 3), self.figure("rival", 2, 2, 6)
        outcome = judge(Row("row", "µs", Better.LOWER, ours, 1, [rival]), self.readings)
        self.assertEqual(outcome.score, 0.5)
        self.assertIn("0.50× (0.50 to 1.50)", report.outcome_table([outcome]))

    def test_a_difference_and_a_plain_value(self) -> None:
        ours, rival = self.figure("ours", 5), self.figure("direct", 4)
        excess = Row("row", "µs", Better.LOWER, ours, 1, [rival], excess=True)
        self.assertEqual(judge(excess, self.readings).score, 1)
        self.assertEqual(
            judge(Row("row", "µs", Better.LOWER, ours, 4), self.readings).verdict, "missed"
        )

    def test_a_rival_that_failed_never_makes_a_target_met(self) -> None:
        rivals = [self.figure("slow", 9), self.figure("failed")]
        row = Row("row", "µs", Better.LOWER, self.figure("ours", 1), 1, rivals)
        self.assertEqual(judge(row, self.readings).verdict, "not measured")

    def test_a_grid_gives_its_worst_cell_and_its_geometric_mean(self) -> None:
        curve = {8: [self.figure("a", 4, 4), self.figure("b", 2, 2)],
                 1024: [self.figure("c", 1, 2), self.figure("d", 8, 16)]}
        grid = Grid("name", "title", "times", Better.HIGHER, {"heap": curve})
        score = score_grid(grid.measured(self.readings))
        self.assertEqual((score.worst, score.worst_cell, score.cells_below_one), (0.5, "heap, 8 B", 1))
        self.assertAlmostEqual(score.geometric_mean, 2)

    def test_ucx_output(self) -> None:
        output = "batch,iterations,overall_lat,overall_mr\n0, 100,0.250,4000000\n"
        self.assertEqual(probes.parse_ucx(output, 1), [4e6])
        self.assertRaises(Failed, probes.parse_ucx, output, 2)

    def test_a_plot_is_xml_and_rises_with_its_values(self) -> None:
        curve = {1: [self.figure("a", 0.2)], 1024: [self.figure("b", 30)]}
        sweep = Sweep("name", "<title>", "µs", Better.LOWER, {"a & b": curve})
        svg = ElementTree.fromstring(plot.draw(sweep, sweep.measured(self.readings)))
        [drawn] = svg.findall("{*}polyline")
        left, right = ([*map(float, point.split(","))] for point in drawn.attrib["points"].split())
        self.assertTrue(left[0] < right[0] and left[1] > right[1])


class Running(ProgramTest):
    def test_selected_rows_give_markdown_and_json(self) -> None:
        options: list[Word] = [
            "--build",
            BUILD,
            "--out",
            self.folder,
            "--rounds",
            2,
            "--time",
            "0.002",
        ]
        process = self.start(RUN, "--only", "read-bw.*memcpy|one core", *options)
        output, errors = process.communicate()
        self.assertEqual(process.returncode, 0, errors)
        self.assertIn((self.folder / "results.md").read_text(encoding="utf-8"), output)
        rows = json.loads((self.folder / "results.json").read_text())["rows"]
        self.assertEqual([row["against"]["label"] for row in rows], ["memcpy", "Unix socket"])
        for row in rows:
            self.assertEqual(len(row["ours"]["rounds"]), 2)
            ratios = [a / b for a, b in zip(row["ours"]["rounds"], row["against"]["rounds"])]
            self.assertAlmostEqual(row["score"], sum(ratios) / 2)

    def test_the_scale_programs_run(self) -> None:
        cpu = min(os.sched_getaffinity(0))
        costs = json.loads(self.succeeds(self.start("bench/connections", cpu, cpu, 20, 1)))
        self.assertGreater(costs["connections_per_s"], 0)
        self.assertEqual(self.succeeds(self.start("bench/idle_clients", "shm", 2)), "ready\n")

    def test_the_growth_program_gives_what_its_rows_read(self) -> None:
        keys: dict[str, list[str]] = {}
        for row in rows.growth_rows():
            keys.setdefault(row.ours.probe.name.split()[1], []).append(row.ours.key)
        for kind, wanted in keys.items():
            with self.subTest(kind):
                process = self.start("bench/growth", kind, 2)
                output, errors = process.communicate(timeout=DEADLINE)
                if "threads cannot be stopped" in errors:
                    self.skipTest(errors)
                self.assertEqual((process.returncode, errors), (0, ""))
                for key in wanted:
                    self.assertGreater(json.loads(output)[key], 0, key)

    def test_each_pattern_runs(self) -> None:
        names = self.start("bench/patterns").communicate()[1].split("Patterns:")[1].split()
        self.assertIn("datagram-rate", names)
        for name in names:
            output = self.succeeds(self.start("bench/patterns", name, "any", "any", 1))
            self.assertGreater(json.loads(output)["msgs_per_s"], 0, name)

    def test_a_missing_program_is_a_failure(self) -> None:
        self.fails(self.start(RUN, "--only", "1,000 QPs", "--build", self.folder), "cannot run")

    def test_wrong_usage(self) -> None:
        for arguments in "--only (", "--only nothing", "--rounds 0", "--cpus 0", "--ucx /dev/null":
            self.fails(self.start(RUN, *arguments.split()), "bench/run: ", status=2)
