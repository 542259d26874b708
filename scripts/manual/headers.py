"""Reads the public headers, in the style that clang-format gives them.

A /** comment describes the one declaration below it. A /* comment describes all those below it, up
to a blank line or another comment. With a blank line below it, a comment is prose.
"""

import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

COMMENT = r"/\*.*?\*/"
SKIPPED = re.compile(r"\s*\n|CCOMM_(BEGIN|END)_DECLS\n")
DIRECTIVE = re.compile(r"#(\\\n|[^\n])*\n")
NAMES = [
    r"^#define (\w+)",
    r"^typedef [^{]*?\(\*(\w+)\)",
    r"^typedef .*?(\w+);$",
    r"^[\w\s*]+[\s*](\w+)\(",
]
PRIVATE = re.compile(r"_impl_|_IMPL_|_(H|API|DECLS|ASSERT)$")


@dataclass
class Declaration:
    name: str
    code: str
    line: int
    is_function: bool


@dataclass
class Entry:
    """A comment and what it describes. Either may be empty."""

    comment: str
    declarations: list[Declaration] = field(default_factory=list)


@dataclass
class Header:
    name: str
    entries: list[Entry]

    def declarations(self) -> list[Declaration]:
        return [each for entry in self.entries for each in entry.declarations]


def end_of_declaration(text: str, start: int) -> int:
    depth = 0
    for token in re.compile(COMMENT + r"|[{}]|;", re.DOTALL).finditer(text, start):
        depth += {"{": 1, "}": -1}.get(token[0], 0)
        ends_body = token[0] == "}" and text[token.end()] == "\n"
        if depth == 0 and (token[0] == ";" or ends_body):
            return text.index("\n", token.end()) + 1
    return len(text)


def split(text: str) -> Iterator[tuple[int, str]]:
    """Gives each top-level comment, directive and declaration with its line. A gap is empty."""
    start = 0
    while start < len(text):
        gap = SKIPPED.match(text, start)
        simple = gap or DIRECTIVE.match(text, start)
        if simple:
            end = simple.end()
        elif text.startswith("/*", start):
            end = text.index("\n", text.index("*/", start)) + 1
        else:
            end = end_of_declaration(text, start)
        yield text.count("\n", 0, start) + 1, "" if gap else text[start:end].strip()
        start = end


def comment_text(comment: str) -> str:
    inside = re.sub(r"^/\*\*? ?|\s*\*/$", "", comment)
    return re.sub(r"(?m)^ \* ?", "", inside).strip("\n")


def signature(code: str) -> str:
    """Drops a function's body and qualifiers, and wraps its parameters anew."""
    flat = " ".join(re.split(r"\n\{|;| __attribute__", code)[0].split())
    flat = re.sub(r"^(CCOMM_\w*(API|INLINE)|static inline) ", "", flat) + ";"
    unbreakable = re.sub(r"(?<!,) ", "\0", flat)
    lines = textwrap.wrap(unbreakable, 100, subsequent_indent=" " * 4)
    return "\n".join(lines).replace("\0", " ")


def public_declaration(code: str, line: int) -> Declaration | None:
    bare = re.sub(COMMENT, "", code, flags=re.DOTALL).strip()
    matches = (re.search(pattern, bare, re.DOTALL) for pattern in NAMES)
    name = next((match[1] for match in matches if match), "")
    if not name.lower().startswith("ccomm_") or PRIVATE.search(name):
        return None
    if name.endswith("_versioned"):
        return None  # Only its inline wrapper calls it.
    if name.endswith("_INIT"):
        return Declaration(name, f"#define {name} {{...}}", line, False)
    if code.startswith(("#", "typedef")):
        return Declaration(name, code, line, False)
    return Declaration(name, signature(code), line, True)


def parse(text: str) -> list[Entry]:
    entries: list[Entry] = []
    hidden: list[Entry] = []
    entry = None
    describes_one = False
    for line, code in split(text):
        if not code:
            entry = None
        elif code.startswith("/*"):
            entry = Entry(comment_text(code))
            entries.append(entry)
            describes_one = code.startswith("/**")
        elif declaration := public_declaration(code, line):
            if entry is None:
                entry = Entry("")
                entries.append(entry)
                describes_one = False
            entry.declarations.append(declaration)
            if describes_one:
                entry = None
        else:
            # The first comment describes the file, whatever follows it.
            if entry and entry is not entries[0]:
                hidden.append(entry)
            entry = None
    return [each for each in entries if each.declarations or each not in hidden]


def read_public(root: Path) -> list[Header]:
    """The headers that declare something public, and those at the top that only gather others."""
    include = root / "include"
    headers = []
    for path in sorted((include / "ccomm").rglob("*.h")):
        name = path.relative_to(include)
        if "impl" in name.parts:
            continue
        header = Header(name.as_posix(), parse(path.read_text(encoding="utf-8")))
        if header.declarations() or len(name.parts) == 2:
            headers.append(header)
    return headers
