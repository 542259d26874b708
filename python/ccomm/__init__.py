"""ccomm: channels for GPU communication kernels, and the collectives that are built on them."""

from ._collectives import Registration
from ._comm import Comm, new_id
from ._errors import (
    Aborted,
    CompileError,
    Error,
    InvalidArgument,
    Mismatch,
    OutOfMemory,
    PeerLost,
    Timeout,
    Unsupported,
)
from ._kernels import Kernel, compile, include_dir
from ._mesh import Counters, Handle, Mesh, Peer
from ._moe import Dispatched, MoE
from ._native import lib as _lib
from ._native import text as _text

__version__ = _text(_lib.ccomm_version())

__all__ = [
    "Aborted",
    "Comm",
    "CompileError",
    "Counters",
    "Dispatched",
    "Error",
    "Handle",
    "InvalidArgument",
    "Kernel",
    "Mesh",
    "Mismatch",
    "MoE",
    "OutOfMemory",
    "Peer",
    "PeerLost",
    "Registration",
    "Timeout",
    "Unsupported",
    "compile",
    "include_dir",
    "new_id",
]
