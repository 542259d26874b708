"""ccomm in PyTorch: collectives with gradients, a mesh in compiled code, and a process group.

Importing it also lets torch.compile trace the methods of Comm and MoE.
"""

import datetime

import torch
import torch.distributed
from torch import Tensor

from .._comm import Comm
from .._errors import InvalidArgument
from .._lifetime import new_key
from .._mesh import Mesh
from . import _methods  # noqa: F401
from ._operators import ops

__all__ = [
    "Buffer",
    "all_gather",
    "all_reduce",
    "all_to_all",
    "flush",
    "get",
    "put",
    "put_value",
    "reduce_scatter",
    "register_backend",
    "signal",
    "wait",
]


def all_reduce(comm: Comm, x: Tensor, op: str = "sum") -> Tensor:
    """Combines `x` over all ranks. As for all of these, the gradient is that of the sum of all
    ranks' losses, and every rank must run the backward pass."""
    return ops.all_reduce(x, comm._key, op)


def reduce_scatter(comm: Comm, x: Tensor, op: str = "sum") -> Tensor:
    """Combines `x` over all ranks, and gives this rank's part of its first dimension."""
    return ops.reduce_scatter(x, comm._key, comm.size, op)


def all_gather(comm: Comm, x: Tensor) -> Tensor:
    """Joins every rank's `x` along the first dimension."""
    return ops.all_gather(x, comm._key, comm.size)


def all_to_all(comm: Comm, x: Tensor) -> Tensor:
    """Sends part r of the first dimension to rank r, and joins the parts that come."""
    return ops.all_to_all(x, comm._key)


class Buffer:
    """A part of a mesh's tensor that the compiler cannot see, and so neither copies nor caches.

    Make it outside the compiled function.
    """

    def __init__(self, view: Tensor) -> None:
        if not isinstance(view, Tensor):
            raise TypeError(f"view must be a tensor of torch, not a {type(view).__name__}")
        self._view, self._key = view.detach(), new_key(self)
        self.shape, self.dtype, self.device = tuple(view.shape), view.dtype, view.device

    def read(self) -> Tensor:
        """Gives a copy of what it holds at this point among ccomm's calls."""
        return ops.read(self.device, self.shape, self.dtype, self._key)

    def write(self, x: Tensor) -> None:
        """Fills it at this point among ccomm's calls, as Tensor.copy_() does."""
        ops.write(x, self._key)

    def __reduce__(self) -> str:
        raise TypeError("a Buffer cannot be pickled: create one in each process")

    def __deepcopy__(self, memo: object) -> "Buffer":
        return self


def _key(buffer: Buffer) -> str:
    if not isinstance(buffer, Buffer):
        raise InvalidArgument("this call takes no tensors: wrap each in ccomm.torch.Buffer()")
    return buffer._key


def _on(mesh: Mesh) -> tuple[torch.device, str]:
    return torch.device(mesh.comm.device), mesh._key


def put(
    mesh: Mesh,
    target: Buffer,
    source: Buffer,
    peer: int,
    *,
    signal: bool = False,
    flush: bool = True,
    channel: int = 0,
) -> None:
    """Mesh.put(), as an operator."""
    ops.put(*_on(mesh), _key(target), _key(source), peer, signal, flush, channel)


def get(
    mesh: Mesh, target: Buffer, source: Buffer, peer: int, *, flush: bool = True, channel: int = 0
) -> None:
    """Mesh.get(), as an operator."""
    ops.get(*_on(mesh), _key(target), _key(source), peer, flush, channel)


def put_value(mesh: Mesh, target: Buffer, value: int, peer: int, *, channel: int = 0) -> None:
    """Mesh.put_value(), as an operator."""
    ops.put_value(*_on(mesh), _key(target), value, peer, channel)


def signal(mesh: Mesh, peer: int, *, channel: int = 0) -> None:
    """Mesh.signal(), as an operator."""
    ops.signal(*_on(mesh), peer, channel)


def wait(mesh: Mesh, peer: int, *, channel: int = 0) -> None:
    """Mesh.wait(), as an operator."""
    ops.wait(*_on(mesh), peer, channel)


def flush(mesh: Mesh, peer: int, *, channel: int = 0) -> None:
    """Mesh.flush(), as an operator."""
    ops.flush(*_on(mesh), peer, channel)


def _create_group(
    store: "torch.distributed.Store", rank: int, size: int, timeout: datetime.timedelta
) -> object:
    from ._group import create

    return create(store, rank, size, timeout)


def register_backend() -> None:
    """Makes "ccomm" a back end of torch.distributed. Importing this module has done so already."""
    torch.distributed.Backend.register_backend("ccomm", _create_group, devices=["cpu", "cuda"])


if torch.distributed.is_available():
    register_backend()
