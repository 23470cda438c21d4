"""The rdmaproxy program's info, watch and config commands, and its manual."""

from __future__ import annotations

import json
import os
import re
import signal
import subprocess
from typing import Any

import settings_page
from harness import BUILD, ROOT, ProgramTest, Word

COMMANDS = ["run", "info", "perf", "watch", "config", "stat"]


class ToolTest(ProgramTest):
    def tool(self, *words: Word, **variables: str) -> subprocess.Popen[str]:
        settings = {f"RDMAPROXY_{name}": value for name, value in variables.items()}
        return self.start("bin/rdmaproxy", *words, env={**os.environ, **settings})

    def as_json(self, *words: Word, **variables: str) -> Any:
        return json.loads(self.succeeds(self.tool(*words, "--json", **variables)))


class Usage(ToolTest):
    def test_help_and_version(self) -> None:
        self.assertRegex(self.succeeds(self.tool("--version")), r"^rdmaproxy \d+\.\d+\.\d+\n$")
        self.assertEqual(re.findall(r"(?m)^  (\w+) ", self.succeeds(self.tool("--help"))), COMMANDS)

    def test_manual_has_every_option(self) -> None:
        manual = (ROOT / "man/rdmaproxy.1").read_text().replace("\\-", "-")
        for command in COMMANDS:
            section = manual.split(f".SS {command}")[1].split("\n.S")[0]
            options = set(re.findall(r"--[a-z-]+", self.succeeds(self.tool(command, "--help"))))
            self.assertIn("--faults" if command == "run" else "--json", options)
            for option in options - {"--help"}:
                self.assertIn(option, section, command)

    def test_wrong_usage(self) -> None:
        for words, complaint in [
            ([], "^Usage"),
            (["inf\x1bo"], r'unknown command "inf\?o"'),
            (["--frob"], "unknown option"),
            (["info", "--frob"], "^rdmaproxy info: unknown option --frob\nTry"),
            (["info", "-x"], "unknown option -x"),
            (["info", "-d"], "-d needs a value"),
            (["info", "shm"], "unexpected argument"),
            (["watch", "-n", "0"], "from 1 to"),
            (["watch", "shm"], "unexpected argument"),
            (["config", "a", "b"], "one file at most"),
            (["config", ""], "empty"),
        ]:
            self.fails(self.tool(*words), complaint, status=2)

    def test_lost_output_is_a_failure(self) -> None:
        with open("/dev/full", "w") as full:
            self.fails(self.start("bin/rdmaproxy", "config", stdout=full), "cannot write")


class Info(ToolTest):
    def test_text(self) -> None:
        text = self.succeeds(self.tool("info"))
        self.assertRegex(text, r"^shm \(default\)\n  backend shm")
        self.assertRegex(text, r"port 1: active, shared memory, MTU \d+")
        self.assertRegex(text, r"max_qp_depth +[1-9]")

    def test_json_explains_each_empty_backend(self) -> None:
        info = self.as_json("info", DEVICE="shm2")
        self.assertEqual([d["name"] for d in info["devices"] if d["default"]], ["shm2"])
        shm = next(d for d in info["devices"] if d["name"] == "shm")
        self.assertEqual(shm["ports"][0]["state"], "RP_PORT_ACTIVE")
        self.assertEqual(len(shm["ports"][0]["gids"]), 1)
        self.assertIn("RP_CAP_FAULTS", shm["capabilities"])
        self.assertEqual([b["name"] for b in info["backends"]], ["ib", "shm", "scif", "proxy", "tcp"])
        for backend in info["backends"]:
            self.assertEqual(bool(backend["problem"]), backend["devices"] == 0, backend)

    def test_devices_that_do_not_open(self) -> None:
        self.fails(self.tool("info", "-d", "nothing0"), "no such device")
        self.assertIn("nothing0", self.as_json("info", DEVICE="nothing0")["default_problem"])
        self.assertIn("No default device: ", self.succeeds(self.tool("info", DEVICE="nothing0")))
        removed = self.as_json("info", DEVICE="shm1", FAULTS="shm:remove")["devices"]
        self.assertIn("injected", next(d for d in removed if d["name"] == "shm")["problem"])

    def test_port_that_is_down(self) -> None:
        self.assertIn("port 1: down", self.succeeds(self.tool("info", "-d", "shm", FAULTS="port_down")))

    def test_bad_setting(self) -> None:
        self.fails(self.tool("info", LOG="cm,dta"), 'RDMAPROXY_LOG: log cannot be "cm,dta"')


