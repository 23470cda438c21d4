"""The checks must refuse what they exist to refuse."""

import unittest

import docs
import includes
import links
import surface
from project import ROOT


class LayeringTest(unittest.TestCase):
    def test_wrong_directions_are_refused(self) -> None:
        for source, target in [("src/core/qp.c", "src/soft/backend.h"),
                               ("src/soft/qp.c", "src/shm/shm.h"),
                               ("src/proxy/client/qp.c", "src/soft/backend.h"),
                               ("src/proxy/server/qp.c", "src/core/object.h"),
                               ("src/msg/channel.c", "src/core/object.h"),
                               ("src/new/file.c", "src/base/util.h"),
                               ("tools/rdmaproxy/main.c", "src/base/util.h"),
                               ("include/rdmaproxy/qp.h", "src/base/list.h")]:
            self.assertFalse(includes.permitted(source, target, target), (source, target))

    def test_verbs_headers_stay_in_their_backend(self) -> None:
        self.assertTrue(includes.permitted("src/ib/qp.c", "infiniband/verbs.h", None))
        self.assertFalse(includes.permitted("src/core/qp.c", "infiniband/verbs.h", None))

    def test_relative_paths_are_followed(self) -> None:
        self.assertEqual(includes.resolve(ROOT / "src/shm/x.c", "../base/lock.h"), "src/base/lock.h")


class LinksTest(unittest.TestCase):
    def ring(self, size):
        return {f"src/a/{i}.c": {f"src/a/{(i + 1) % size}.c"} for i in range(size)}

    def test_only_small_cycles_may_stay_inside_a_folder(self):
        self.assertEqual(list(links.bad_cycles(self.ring(6))), [])
        self.assertIn("7 files", next(links.bad_cycles(self.ring(7))))

    def test_folders_may_not_form_a_cycle_even_if_no_files_do(self):
        files = {"src/a/1.c": {"src/a/b/1.c"}, "src/a/b/2.c": {"src/a/2.c"}}
        self.assertIn("src/a src/a/b", next(links.bad_cycles(files)))

    def test_only_the_list_of_backends_may_point_up(self):
        backend = {"src/ib/qp.c": {"src/core/qp.c"}}
        self.assertFalse(list(links.bad_cycles({**backend, links.BACKEND_LIST: {"src/ib/qp.c"}})))
        self.assertTrue(list(links.bad_cycles({**backend, "src/core/cq.c": {"src/ib/qp.c"}})))


class SurfaceTest(unittest.TestCase):
    OLD = {"struct a": "at least 16 bytes", "struct b": "16 bytes", "enum E": "1"}

    def broken_by(self, new: surface.Surface) -> bool:
        return any(surface.incompatibilities(self.OLD, new))

    def test_growth_and_additions_are_compatible(self) -> None:
        self.assertFalse(self.broken_by({**self.OLD, "struct a": "at least 128 bytes", "x": "1"}))

    def test_anything_else_is_not(self) -> None:
        for change in ({"struct a": "at least 8 bytes"}, {"struct b": "24 bytes"}, {"enum E": "2"}):
            self.assertTrue(self.broken_by({**self.OLD, **change}), change)
        self.assertTrue(self.broken_by({key: self.OLD[key] for key in ("struct a", "struct b")}))


class DocsTest(unittest.TestCase):
    def test_blocks_are_found_with_their_source(self) -> None:
        page = "<!-- from a.c -->\n```c\none\n```\n```sh\nls\n```\n```c\ntwo\n```\n"
        self.assertEqual(docs.BLOCK.findall(page), [("a.c", "one\n"), ("", "two\n")])

    def test_a_stale_quotation_is_refused(self) -> None:
        header = ROOT / "include/rdmaproxy/base.h"
        self.assertTrue(docs.quotes("  #define RDMAPROXY_BASE_H\n", header))
        self.assertFalse(docs.quotes("#define SOMETHING_ELSE\n", header))


if __name__ == "__main__":
    unittest.main()
