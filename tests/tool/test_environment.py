"""Logging and faults in unchanged programs, set through the environment."""

from __future__ import annotations

import os
import re

from harness import ANY_PORT, DEADLINE, ProgramTest

LINE = re.compile(r"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{6}Z \[\d+:\d+\] (\w+) (\w+): (.*)")


def having(**variables: str) -> dict[str, str]:
    return {**os.environ, **{f"RDMAPROXY_{name}": value for name, value in variables.items()}}


class Logging(ProgramTest):
    def client_log(self, **variables: str) -> list[tuple[str, ...]]:
        """The category, function and message of each line that a ping-pong client prints."""
        server, address = self.listen("bin/pingpong", "--listen", ANY_PORT)
        client = self.start("bin/pingpong", address, env=having(**variables))
        errors = client.communicate(timeout=DEADLINE)[1]
        self.assertEqual(client.returncode, 0, errors)
        self.succeeds(server)
        matches = [LINE.fullmatch(line) for line in errors.splitlines()]
        self.assertNotIn(None, matches, errors)
        return [match.groups() for match in matches if match]

    def test_a_good_run_is_silent(self) -> None:
        self.assertEqual(self.client_log(), [])

    def test_cm_shows_a_connection_and_no_data(self) -> None:
        for mask in ("cm", "0x2", "2"):
            log = self.client_log(LOG=mask)
            self.assertEqual({category for category, _, _ in log}, {"cm"})
            self.assertRegex("\n".join(message for _, _, message in log),
                             r"(?s)connecting.*connected.*(disconnect|ended|closed)")

    def test_all_shows_data_and_calls(self) -> None:
        log = self.client_log(LOG="all", LOG_RATE_LIMIT="20")
        self.assertLessEqual({"cm", "data", "info", "thread", "trace", "mem", "event"},
                             {category for category, _, _ in log})
        self.assertIn(("trace", "rp_connect", "enter"), log)
        self.assertTrue(any("log_rate_limit" in message for _, _, message in log))

    def test_a_file_can_set_mask_and_sink(self) -> None:
        file = self.folder / "a.conf"
        file.write_text(f"log cm\nlog_file {self.folder}/log\n")
        self.assertEqual(self.client_log(CONFIG=str(file)), [])
        self.assertIn(" cm ", (self.folder / "log").read_text())


class Faults(ProgramTest):
    def test_example_survives_its_port_failure(self) -> None:
        self.assertRegex(self.succeeds(self.start("bin/port_failure")),
                         r"^after number 499: .*\nRP_EVENT_PORT_ERR.*\nRP_EVENT_PORT_ACTIVE.*\n"
                         r"1000 numbers arrived once and in order; recoveries: 1\n$")

    def test_example_survives_random_failures(self) -> None:
        faults = having(FAULTS="port_down,probability=1%,seed=3,times=5,for=5ms")
        self.assertIn("1000 numbers arrived once and in order; recoveries: 5",
                      self.succeeds(self.start("bin/port_failure", env=faults)))

    def test_unchanged_program_meets_each_fault(self) -> None:
        for faults, complaint in [
            ("fail_work=rem_access_err,nth=10", "the remote key"),
            ("port_down,nth=10", "did not answer"),
            ("remove,nth=10", "flushed|removed"),
            ("remove", "an injected fault has removed it"),
            ("fail_create=mr", "memory ran out .an injected fault"),
            ("port_dwn", "RDMAPROXY_FAULTS: .*the nearest is port_down"),
        ]:
            _, address = self.listen("bin/pingpong", "--listen", ANY_PORT)
            self.fails(self.start("bin/pingpong", address, env=having(FAULTS=faults)), complaint)


class FaultsInTheDaemon(ProgramTest):
    def client_environment(self, faults: str) -> dict[str, str]:
        socket = self.folder / "socket"
        daemon = self.start("bin/rdmaproxyd", "--socket", socket, "--device", "shm",
                            env=having(FAULTS=faults))
        assert daemon.stdout
        self.assertIn("ready", daemon.stdout.readline())
        return having(DEVICE="proxy:shm", PROXY=str(socket))

    def test_failed_work_reaches_the_client(self) -> None:
        environment = self.client_environment("shm:fail_work=rem_access_err,nth=10")
        _, address = self.listen("bin/pingpong", "--listen", ANY_PORT)
        self.fails(self.start("bin/pingpong", address, env=environment), "the remote key")

    def test_port_events_reach_a_watching_client(self) -> None:
        environment = self.client_environment("shm:port_down,every=1,for=5ms")
        watch = self.start("bin/rdmaproxy", "watch", "-d", "proxy:shm", "-n", 1, env=environment)

        def watch_has_ended() -> bool:
            """Each client takes the port down, and one of them does while the watcher is there."""
            _, address = self.listen("bin/pingpong", "--listen", ANY_PORT)
            self.start("bin/pingpong", address, env=environment).communicate(timeout=DEADLINE)
            return watch.poll() is not None

        self.wait_until(watch_has_ended)
        self.assertRegex(self.succeeds(watch), "RP_EVENT_PORT_(ERR|ACTIVE) proxy:shm port 1")
