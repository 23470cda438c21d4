"""Debian's kernel, unpacked into a per-user cache. Nothing is installed on the host."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

# rdma_rxe loads crc32_generic by name, so no dependency list mentions it.
MODULES = ("virtio_pci virtio_console virtio_net 9pnet_virtio 9p overlay crc32_generic rdma_rxe "
           "rdma_ucm dummy veth sch_netem").split()
SEARCH_PATH = os.environ.get("PATH", os.defpath) + ":/usr/sbin:/sbin"


class GuestError(Exception):
    """A guest could not be prepared or run. The text says why."""


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    folder = Path(base) / "rdmaproxy"
    folder.mkdir(parents=True, exist_ok=True)
    return folder


def output_of(*command: str | Path, cwd: Path | None = None) -> str:
    environment = {**os.environ, "PATH": SEARCH_PATH, "LC_ALL": "C"}
    try:
        done = subprocess.run(command, cwd=cwd, env=environment, text=True, capture_output=True)
    except FileNotFoundError:
        raise GuestError(f"{command[0]} is not installed") from None
    if done.returncode != 0:
        raise GuestError(f"{' '.join(map(str, command))} failed:\n{done.stderr.strip()}")
    return done.stdout


def apt_download(folder: Path, options: list[str]) -> Path:
    depends = output_of("apt-cache", *options, "depends", "linux-image-amd64")
    package = re.search(r"Depends: (linux-image-\S+)", depends)
    if not package:
        raise GuestError("apt does not know linux-image-amd64")
    output_of("apt-get", *options, "-o", "Acquire::Retries=3", "download", package[1], cwd=folder)
    return next(folder.glob("*.deb"))


def download(folder: Path) -> Path:
    print("Fetching Debian's kernel for the guest (once, about 70 MB).", file=sys.stderr)
    try:
        return apt_download(folder, [])
    except GuestError:
        pass
    # The system's package lists are absent or stale. Private ones need no root.
    (folder / "lists/partial").mkdir(parents=True)
    options = ["-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
    try:
        subprocess.run(["apt-get", *options, "update"], capture_output=True)
        return apt_download(folder, options)
    except (GuestError, FileNotFoundError) as error:
        raise GuestError(f"cannot fetch the guest's kernel: {error}\nSet RP_GUEST_KERNEL to a "
                         "Debian linux-image-*-amd64 package file.") from None


def unpack(package: Path, scratch: Path) -> Path:
    """Keeps the image and the modules that the guest loads, with their order."""
    tree, kept = scratch / "tree", scratch / "kept"
    output_of("dpkg-deb", "-x", package, tree)
    if not (tree / "lib").exists():
        (tree / "lib").symlink_to("usr/lib")
    version = next((tree / "lib/modules").iterdir()).name
    output_of("depmod", "-b", tree, version)
    plan = output_of("modprobe", "-C", os.devnull, "-d", tree, "-S", version, "--show-depends",
                     "-a", *MODULES)
    modules = [Path(path) for path in dict.fromkeys(re.findall(r"^insmod (\S+)", plan, re.M))]
    (kept / "modules").mkdir(parents=True)
    for module in modules:
        shutil.copy(module, kept / "modules")
    (kept / "modules/order").write_text("".join(f"{module.name}\n" for module in modules))
    shutil.copy(tree / f"boot/vmlinuz-{version}", kept / "image")
    (kept / "release").write_text(version)
    return kept


def prepare() -> Path:
    """Returns a folder with `image`, `release` and `modules/`. Concurrent callers wait for the first."""
    given = os.environ.get("RP_GUEST_KERNEL", "")
    key = hashlib.sha256(" ".join([given, *MODULES]).encode()).hexdigest()[:12]
    folder = cache_folder() / f"kernel-{key}"
    with open(cache_folder() / "kernel.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not folder.exists():
            with tempfile.TemporaryDirectory(dir=cache_folder()) as name:
                scratch = Path(name)
                unpack(Path(given) if given else download(scratch), scratch).rename(folder)
    return folder
