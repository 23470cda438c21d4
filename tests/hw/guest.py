"""Runs a command in one QEMU guest with a software verbs driver, or in two joined by two rails."""

import ctypes
import os
import platform
import selectors
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from enum import Enum
from pathlib import Path

import kernel
from kernel import GuestError

HERE = Path(__file__).resolve().parent
RAILS = 2
SHARED_IN_GUEST = "/run/shared"
BOOT_SECONDS = 300
KVM_TRIAL_SECONDS = 15
PR_SET_PDEATHSIG = 1
# Linux measures the rates of the TSC and the APIC timer while it boots, and gets them badly wrong if
# the host preempts QEMU meanwhile. The HPET states its own rate.
EMULATED_CLOCK = "clocksource=hpet tsc=unstable nolapic_timer"
PASSED_ON = ("RDMAPROXY_", "RP_", "CMOCKA_", "ASAN_", "UBSAN_", "TSAN_", "LD_LIBRARY_PATH", "TERM")
# An emulated guest can stall for far longer than the library's defaults allow.
PATIENT_DEFAULTS = {
    "RP_TEST_TIME_SCALE": "10",
    "RDMAPROXY_ACK_TIMEOUT": "268ms",
    "RDMAPROXY_RNR_DELAY": "80ms",
    "RDMAPROXY_CONNECT_TIMEOUT": "60s",
}


class Driver(Enum):
    """The kernel driver behind a guest's devices, which are named after it: rxe0, siw0."""

    RXE = "rxe"
    SIW = "siw"

    @property
    def device(self) -> str:
        return f"{self.value}0"


class GuestTimeout(GuestError):
    """The command outlasted its time limit."""


@dataclass(frozen=True)
class Plan:
    command: Sequence[str]
    nodes: int = 1
    # Emulated processors that wait for each other on a small host double the cost and add stalls.
    cpus: int = 2 if len(os.sched_getaffinity(0)) >= 4 else 1
    memory_mib: int = 2048
    timeout: float = 3600
    shared: Path | None = None  # An empty folder, seen by every node as $RP_SHARED.
    driver: Driver = Driver.RXE


def environment(plan: Plan, number: int) -> dict[str, str]:
    values = dict(PATIENT_DEFAULTS)
    values.update({name: text for name, text in os.environ.items() if name.startswith(PASSED_ON)})
    values.update(PATH=f"/run/guest/helpers:{kernel.SEARCH_PATH}", HOME=str(Path.home()),
                  RDMAPROXY_DEVICE=plan.driver.device, RP_DRIVER=plan.driver.value,
                  RP_FOLDER=os.getcwd(), RP_SHARED=SHARED_IN_GUEST,
                  RP_NODE=str(number), RP_NODES=str(plan.nodes),
                  RP_TEST_HOST=f"10.77.0.{number + 1}")
    if plan.nodes == 2:
        values.update(RP_TEST_HOST1=f"10.77.1.{number + 1}", RP_PEER_HOST=f"10.77.0.{2 - number}",
                      RP_PEER_HOST1=f"10.77.1.{2 - number}")
    return values


def write_initramfs(plan: Plan, number: int, folder: Path) -> Path:
    tree = folder / "initramfs"
    shutil.copytree(kernel.prepare() / "modules", tree / "modules")
    if plan.driver is Driver.SIW:
        shutil.copy(kernel.prepare_siw(), tree / "modules")
        with (tree / "modules/order").open("a") as order:
            order.write("siw.ko\n")
    shutil.copytree(HERE / "bin", tree / "helpers")
    for file in (HERE / "guest/init", HERE / "guest/boot", Path("/bin/busybox")):
        shutil.copy(file, tree)
    lines = [f"export {name}={shlex.quote(text)}"
             for name, text in environment(plan, number).items() if name.isidentifier()]
    lines.append(f"set -- {shlex.join(plan.command)}\n")
    (tree / "settings").write_bytes(os.fsencode("\n".join(lines)))
    names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*")))
    archive = folder / "initramfs.cpio"
    with archive.open("wb") as out:
        subprocess.run(["/bin/busybox", "cpio", "-o", "-H", "newc"], cwd=tree, check=True,
                       input=names.encode(), stdout=out, stderr=subprocess.DEVNULL)
    return archive


def escaped(path: Path) -> str:
    """A path as it must be spelled inside one of QEMU's comma-separated options."""
    return str(path).replace(",", ",,")


def share_options(tag: str, path: Path, writable: bool) -> list[str]:
    return ["-fsdev", f"local,id={tag},path={escaped(path)},security_model=none,multidevs=remap,"
            f"readonly={'off' if writable else 'on'}",
            "-device", f"virtio-9p-pci,fsdev={tag},mount_tag={tag}"]


def die_with_parent() -> None:
    ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)


