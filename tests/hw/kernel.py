"""Debian's kernel, unpacked into a per-user cache. Nothing is installed on the host."""

import fcntl
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path

# rdma_rxe and siw load their checksums by name, so no dependency list mentions those.
MODULES = ("virtio_pci virtio_console virtio_net 9pnet_virtio 9p overlay crc32_generic rdma_rxe "
           "crc32c_generic libcrc32c rdma_ucm dummy veth sch_netem").split()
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


def apt_download(folder: Path, options: list[str], parent: str, children: str,
                 others: Sequence[str]) -> list[Path]:
    depends = output_of("apt-cache", *options, "depends", parent)
    names = re.findall(rf"Depends: ({children}\S+)", depends)
    if not names:
        raise GuestError(f"apt does not know {parent}")
    output_of("apt-get", *options, "-o", "Acquire::Retries=3", "download", *names, *others,
              cwd=folder)
    return sorted(folder.glob("*.deb"))


def download(folder: Path, parent: str, children: str, others: Sequence[str] = ()) -> list[Path]:
    """Fetches `others`, and the dependencies of `parent` that match the pattern `children`."""
    try:
        return apt_download(folder, [], parent, children, others)
    except GuestError:
        pass
    # The system's package lists are absent or stale. Private ones need no root.
    (folder / "lists/partial").mkdir(parents=True)
    options = ["-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}"]
    try:
        subprocess.run(["apt-get", *options, "update"], capture_output=True)
        return apt_download(folder, options, parent, children, others)
    except (GuestError, FileNotFoundError) as error:
        raise GuestError(f"cannot fetch {parent} for the guest: {error}") from None


def fetch_image(scratch: Path) -> Path:
    print("Fetching Debian's kernel for the guest (once, about 70 MB).", file=sys.stderr)
    try:
        return download(scratch, "linux-image-amd64", "linux-image-")[0]
    except GuestError as error:
        raise GuestError(f"{error}\nSet RP_GUEST_KERNEL to a Debian linux-image-*-amd64 package "
                         "file.") from None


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


def build_siw(release: str, scratch: Path) -> Path:
    """Debian's kernels leave siw out, so it is built from the source package of the same series."""
    print("Building siw for the guest (once, about 150 MB to fetch).", file=sys.stderr)
    source = "linux-source-" + ".".join(release.split(".")[:2])
    headers = f"linux-headers-{release}"
    tree = scratch / "tree"
    for package in download(scratch, headers, "linux-(?:headers|kbuild)-", [headers, source]):
        output_of("dpkg-deb", "-x", package, tree)
    sources = tree / "usr/src"
    output_of("tar", "-xf", sources / f"{source}.tar.xz", "--occurrence",
              f"{source}/drivers/infiniband", cwd=scratch)
    makefile = sources / headers / "Makefile"
    makefile.write_text(makefile.read_text().replace("/usr/src/", f"{sources}/"))
    siw = scratch / source / "drivers/infiniband/sw/siw"
    output_of("make", "-C", makefile.parent, f"-j{os.cpu_count()}", f"M={siw}", "CONFIG_RDMA_SIW=m",
              "CONFIG_DEBUG_INFO_BTF_MODULES=", "modules")
    output_of("strip", "--strip-debug", siw / "siw.ko")
    return siw / "siw.ko"


def cached(target: Path, make: Callable[[Path], Path]) -> Path:
    """Makes the target in a scratch folder unless it exists. Concurrent callers wait for the first."""
    with open(cache_folder() / "kernel.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not target.exists():
            with tempfile.TemporaryDirectory(dir=cache_folder()) as scratch:
                make(Path(scratch)).rename(target)
    return target


def prepare() -> Path:
    """Returns a folder with `image`, `release` and `modules/`."""
    given = os.environ.get("RP_GUEST_KERNEL", "")
    key = hashlib.sha256(" ".join([given, *MODULES]).encode()).hexdigest()[:12]
    return cached(cache_folder() / f"kernel-{key}",
                  lambda scratch: unpack(Path(given) if given else fetch_image(scratch), scratch))


def prepare_siw() -> Path:
    """Returns siw.ko for the kernel of prepare()."""
    folder = prepare()
    release = (folder / "release").read_text()
    return cached(folder / "siw.ko", lambda scratch: build_siw(release, scratch))
