"""Compiles and runs the C code in the docs, and follows their links.

Usage: docs.py [BUILD-FOLDER]

A block is either a whole program that exits with 0, or a quotation from the file that is named in
a line `<!-- from FILE -->` above it.
"""

import os
import re
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

from doc_links import dead_links
from project import ROOT, STRICT, conclude, link_flags

BLOCK = re.compile(r"(?:<!-- from (\S+) -->\s*?)?^ *```c\n(.*?)^ *```$", re.M | re.S)
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")])
PLACE = re.compile(r"`(rp_\w+)` in `(src/[^`]+)`")
SECONDS = 120


def quotes(code: str, file: Path) -> bool:
    def unindented(text: str) -> str:
        return "\n".join(line.strip() for line in text.splitlines())

    return file.is_file() and unindented(code) in unindented(file.read_text())


def failure_of(code: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "block.c").write_text(code)
        for command in (["cc", "-std=gnu11", *STRICT, "block.c", *link_flags()],
                        ["timeout", "--verbose", str(SECONDS), "./a.out"]):
            done = subprocess.run(command, cwd=folder, stdin=subprocess.DEVNULL, text=True,
                                  capture_output=True, env={**os.environ, "RDMAPROXY_DEVICE": "shm"})
            if done.returncode != 0:
                return f"status {done.returncode}\n{done.stdout}{done.stderr}"
    return None


def findings(page: Path) -> Iterator[str]:
    text = page.read_text()
    name = page.relative_to(ROOT)
    for block in BLOCK.finditer(text):
        line = text.count("\n", 0, block.start(2))
        if block[1] and not quotes(block[2], ROOT / block[1]):
            yield f"{name}:{line}: this is not what {block[1]} says"
        elif not block[1] and (failure := failure_of(block[2])):
            yield f"{name}:{line}: {failure}"
    for function, file in PLACE.findall(text):
        source = (ROOT / file).read_text() if (ROOT / file).is_file() else ""
        if not re.search(rf"^\w.*\b{function}\(", source, re.M):
            yield f"{name}: {file} does not define {function}"
    yield from dead_links(page)


if __name__ == "__main__":
    blocks = sum(len(BLOCK.findall(page.read_text())) for page in PAGES)
    conclude((finding for page in PAGES for finding in findings(page)),
             f"{blocks} code blocks and the links of {len(PAGES)} pages are good.")
