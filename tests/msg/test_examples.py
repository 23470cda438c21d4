"""The examples of channels and streams, run as a user runs them."""

from __future__ import annotations

import os
import random
import subprocess
import unittest
from pathlib import Path

from harness import ANY_PORT, DEADLINE, DEVICE, ProgramTest


class StreamTest(ProgramTest):
    def netcat(self, name: str, data: bytes, *arguments: str) -> subprocess.Popen[str]:
        """Feeds it `data`; what it prints goes to the file NAME.out."""
        source = self.folder / f"{name}.in"
        source.write_bytes(data)
        with source.open("rb") as stdin, self.output(name).open("wb") as stdout:
            return self.start("bin/netcat", *arguments, stdin=stdin, stdout=stdout)

    def output(self, name: str) -> Path:
        return self.folder / f"{name}.out"


class Netcat(StreamTest):
    def exchange(self, there: bytes, back: bytes, *devices: str) -> None:
        server = self.netcat("server", back, "--listen", ANY_PORT, *devices)
        assert server.stderr
        line = server.stderr.readline()
        self.assertRegex(line, "^listening on ")
        self.succeeds(self.netcat("client", there, line.split()[2], *devices))
        self.succeeds(server)
        self.assertTrue(self.output("server").read_bytes() == there)
        self.assertTrue(self.output("client").read_bytes() == back)

    def test_copies_both_ways_at_once(self) -> None:
        dice = random.Random(1)
        self.exchange(dice.randbytes(5_000_001), dice.randbytes(3_000_003))

    def test_copies_nothing(self) -> None:
        self.exchange(b"", b"", DEVICE)

    def test_says_what_is_wrong(self) -> None:
        self.fails(self.start("bin/netcat"), "usage", status=2)
        self.fails(self.start("bin/netcat", "--listen"), "usage", status=2)
        self.fails(self.start("bin/netcat", "no-port"), "no-port")
        self.fails(self.start("bin/netcat", ANY_PORT, "no_device"), "no_device")


class EpollServer(StreamTest):
    def test_echoes_to_many_clients_past_one_that_does_not_read(self) -> None:
        server, address = self.listen("bin/epoll_server", ANY_PORT)
        with open("/dev/zero", "rb") as endless:
            stuck = self.start("bin/netcat", address, stdin=endless)
        assert stuck.stdout
        self.assertEqual(os.read(stuck.stdout.fileno(), 1), b"\0")

        dice = random.Random(2)
        texts = [dice.randbytes(dice.choice([1, 1000, 300_000])) for _ in range(20)]
        clients = [self.netcat(str(i), text, address) for i, text in enumerate(texts)]
        for i, client in enumerate(clients):
            self.succeeds(client)
            self.assertTrue(self.output(str(i)).read_bytes() == texts[i])
        server.terminate()
        self.assertEqual(server.wait(DEADLINE), 0)

    def test_says_what_is_wrong(self) -> None:
        self.fails(self.start("bin/epoll_server"), "usage", status=2)
        self.fails(self.start("bin/epoll_server", "no-port"), "no-port")


class AllReduce(ProgramTest):
    def test_every_rank_gets_the_sums(self) -> None:
        # The ports are those of shm in a folder that only this test uses.
        env = {**os.environ, "RDMAPROXY_DEVICE": "shm", "RDMAPROXY_SHM_DIR": str(self.folder)}
        for count in 1, 2, 5:
            addresses = [f"127.0.0.1:{7471 + rank}" for rank in range(count)]
            ranks = [self.start("bin/allreduce", i, *addresses, env=env) for i in range(count)]
            for rank, process in enumerate(ranks):
                self.assertRegex(self.succeeds(process), f"^rank {rank} of {count}: all .* right")

    def test_says_what_is_wrong(self) -> None:
        for arguments in [], ["0"], ["1", ANY_PORT], ["-1", ANY_PORT], ["x", ANY_PORT]:
            self.fails(self.start("bin/allreduce", *arguments), "usage", status=2)
        self.fails(self.start("bin/allreduce", "0", "no-port"), "no-port")


if __name__ == "__main__":
    unittest.main()
