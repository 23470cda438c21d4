"""Checks that includes follow the layering of docs/architecture.md."""

import re
from collections.abc import Iterator
from pathlib import Path

from project import ROOT, code_files, conclude

BASE = ("src/base/",)
RUNTIME = (*BASE, "src/log/", "src/config/")
BACKEND = (*RUNTIME, "src/core/")
LINK = (*RUNTIME, "src/link/")

# What a place may include besides itself and the public headers. The longest match applies.
ALLOWED: dict[str, tuple[str, ...]] = {
    "include/": (),
    "src/base/": (),
    "src/log/": RUNTIME,
    "src/config/": BASE,
    "src/core/": RUNTIME,
    "src/core/backends.c": (*BACKEND, "src/ib/backend.h", "src/soft/backend.h",
                            "src/soft/fault/fault.h", "src/soft/check/check.h",
                            "src/proxy/client/backend.h"),
    "src/queue/": BACKEND,
    "src/ib/": BACKEND,
    "src/link/": RUNTIME,
    "src/shm/": LINK,
    "src/scif/": LINK,
    "src/tcp/": LINK,
    "src/soft/": (*BACKEND, *LINK, "src/queue/"),
    "src/proxy/": (*BACKEND, *LINK, "src/queue/"),
    "src/mem/": BASE,
    "src/msg/": (*BASE, "src/mem/"),
    "compat/": (*BASE, "src/soft/check/check.h", "src/soft/check/report.h"),
    "tools/": (),
    "tools/common/": ("src/base/quantity.h",),
    "tools/rdmaproxy/config.c": ("tools/", "src/proxy/server/config.h"),
    "tools/rdmaproxy/snapshot.c": ("tools/", "src/base/error.h", "src/base/stat_protocol.h"),
    "tools/rdmaproxy/snapshot.h": ("src/base/stat_protocol.h",),
    "tools/rdmaproxyd/": ("tools/common/", "src/proxy/server/"),
    "examples/": (),
    "bench/": ("tools/common/",),
    "bench/verbs/": ("bench/", "tests/unit/ib/"),
    "tests/": ("src/", "tools/", "examples/", "bench/"),
}
# The server reaches devices as any program does, so it may not look inside their objects.
DEVICE_INTERNALS = ("src/core/object.h", "src/core/backend.h", "src/core/post.h")
VERBS_HEADERS = ("infiniband/", "rdma/")
VERBS_USERS = ("src/ib/", "compat/", "tests/", "bench/")


def resolve(file: Path, name: str) -> str | None:
    for folder in (file.parent, *(ROOT / top for top in ("include", "src", "tools", "tests"))):
        if (folder / name).is_file():
            return str((folder / name).resolve().relative_to(ROOT))
    return None


def permitted(source: str, name: str, target: str | None) -> bool:
    if target is None:
        return not name.startswith(VERBS_HEADERS) or source.startswith(VERBS_USERS)
    if source.startswith("src/proxy/server/") and target in DEVICE_INTERNALS:
        return False
    # Each folder declares its settings as rows of data, which src/config gathers into one table.
    if source.startswith("src/config/") and target.endswith("/settings.def"):
        return True
    place = max((place for place in ALLOWED if source.startswith(place)), key=len, default=None)
    return place is not None and target.startswith((place, "include/", *ALLOWED[place]))


def findings() -> Iterator[str]:
    for file in code_files(".c", ".h"):
        source = str(file.relative_to(ROOT))
        for name in re.findall(r'^\s*#\s*include\s*["<]([^">]+)', file.read_text(), re.M):
            if not permitted(source, name, resolve(file, name)):
                yield f"{source} may not include {name}"


if __name__ == "__main__":
    conclude(findings(), "Includes follow the layering.")
