"""Each check holds the docs against the source, and gives a line for each problem."""

import os
import re
import textwrap
from collections.abc import Iterator
from pathlib import Path

from . import reference
from .headers import read_public
from .pages import read_pages

SOURCE_FOLDERS = ["include", "src", "abi", "cmake", "tools", "examples", "scripts", "python"]
NAME = re.compile(r"\b(?:ccomm|CCOMM)_\w*")
EXCERPT = re.compile(r"(?:<!-- from (\S+) -->\n)?^```c\n(.*?)^```$", re.DOTALL | re.MULTILINE)
C_TOKEN = re.compile(r"""/\*.*?\*/|'(?:\\.|[^'\\])'|((?:"(?:\\.|[^"\\\n])*"\s*)+)""", re.DOTALL)


def read_files(root: Path, folders: list[str]) -> Iterator[str]:
    for folder in folders:
        for path in (root / folder).rglob("*"):
            if path.is_file():
                yield path.read_text(encoding="utf-8", errors="replace")


def functions_have_contracts(root: Path) -> Iterator[str]:
    for header in read_public(root):
        for entry in header.entries:
            for each in entry.declarations:
                if each.is_function and not entry.comment:
                    yield (
                        f"include/{header.name}:{each.line}: {each.name} has no comment: "
                        "give its contract directly above it"
                    )


def reference_is_current(root: Path) -> Iterator[str]:
    pages = reference.render(root)
    for path in sorted({*pages, *(root / reference.FOLDER).glob("*.md")}):
        if not path.exists() or path.read_text(encoding="utf-8") != pages.get(path):
            yield f"{path.relative_to(root)} is out of date: run scripts/docs update"


def has_excerpt(source: str, excerpt: str) -> bool:
    lines = source.splitlines(keepends=True)
    count = excerpt.count("\n")
    spans = ("".join(lines[start : start + count]) for start in range(len(lines)))
    return any(textwrap.dedent(span) == excerpt for span in spans)


def excerpts_match(root: Path) -> Iterator[str]:
    """A block of C below <!-- from FILE --> is a run of that file's lines."""
    for page in read_pages(root):
        for block in EXCERPT.finditer(page.text):
            name, excerpt = block.groups()
            place = page.place(block.start())
            if name is None:
                if page.path.parent.name == "tutorials":
                    yield f"{place}: name this code's example above it: <!-- from FILE -->"
            elif not (root / name).is_file():
                yield f"{place}: there is no {name}"
            elif not has_excerpt((root / name).read_text(encoding="utf-8"), excerpt):
                yield f"{place}: this code is not in {name}: copy it again"


def links_arrive(root: Path) -> Iterator[str]:
    pages = {page.path.resolve(): page for page in read_pages(root)}
    for page in pages.values():
        for position, target, fragment in page.links():
            if not target.exists():
                yield f"{page.place(position)}: there is no {os.path.relpath(target, root)}"
            elif fragment and target in pages and fragment not in pages[target].anchors():
                yield f"{page.place(position)}: {target.name} has no heading #{fragment}"


def pages_are_reached(root: Path) -> Iterator[str]:
    unreached = {page.path.resolve(): page for page in read_pages(root)}
    reached = [unreached.pop((root / "README.md").resolve())]
    for page in reached:
        reached += [unreached.pop(target) for _, target, _ in page.links() if target in unreached]
    for page in unreached.values():
        yield f"{page.name}: no link leads here: add it to a table in docs/README.md"


def names_exist(root: Path) -> Iterator[str]:
    """A name that ends in an underscore is a prefix."""
    top = (root / "CMakeLists.txt").read_text(encoding="utf-8")
    known = set(NAME.findall("\n".join([top, *read_files(root, SOURCE_FOLDERS)])))
    known |= {name[: i + 1] for name in known for i, c in enumerate(name) if c == "_"}
    for page in read_pages(root):
        for name in NAME.finditer(page.text):
            # The diagnosis of a misspelt setting has to show one.
            if name[0] not in known and f"<!-- misspelt: {name[0]} -->" not in page.text:
                yield f"{page.place(name.start())}: the source has no {name[0]}"


def settings_are_listed(root: Path) -> Iterator[str]:
    table = (root / "src/base/settings.c").read_text(encoding="utf-8")
    docs = "".join(page.text for page in read_pages(root))
    for name in re.findall(r'\{"(CCOMM_\w+)"', table):
        if f"| `{name}` |" not in docs:
            yield f"docs/settings.md: {name} has no row in any table"


def string_literals(source: str) -> Iterator[str]:
    """Adjacent literals count as one, as they do for the compiler."""
    for run in C_TOKEN.findall(source):
        if run:
            yield re.sub(r'(?<!\\)"\s*"', "", run.strip())[1:-1].replace('\\"', '"')


def messages_exist(root: Path) -> Iterator[str]:
    """The first column of troubleshooting.md quotes the library, with … for what varies."""
    literals = [each for text in read_files(root, ["src"]) for each in string_literals(text)]
    page = next(each for each in read_pages(root) if each.name == "docs/troubleshooting.md")
    for row in re.finditer(r"(?m)^\| ([^|]*)\|", page.prose):
        for quote in re.findall(r"`([^`]*)`", row[1]):
            pattern = re.compile(".*".join(re.escape(part.strip()) for part in quote.split("…")))
            if not any(pattern.search(literal) for literal in literals):
                yield f"{page.place(row.start())}: no message in src has: {quote}"


def run_all(root: Path) -> list[str]:
    checks = [
        functions_have_contracts,
        reference_is_current,
        excerpts_match,
        links_arrive,
        pages_are_reached,
        names_exist,
        settings_are_listed,
        messages_exist,
    ]
    return [problem for check in checks for problem in check(root)]
