"""Derives the package's bindings from the C headers.

Usage: generate_bindings.py COMPILER INCLUDE_FOLDER OUTPUT.py
"""

import re
import subprocess
import sys

import cffi

# The preprocessor leaves no macros, so an enum keeps the values of those that the package needs.
SOURCE = """
#include <ccomm/collectives/moe.h>
enum {
    LAYOUT_VERSION = CCOMM_LAYOUT_VERSION,
    MOE_SCALE_CHANNELS = CCOMM_MOE_SCALE_CHANNELS,
    NO_COLOR = CCOMM_NO_COLOR,
};
"""


def declarations(compiler: str, includes: str) -> str:
    """Gives the preprocessed headers, without libc's and without what cffi cannot parse."""
    dropped = ["-D__attribute__(x)=", "-D_Static_assert(c,m)="]
    text = subprocess.run(
        [compiler, "-E", "-x", "c", "-std=c11", "-ffreestanding", "-I", includes, *dropped, "-"],
        input=SOURCE,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        errors="replace",
        check=True,
    ).stdout
    # A line marker ends with the flag 3 in a system header, and also around a system header's
    # macro in one of ours, so it is the file's name that tells them apart.
    parts = re.split(r'(?m)^# \d+ "(.*)".*$', text)
    ours = re.compile(r"<stdin>|.*/include/ccomm/[a-z_/]+\.h")
    text = "".join(
        body for name, body in zip(parts[1::2], parts[2::2], strict=True) if ours.fullmatch(name)
    )
    text = re.sub(r"(?ms)^static inline .*?^}", "", text)
    text = re.sub(r"(?m)^\s*;\s*$", "", text)
    text = re.sub(r"~(\w+)", r"(-1 - \1)", text)
    # Tensors and streams give their addresses as integers, and a cast would slow every call.
    return re.sub(r"(?:const )?\b(?:void|float|u?int32_t) \*(?=\w)", "uintptr_t ", text)


def main() -> None:
    compiler, includes, output = sys.argv[1:]
    builder = cffi.FFI()
    builder.set_source("ccomm._bindings", None)
    builder.cdef(declarations(compiler, includes))
    builder.emit_python_code(output)


if __name__ == "__main__":
    main()
