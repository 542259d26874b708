"""The communicator: how ranks meet, part and fail."""

import contextlib
import importlib
import math
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from ._arguments import Duration, choice, integer, nanoseconds
from ._collectives import Collectives
from ._core import Context, Core, choose_device, launcher
from ._errors import Error, InvalidArgument, check
from ._lifetime import Owner, Resource, collect, new_key
from ._mesh import Counters, Mesh
from ._moe import MoE
from ._native import ffi, lib, sized
from ._tensors import Tensor, device_name, framework_for

_LINKS = {
    "auto": lib.CCOMM_LINK_AUTO,
    "dma": lib.CCOMM_LINK_DMA,
    "tcp": lib.CCOMM_LINK_TCP,
    "verbs": lib.CCOMM_LINK_VERBS,
}
_PROXIES = {
    "default": lib.CCOMM_PROXY_DEFAULT,
    "thread": lib.CCOMM_PROXY_THREAD,
    "process": lib.CCOMM_PROXY_PROCESS,
}


def new_id() -> bytes:
    """Opens the rendezvous for one communicator. This process must live until all have joined."""
    made = ffi.new("ccomm_id_t *")
    check(lib.ccomm_id_create(made))
    return bytes(ffi.buffer(made))


def _meet_in(group: Any) -> tuple[bytes, int, int]:
    """Gives an id, a rank and a size, through a group of torch or of mpi4py."""
    if hasattr(group, "Get_rank"):
        rank = group.Get_rank()
        return group.bcast(None if rank else new_id()), rank, group.Get_size()
    distributed = sys.modules.get("torch.distributed")
    if not distributed or not isinstance(group, distributed.ProcessGroup):
        raise TypeError(
            "group must be a communicator of mpi4py, or a process group of torch that this rank "
            f"is in, such as torch.distributed.group.WORLD, not {group!r}"
        )
    rank = distributed.get_rank(group)
    box = [None if rank else new_id()]
    distributed.broadcast_object_list(box, distributed.get_global_rank(group, 0), group)
    return box[0] or b"", rank, distributed.get_world_size(group)


def _id_struct(id: bytes) -> Any:
    made = ffi.new("ccomm_id_t *")
    if not isinstance(id, bytes | bytearray) or len(id) != len(ffi.buffer(made)):
        raise InvalidArgument("id must be the bytes from ccomm.new_id(), whole and unchanged")
    ffi.buffer(made)[:] = id
    return made


