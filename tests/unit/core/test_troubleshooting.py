"""Checks that each message quoted in docs/troubleshooting.md is one that the library can give."""

import re
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[3]


def string_literals(file: Path) -> list[str]:
    """Neighbouring literals are joined, as the compiler joins them."""
    runs = re.findall(r'(?:"(?:[^"\\\n]|\\.)*"\s*)+', file.read_text())
    return ["".join(re.findall(r'"((?:[^"\\\n]|\\.)*)"', run)) for run in runs]


def main() -> int:
    files = [*ROOT.glob("src/**/*.[ch]"), *ROOT.glob("include/**/*.h")]
    said = "\n".join(text for file in files for text in string_literals(file))
    page = (ROOT / "docs/troubleshooting.md").read_text()
    cells = re.findall(r"^\| (`[^|]*) \|", page, re.M)
    quoted = [words for cell in cells for words in re.findall(r"`([^`]+)`", cell)]
    stale = [words for words in quoted if words not in said]
    for words in stale:
        print(f"docs/troubleshooting.md quotes a message that nothing gives: {words}")
    print(f"{len(quoted) - len(stale)} of {len(quoted)} quoted messages are in the source.")
    return 1 if stale or not quoted else 0


if __name__ == "__main__":
    sys.exit(main())
