"""Reads the Markdown pages."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

FENCE = re.compile(r"^```.*?^```$", re.DOTALL | re.MULTILINE)
LINK = re.compile(r"\]\((?!\w+:)([^)#]*)(?:#([^)]*))?\)")


def anchor(heading: str) -> str:
    """The fragment that GitHub gives a heading."""
    return re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-")


@dataclass
class Page:
    path: Path
    name: str
    text: str

    @property
    def prose(self) -> str:
        """The text with its blocks of code blanked, so that positions stay."""
        return FENCE.sub(lambda block: re.sub(r".", " ", block[0]), self.text)

    def anchors(self) -> set[str]:
        return {anchor(heading) for heading in re.findall(r"(?m)^#+ (.*)$", self.prose)}

    def links(self) -> Iterator[tuple[int, Path, str]]:
        """Gives the position, file and fragment of each link within the tree."""
        for link in LINK.finditer(self.prose):
            target = self.path.parent / link[1] if link[1] else self.path
            yield link.start(), target.resolve(), link[2] or ""

    def place(self, position: int) -> str:
        line = self.text.count("\n", 0, position) + 1
        return f"{self.name}:{line}"


def read_pages(root: Path) -> Iterator[Page]:
    for path in [root / "README.md", *sorted((root / "docs").rglob("*.md"))]:
        yield Page(path, path.relative_to(root).as_posix(), path.read_text(encoding="utf-8"))
