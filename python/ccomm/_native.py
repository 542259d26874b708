"""The C libraries, through the bindings that the build derives from their headers."""

import os
from typing import Any

from . import _bindings  # type: ignore[attr-defined]

ROOT = os.path.dirname(os.path.abspath(__file__))

ffi: Any = _bindings.ffi

# The loader also finds the core's functions through the library that depends on it. The core is
# opened first, so that no other copy on LD_LIBRARY_PATH takes its place.
_core = ffi.dlopen(os.path.join(ROOT, "lib", "libccomm.so.0"))
lib: Any = ffi.dlopen(os.path.join(ROOT, "lib", "libccomm_collectives.so.0"))


def sized(c_type: str, **fields: object) -> Any:
    """Makes one of the structs that start with their size."""
    return ffi.new(f"{c_type} *", {"struct_size": ffi.sizeof(c_type), **fields})


def address_of(pointer: Any) -> int:
    """Gives cffi's pointer as the integer that the bindings take. The caller keeps it alive."""
    return int(ffi.cast("uintptr_t", pointer))


def text(characters: Any) -> str:
    return bytes(ffi.string(characters)).decode(errors="replace")
