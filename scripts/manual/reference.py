"""Renders the public headers as the pages of docs/api."""

import re
import textwrap
from pathlib import Path

from .headers import Entry, Header, read_public
from .pages import anchor

FOLDER = "docs/api"
# In reading order. A header that is not named here follows these on its page.
ORDER = """
    ccomm status context comm memory setup active_messages channel mesh counters transfer requests
    group trace types
    device device/team device/ref device/channel device/kinds device/batch device/blocks
    device/requests device/atomic device/flags device/counter device/reduce
    device/mesh device/packets device/pipe device/cursor device/bulk device/raw device/trace
    collectives collectives/types collectives/device collectives/moe
"""
CODE_IN_PROSE = re.compile(r"`[^`]*`|<ccomm/[\w/.]+>|\b(?:ccomm|CCOMM|ccoll)_\w*(?:\(\))?")


def page_of(header: Header) -> str:
    folder = Path(header.name).parts[1].removesuffix(".h")
    return folder if folder in ("device", "collectives") else "host"


def position(header: Header) -> int:
    order = [f"ccomm/{name}.h" for name in ORDER.split()]
    return order.index(header.name) if header.name in order else len(order)


def render_paragraph(paragraph: str) -> str:
    if paragraph.startswith("    "):
        return f"```c\n{textwrap.dedent(paragraph)}\n```"
    return CODE_IN_PROSE.sub(lambda code: f"`{code[0].strip('`')}`", paragraph)


def render_entry(entry: Entry) -> list[str]:
    prose = [render_paragraph(each) for each in entry.comment.split("\n\n") if each]
    if not entry.declarations:
        return prose
    names = [each.name for each in entry.declarations]
    title = ", ".join(names) if len(names) <= 2 else f"{names[0]} to {names[-1]}"
    code = "\n".join(each.code for each in entry.declarations)
    return [f"### {title}", f"```c\n{code}\n```", *prose]


def join_initialisers(entries: list[Entry]) -> list[Entry]:
    """Shows each _INIT macro with the struct above it."""
    joined: list[Entry] = []
    for entry in entries:
        first = entry.declarations[0] if entry.declarations else None
        if first and first.name.endswith("_INIT") and len(entry.declarations) == 1:
            joined[-1].declarations[-1].code += "\n" + first.code
        else:
            joined.append(entry)
    return joined


def render_page(page: str, headers: list[Header]) -> str:
    blocks = [
        f"# {page.capitalize()} reference",
        "<!-- Edit the headers, not this page, and run: scripts/docs update -->",
        " ·\n".join(f"[{each.name}](#{anchor(each.name)})" for each in headers),
    ]
    for header in headers:
        blocks.append(f"## {header.name}")
        for entry in join_initialisers(header.entries):
            # Prose between declarations opens a new subject.
            if not entry.declarations and entry is not header.entries[0]:
                blocks.append("---")
            blocks += render_entry(entry)
    return "\n\n".join(blocks) + "\n"


def render(root: Path) -> dict[Path, str]:
    pages: dict[str, list[Header]] = {}
    for header in sorted(read_public(root), key=position):
        pages.setdefault(page_of(header), []).append(header)
    return {root / FOLDER / f"{page}.md": render_page(page, each) for page, each in pages.items()}


def write(root: Path) -> None:
    pages = render(root)
    for path in set((root / FOLDER).glob("*.md")) - set(pages):
        path.unlink()
    for path, text in pages.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
