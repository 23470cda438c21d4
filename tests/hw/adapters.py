"""This machine's RDMA adapters, and running scenarios on them, alone or with a second host."""

import ipaddress
import json
import os
import shlex
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).resolve().parent
DEVICES = Path("/sys/class/infiniband")
SSH = shlex.split(os.environ.get("RP_SSH", "ssh -o BatchMode=yes"))


class AdapterError(Exception):
    """The adapters cannot be tested as asked. The text says why."""


@dataclass(frozen=True)
class Adapter:
    name: str
    firmware: str
    address: str  # Empty if its network interface has none.


def read(file: Path) -> str:
    """Sysfs has entries that cannot be read, such as the holes of a GID table."""
    try:
        return file.read_text().strip()
    except OSError:
        return ""


def address_of(device: Path) -> str:
    """RoCE names its interface in the GID table. IPoIB's is a child of the same PCI device."""
    names = [read(file) for file in sorted(device.glob("ports/*/gid_attrs/ndevs/*"))]
    names += [file.name for file in device.glob("device/net/*")]
    listing = subprocess.run(["ip", "-json", "address"], capture_output=True, check=True).stdout
    found = [ipaddress.ip_address(entry["local"]) for interface in json.loads(listing)
             if interface["ifname"] in names for entry in interface["addr_info"]
             if entry["scope"] == "global"]
    if not found:
        return ""
    address = min(found, key=lambda address: address.version)
    return str(address) if address.version == 4 else f"[{address}]"


def find() -> list[Adapter]:
    """Those with an active port."""
    return [Adapter(device.name, read(device / "fw_ver") or "unknown", address_of(device))
            for device in sorted(DEVICES.glob("*"))
            if any("ACTIVE" in read(state) for state in device.glob("ports/*/state"))]


def on_peer(host: str, command: str) -> bytes:
    done = subprocess.run([*SSH, host, command], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE)
    if done.returncode != 0:
        raise AdapterError(f"`{command}` failed on {host}, which needs ssh access without a "
                           "password and this checkout and build at the same paths")
    return done.stdout


def find_on_peer(host: str, preferred: str) -> Adapter:
    listing = on_peer(host, shlex.join(["python3", "-B", str(HERE / "adapters.py")]))
    usable = [Adapter(**entry) for entry in json.loads(listing) if entry["address"]]
    if not usable:
        raise AdapterError(f"{host} has no active adapter with an IP address")
    return min(usable, key=lambda adapter: adapter.name != preferred)


def shell_command(adapter: Adapter, scenarios: Sequence[Path], **variables: object) -> str:
    """RP_NODES is what tells a scenario that it is in a guest, and may break things."""
    variables.update(RDMAPROXY_DEVICE=adapter.name, RP_TEST_HOST=adapter.address)
    words = [*(f"{name}={value}" for name, value in variables.items()),
             *map(str, [HERE / "run-scenarios", *scenarios])]
    return (f"cd {shlex.quote(str(HERE.parents[1]))} && exec env -u RP_NODES "
            f"PATH={shlex.quote(str(HERE / 'bin'))}:\"$PATH\":/usr/sbin:/sbin {shlex.join(words)}")


def run_alone(adapter: Adapter, scenarios: Sequence[Path], build: Path, results: Path) -> None:
    subprocess.run(["sh", "-c", shell_command(adapter, scenarios, RP_BUILD=build, RP_NODE=0,
                                              RP_PEER_HOST="", RP_RESULTS=results)])


def run_with_peer(adapter: Adapter, host: str, scenarios: Sequence[Path], build: Path,
                  results: Path) -> None:
    other = find_on_peer(host, adapter.name)
    shared = on_peer(host, "mktemp -d").decode().strip()
    theirs = shell_command(other, scenarios, RP_BUILD=build, RP_NODE=1, RP_SHARED=shared,
                           RP_PEER_HOST=adapter.address, RP_RESULTS=shared)
    ours = shell_command(adapter, scenarios, RP_BUILD=build, RP_NODE=0, RP_SHARED=shared,
                         RP_PEER_HOST=other.address, RP_RESULTS=results,
                         RP_SHARED_VIA=" ".join([*SSH, host]))
    folder = shlex.quote(shared)
    with subprocess.Popen([*SSH, host, f"({theirs}); : >{folder}/.status.1"],
                          stdin=subprocess.DEVNULL):
        try:
            subprocess.run(["sh", "-c", ours])
        finally:
            on_peer(host, f": >{folder}/.status.0")
    archive = on_peer(host, f"tar -c -C {folder} . && rm -r {folder}")
    subprocess.run(["tar", "-x", "--no-same-owner", "-C", results], input=archive, check=True)


if __name__ == "__main__":
    print(json.dumps([vars(adapter) for adapter in find()]))
