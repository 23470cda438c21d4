"""Follows the links of every Markdown page under a folder, to the file and to the heading.

Usage: doc_links.py FOLDER
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

from project import conclude


def without_blocks(page: Path) -> str:
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.S)


def anchors(page: Path) -> set[str]:
    headings = re.findall(r"^#+ (.*)$", without_blocks(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def dead_links(page: Path) -> Iterator[str]:
    prose = re.sub(r"`[^`\n]*`", "", without_blocks(page))
    for link in re.findall(r"\]\((?!\w+:)([^)]+)\)", prose):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            yield f"{page}: the link to {link} leads nowhere"


if __name__ == "__main__":
    pages = sorted(Path(sys.argv[1]).rglob("*.md"))
    conclude([finding for page in pages for finding in dead_links(page)] if pages
             else [f"{sys.argv[1]} has no pages"], f"The links of {len(pages)} pages are good.")
