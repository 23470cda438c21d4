"""pingpong, filecopy, kvstore and scripts/demo."""

from __future__ import annotations

import os
import random
import resource
import subprocess
from pathlib import Path

from harness import ANY_PORT, DEVICE, ROOT, ProgramTest

SLOT = 512 << 10


class PingPong(ProgramTest):
    def test_the_counter_goes_up_by_one_each_way(self) -> None:
        listener, address = self.listen("bin/pingpong", "--listen", ANY_PORT)
        self.assertRegex(self.succeeds(self.start("bin/pingpong", address)), f"{DEVICE};.* 2000\n")
        self.assertRegex(self.succeeds(listener), " 1999\n")

    def test_wrong_usage(self) -> None:
        for program in "pingpong", "filecopy", "kvstore":
            self.fails(self.start(f"bin/{program}", "--help"), "^Usage", status=2)


class FileCopy(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.source = self.folder / "source"
        self.destination = self.folder / "destination"
        self.source.write_bytes(b"new")
        self.destination.write_bytes(b"precious")

    def receive(self, path: Path, **options: object) -> tuple[subprocess.Popen[str], str]:
        return self.listen("bin/filecopy", "receive", ANY_PORT, path, **options)

    def copy_to(self, path: Path) -> str:
        receiver, address = self.receive(path)
        self.succeeds(self.start("bin/filecopy", "send", address, self.source))
        return self.succeeds(receiver)

    def assert_untouched(self) -> None:
        self.assertEqual(self.destination.read_bytes(), b"precious")
        self.assertEqual(sorted(self.folder.iterdir()), [self.destination, self.source])

    def test_sizes_around_the_slot_and_the_ring(self) -> None:
        for size in 0, 1, SLOT, SLOT + 1, 17 * SLOT - 1:
            with self.subTest(size=size):
                data = random.Random(size).randbytes(size)
                self.source.write_bytes(data)
                self.assertEqual(
                    self.copy_to(self.destination), f"received {size} bytes on {DEVICE}\n"
                )
                self.assertTrue(self.destination.read_bytes() == data)

    def test_a_link_and_a_mode_survive(self) -> None:
        link = self.folder / "link"
        link.symlink_to(self.destination)
        self.destination.chmod(0o640)
        self.copy_to(link)
        self.assertTrue(link.is_symlink())
        self.assertEqual(self.destination.read_bytes(), b"new")
        self.assertEqual(self.destination.stat().st_mode & 0o777, 0o640)

    def test_a_pipe_is_written_to_and_not_replaced(self) -> None:
        pipe = self.folder / "pipe"
        os.mkfifo(pipe)
        reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
        self.addCleanup(os.close, reader)
        self.copy_to(pipe)
        self.assertEqual(os.read(reader, 10), b"new")

    def copy_under_way(self) -> tuple[subprocess.Popen[str], subprocess.Popen[str]]:
        """A receiver that has stored something, and a sender that waits for more input."""
        receiver, address = self.receive(self.destination)
        sender = self.start("bin/filecopy", "send", address, "/dev/stdin")
        assert sender.stdin
        print("part", file=sender.stdin, flush=True)
        self.wait_until(lambda: any(path.stat().st_size for path in self.folder.glob(".filecopy*")))
        return receiver, sender

    def test_a_sender_that_dies_leaves_the_destination(self) -> None:
        receiver, sender = self.copy_under_way()
        sender.kill()
        self.fails(receiver, "the peer has gone")
        self.assert_untouched()

    def test_a_source_that_cannot_be_read_leaves_the_destination(self) -> None:
        receiver, address = self.receive(self.destination)
        self.fails(self.start("bin/filecopy", "send", address, self.folder / "no"), "No such file")
        self.fails(self.start("bin/filecopy", "send", address, self.folder), "Is a directory")
        self.fails(receiver, "^filecopy: ")
        self.assert_untouched()

    def test_an_interrupted_receiver_leaves_the_destination(self) -> None:
        receiver, _ = self.receive(self.destination)
        receiver.terminate()
        self.fails(receiver, "^$", status=-15)
        self.assert_untouched()

    def test_both_sides_hear_of_a_failed_write(self) -> None:
        receiver, sender = self.copy_under_way()
        resource.prlimit(receiver.pid, resource.RLIMIT_FSIZE, (SLOT, SLOT))
        self.fails(sender, "File too large", given="x" * (SLOT + 1))
        self.fails(receiver, "File too large")
        self.assert_untouched()

    def test_an_impossible_destination_fails_before_listening(self) -> None:
        for path, why in (self.folder, "Is a directory"), (self.folder / "no/file", "No such file"):
            self.fails(self.start("bin/filecopy", "receive", ANY_PORT, path), why)


class KeyValueStore(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.server, self.address = self.listen("bin/kvstore", "serve", ANY_PORT)

    def tearDown(self) -> None:
        self.server.terminate()
        self.succeeds(self.server)

    def start_client(self, commands: list[str]) -> subprocess.Popen[str]:
        script = self.folder / f"script{len(list(self.folder.iterdir()))}"
        script.write_text("\n".join(commands))
        with script.open() as given:
            return self.start("bin/kvstore", "connect", self.address, stdin=given)

    def answers(self, *commands: str) -> list[str]:
        return self.succeeds(self.start_client(list(commands))).splitlines()

    def test_commands(self) -> None:
        key, value = "k" * 56, "v" * 960
        self.assertEqual(
            self.answers("get a", "put a one", "put a two words", "get a", f"put {key} {value}"),
            ["missing", "stored", "stored", "value two words", "stored"],
        )
        self.assertEqual(self.answers(f"get {key}"), [f"value {value}"])
        for answer in self.answers("put a", "drop a", f"get {key}k", f"put a {value}v"):
            self.assertRegex(answer, "^error: ")

    def test_many_clients_see_each_other(self) -> None:
        keys = [[f"{client}.{item}" for item in range(20)] for client in range(12)]
        for client in [self.start_client([f"put {key} is {key}" for key in own]) for own in keys]:
            self.assertEqual(self.succeeds(client), "stored\n" * 20)
        every = [key for own in keys for key in own]
        self.assertEqual(
            self.answers(*(f"get {key}" for key in every)), [f"value is {key}" for key in every]
        )

    def test_readers_never_see_half_a_put(self) -> None:
        values = [letter * 960 for letter in "ab"]
        self.answers(f"put key {values[0]}")
        writer = self.start_client([f"put key {value}" for value in values] * 500)
        seen = set(self.answers(*["get key"] * 3000))
        self.succeeds(writer)
        self.assertLessEqual(seen, {f"value {value}" for value in values})

    def test_the_server_outlasts_a_stranger_and_a_dead_client(self) -> None:
        self.fails(self.start("bin/pingpong", self.address), "reject")
        client = self.start("bin/kvstore", "connect", self.address)
        assert client.stdin and client.stdout
        print("put a one", file=client.stdin, flush=True)
        self.assertEqual(client.stdout.readline(), "stored\n")
        client.kill()
        self.assertEqual(self.answers("get a"), ["value one"])


class Demo(ProgramTest):
    def test_a_file_with_an_awkward_name(self) -> None:
        (self.folder / "-a file").write_bytes(b"x" * 1001)
        output = self.succeeds(self.start(ROOT / "scripts/demo", "-a file", cwd=self.folder))
        self.assertRegex(output, f"device +{DEVICE}\n.* 1001 bytes, identical")
        self.assertRegex(output, r"latency +\d+\.\d\d us.*\n +bandwidth +\d+ MiB/s")

    def test_what_is_no_file_is_refused(self) -> None:
        self.fails(self.start(ROOT / "scripts/demo", self.folder / "no"), "no such file")
        self.fails(self.start(ROOT / "scripts/demo", self.folder), "not a regular file")
