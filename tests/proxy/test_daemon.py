"""rdmaproxyd and `rdmaproxy stat`, as an operator runs them."""

from __future__ import annotations

import json
import os
import shutil
import signal
import socket
import stat
import subprocess
import tempfile
import time
import unittest
from pathlib import Path
from typing import Any, Callable

from harness import BUILD, DEADLINE, ROOT, ProgramTest, Word

NOBODY = 65534
CLUB = 4242

# The options and values of uDAPL's stock file, less the two paths, and with counters on.
MPXYD_CONF = """\
log_level 0
scif_port_id 68
scif_listen_qlen 240
mcm_affinity 1
mcm_affinity_base_mic 0
mcm_op_poll 1
mcm_depth 500
mcm_rw_signal_rate 1
mcm_rr_signal_rate 1
mcm_rr_max_pending 40
max_message_mb 16
buffer_pool_mb 32
buffer_pool_shared 1
buffer_alignment 64
buffer_segment_size 131072
buffer_inline_threshold 256
proxy_tx_depth 512
proxy_rx_depth 512
mcm_req_timeout_ms 4000
mcm_rep_timeout_ms 2000
mcm_retry_count 10
mcm_eager_completion 1
mcm_proxy_in 1
mcm_counters 1
mcm_perf_profile 0
"""

needs_root = unittest.skipUnless(os.geteuid() == 0, "only root can act as another user")


class DaemonTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.folder.chmod(0o755)
        self.socket = self.folder / "socket"
        self.config = self.folder / "conf"
        self.config.write_text("")
        self.env = {name: value for name, value in os.environ.items() if "RDMAPROXY_" not in name}
        self.env["RDMAPROXY_PROXY"] = str(self.socket)

    def launch(self, *options: Word, **variables: str) -> subprocess.Popen[str]:
        return self.start("bin/rdmaproxyd", "-c", self.config, "--socket", self.socket, *options,
                          env={**self.env, **variables})

    def serve(self, settings: str = "", *options: Word, **variables: str) -> subprocess.Popen[str]:
        self.config.write_text(settings)
        daemon = self.launch(*(options or ("--device", "shm")), **variables)
        assert daemon.stdout
        line = daemon.stdout.readline()
        self.assertIn(f"ready on {self.socket}", line or daemon.communicate()[1])
        return daemon

    def stop(self, daemon: subprocess.Popen[str], how: int = signal.SIGTERM) -> str:
        daemon.send_signal(how)
        errors = daemon.communicate(timeout=DEADLINE)[1]
        self.assertEqual(daemon.returncode, 0, errors)
        return errors

    def tool(self, *words: Word, **options: Any) -> subprocess.Popen[str]:
        if "user" not in options:
            return self.start("bin/rdmaproxy", *words, env=self.env, **options)
        copy = self.folder / "rdmaproxy"  # The build folder may be closed to other users.
        if not copy.exists():
            shutil.copy(BUILD / "bin/rdmaproxy", copy)
        # In a coverage build it writes counts as it exits, and complains if it cannot.
        counts = Path(tempfile.mkdtemp(dir=self.folder))
        counts.chmod(0o777)
        return self.start(copy, *words, env={**self.env, "GCOV_PREFIX": str(counts)},
                          **{"group": NOBODY, "extra_groups": [], **options})

    def status(self, **options: Any) -> dict[str, Any]:
        return dict(json.loads(self.succeeds(self.tool("stat", "--json", **options))))

    def client(self) -> subprocess.Popen[str]:
        return self.listen("bin/rdmaproxy", "perf", "send-bw", "-d", "proxy:shm", "--listen",
                           "127.0.0.1:0", env=self.env)[0]

    def transfer(self) -> None:
        self.succeeds(self.tool("perf", "send-bw", "-d", "proxy:shm", "-s", 70000, "-n", 20,
                                "--mem", "malloc", "--wait", "sleep", "--verify", "--json"))

    def eventually(self, condition: Callable[[], bool]) -> None:
        deadline = time.monotonic() + DEADLINE
        while not condition():
            self.assertLess(time.monotonic(), deadline)
            time.sleep(0.01)

    def worker_cpus(self, daemon: subprocess.Popen[str]) -> list[list[int]]:
        tasks = Path(f"/proc/{daemon.pid}/task").iterdir()
        workers = [task for task in tasks if (task / "comm").read_text() == "rp-worker\n"]
        return sorted(sorted(os.sched_getaffinity(int(task.name))) for task in workers)


