"""Writes the table in docs/settings.md from what the library declares.

Usage: settings_page.py [PROGRAM]    (default: build/bin/rdmaproxy)
"""

import json
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
PAGE = ROOT / "docs/settings.md"
HEAD = "| Setting | Default | Takes | Meaning |\n|---|---|---|---|\n"


def refreshed_page(program: Path) -> str:
    output = subprocess.run([program, "config", "--json"], check=True, stdout=subprocess.PIPE)
    rows = ""
    for setting in json.loads(output.stdout)["settings"]:
        default = f"`{setting['default']}`" if setting["default"] else "empty"
        rows += f"| `{setting['name']}` | {default} | {setting['allowed']} | {setting['help']} |\n"
    before, rest = PAGE.read_text().split(HEAD)
    return before + HEAD + rows + rest[("\n" + rest).index("\n\n") :]


if __name__ == "__main__":
    PAGE.write_text(refreshed_page(Path(sys.argv[1] if sys.argv[1:] else ROOT / "build/bin/rdmaproxy")))
