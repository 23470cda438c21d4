"""Runs clang-tidy once on each C file of the project, or on those that are named.

Usage: tidy.py BUILD-FOLDER [FILE...]

To fit CI's time, the static analyser gives up on a function's paths sooner than by default.
`clang-tidy -p build FILE` explores at full depth.
"""

import json
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from project import ROOT, code_files, conclude

ANALYSER_LIMIT = [f"--extra-arg={argument}" for argument in
                  ("-Xclang", "-analyzer-config", "-Xclang", "max-nodes=20000")]


def tidy(database: str, file: Path) -> str:
    done = subprocess.run(["clang-tidy", "--quiet", *ANALYSER_LIMIT, "-p", database, file],
                          text=True, capture_output=True)
    return f"{file}:\n{done.stdout or done.stderr}" if done.returncode != 0 else ""


def main() -> None:
    files = [Path(name).resolve() for name in sys.argv[2:]] or code_files(".c")
    files.sort(key=lambda file: file.stat().st_size, reverse=True)
    # A file that several targets build would be analysed for each of them.
    built = json.loads(Path(sys.argv[1], "compile_commands.json").read_text())
    entries = {entry["file"]: entry for entry in reversed(built)}
    for file in files:
        entries.setdefault(str(file), {
            "directory": str(ROOT), "file": str(file),
            "arguments": ["cc", "-std=c11", "-D_GNU_SOURCE", "-Iinclude", "-c", str(file)]})
    with tempfile.TemporaryDirectory() as database, ThreadPoolExecutor(os.cpu_count()) as pool:
        Path(database, "compile_commands.json").write_text(json.dumps(list(entries.values())))
        conclude(filter(None, pool.map(lambda file: tidy(database, file), files)),
                 f"clang-tidy finds nothing in {len(files)} files.")


if __name__ == "__main__":
    main()