class Life(DaemonTest):
    def test_signals_stop_it_and_leave_nothing(self) -> None:
        for how in (signal.SIGTERM, signal.SIGINT):
            daemon = self.serve()
            self.client()
            self.assertEqual(self.stop(daemon, how), "")
            self.assertEqual(os.listdir(self.folder), ["conf"])

    def test_a_restart_after_a_kill_works(self) -> None:
        first = self.serve()
        self.client()
        first.kill()
        first.wait()
        self.assertTrue(self.socket.exists())
        self.fails(self.tool("stat"), "start rdmaproxyd")
        second = self.serve()
        self.transfer()
        self.assertEqual(self.stop(second), "")

    def test_a_second_instance_is_refused(self) -> None:
        first = self.serve()
        self.fails(self.launch(), f"another rdmaproxyd \\(pid {first.pid}\\) is already running")
        self.assertEqual(self.status()["pid"], first.pid)

    def test_a_lock_file_is_shared_between_sockets(self) -> None:
        first = self.serve(f"lock_file {self.folder}/pid\n")
        self.assertEqual((self.folder / "pid").read_text(), f"{first.pid}\n")
        self.fails(self.launch("--socket", self.folder / "other"), "already running")
        self.assertEqual(sorted(os.listdir(self.folder)), ["conf", "pid", "socket", "socket.lock"])

    def test_other_files_are_never_replaced(self) -> None:
        precious = "a file that is neither a socket nor a lock\n"
        self.socket.write_text(precious)
        self.fails(self.launch(), str(self.socket))
        self.config.write_text(f"lock_file {self.socket}\n")
        self.fails(self.launch(), "not a lock file")
        self.assertEqual(self.socket.read_text(), precious)

    def test_hangup_reloads_the_mask_and_reopens_the_log(self) -> None:
        log = self.folder / "log"
        daemon = self.serve(f"log_file {log}\n")
        self.client()
        rotated = log.rename(self.folder / "log.1")
        self.config.write_text(f"log_file {log}\nlog info\n")
        daemon.send_signal(signal.SIGHUP)
        self.eventually(lambda: log.exists() and "reloaded" in log.read_text())
        self.config.write_text("log nonsense\n")
        daemon.send_signal(signal.SIGHUP)
        self.eventually(lambda: "keeping the old settings" in log.read_text())
        self.client()
        self.assertEqual(self.status()["clients_now"], 2)
        self.assertRegex(log.read_text(), "client 2 .* opened shm")
        self.assertEqual(rotated.read_text(), "")

    def test_systemd_is_told(self) -> None:
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.bind(str(self.folder / "notify"))
            systemd.settimeout(DEADLINE)
            daemon = self.serve(NOTIFY_SOCKET=str(self.folder / "notify"))
            self.assertEqual(systemd.recv(100), b"READY=1")
            self.stop(daemon)
            self.assertEqual(systemd.recv(100), b"STOPPING=1")


class Settings(DaemonTest):
    def test_usage(self) -> None:
        self.assertIn("--socket PATH", self.succeeds(self.launch("--help")))
        self.assertRegex(self.succeeds(self.launch("--version")), r"^rdmaproxyd \d")
        for words in (["--bogus"], ["--device"], ["stray"], ["--device", "a,b"], ["--socket", ""],
                      ["--device", "proxy:shm"], ["--device", "x" * 60] * 20):
            self.fails(self.launch(*words), "--help", 2)

    def test_bad_settings_are_named(self) -> None:
        for line, complaint in [
            ("workers 0", "conf:1.*workers"),
            ("mcm_rw_signal_rate 0", "conf:1.*signal_rate"),
            ("allow_users root,no-such-user", 'allow_users: "no-such-user"'),
            ("allow_groups no-such-group", 'allow_groups: "no-such-group"'),
            ("allow_users " + "1," * 257, "at most 256"),
            ("allow_nodes -1", 'allow_nodes: "-1"'),
            ("socket_mode 0888", "socket_mode"),
            ("socket_group no-such-group", "socket_group"),
            ("worker_cpus 3-1", "worker_cpus"),
            ("worker_cpus 1023", "CPU 1023"),
            ("worker_affinity 1\nworker_first_cpu 1023", "no CPU"),
            (f"log_file {self.folder}/missing/log", "missing/log"),
        ]:
            with self.subTest(line):
                self.config.write_text(line + "\n")
                self.fails(self.launch(), complaint)
                self.assertEqual(os.listdir(self.folder), ["conf"])
        self.config.write_text("")
        self.fails(self.launch("--socket", "scif:0:68"), "scif_port")
        self.fails(self.launch("--socket", self.folder / "missing/socket"), "missing/socket")
        self.fails(self.launch("-c", self.folder / "missing"), "missing")

    def test_an_mpxyd_conf_takes_effect_with_one_notice(self) -> None:
        paths = f"log_file {self.folder}/log\nlock_file {self.folder}/pid\n"
        daemon = self.serve(paths + MPXYD_CONF, LD_LIBRARY_PATH="")
        self.assertEqual(self.worker_cpus(daemon), [[min(os.sched_getaffinity(0))]])
        self.assertEqual((self.folder / "pid").read_text(), f"{daemon.pid}\n")
        self.assertIn(str(16 << 20), self.succeeds(self.tool("info", "--json")))
        self.transfer()
        notices = self.stop(daemon).splitlines()
        self.assertEqual(len(notices), 1, notices)
        self.assertIn("mcm_op_poll", notices[0])
        self.assertNotIn("buffer_pool_mb", notices[0])
        self.assertRegex((self.folder / "log").read_text(), r"left:.* sends=[1-9]")

    def test_the_sample_file_states_the_defaults(self) -> None:
        sample = (ROOT / "dist/rdmaproxyd.conf").read_text()
        lines = [line[1:] for line in sample.splitlines() if line[:1] == "#" and line[1:2].isalpha()]
        self.config.write_text("\n".join(lines))
        del self.env["RDMAPROXY_PROXY"]
        stated, defaults = (self.succeeds(self.tool("config", *file)) for file in ([self.config], []))
        self.assertGreater(stated.count(str(self.config)), 25)
        self.assertEqual(*([line.split()[:2] for line in text.splitlines() if "proxy" not in line.split()[:1]
                            and len(line.split()) > 2] for text in (stated, defaults)))

    def test_workers_are_pinned_as_asked(self) -> None:
        cpus = sorted(os.sched_getaffinity(0))
        for settings, wanted in [
            ("", [cpus, cpus]),
            (f"worker_cpus {cpus[-1]}", [cpus[-1:], cpus[-1:]]),
            (f"worker_cpus {cpus[0]}-{cpus[0]},{cpus[-1]}", [cpus[:1], cpus[-1:]]),
            ("worker_affinity 2", [cpus[:1], cpus[:1]]),
        ]:
            daemon = self.serve(f"workers 2\n{settings}\n")
            self.assertEqual(self.worker_cpus(daemon), wanted, settings)
            self.stop(daemon)

    def test_the_devices_served_are_listed(self) -> None:
        self.assertIn("start rdmaproxyd", self.succeeds(self.tool("info")))
        daemon = self.serve("", "--device", "missing0")
        self.assertIn("none of the devices", self.succeeds(self.tool("info")))
        self.assertIn("cannot serve missing0 yet", self.stop(daemon))
        self.serve("", "-c", self.config)
        self.assertIn('"proxy:shm"', self.succeeds(self.tool("info", "--json")))