class Comm(Collectives):
    """A group of ranks, each on one device. All of them create it together.

    They meet through `group`, by `id` or at `address`. With none of those they follow the
    launcher's variables, and without a launcher the communicator has this rank alone.
    """

    rank: int
    size: int
    device: str

    def __init__(
        self,
        group: Any = None,
        *,
        id: bytes | None = None,
        address: str | None = None,
        rank: int | None = None,
        size: int | None = None,
        device: object = None,
        timeout: Duration = None,
        setup_timeout: Duration = None,
        link: str | None = None,
        proxy: str | None = None,
        ranks_per_node: int | None = None,
        collectives: bool = True,
    ) -> None:
        config = sized(
            "ccomm_comm_config_t",
            timeout_ns=nanoseconds(timeout, "timeout"),
            setup_timeout_ns=nanoseconds(setup_timeout, "setup_timeout"),
            link=choice(link or "auto", "link", _LINKS),
            ranks_per_node=integer(ranks_per_node or 0, "ranks_per_node"),
        )
        if not isinstance(address, str | None):
            raise TypeError(f"address must be text like 'host:port', not {address!r}")
        if (rank is None) != (size is None):
            raise InvalidArgument("give both rank and size, or neither")
        if group is not None and (id, address, size) != (None, None, None):
            raise InvalidArgument("group says who the ranks are: drop id, address, rank and size")
        collect()
        context = Context(choose_device(device), choice(proxy or "default", "proxy", _PROXIES))
        try:
            if group is not None:
                id, rank, size = _meet_in(group)
            elif (id, address) == (None, None) and size in (None, 1) and not launcher().name:
                id, rank, size = new_id(), rank or 0, 1
            if size is not None and rank is not None:
                config.size = integer(size, "size", 1)
                config.rank = integer(rank, "rank", 0, size - 1)
            # The config only points to these.
            config.id = _id = ffi.NULL if id is None else _id_struct(id)
            config.address = _address = (
                ffi.NULL if address is None else ffi.new("char[]", address.encode())
            )
            core = Core(context, lambda made: lib.ccomm_comm_start(context.pointer, config, made))
        finally:
            context.resource.release()
        self._adopt(core, collectives)

    def _adopt(self, core: Core, collectives: bool) -> None:
        self._core, self._key = core, new_key(self)
        self.rank, self.size, self.device = core.rank, core.size, device_name(core.device)
        self._owner = Owner(self, Resource(core.close))
        self._owner.release_at_exit(core.abort)
        try:
            if collectives:
                self._open_collectives()
        except BaseException:
            self.abort()
            self.close()
            raise
        if "torch" in sys.modules:
            # This lets torch.compile trace the methods. If torch is too old, they run all the same.
            with contextlib.suppress(Exception):
                importlib.import_module("ccomm.torch")

    def __repr__(self) -> str:
        state = ", closed" if self._core.is_closed else ""
        return f"<ccomm.Comm: rank {self.rank} of {self.size} on {self.device}{state}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a communicator cannot be copied or pickled: create one in each process")

    def __deepcopy__(self, memo: object) -> "Comm":
        """A copy of a model shares the communicator that the original uses."""
        return self

    def _child(self, start: Callable[[Any, Any], int], timeout: Duration) -> "Comm | None":
        self._core.require_open()
        config = sized("ccomm_child_config_t", timeout_ns=nanoseconds(timeout, "timeout"))
        collect()
        try:
            core = Core(self._core.context, lambda made: start(config, made))
        except Error:
            raise
        except BaseException:
            # A signal's handler has raised, and the peers may or may not have their children.
            self.abort()
            raise
        if core.size == 0:
            core.resource.release()
            return None
        child = Comm.__new__(Comm)
        child._adopt(core, bool(self._core.coll))
        return child

    def split(self, color: int | None, key: int = 0, *, timeout: Duration = None) -> "Comm | None":
        """Gives the ranks of each color a child, in the order of their keys. None joins none."""
        number = lib.NO_COLOR if color is None else integer(color, "color")
        key, parent = integer(key, "key", -(2**31)), self._core.pointer
        return self._child(
            lambda config, made: lib.ccomm_comm_split_start(parent, number, key, config, made),
            timeout,
        )

    def shrink(self, excluded: Iterable[int], *, timeout: Duration = None) -> "Comm":
        """Gives a child without these ranks, which take no part. This one may have failed."""
        ranks = sorted({self._rank(rank, "an excluded rank") for rank in excluded})
        parent = self._core.pointer
        child = self._child(
            lambda config, made: lib.ccomm_comm_shrink_start(
                parent, ranks, len(ranks), config, made
            ),
            timeout,
        )
        assert child
        return child

    def lost_ranks(self) -> list[int]:
        """Gives the ranks that this one knows to be gone, for shrink(). It asks nobody."""
        core, ranks, count = self._core, ffi.new("int[]", self.size), ffi.new("int *")
        core.check(
            lib.ccomm_comm_lost_ranks(core.pointer, lib.CCOMM_LOST_GONE, ranks, self.size, count)
        )
        return list(ranks)[: count[0]]

    def empty(self, shape: int | Sequence[int], dtype: Any) -> Tensor:
        """Gives zeros that peers can map: torch's for a type of torch, else CuPy's or NumPy's."""
        self._core.require_open()
        lengths = shape if isinstance(shape, Iterable) else [shape]
        lengths = [integer(length, "a dimension", 0, sys.maxsize) for length in lengths]
        context = self._core.context
        size = math.prod(lengths) * framework_for(dtype, context.device).type_of(dtype).size
        collect()
        _, address, memory = context.allocate(integer(size or 1, "the bytes", 0, sys.maxsize))
        try:
            return context.view(address, lengths, dtype, memory)
        finally:
            memory.release()

    def mesh(self, /, *, channels: int = 1, kind: str = "auto", **named: Tensor | Counters) -> Mesh:
        """Connects all ranks, and shares the named tensors. All ranks give the same names."""
        return Mesh(self, channels, kind, named)

    def moe(
        self,
        *,
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: Any,
        fp8: bool = False,
        capacity: int | None = None,
        kind: str = "auto",
    ) -> MoE:
        """Prepares dispatch and combine. `experts` counts those of all ranks."""
        return MoE(self, experts, top_k, hidden, max_tokens, dtype, fp8, capacity, kind)

    def exchange(self, value: object) -> list[Any]:
        """Gathers a value that JSON can hold from every rank, on the host."""
        self._core.require_open()
        return self._core.exchange(value)

    def barrier(self, *, synchronize: bool = True) -> None:
        """Blocks until every rank has called it, and has finished what it queued on its device.

        With synchronize=False, kernels may still be running.
        """
        self._core.require_open()
        if synchronize:
            self._core.context.synchronize()
        self._core.block(lib.ccomm_comm_barrier, self._core.pointer)

    def set_timeout(self, timeout: Duration) -> None:
        """Changes the deadline of each wait in a kernel, also of those that are running."""
        deadline = nanoseconds(timeout, "timeout")
        self._core.check(lib.ccomm_comm_set_timeout(self._core.pointer, deadline))

    def check(self) -> None:
        """Raises the communicator's first failure, if it has had one. It waits for nothing."""
        self._core.raise_failure(again=True)
        self._core.run_checks()

    def synchronize(self) -> None:
        """Waits for all that is queued on the device, and then calls check()."""
        self._core.require_open()
        self._core.context.synchronize()
        self.check()

    def abort(self) -> None:
        """Ends this rank's waits, from any thread, and tells the peers."""
        self._core.abort()

    def close(self) -> None:
        """Waits for queued work, closes all that was made from it, and raises an unseen failure."""
        self._owner.release()
        collect()

    def __enter__(self) -> "Comm":
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        # Queued kernels could otherwise wait for calls that this rank will no longer make.
        if kind and not issubclass(kind, SystemExit):
            self.abort()
        self.close()
