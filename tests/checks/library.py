"""Checks that the library is a good guest in other people's programs.

Usage: library.py [BUILD-FOLDER]
"""

import re
import subprocess
import tempfile
from collections.abc import Iterator

from project import (ROOT, STRICT, archive, conclude, link_flags, output_of, public_headers,
                     symbols_by_source)

COMPILERS = (("gcc", "c", "c11"), ("clang", "c", "c11"), ("g++", "c++", "c++11"),
             ("clang++", "c++", "c++20"))
INTRUSIVE = {"abort", "__assert_fail", "exit", "_exit", "atexit", "signal", "__sysv_signal",
             "sigaction"}
# The checking mode reports what is left at exit. It registers its handler only when it is on.
EXIT_REPORT = ("src/soft/check/check.c", "atexit")
OPTIONAL_LAYERS = ("src/mem/", "src/msg/")


def headers_compile_alone() -> Iterator[str]:
    umbrella = (ROOT / "include/rdmaproxy/rdmaproxy.h").read_text()
    for header in public_headers():
        if header.name != "rdmaproxy.h" and f"/{header.name}>" not in umbrella:
            yield f"rdmaproxy.h does not include {header.name}"
        twice = f"#include <rdmaproxy/{header.name}>\n" * 2
        for compiler, language, standard in COMPILERS:
            done = subprocess.run([compiler, "-x", language, f"-std={standard}", *STRICT,
                                   "-fsyntax-only", "-"], input=twice, text=True,
                                  capture_output=True)
            if done.returncode != 0:
                yield f"{header.name} does not compile alone as {standard}:\n{done.stderr}"


def symbols_behave() -> Iterator[str]:
    defined, used = symbols_by_source("CMakeFiles/rdmaproxy.dir")
    for source, names in defined.items():
        yield from (f"{source} defines {name}, which lacks the prefix"
                    for name in names if not name.startswith("rp_"))
    optional = {name for source, names in defined.items() if source.startswith(OPTIONAL_LAYERS)
                for name in names}
    helpers = {name for source, names in defined.items() if source.startswith(("src/base/", "src/log/"))
               for name in names}
    for source, names in used.items():
        yield from (f"{source} calls {name}" for name in names & INTRUSIVE
                    if (source, name) != EXIT_REPORT)
        if source.startswith(OPTIONAL_LAYERS):
            yield from (f"{source} uses {name}, which is not public"
                        for name in names - optional - helpers if name.startswith("rp__"))
    if re.search(r"\.(init_array|fini_array|ctors|dtors)", output_of("readelf", "-SW", archive())):
        yield "the library has a constructor or a destructor"

    # A program that calls everything else must get nothing of the optional layers.
    others = [f"-Wl,-u,{name}" for names in defined.values() for name in names - optional]
    with tempfile.TemporaryDirectory() as folder:
        output_of("cc", "-x", "c", "-", "-x", "none", *others, *link_flags(), "-o", f"{folder}/a",
                  text="int main(void) { return 0; }")
        linked = optional & set(output_of("nm", f"{folder}/a").split())
    if linked or not optional:
        yield f"a program that calls neither src/mem nor src/msg links {sorted(linked)}"


if __name__ == "__main__":
    conclude([*headers_compile_alone(), *symbols_behave()],
             "Headers compile alone, symbols are prefixed, and unused layers are not linked.")