class Watch(ToolTest):
    def test_follows_a_device_through_removal(self) -> None:
        faults = "port_down; port_up; event=77; remove,after=500ms,for=50ms"
        output = self.succeeds(self.tool("watch", "-d", "shm", "-n", 5, "--json", FAULTS=faults))
        events = [json.loads(line) for line in output.splitlines()]
        self.assertEqual(
            [(e["event"][len("RP_EVENT_") :], e["port"], e["fatal"], e["code"]) for e in events],
            [("PORT_ERR", 1, False, 0), ("PORT_ACTIVE", 1, False, 0), ("UNKNOWN", 0, False, 77),
             ("DEVICE_REMOVED", 0, True, 0), ("DEVICE_ADDED", 0, False, 0)])
        self.assertEqual({e["device"] for e in events}, {"shm"})

    def test_reopens_a_failed_device_and_stops_on_a_signal(self) -> None:
        watch = self.tool("watch", FAULTS="shm:event=device_fatal; shm:event=sm_change,after=1s")
        assert watch.stdout
        self.assertRegex(watch.stdout.readline(), r"Z RP_EVENT_DEVICE_FATAL \(fatal\) .*shm")
        self.assertRegex(watch.stdout.readline(), r"^\d{4}-\S+Z RP_EVENT_SM_CHANGE shm port 1: ")
        watch.send_signal(signal.SIGINT)
        self.succeeds(watch)

    def test_unknown_device(self) -> None:
        self.fails(self.tool("watch", "-d", "nothing0"), "no such device")


