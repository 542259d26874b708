"""A mesh over named tensors: one C mesh for each, all on the same channels."""

import contextlib
import dataclasses
import itertools
import struct
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from ._arguments import choice, integer
from ._core import Context, Core, region_address
from ._errors import InvalidArgument, Mismatch, Unsupported, check
from ._lifetime import Owned, Resource, collect, new_key
from ._native import address_of, ffi, lib, sized
from ._tensors import (
    CPU,
    Framework,
    Stream,
    Tensor,
    common_stream,
    framework_of,
    memory_owner,
    read,
)

if TYPE_CHECKING:
    from ._comm import Comm

CHANNEL_KINDS = {
    "auto": lib.CCOMM_CHANNEL_AUTO,
    "memory": lib.CCOMM_CHANNEL_MEMORY,
    "port": lib.CCOMM_CHANNEL_PORT,
}

# The flat functions know an array of counters by a multiple of 2**32 that no other array has.
_array_starts = itertools.count(1 << 32, 1 << 32)


@dataclasses.dataclass(frozen=True)
class Counters:
    """Asks Comm.mesh() for `count` counters on each rank, which kernels of any rank add to."""

    count: int = 1
    use_slots: bool = False
    """Gives each source rank a slot of its own, so that a wait that times out can name a rank."""


class Handle(bytes):
    """The bytes of a struct that a kernel takes by value. It keeps its mesh alive."""

    c_type: str
    mesh: "Mesh"
    _name: str

    @property
    def scalar(self) -> int:
        """What the flat functions take for the first of these counters. The others follow it."""
        self.mesh._require_open()
        if self.c_type != "ccomm_counters_t":
            raise TypeError("this kernel takes the mesh itself, and not mesh.handle()")
        return self.mesh._array_starts[self._name]

    def __repr__(self) -> str:
        return f"<ccomm.Handle: a {self.c_type} for kernels>"

    __str__ = __repr__

    def __getitem__(self, _: object) -> NoReturn:
        raise TypeError("a handle has no elements, and only kernels read counters: pass it to one")

    def numpy(self) -> Any:
        """Gives the struct as CuPy's kernels take it. This does not keep the mesh alive."""
        import numpy

        return numpy.frombuffer(self, numpy.dtype((numpy.void, len(self))))


@dataclasses.dataclass
class _Region:
    """One tensor of a mesh."""

    tensor: Tensor
    address: int
    size: int
    type_name: str
    framework: Framework
    memory: Any = ffi.NULL
    mesh: Any = ffi.NULL
    shapes: list[list[int]] = dataclasses.field(default_factory=list)


def _peer_info(mesh: Any, rank: int) -> Any:
    info = sized("ccomm_peer_info_t")
    check(lib.ccomm_mesh_peer_info(mesh, rank, info))
    return info


class Peer:
    """One rank of a mesh. Its tensors are attributes, if this rank can map them."""

    def __init__(self, mesh: "Mesh", rank: int) -> None:
        self._mesh = mesh
        self.rank = rank
        is_port = _peer_info(mesh._channels, rank).kind == lib.CCOMM_CHANNEL_PORT
        self.kind = "port" if is_port else "memory"

    def __getitem__(self, name: str) -> Tensor:
        mesh = self._mesh
        mesh._require_open()
        region = mesh._regions[name]
        if self.rank == mesh.rank:
            return region.tensor
        memory = _peer_info(region.mesh, self.rank).memory
        address = region_address(memory) if memory else 0
        if memory and not address:
            raise Unsupported(
                f"{name} of rank {self.rank} is not mapped here: use put() and get(), or, "
                "if the ranks share a node, allocate it with comm.empty()"
            )
        shape, dtype = region.shapes[self.rank], region.tensor.dtype
        return mesh._core.context.view(address, shape, dtype, mesh._owner.resource)

    def __getattr__(self, name: str) -> Tensor:
        if name.startswith("_") or name not in self._mesh._regions:
            raise AttributeError(f"the mesh has no tensor named {name!r}")
        return self[name]


