"""Checks the dependencies between the built objects of src/, which includes do not show.

Usage: links.py [BUILD-FOLDER]
"""

import re
import tempfile
from collections.abc import Iterator
from pathlib import Path, PurePath

from project import archive, conclude, link_flags, output_of, symbols_by_source

Graph = dict[str, set[str]]

# The list of backends is the one place where a lower folder names the folders above it.
BACKEND_LIST = "src/core/backends.c"
MOST_FILES_IN_A_CYCLE = 6
MOST_OBJECTS_FOR_LOGGING = 20
ONLY_LOGS = '#include <rdmaproxy/log.h>\nint main(void) { RP_LOG(RP_LOG_ERROR, "hello"); }\n'


def reachable(graph: Graph, start: str) -> set[str]:
    found, waiting = {start}, [start]
    while waiting:
        fresh = graph.get(waiting.pop(), set()) - found
        found |= fresh
        waiting += fresh
    return found


def cycles(graph: Graph) -> list[list[str]]:
    """Each largest set of two or more nodes that all reach one another."""
    reach = {node: reachable(graph, node) for node in graph}
    groups = {tuple(sorted(other for other in reach[node] if node in reach.get(other, ())))
              for node in graph}
    return [list(group) for group in sorted(groups) if len(group) > 1]


def folder_of(source: str) -> str:
    return str(PurePath(source).parent)


def bad_cycles(files: Graph) -> Iterator[str]:
    folders: Graph = {}
    inside: Graph = {}
    for source, targets in files.items():
        inside[source] = {target for target in targets if folder_of(target) == folder_of(source)}
        if source != BACKEND_LIST:
            folders.setdefault(folder_of(source), set()).update(map(folder_of, targets))
    for cycle in cycles(folders):
        edges = [f"\n  {source} -> {target}" for source in sorted(files)
                 for target in sorted(files[source] - inside[source])
                 if source != BACKEND_LIST and {folder_of(source), folder_of(target)} <= {*cycle}]
        yield f"these folders form a cycle: {' '.join(cycle)}{''.join(edges)}"
    for cycle in cycles(inside):
        if len(cycle) > MOST_FILES_IN_A_CYCLE:
            yield f"{len(cycle)} files form a cycle: {' '.join(cycle)}"


def file_graph() -> Graph:
    defined, used = symbols_by_source("CMakeFiles/rdmaproxy.dir",
                                      "tools/rdmaproxyd/CMakeFiles/rdmaproxy_server.dir")
    home = {name: source for source, names in defined.items() for name in names}
    return {source: {home[name] for name in used[source] if name in home} for source in defined}


def objects_for_logging() -> int:
    with tempfile.TemporaryDirectory() as folder:
        output_of("cc", "-x", "c", "-", "-x", "none", *link_flags(), f"-Wl,-Map={folder}/map", "-o",
                  f"{folder}/a", text=ONLY_LOGS)
        # The map begins with a line for each archive member that was pulled in.
        return len(re.findall(rf"^{re.escape(str(archive()))}\(", Path(folder, "map").read_text(), re.M))


def main() -> None:
    files = file_graph()
    findings = list(bad_cycles(files))
    objects = objects_for_logging()
    if not 0 < objects <= MOST_OBJECTS_FOR_LOGGING:
        findings.append(f"a program that only logs links {objects} objects, and the limit is "
                        f"{MOST_OBJECTS_FOR_LOGGING}")
    files[BACKEND_LIST] = set()
    conclude(findings, f"No folders form a cycle, the largest cycle has "
                       f"{max(map(len, cycles(files)), default=0)} of {len(files)} files, and a "
                       f"program that only logs links {objects} objects.")


if __name__ == "__main__":
    main()
