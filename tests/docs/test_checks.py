"""Each check of scripts/docs passes on a small sound tree, and fails once that is damaged."""

import sys
import tempfile
import unittest
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[2] / "scripts"))
from manual import checks, reference

HEADER = "include/ccomm/door.h"
TUTORIAL = "docs/tutorials/one.md"
TREE = {
    "CMakeLists.txt": "",
    "README.md": (
        "Call `ccomm_open()`, or any `ccomm_` [call](docs/tutorials/one.md#first-steps).\n"
        "[Settings](docs/settings.md), [reference](docs/api/host.md)\n"
    ),
    "docs/settings.md": "| `CCOMM_WIDTH` | 1 |\n\n[Help](troubleshooting.md)\n",
    "docs/troubleshooting.md": "| Message |\n|---|\n| `door … is locked: find` |\n",
    TUTORIAL: "# First steps\n<!-- from examples/one.c -->\n```c\nfirst();\nsecond();\n```\n",
    "examples/one.c": "int main(void)\n{\n    first();\n    second();\n}\n",
    "src/base/settings.c": '{"CCOMM_WIDTH", "1"},\n',
    "src/door.c": 'fail("door %d is "\n     "locked: find the key");\n',
    HEADER: """/* Doors. */
#include <ccomm/wall.h> /* Ahead of the guard. */

#ifndef CCOMM_DOOR_H
#define CCOMM_DOOR_H

/** Opens it; see ccomm_push(). */
CCOMM_API int ccomm_open(int door,
                         int key);

/* Both move it. */
CCOMM_API void ccomm_push(void);
static inline void ccomm_pull(void)
{
    if (1) {
        ccomm_impl_pull();
    }
}

/* A secret. */
CCOMM_API void ccomm_impl_pull(void);

#endif
""",
}


class Checks(unittest.TestCase):
    def setUp(self):
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.root = Path(folder.name)
        for name, text in TREE.items():
            (self.root / name).parent.mkdir(parents=True, exist_ok=True)
            (self.root / name).write_text(text, encoding="utf-8")
        reference.write(self.root)
        self.assertEqual(checks.run_all(self.root), [])

    def expect(self, name, old, new, problem):
        (self.root / name).write_text(TREE[name].replace(old, new), encoding="utf-8")
        self.assertIn(problem, "\n".join(checks.run_all(self.root)))

    def test_the_reference_has_what_is_public_and_no_more(self):
        page = (self.root / "docs/api/host.md").read_text(encoding="utf-8")
        self.assertIn("## ccomm/door.h\n\nDoors.", page)
        self.assertIn(
            "int ccomm_open(int door, int key);\n```\n\nOpens it; see `ccomm_push()`.", page
        )
        self.assertIn("void ccomm_push(void);\nvoid ccomm_pull(void);\n```\n\nBoth move it.", page)
        self.assertNotRegex(page, "impl|secret|DOOR_H")

    def test_a_changed_header(self):
        self.expect(HEADER, "int key", "long key", "host.md is out of date")

    def test_a_function_without_a_comment(self):
        self.expect(HEADER, "/* Both move it. */\n", "", "door.h:12: ccomm_pull has no comment")

    def test_a_function_below_the_contract_of_another(self):
        self.expect(HEADER, "/* Both", "/** Both", "ccomm_pull has no comment")

    def test_a_changed_example(self):
        self.expect("examples/one.c", "first();", "first();\n    more();", "one.md:2: this code is")

    def test_code_of_no_example(self):
        self.expect(TUTORIAL, "<!-- from examples/one.c -->\n", "", "name this code's example")

    def test_a_missing_example(self):
        self.expect(TUTORIAL, "one.c", "two.c", "there is no examples/two.c")

    def test_a_missing_page(self):
        self.expect("README.md", "one.md", "two.md", "there is no docs/tutorials/two.md")

    def test_a_missing_heading(self):
        self.expect(TUTORIAL, "First", "Last", "one.md has no heading #first-steps")

    def test_a_page_that_no_link_reaches(self):
        self.expect("docs/settings.md", "[Help](", "", "troubleshooting.md: no link leads here")

    def test_a_reference_page_of_no_header(self):
        (self.root / "docs/api/device.md").touch()
        self.assertIn("device.md is out of date", "\n".join(checks.run_all(self.root)))
        reference.write(self.root)
        self.assertEqual(checks.run_all(self.root), [])

    def test_a_name_that_is_gone(self):
        self.expect("README.md", "ccomm_open", "ccomm_ope", "the source has no ccomm_ope")

    def test_a_setting_without_a_row(self):
        self.expect("src/base/settings.c", "\n", '{"CCOMM_DEPTH"', "CCOMM_DEPTH has no row")

    def test_a_reworded_message(self):
        self.expect("src/door.c", "locked", "shut", "troubleshooting.md:3: no message in src")

    def test_a_message_that_only_a_comment_has(self):
        self.expect("src/door.c", TREE["src/door.c"], '/* "door is locked: find" */', "no message")


unittest.main()
