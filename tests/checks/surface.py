"""Compares the public API with its record, surface.txt, and fails on an incompatible change.

Usage: surface.py [--update] [BUILD-FOLDER]

Names may be added, reserved fields may be put to use, and structs that carry their size may grow
at the end. Nothing else may change. The layouts are those of 64-bit Linux.
"""

import json
import re
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from project import ROOT, archive, conclude, output_of

RECORD = Path(__file__).with_name("surface.txt")
INCLUDE = "#include <rdmaproxy/rdmaproxy.h>\n"
CLANG = ["clang", "-x", "c", "-std=c11", f"-I{ROOT}/include"]
GROWS = "at least "
TYPED = {"FunctionDecl": "function", "VarDecl": "variable", "TypedefDecl": "typedef"}
Node = dict[str, Any]
Surface = dict[str, str]


def show(key: str, layout: str, *values: str) -> str:
    """A statement of the probe program, which prints one line of the record."""
    return f"printf({', '.join([json.dumps(f'{key}: {layout}' + chr(10)), *values])});"


def probe_struct(node: Node) -> Iterator[str]:
    name = f"struct {node['name']}"
    fields = [field for field in node["inner"] if field["kind"] == "FieldDecl"]
    grows = GROWS if fields[0]["name"] == "size" else ""
    yield show(name, f"{grows}%zu bytes", f"sizeof({name})")
    for field in fields:
        if not field["name"].startswith("reserved"):
            yield show(f"field {node['name']}.{field['name']}",
                       f"{field['type']['qualType']} at %zu", f"offsetof({name}, {field['name']})")


def probe_declarations() -> Iterator[str]:
    tree = output_of(*CLANG, "-fsyntax-only", "-Xclang", "-ast-dump=json", "-", text=INCLUDE)
    for node in json.loads(tree)["inner"]:
        name = node.get("name", "")
        if node["kind"] == "EnumDecl":
            for entry in node.get("inner", []):
                if entry.get("name", "").startswith("RP_"):
                    yield show(f"enum {entry['name']}", "%lld", f"(long long){entry['name']}")
        elif not name.startswith("rp_"):
            continue
        elif node["kind"] == "RecordDecl" and node.get("completeDefinition"):
            yield from probe_struct(node)
        elif node["kind"] in TYPED:
            yield show(f"{TYPED[node['kind']]} {name}", node["type"]["qualType"])


def probe_macros() -> Iterator[str]:
    listing = output_of(*CLANG, "-E", "-dM", "-", text=INCLUDE)
    for name, parameters, body in re.findall(r"^#define (RP_\w+)(\(.*?\))? ?(.*)$", listing, re.M):
        if name.startswith("RP_VERSION_"):
            continue
        if parameters:
            yield show(f"macro {name}", f"takes {parameters.count(',') + 1}")
        elif re.match(r"[(~-]*(\d|RP_|U?INT\d+_)", body):
            yield show(f"macro {name}", "%lld", f"(long long)({name})")
        else:
            yield show(f"macro {name}", body or "empty")


def parse(text: str) -> Surface:
    return dict(line.split(": ", 1) for line in text.splitlines() if not line.startswith("#"))


def current() -> Surface:
    statements = "\n".join([*probe_declarations(), *probe_macros()])
    with tempfile.TemporaryDirectory() as folder:
        output_of(*CLANG, "-", "-o", f"{folder}/probe",
                  text=f"{INCLUDE}#include <stdio.h>\nint main(void) {{\n{statements}\n}}\n")
        return parse(output_of(f"{folder}/probe"))


def incompatibilities(old: Surface, new: Surface) -> Iterator[str]:
    for key, was in old.items():
        now = new.get(key, "gone")
        grew = (was.startswith(GROWS) and now.startswith(GROWS)
                and int(now.split()[2]) > int(was.split()[2]))
        if now != was and not grew:
            yield f"incompatible change: {key} was `{was}` and is `{now}`"


def export_mismatches(surface: Surface) -> Iterator[str]:
    declared = {key.split()[1] for key in surface if key.startswith(("function ", "variable "))}
    table = output_of("readelf", "-sW", archive())
    exported = set(re.findall(r" GLOBAL +DEFAULT +\d+ (\S+)$", table, re.M))
    yield from (f"{name} is declared but not exported" for name in sorted(declared - exported))
    yield from (f"{name} is exported but not declared" for name in sorted(exported - declared))


def main() -> None:
    new = current()
    if "--update" in sys.argv:
        RECORD.write_text("# The public API. `python3 tests/checks/surface.py --update` writes it.\n"
                          + "".join(f"{key}: {new[key]}\n" for key in sorted(new)))
        return
    old = parse(RECORD.read_text())
    for key in sorted(new.keys() - old.keys()):
        print(f"note: {key} is new; record it with --update")
    conclude([*incompatibilities(old, new), *export_mismatches(new)],
             f"All {len(old)} recorded facts of the public API hold.")


if __name__ == "__main__":
    main()