class Mesh(Owned):
    """Channels to every rank, and tensors that they can reach, from Comm.mesh()."""

    rank: int
    size: int
    comm: "Comm"
    channels: int
    kind: str
    """As it was asked for. peer() tells what each pair of ranks got."""

    def __init__(self, comm: "Comm", channels: int, kind: str, named: Mapping[str, Any]) -> None:
        self._core = core = comm._core
        self._key = new_key(self)
        self._regions: dict[str, _Region] = {}
        self._counters: dict[str, Counters] = {}
        self._handles: dict[str, tuple[str, bytes]] = {}
        core.require_open()
        self.comm, self.rank, self.size = comm, core.rank, core.size
        self.channels, self.kind = integer(channels, "channels", 1), kind
        wanted = choice(kind, "kind", CHANNEL_KINDS)
        # Keywords in another order describe the same mesh.
        for name in sorted(named):
            self._add(name, named[name])
        collect()
        with contextlib.ExitStack() as regions:
            needs = [core.resource, *self._register(regions)]
            # A peer's first put must not land before the queued work that fills the tensors.
            core.context.synchronize()
            number = self._agree()
            parts = self._connect(wanted, needs)
            if parts is None:
                parts = self._connect(lib.CCOMM_CHANNEL_PORT, needs)
        assert parts is not None
        self._owner = core.own(self, self._retiring(core, number, parts))
        kinds = {_peer_info(self._channels, rank).kind for rank in range(core.size)}
        if core.device != CPU and lib.CCOMM_CHANNEL_PORT in kinds:
            Context.spare = lib.CCOMM_SPARE_PROXY

    def _add(self, name: str, value: Any) -> None:
        if name.startswith("_") or name in Mesh.__annotations__ or hasattr(Mesh, name):
            raise InvalidArgument(f"{name!r} is reserved in a mesh: choose another name")
        if isinstance(value, Counters):
            count = integer(value.count, f"the count of {name}", 1)
            self._counters[name] = Counters(count, bool(value.use_slots))
            return
        if isinstance(value, int | str):
            raise TypeError(f"{name} is no tensor, and the only options are channels and kind")
        address, count, element, framework = read(value, name, self._core.device, True)
        size = count * element.size
        for other, region in self._regions.items():
            if max(address, region.address) < min(address + size, region.address + region.size):
                raise InvalidArgument(
                    f"{other} and {name} overlap, so a view could mean either in a peer: "
                    "give the mesh their memory once"
                )
        self._regions[name] = _Region(value, address, size, element.name, framework)

    def _register(self, stack: contextlib.ExitStack) -> list[Resource]:
        resources = []
        for region in self._regions.values():
            if region.size:
                region.memory, resource = self._core.context.register(
                    region.address, region.size, region.tensor
                )
                stack.callback(resource.release)
                resources.append(resource)
        return resources

    def _agree(self) -> int:
        """Compares the ranks' arguments, learns their shapes, and gives the mesh's number."""
        core = self._core
        described = [f"{name}={region.type_name}" for name, region in self._regions.items()]
        described += [f"{name}=Counters({c.count})" for name, c in self._counters.items()]
        call = f"mesh({', '.join([*described, f'channels={self.channels}', f'kind={self.kind}'])})"
        shapes = {name: list(region.tensor.shape) for name, region in self._regions.items()}
        everyone = core.exchange({"call": call, "shapes": shapes, "closed": list(core.retired)})
        for rank, theirs in enumerate(everyone):
            if theirs["call"] != call:
                error = Mismatch(
                    f"rank {self.rank} asked for {call}, but rank {rank} for {theirs['call']}: "
                    "give all ranks the same names, types and options"
                )
                error.peer = rank
                raise error
        for name, region in self._regions.items():
            region.shapes = [theirs["shapes"][name] for theirs in everyone]
        for number in set.intersection(*(set(theirs["closed"]) for theirs in everyone)):
            del core.retired[number]
        core.mesh_count += 1
        return core.mesh_count

    def _connect(self, kind: int, needs: list[Resource]) -> Resource | None:
        """Gives the last C object, which holds the others, or None if this takes ports instead."""
        core, regions = self._core, list(self._regions.items())
        config = sized("ccomm_mesh_config_t", kind=kind, channels=self.channels)
        made = ffi.new("ccomm_mesh_t **")
        first = regions[0][1].memory if regions else ffi.NULL
        core.block(lib.ccomm_mesh_create, core.pointer, first, config, made)
        self._channels = made[0]
        with contextlib.ExitStack() as stack:
            parts = [core.context.adopt(made[0], lib.ccomm_mesh_close, *needs)]
            stack.callback(parts[0].release)

            def keep(pointer: Any, close: Any) -> None:
                parts.append(core.context.adopt(pointer, close, parts[0]))
                stack.callback(parts[-1].release)

            for index, (name, region) in enumerate(regions):
                if index and not self._share(region, made, kind, keep):
                    return None
                region.mesh = made[0]
                self._fetch_handle(name, "ccomm_peers_t", lib.ccomm_mesh_handle_versioned, made[0])
            self._fetch_handle("", "ccomm_peers_t", lib.ccomm_mesh_handle_versioned, self._channels)
            for name, counters in self._counters.items():
                array = ffi.new("ccomm_counter_array_t **")
                config = sized("ccomm_counter_config_t", **dataclasses.asdict(counters))
                core.block(lib.ccomm_counter_array_create, self._channels, config, array)
                keep(array[0], lib.ccomm_counter_array_close)
                getter = lib.ccomm_counter_array_handle_versioned
                self._fetch_handle(name, "ccomm_counters_t", getter, array[0])
            parts.append(self._upload_table())
            stack.callback(parts[-1].release)
            return Resource(lambda: None, *parts)

    def _upload_table(self) -> Resource:
        """Puts all handles where the flat functions read them. flat.c has the layout."""
        self._array_starts = {name: next(_array_starts) for name in self._counters}
        spans = {name: (region.address, region.size) for name, region in self._regions.items()}
        spans |= {name: (self._array_starts[name], c.count) for name, c in self._counters.items()}
        width = ffi.sizeof("ccomm_counters_t")
        parts = [self._handles[""][1], struct.pack("=QQ", len(self._regions), len(spans))]
        parts += [struct.pack("=QQ", *span) for span in spans.values()]
        parts += [self._handles[name][1].ljust(width, b"\0") for name in spans]
        table = ffi.from_buffer(b"".join(parts))
        memory, self._table, resource = self._core.context.allocate(len(table))
        try:
            check(lib.ccomm_memory_write(memory, 0, address_of(table), len(table)))
        except BaseException:
            resource.release()
            raise
        return resource

    def _share(self, region: _Region, made: Any, kind: int, keep: Any) -> bool:
        """The first tensor chose each pair's channels, and a later one may be harder to map."""
        refusal = None
        try:
            self._core.block(lib.ccomm_mesh_share, self._channels, region.memory, made)
            keep(made[0], lib.ccomm_mesh_close)
        except Unsupported as error:
            refusal = str(error)
        refusal = next(filter(None, self._core.exchange(refusal)), None)
        if refusal and kind != lib.CCOMM_CHANNEL_AUTO:
            raise Unsupported(refusal)
        return not refusal

    def _fetch_handle(self, name: str, c_type: str, getter: Any, pointer: Any) -> None:
        handle = ffi.new(f"{c_type} *")
        check(getter(pointer, lib.LAYOUT_VERSION, handle))
        self._handles[name] = c_type, bytes(ffi.buffer(handle))

    def _retiring(self, core: Core, number: int, parts: Resource) -> Resource:
        """A slower peer may still read this rank's tensors, so closing does not free them."""
        kept = [memory_owner(region.tensor) for region in self._regions.values()]

        def close() -> None:
            try:
                parts.release()
            finally:
                core.retired[number] = kept

        return Resource(close)

    def _require_open(self) -> None:
        self._core.require_open()
        if self._owner.is_released:
            raise InvalidArgument("the mesh is closed: create another")

    @contextlib.contextmanager
    def _in_use(self) -> Iterator[None]:
        """Keeps all that a CPU kernel touches. If the communicator is closed, that aborts it."""
        self._require_open()
        resource = self._owner.resource.hold()
        self._core._callers.append(None)
        try:
            yield
        finally:
            self._core._callers.pop()
            resource.release()

    def __getitem__(self, name: str) -> Any:
        """Gives this rank's tensor, or the handle of its counters."""
        self._require_open()
        return self.handle(name) if name in self._counters else self._regions[name].tensor

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or name not in self._handles:
            raise AttributeError(f"the mesh has no tensor or counters named {name!r}")
        return self[name]

    @property
    def scalar(self) -> int:
        """What the flat functions take for the mesh: the address of a table of its handles."""
        self._require_open()
        return self._table

    def peer(self, rank: int) -> Peer:
        self._require_open()
        return Peer(self, integer(rank, "peer", 0, self.size - 1))

    def handle(self, name: str | None = None) -> Handle:
        """Gives a tensor's ccomm_peers_t, or the ccomm_counters_t of counters.

        The name may be left out unless the mesh has several tensors.
        """
        self._require_open()
        names = ", ".join(map(repr, [*self._regions, *self._counters])) or "none"
        if name is None and len(self._regions) > 1:
            raise InvalidArgument(
                f"the mesh has several tensors, and a handle reaches one: "
                f"pass mesh.handle(name) with one of {names}"
            )
        if (name or "") not in self._handles:
            raise InvalidArgument(f"the mesh has nothing named {name!r}: its names are {names}")
        c_type, content = self._handles[name or ""]
        handle = Handle(content)
        handle.c_type, handle.mesh, handle._name = c_type, self, name or ""
        return handle

    def _locate(self, view: Tensor, name: str) -> tuple[_Region, int, int, str]:
        """Gives the region that a view lies in, its offset and bytes there, and its type."""
        address, count, element, _ = read(view, name, self._core.device)
        size = count * element.size
        for region in self._regions.values():
            if size == 0 or region.address <= address <= region.address + region.size - size:
                return region, address - region.address, size, element.name
        raise InvalidArgument(
            f"{name} is not a part of any of the mesh's tensors "
            f"({', '.join(self._regions) or 'it has none'}): name its tensor in comm.mesh()"
        )

    def _frameworks(self) -> set[Framework]:
        return {region.framework for region in self._regions.values()}

    def _route(
        self, peer: int, channel: int, stream: Stream, *operands: Tensor
    ) -> tuple[Any, int, int]:
        """Gives what the mesh holds for the peer, the channel's index, and the stream."""
        self._require_open()
        info = _peer_info(self._channels, integer(peer, "peer", 0, self.size - 1))
        index = integer(channel, "channel", 0, self.channels - 1)
        owners = self._frameworks() | {framework_of(view, "an operand") for view in operands}
        queue = common_stream(stream, owners, self._core.device)
        self._core.raise_failure()
        return info, index, queue

    def _copy(self, function: Any, own: Tensor, theirs: Tensor, peer: int, route: Any) -> None:
        info, index, queue = route
        is_put = function is lib.ccomm_stream_put
        own_name, their_name = ("source", "target") if is_put else ("target", "source")
        local, local_offset, size, own_type = self._locate(own, own_name)
        remote, remote_offset, _, their_type = self._locate(theirs, their_name)
        if own_type != their_type:
            raise TypeError(f"{own_name} has the type {own_type}, but {their_name} {their_type}")
        if tuple(own.shape) != tuple(theirs.shape):
            raise InvalidArgument(
                f"{own_name} has the shape {tuple(own.shape)}, "
                f"but {their_name} {tuple(theirs.shape)}"
            )
        if size == 0:
            return
        page = ffi.new("ccomm_page_t *", [remote_offset, local_offset, size])
        regions = [self._imported(remote, peer), local.memory][:: 1 if is_put else -1]
        self._core.enqueue(function, info.channels, index, *regions, page, 1, queue)

    def _imported(self, region: _Region, peer: int) -> Any:
        memory = _peer_info(region.mesh, peer).memory
        if not memory:
            raise InvalidArgument(f"that tensor is empty on rank {peer}, so nothing fits in it")
        return memory

    def _call(self, function: Any, route: Any) -> None:
        info, index, queue = route
        self._core.enqueue(function, info.channels, index, queue)

    def _finish(self, route: Any, flush: bool) -> None:
        # On a memory channel, the copy is over when its kernel is.
        if flush and route[0].kind == lib.CCOMM_CHANNEL_PORT:
            self._call(lib.ccomm_stream_flush, route)

    def put(
        self,
        target: Tensor,
        source: Tensor,
        peer: int,
        *,
        signal: bool = False,
        flush: bool = True,
        channel: int = 0,
        stream: Stream = None,
    ) -> None:
        """Copies `source` to the place in the peer that `target` is in this rank.

        With flush=False the stream goes on at once, and must not change `source` before flush().
        """
        route = self._route(peer, channel, stream, target, source)
        self._copy(lib.ccomm_stream_put, source, target, peer, route)
        if signal:
            self._call(lib.ccomm_stream_signal, route)
        self._finish(route, flush)

    def get(
        self,
        target: Tensor,
        source: Tensor,
        peer: int,
        *,
        flush: bool = True,
        channel: int = 0,
        stream: Stream = None,
    ) -> None:
        """Copies into `target` from the place in the peer that `source` is in this rank."""
        route = self._route(peer, channel, stream, target, source)
        self._copy(lib.ccomm_stream_get, target, source, peer, route)
        self._finish(route, flush)

    def put_value(
        self, target: Tensor, value: int, peer: int, *, channel: int = 0, stream: Stream = None
    ) -> None:
        """Stores a 64-bit integer at the peer's `target`, after all earlier puts."""
        info, index, queue = self._route(peer, channel, stream, target)
        region, offset, size, type_name = self._locate(target, "target")
        if size != 8 or type_name not in ("int64", "uint64"):
            raise TypeError(
                f"target must be one int64 or uint64, not {tuple(target.shape)} of {type_name}"
            )
        word = integer(value, "value", -(2**63), 2**64 - 1) % 2**64
        memory = self._imported(region, peer)
        self._core.enqueue(
            lib.ccomm_stream_put_value, info.channels, index, memory, offset, word, queue
        )

    def signal(self, peer: int, *, channel: int = 0, stream: Stream = None) -> None:
        """Signals the peer, after the stream's earlier work and the channel's puts and gets."""
        self._call(lib.ccomm_stream_signal, self._route(peer, channel, stream))

    def wait(self, peer: int, *, channel: int = 0, stream: Stream = None) -> None:
        """Holds the stream until the peer's next signal."""
        self._call(lib.ccomm_stream_wait, self._route(peer, channel, stream))

    def flush(self, peer: int, *, channel: int = 0, stream: Stream = None) -> None:
        """Holds the stream until the channel's earlier puts and gets have finished."""
        self._call(lib.ccomm_stream_flush, self._route(peer, channel, stream))

    def close(self) -> None:
        """Waits for this rank's queued work, but for no peer."""
        self._owner.release()
        self._regions.clear()
        collect()
