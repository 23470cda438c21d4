"""The networks that the tests make, and what must work on each."""

from __future__ import annotations

import re
import shlex
import subprocess
import sys
from functools import partial
from typing import Callable, Optional

from hosts import INTERFACE, Host, join
from programs import BUILD, HERE, ROOT, Failed, Lab, Program

# It may return a note for the report.
Case = Callable[[Lab], Optional[str]]
DELAY_MS = 20
RUN_ON_TCP = ("rdmaproxy", "run", "-d", "tcp", "--")

# ---- Networks ----


def lossy_pair(lab: Lab) -> tuple[Host, Host]:
    """Each direction loses 2% of its packets. With segmentation offload, they would be bursts."""
    hosts = lab.pair()
    for host in hosts:
        host.configure(f"""
            ip link set dev {INTERFACE} gso_max_segs 1
            nft 'table inet loss {{ chain input {{
                type filter hook input priority 0
                meta l4proto tcp numgen random mod 100 < 2 counter drop
            }}; }}'""")
    return hosts


def through_middle(lab: Lab) -> tuple[Host, Host, Host]:
    """The third host has the first on its interface `left`, and the second on `right`."""
    one, other, middle = lab.host("one"), lab.host("other"), lab.host("middle")
    join(one, middle, "left")
    join(other, middle, "right")
    return one, other, middle


def distant_pair(lab: Lab) -> tuple[Host, Host]:
    """Each direction takes DELAY_MS."""
    one, other, wire = through_middle(lab)
    lab.start(wire, sys.executable, HERE / "delay.py", "left", "right", DELAY_MS).await_ready()
    one.address(1, 1)
    other.address(1, 2)
    return one, other


def pair_behind_nat(lab: Lab) -> tuple[Host, Host]:
    """The router publishes the server's port 7471 as its own 17471, and forwards nothing else.
    Neither host has a route to the other."""
    client, server, router = through_middle(lab)
    client.address(1, 1)
    server.address(2, 1)
    router.address(1, 254, "left")
    router.address(2, 254, "right")
    router.configure(f"""
        echo 1 >/proc/sys/net/ipv4/ip_forward
        nft 'table ip router {{
            chain publish {{
                type nat hook prerouting priority -100
                iifname left tcp dport 17471 dnat to {server.ipv4}:7471
            }}
            chain hide {{ type nat hook postrouting priority 100; masquerade random; }}
            chain forward {{
                type filter hook forward priority 0; policy drop
                ct status dnat accept
            }}
        }}'""")
    return client, server


def bridged_hosts(lab: Lab, count: int) -> list[Host]:
    switch = lab.host("switch")
    switch.configure("ip link add name bridge0 up type bridge")
    hosts = [lab.host(f"host{number}") for number in range(1, count + 1)]
    for number, host in enumerate(hosts, 1):
        join(host, switch, host.name)
        switch.configure(f"ip link set dev {host.name} master bridge0")
        host.address(1, number)
    return hosts


# ---- The suites of two processes ----


def run_suite(
    lab: Lab, hosts: tuple[Host, Host], *command: str, ipv6: bool = False, **variables: str
) -> Program:
    """The test runs on the first host, and starts its peers on the second."""

    def settings(host: Host) -> dict[str, str]:
        address = host.ipv6 if ipv6 else host.ipv4
        interface = address if ipv6 else ""
        return dict(RDMAPROXY_DEVICE="tcp", RDMAPROXY_TCP_INTERFACE=interface, RP_TEST_HOST=address)

    here, there = map(settings, hosts)
    prefix = hosts[1].inner_command("env", *map("=".join, there.items()))
    here.update(variables, RP_TEST_PEER_PREFIX=" ".join(prefix))
    program = lab.start(hosts[0], *command, RP_TEST_PEER_HOST=there["RP_TEST_HOST"], **here)
    program.succeeds(r"summary: device=\S*tcp .* passed=[1-9]\d* quirks=0 ")
    return program


def whole_suite(lab: Lab, name: str, ipv6: bool) -> str:
    output = run_suite(lab, lab.pair(), name, ipv6=ipv6).output()
    reasons = [f"skipped: {reason}" for reason in re.findall(r"(?m)^skip: \S+ (.*)", output)]
    return "\n    ".join(re.findall(r"cases=.*", output) + sorted(set(reasons)))


def network_case(lab: Lab, name: str, ipv6: bool = False) -> None:
    hosts = pair_behind_nat(lab) if name.startswith("nat.") else lab.pair()
    run_suite(lab, hosts, "network", name, ipv6=ipv6)


def with_loss(lab: Lab, name: str) -> str:
    hosts = lossy_pair(lab)
    run_suite(lab, hosts, "network", name)
    tables = "".join(host.configure("nft list table inet loss") for host in hosts)
    lost = [int(count) for count in re.findall(r"packets (\d+)", tables)]
    if not all(lost):
        raise Failed("a direction lost no packet")
    return f"{sum(lost)} packets lost"


def with_delay(lab: Lab, name: str) -> str:
    hosts = distant_pair(lab)
    run_suite(lab, hosts, "network", name)
    ping = lab.start(hosts[0], "ping", "-c1", hosts[1].ipv4)
    round_trip_ms = int(ping.succeeds(r"time=(\d+)")[1])
    if round_trip_ms < 2 * DELAY_MS:
        raise Failed(f"a round trip took only {round_trip_ms} ms")
    return f"round trip {round_trip_ms} ms"