class Access(DaemonTest):
    def test_the_socket_is_private_unless_others_are_allowed(self) -> None:
        for settings, mode in [("", 0o600), ("allow_users 1", 0o666),
                               (f"socket_mode 660\nsocket_group {os.getegid()}", 0o660)]:
            daemon = self.serve(settings)
            self.assertEqual(stat.S_IMODE(self.socket.stat().st_mode), mode)
            self.stop(daemon)

    @needs_root
    def test_strangers_are_refused(self) -> None:
        daemon = self.serve()
        self.fails(self.tool("stat", user=NOBODY), "socket_mode")
        self.stop(daemon)
        self.serve(f"allow_users 1\nallow_groups {CLUB}\n")
        self.fails(self.tool("stat", user=NOBODY, extra_groups=[1, 2]), f"uid {NOBODY} .* allow_users")
        self.assertEqual(self.status()["clients_refused"], 1)

    @needs_root
    def test_listed_users_and_groups_get_in_and_see_only_their_own(self) -> None:
        self.serve(f"allow_users daemon\nallow_groups {CLUB}\n")
        self.client()
        self.assertEqual(len(self.status()["clients"]), 1)
        identities: list[dict[str, Any]] = [{"user": "daemon"}, {"user": NOBODY, "group": CLUB},
                      {"user": NOBODY, "extra_groups": [1, CLUB]}]
        for identity in identities:
            status = self.status(**identity)
            self.assertEqual((status["clients_now"], status["clients"]), (1, []))


class Stat(DaemonTest):
    def test_it_shows_clients_and_their_resources(self) -> None:
        daemon = self.serve("client_memory 1GiB\n")
        clients = [self.client() for _ in range(2)]
        status = self.status()
        self.assertEqual((status["pid"], status["quota_memory"]), (daemon.pid, 1 << 30))
        self.assertEqual([(client["pid"], client["uid"], client["device"], client["listeners"])
                          for client in status["clients"]],
                         [(client.pid, os.geteuid(), "shm", 1) for client in clients])
        del self.env["RDMAPROXY_PROXY"]
        table = self.succeeds(self.tool("stat", "--socket", self.socket))
        self.assertRegex(table, rf"2 now, 2 served.*\n.*1.0 GiB(.|\n)*/{clients[1].pid} +shm ")

    def test_it_explains_a_bad_address(self) -> None:
        self.fails(self.tool("stat"), "start rdmaproxyd")
        for address in ("scif:", "scif:0", "scif:card:68", "scif:0:0"):
            self.fails(self.tool("stat", "--socket", address), "scif:NODE:PORT")
        self.fails(self.tool("stat", "stray"), "--help", 2)
