"""Hosts made of network namespaces, which reach each other and nothing else.

    with Network() as network:
        client, server = network.pair()
        subprocess.run(client.command("ping", "-c1", server.ipv4))

This needs user namespaces, util-linux and iproute2, and no privilege. The calling process stays
where it is. A namespace is held by a process that reads a pipe, which ends with the caller.
"""

from __future__ import annotations

import contextlib
import os
import subprocess
from pathlib import Path
from typing import Union

Word = Union[str, int, Path]
INTERFACE = "eth0"
PATH = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"


class Unavailable(Exception):
    """This machine's kernel or tools cannot build the network."""


class Host:
    """A network namespace with a host name. The addresses are those of its latest interface."""

    def __init__(self, name: str, pid: int) -> None:
        self.name = name
        self.pid = pid
        self.ipv4 = ""
        self.ipv6 = ""

    def command(self, *words: Word) -> list[str]:
        """The command that runs `words` on this host. No process stays in between."""
        return self.inner_command("--user", "--preserve-credentials", *words)

    def inner_command(self, *words: Word) -> list[str]:
        """The same, for a process that is already on one of the network's hosts."""
        return ["nsenter", f"--target={self.pid}", "--net", "--uts", *map(str, words)]

    def configure(self, script: str) -> str:
        """Runs shell commands such as `ip`, `tc` and `nft`, and returns their output."""
        command = self.command("sh", "-ec", script)
        done = subprocess.run(
            command, env={"PATH": PATH}, capture_output=True, text=True, check=False
        )
        if done.returncode != 0:
            raise Unavailable(f"`{script}` failed: {done.stderr.strip()}")
        return done.stdout

    def address(self, subnet: int, number: int, interface: str = INTERFACE) -> None:
        self.ipv4, self.ipv6 = f"10.77.{subnet}.{number}", f"fd77:{subnet}::{number}"
        self.configure(
            f"ip address add {self.ipv4}/24 dev {interface}\n"
            f"ip address add {self.ipv6}/64 dev {interface} nodad"
        )


def join(host: Host, other: Host, other_interface: str = INTERFACE) -> None:
    """Makes a veth pair between INTERFACE on `host` and a new interface on `other`."""
    host.configure(
        f"ip link add name {INTERFACE} up type veth peer name {other_interface} netns {other.pid}"
    )
    other.configure(f"ip link set dev {other_interface} up")


class Network(contextlib.ExitStack):
    """Hosts that share one user namespace, in which the caller is root."""

    def __init__(self) -> None:
        super().__init__()
        self.hosts: list[Host] = []

    def __enter__(self) -> Network:
        return self

    def host(self, name: str) -> Host:
        """A new host that has only loopback."""
        unshare = self.hosts[0].command("unshare") if self.hosts else ["unshare", "--map-root-user"]
        script = f"hostname {name}; ip link set dev lo up; echo ready; exec cat"
        holder = subprocess.Popen(
            [*unshare, "--net", "--uts", "sh", "-ec", script],
            env={"PATH": PATH},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        self.enter_context(holder)
        assert holder.stdout
        answer = holder.stdout.readline().strip()
        if answer != "ready":
            raise Unavailable(f"cannot make a network namespace: {answer}")
        self.hosts.append(Host(name, holder.pid))
        return self.hosts[-1]

    def pair(self) -> tuple[Host, Host]:
        """Two hosts at the ends of one veth pair."""
        one, other = self.host("one"), self.host("other")
        join(one, other)
        one.address(1, 1)
        other.address(1, 2)
        return one, other
