"""The flat functions: the device API for kernel languages that can pass only integers.

They take `mesh.scalar` for a mesh, and `counters.scalar + index` for a counter.
"""

import os

from ._errors import Unsupported
from ._native import ROOT

ALL_RANKS = 2**32 - 2
"""In place of a rank, this says that a wait for a counter depends on all of them."""


def _gpu_code(name: str) -> str:
    path = os.path.join(ROOT, "lib", name)
    if not os.path.exists(path):
        raise Unsupported(
            "this ccomm was built without nvcc, so it has no GPU code: build it again"
        )
    return path


def ptx_path() -> str:
    """Gives the file that Numba and CuTe DSL link."""
    return _gpu_code("ccomm_flat.ptx")


def llvm_ir_path() -> str:
    """Gives the file that Triton links."""
    return _gpu_code("ccomm_flat.ll")