def lent_by_daemon(lab: Lab) -> None:
    """A client that has only loopback reaches another host through its own host's daemon."""
    one, other = lab.pair()
    socket = str(lab.folder / "socket")
    daemon = lab.start(one, "rdmaproxyd", "--socket", socket, "--device", "tcp")
    daemon.await_ready()
    hosts = lab.host("container"), other
    command = "network", "traffic."
    run_suite(lab, hosts, *command, RDMAPROXY_DEVICE="proxy:tcp", RDMAPROXY_PROXY=socket)
    daemon.process.terminate()
    daemon.succeeds()


# ---- Whole programs ----


def bytes_received(host: Host) -> int:
    return int(host.configure(f"grep {INTERFACE}: /proc/net/dev").split()[1])


def expect_crossed(host: Host, least: int) -> None:
    if bytes_received(host) < least:
        raise Failed(f"only {bytes_received(host)} bytes reached {host.name}, not {least}")


def stock_pair(lab: Lab, server_line: str, client_line: str, payload: int) -> None:
    """In the command lines, {ipv4} and {ipv6} are the server's addresses."""
    client, server = lab.pair()

    def start(host: Host, line: str) -> Program:
        return lab.start(host, *RUN_ON_TCP, *line.format(**vars(server)).split())

    serving = start(server, server_line)
    serving.await_ready(lambda: server.configure("ss -Hltn 'sport = :7174'"))
    start(client, client_line).succeeds()
    serving.succeeds()
    expect_crossed(server, payload)


def rping(address: str) -> Case:
    line = f"rping -a {address} -p 7174 -C 20 -S 4096 -V"
    return lambda lab: stock_pair(lab, f"{line} -s", f"{line} -c", payload=20 * 4096)


def ib_write_bw(options: str) -> Case:
    line = f"ib_write_bw -F -p 7174 -n 200 -s 65536 {options}"
    return lambda lab: stock_pair(lab, line, line + " {ipv4}", payload=200 * 65536)


def open_mpi(lab: Lab) -> None:
    """mpirun starts the other host's ranks through a script that stands in for ssh."""
    one, other = lab.pair()
    source = ROOT / "tests/compat/mpi_check.c"
    program = lab.folder / "mpi_check"
    lab.start(one, "mpicc", "-O1", source, "-o", program, OMPI_CC="cc").succeeds()
    agent = lab.folder / "remote-shell"
    agent.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(other.inner_command("sh", "-c"))} "$*"\n')
    agent.chmod(0o755)
    options = f"""
        --allow-run-as-root --host {one.ipv4}:2,{other.ipv4}:2 -np 4 --bind-to none
        --mca plm_rsh_agent {agent} --mca mpi_yield_when_idle 1 --mca btl self
        --mca pml ucx --mca pml_ucx_tls any --mca pml_ucx_devices any
        -x UCX_TLS=rc_verbs,ud_verbs,self"""
    lab.start(one, "mpirun", *options.split(), *RUN_ON_TCP, program).succeeds("4 ranks agree")
    for host in one, other:
        expect_crossed(host, 1 << 20)


def all_reduce(lab: Lab) -> None:
    """Four ranks on each of four hosts."""
    hosts = bridged_hosts(lab, 4)
    addresses = [f"{host.ipv4}:{port}" for host in hosts for port in range(7471, 7475)]
    ranks = [lab.start(hosts[rank // 4], "allreduce", rank, *addresses) for rank in range(16)]
    for rank, program in enumerate(ranks):
        # A local neighbour that starts to listen between the two attempts is reached over tcp.
        device = "tcp" if rank % 4 == 3 else "(shm|tcp)"
        program.succeeds(f"rank {rank} of 16: all .* are right; it sent over {device}")
    if not any("over shm" in program.output() for program in ranks):
        raise Failed("no neighbours on one host used shm")


def cases() -> dict[str, Case]:
    """The slowest come first, so that they overlap with the rest."""
    listing = subprocess.check_output([BUILD / "tests/bin/network", "--list"], text=True).split()
    found: dict[str, Case] = {}
    for suite in "messaging", "conformance":
        found[f"{suite}.ipv4"] = partial(whole_suite, name=suite, ipv6=False)
        found[f"{suite}.ipv6"] = partial(whole_suite, name=suite, ipv6=True)
    for kind in "channel", "stream":
        found[f"loss.{kind}"] = partial(with_loss, name=f"traffic.{kind}")
        found[f"delay.{kind}"] = partial(with_delay, name=f"traffic.{kind}")
    found["loss.long_partition"] = partial(with_loss, name="long_partition.channel")
    found.update({name: partial(network_case, name=name) for name in listing})
    for name in "long_partition.channel", "cut_off.endpoints", "choice.hub":
        found[f"{name}.ipv6"] = partial(network_case, name=name, ipv6=True)
    return {
        **found,
        "proxy": lent_by_daemon,
        "stock.open_mpi": open_mpi,
        "stock.rping": rping("{ipv4}"),
        "stock.rping.ipv6": rping("{ipv6}"),
        "stock.ib_write_bw": ib_write_bw(""),
        "stock.ib_write_bw.cm": ib_write_bw("-R"),
        "allreduce": all_reduce,
    }