class Config(ToolTest):
    def test_origins(self) -> None:
        file = self.folder / "a.conf"
        file.write_text("wait_spin 1us\nrnr_delay = 2 ms\n")
        settings = {s["name"]: s for s in self.as_json("config", file, WAIT_SPIN="3us")["settings"]}
        self.assertEqual(
            [[settings[name][key] for key in ("value", "number", "origin", "source")]
             for name in ("wait_spin", "rnr_delay", "log")],
            [["3us", 3000, "environment", "RDMAPROXY_WAIT_SPIN"],
             ["2ms", 2000000, "file", f"{file}:2"], ["0", 0, "default", None]])
        self.assertRegex(self.succeeds(self.tool("config", CONFIG=str(file))),
                         r"\nrnr_delay += 2ms +# file .*a.conf:2\n")

    def test_output_is_a_settings_file(self) -> None:
        folder = self.folder / 'a "b" #c'
        folder.mkdir()
        odd = {"SHM_DIR": str(folder), "PROXY": "'é", "FAULTS": "port_down,nth=2; remove,nth=3"}
        file = self.folder / "odd\nname.conf"
        for options in ([], ["-v"]):
            file.write_text(self.succeeds(self.tool("config", *options, **odd)))
            file.write_text(self.succeeds(self.tool("config", *options, file)))
            self.assertEqual([s["value"] for s in self.as_json("config", file)["settings"]],
                             [s["value"] for s in self.as_json("config", **odd)["settings"]])

    def test_warnings_and_errors(self) -> None:
        file = self.folder / "a.conf"
        file.write_text(f"log 0\nlog_fiel x\nlog_file {self.folder}/log\n")
        process = self.tool("config", file, "--json")
        output, errors = process.communicate()
        self.assertEqual(process.returncode, 0)
        self.assertRegex(errors, "^rdmaproxy config: warning: .*a.conf:2: .*nearest is log_file\n$")
        self.assertEqual(len(json.loads(output)["warnings"]), 1)
        self.assertFalse((self.folder / "log").exists())
        file.write_text("\ngid_index 300\n")
        self.fails(self.tool("config", file), 'a.conf:2: gid_index cannot be "300": it takes 0 to 255')

    def test_refuses_what_the_daemon_refuses(self) -> None:
        for name, value in (("SOCKET_MODE", "0999"), ("WORKER_CPUS", "3-1"), ("ALLOW_NODES", "x"),
                            ("ALLOW_USERS", "no-such-user"), ("SOCKET_GROUP", "no-such-group")):
            self.fails(self.tool("config", **{name: value}), name.lower())
        self.succeeds(self.tool("config", PROXY="scif:0:68"))

    def test_a_bad_fault_names_its_origin(self) -> None:
        file = self.folder / "a.conf"
        file.write_text("\nfaults port_dwon\n")
        self.fails(self.tool("info", CONFIG=str(file)), 'a.conf:2: faults: in "port_dwon"')
        self.fails(self.tool("config", FAULTS="port_dwon"), "RDMAPROXY_FAULTS: faults: ")

    def test_a_wrong_kind_of_mistake_names_its_origin(self) -> None:
        file = self.folder / "a.conf"
        file.write_text("\ncheck_ignore leak, overlaps\n")
        self.fails(self.tool("config", file), 'a.conf:2: check_ignore: "overlaps" .* is overlap')
        self.fails(self.tool("info", CHECK_IGNORE="leek"), "RDMAPROXY_CHECK_IGNORE: .* is leak")
        self.succeeds(self.tool("config", CHECK_IGNORE="Leak, small_cq"))

    def test_warns_of_what_this_host_lacks(self) -> None:
        missing = str(self.folder / "missing/name")
        short_key = self.folder / "key"
        short_key.write_text("x")
        for name, value, complaint in (
            ("DEVICE", "shn", 'RDMAPROXY_DEVICE: device: cannot open "shn"'),
            ("SERVE_DEVICES", "shm, shn", 'serve_devices: cannot open "shn"'),
            ("SERVE_DEVICES", "proxy:shm", "serve_devices: .* only its own"),
            ("SHM_DIR", missing, "shm_dir: .* does not exist"),
            ("SHM_DIR", str(self.folder / ("x" * 100)), "shm_dir: .* shorter folder"),
            ("TCP_INTERFACE", "nothing0", 'tcp_interface is "nothing0"'),
            ("TCP_KEY_FILE", missing, "cannot read tcp_key_file"),
            ("TCP_KEY_FILE", str(short_key), "tcp_key_file .* must hold"),
            ("LOG_FILE", missing, "log_file: .* does not exist"),
            ("CHECK_FILE", str(self.folder), "check_file: it names a folder"),
            ("LOCK_FILE", str(short_key / "lock"), "lock_file: .* does not exist"),
        ):
            process = self.tool("config", **{"TCP_INTERFACE": "lo", name: value})
            self.fails(process, f"(?m)^rdmaproxy config: warning: .*{complaint}", status=0)
        new = str(self.folder / "new")
        usable = {"DEVICE": "shm", "SERVE_DEVICES": "shm,shm1", "SHM_DIR": str(self.folder)}
        self.succeeds(self.tool("config", TCP_INTERFACE="lo", LOCK_FILE=new, LOG_FILE=new, **usable))
        self.assertEqual(list(self.folder.iterdir()), [short_key])

    def test_docs_match_the_declarations(self) -> None:
        page = settings_page.PAGE.read_text()
        self.assertTrue(page == settings_page.refreshed_page(BUILD / "bin/rdmaproxy"),
                        "docs/settings.md is stale: run python3 tests/tool/settings_page.py")
        lists = "".join(path.read_text() for path in ROOT.glob("src/**/settings.def"))
        aliases = re.findall(r'ALIAS\("(\w+)", (\w+),', lists)
        self.assertEqual(re.findall(r"(?m)^\| `(\w+)` \| `(\w+)`[^|]*\|$", page),
                         sorted((alias, name.lower()) for alias, name in aliases))
