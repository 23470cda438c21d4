"""What the checks share: the project's files, and one way to report findings."""

import re
import shlex
import subprocess
import sys
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
CODE_FOLDERS = ("include", "src", "compat", "tools", "examples", "bench", "tests")
STRICT = ["-Wall", "-Wextra", "-Wpedantic", "-Werror", f"-I{ROOT}/include"]


def code_files(*suffixes: str) -> list[Path]:
    return sorted(file for folder in CODE_FOLDERS for file in (ROOT / folder).rglob("*")
                  if file.suffix in suffixes and "corpus" not in file.parts)


def public_headers() -> list[Path]:
    return sorted((ROOT / "include/rdmaproxy").glob("*.h"))


def archive() -> Path:
    """The built library. The first argument may name its folder."""
    folders = [argument for argument in sys.argv[1:] if not argument.startswith("-")]
    file = Path(folders[0] if folders else ROOT / "build").resolve() / "librdmaproxy.a"
    if not file.exists():
        sys.exit(f"{file} does not exist: build it first")
    return file


def symbols_by_source(*targets: str) -> tuple[dict[str, set[str]], dict[str, set[str]]]:
    """What each source defines and what it uses. Archives drop folders, so this reads objects."""
    defined, used = defaultdict(set), defaultdict(set)
    for target in targets:
        for file in (archive().parent / target).rglob("*.c.o"):
            source = "src/" + file.as_posix().rpartition("/src/")[2].removesuffix(".o")
            if (ROOT / source).exists():
                for kind, name in re.findall(r" (\w) (\S+)$", output_of("nm", "-g", file), re.M):
                    (used if kind in "Uw" else defined)[source].add(name)
    return defined, used


def link_flags() -> list[str]:
    return [f"-I{ROOT}/include", str(archive()), "-pthread", "-ldl"]


def output_of(*command: str | Path, text: str | None = None) -> str:
    done = subprocess.run(command, input=text, text=True, capture_output=True)
    if done.returncode != 0:
        sys.exit(f"{shlex.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def conclude(findings: Iterable[str], success: str) -> None:
    found = list(findings)
    print("\n".join(found) or success)
    sys.exit(1 if found else 0)