class Node:
    """One running QEMU. Its state is told by marker files in the shared folder."""

    def __init__(self, plan: Plan, number: int, accelerator: str, folder: Path, shared: Path,
                 rails: Sequence[socket.socket]) -> None:
        folder.mkdir()
        self.number = number
        self.shared = shared
        self.console = folder / "console"
        self.outputs: dict[socket.socket, int] = {}  # Where each of the guest's streams goes.
        command = [
            "qemu-system-x86_64", "-accel", accelerator, "-cpu", "max", "-smp", str(plan.cpus),
            "-m", str(plan.memory_mib), "-nodefaults", "-display", "none", "-no-reboot",
            "-serial", "stdio", "-kernel", str(kernel.prepare() / "image"),
            "-initrd", str(write_initramfs(plan, number, folder)),
            "-append", "console=ttyS0 quiet panic=-1 mitigations=off no_timer_check "
                       "cryptomgr.notests dummy.numdummies=0 "
                       + ("" if accelerator == "kvm" else EMULATED_CLOCK),
            "-device", "virtio-serial-pci",
            *share_options("host", Path("/"), False), *share_options("folder", Path.cwd(), True),
            *share_options("shared", shared, True)]
        inherited = list(rails)
        for name, target in (("stdout", sys.stdout), ("stderr", sys.stderr)):
            ours, theirs = socket.socketpair()
            self.outputs[ours] = target.fileno()
            inherited.append(theirs)
            command += ["-chardev", f"socket,id={name},fd={theirs.fileno()}",
                        "-device", f"virtserialport,chardev={name},name={name}"]
        for rail, end in enumerate(rails):
            command += ["-netdev", f"socket,id=rail{rail},fd={end.fileno()}", "-device",
                        f"virtio-net-pci,netdev=rail{rail},romfile=,"
                        f"mac=52:54:00:77:0{rail}:0{number}"]
        with self.console.open("wb") as console:
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=console, stderr=console,
                pass_fds=[end.fileno() for end in inherited], preexec_fn=die_with_parent)
        for end in inherited:
            end.close()

    def marker(self, name: str) -> Path:
        return self.shared / f".{name}.{self.number}"

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()

    def failure(self, what: str) -> GuestError:
        tail = self.console.read_text(errors="replace").splitlines()[-40:]
        return GuestError("\n".join([f"node {self.number} {what}; its console ended with:", *tail]))

    def status(self) -> int | None:
        """The command's exit status once QEMU has ended. Grants a request to lose power."""
        if self.process.poll() is None and self.marker("power-off").exists():
            self.stop()
            self.marker("status").write_text("0\n")
        if self.process.poll() is None:
            return None
        if not self.marker("status").exists():
            raise self.failure("stopped before the command ended")
        return int(self.marker("status").read_text())


class Relay:
    """Copies one stream of a guest. With a label it copies whole lines, so that nodes don't mix."""

    def __init__(self, target: int, label: bytes) -> None:
        self.target = target
        self.label = label
        self.partial = b""

    def feed(self, data: bytes) -> None:
        """Empty data is the end of the stream."""
        if self.label:
            ending = b"\n" if self.partial and not data else b""
            *lines, self.partial = (self.partial + data + ending).split(b"\n")
            data = b"".join(self.label + line + b"\n" for line in lines)
        while data:
            data = data[os.write(self.target, data):]


def supervise(nodes: Sequence[Node], timeout: float) -> int:
    started = time.monotonic()
    with selectors.DefaultSelector() as streams:
        for node in nodes:
            label = f"[{node.number}] ".encode() if len(nodes) > 1 else b""
            for source, target in node.outputs.items():
                streams.register(source, selectors.EVENT_READ, Relay(target, label))
        while True:
            for key, _ in streams.select(0.05):
                data = os.read(key.fd, 65536)
                key.data.feed(data)
                if not data:
                    streams.unregister(key.fileobj)
            statuses = [node.status() for node in nodes]
            if None not in statuses and not streams.get_map():
                return next(filter(None, statuses), 0)
            elapsed = time.monotonic() - started
            if elapsed > timeout:
                raise GuestTimeout(nodes[0].failure(f"was stopped at the limit of {timeout:g} s"))
            for node in nodes:
                if elapsed > BOOT_SECONDS and not node.marker("booted").exists():
                    raise node.failure("did not boot")


def run_with(accelerator: str, plan: Plan) -> int:
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rdmaproxy-guest-")))
        shared = plan.shared or folder / "shared"
        shared.mkdir(exist_ok=True)
        rails = [socket.socketpair() for _ in range(RAILS if plan.nodes == 2 else 0)]
        nodes = []
        for number in range(plan.nodes):
            ends = [rail[number] for rail in rails]
            nodes.append(Node(plan, number, accelerator, folder / f"node{number}", shared, ends))
            stack.callback(nodes[-1].stop)
        return supervise(nodes, plan.timeout)


def kvm_works() -> bool:
    """/dev/kvm can open and still not run a guest, so try one. The verdict lasts until reboot."""
    if platform.machine() != "x86_64" or not os.access("/dev/kvm", os.R_OK | os.W_OK):
        return False
    boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    record = kernel.cache_folder() / "kvm"
    verdicts = {f"{boot} works": True, f"{boot} fails": False}
    known = verdicts.get(record.read_text()) if record.exists() else None
    if known is not None:
        return known
    try:
        works = run_with("kvm", Plan(["true"], timeout=KVM_TRIAL_SECONDS)) == 0
    except GuestError:
        works = False
    record.write_text(f"{boot} {'works' if works else 'fails'}")
    return works


def prepare(driver: Driver, install: bool = True) -> str:
    """Installs and caches what guests need. Returns QEMU's accelerator."""
    if platform.machine() != "x86_64":
        raise GuestError("the guest runs the host's programs, so the host must be x86-64")
    helper = [HERE.parents[1] / "scripts/lib/need-packages", *([] if install else ["--check"])]
    if subprocess.run([*helper, "guest", "peers"]).returncode != 0:
        raise GuestError("packages that the guest needs are missing")
    kernel.prepare()
    if driver is Driver.SIW:
        kernel.prepare_siw()
    wanted = os.environ.get("RP_GUEST_ACCEL") or ("kvm" if kvm_works() else "tcg")
    return "tcg,thread=multi" if wanted == "tcg" else wanted


def run(plan: Plan) -> int:
    """Returns the command's exit status: with two nodes, the first that is not zero."""
    return run_with(prepare(plan.driver), plan)
