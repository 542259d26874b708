"""The calls that kernels make. Each checks its arguments, and passes them to a flat function.

A whole program makes each call. A pointer into a peer is this rank's pointer to the same place, and
a count is in elements. Unless a call says otherwise, it gives whether it succeeded.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import triton.language as tl

from .._native import lib
from ..flat import ALL_RANKS
from ._target import Effect, MeshArgument, current

_Function = TypeVar("_Function", bound=Callable[..., Any])

# These are in the order of ccomm_compare_t.
_COMPARISONS = ("==", "!=", ">=", ">", "<=", "<")
_VECTOR_BYTES = 16
_BOTH = Effect.RELEASES | Effect.ACQUIRES
_ADD_REMEDY = (
    "an add covers only the puts on its counter's channel. Make each put a put_add(), with an "
    "amount of 0 if need be, or give it channel=INDEX % CHANNELS for the counter of that index"
)
_ARRIVE_REMEDY = (
    "after arrive(), the last program's signal or add covers only the puts on its channel. Give "
    "every put that `channel`"
)


def _builtin(function: _Function) -> _Function:
    """Has the compiler call the function with `_semantic`. The interpreter leaves that out."""
    setattr(function, tl.core.TRITON_BUILTIN, True)
    return function


def _plain(value: Any) -> Any:
    return value.value if isinstance(value, tl.constexpr) else value


def _element_bytes(pointer: Any) -> int:
    return max(1, int(pointer.dtype.element_ty.primitive_bitwidth) // 8)


class _Call:
    """Turns one call's arguments into those of a flat function."""

    def __init__(self, name: str, semantic: Any) -> None:
        self.name = f"ccomm.triton.{name}()"
        target = current.get()
        if target is None:
            raise TypeError(
                f"{self.name} needs a kernel that is decorated with ccomm.triton.jit, "
                "in place of triton.jit, and that is given a mesh"
            )
        self.target = target
        if semantic is None:
            from triton.runtime.interpreter import interpreter_semantic

            semantic = interpreter_semantic
        self.semantic = semantic

    def mesh(self, mesh: Any) -> MeshArgument:
        fields = getattr(getattr(mesh, "type", None), "fields", None) or ()
        if not isinstance(mesh, MeshArgument) and tuple(fields) != MeshArgument._fields:
            raise TypeError(
                f"the first argument of {self.name} must be a mesh from comm.mesh(), "
                "which the kernel takes as a parameter that is not a constexpr"
            )
        return MeshArgument(self.wide(mesh.table), _plain(mesh.size), _plain(mesh.channels))

    def wide(self, value: Any) -> Any:
        return self.semantic.cast(self.semantic.to_tensor(value), tl.int64)

    def scalar(self, value: Any, name: str) -> Any:
        value = _plain(value)
        if not isinstance(value, tl.tensor | int | float):
            raise TypeError(f"{name} of {self.name} must be a scalar, not {value!r}")
        value = self.semantic.to_tensor(value)
        if value.type.is_block():
            raise TypeError(
                f"{name} of {self.name} is a tensor of shape {[int(n) for n in value.shape]}, "
                "but a program makes each call once: give a scalar, such as the pointer to a "
                "block's first element, and use a loop for several peers or ranges"
            )
        return value

    def integer(self, value: Any, name: str) -> Any:
        value = self.scalar(value, name)
        if not value.dtype.is_int():
            raise TypeError(f"{name} of {self.name} must be an integer, not {value.dtype}")
        return self.wide(value)

    def pointer(self, value: Any, name: str) -> Any:
        value = self.scalar(value, name)
        if not value.dtype.is_ptr():
            raise TypeError(f"{name} of {self.name} must be a pointer, not {value.dtype}")
        return value

    def word(self, value: Any, name: str) -> Any:
        value = self.pointer(value, name)
        if value.dtype.element_ty not in (tl.int64, tl.uint64):
            raise TypeError(
                f"{name} of {self.name} must point to int64 or uint64, not {value.dtype.element_ty}"
            )
        return self.wide(value)

    def counter(self, value: Any) -> Any:
        value = self.scalar(value, "counter")
        if value.dtype not in (tl.int64, tl.uint64):
            raise TypeError(
                f"counter of {self.name} must be like `flags + index`, where the kernel is given "
                f"mesh.flags for a mesh with flags=ccomm.Counters(...), not {value.dtype}"
            )
        return self.wide(value)

    def bytes(self, pointer: Any, count: Any) -> Any:
        """A count that is far out of range must not wrap around to a valid length."""
        semantic, size = self.semantic, _element_bytes(pointer)
        count, limit = self.integer(count, "count"), (2**63 - 1) // size
        count = semantic.minimum(count, self.wide(limit), tl.PropagateNan.NONE)
        count = semantic.maximum(count, self.wide(-limit), tl.PropagateNan.NONE)
        return semantic.mul(count, size, False)

    def copy(self, target: Any, source: Any, count: Any) -> list[Any]:
        target, source = self.pointer(target, "target"), self.pointer(source, "source")
        if target.dtype.element_ty != source.dtype.element_ty:
            raise TypeError(
                f"{self.name} copies without converting, but target points to "
                f"{target.dtype.element_ty} and source to {source.dtype.element_ty}: "
                "give both the same type"
            )
        return [self.wide(target), self.wide(source), self.bytes(target, count)]

    def program(self) -> Any:
        """Numbers this program in its grid."""
        semantic = self.semantic
        number = self.wide(semantic.program_id(2))
        for axis in (1, 0):
            number = semantic.mul(number, semantic.num_programs(axis), False)
            number = semantic.add(number, semantic.program_id(axis), False)
        return number

    def own_channel(self, channel: Any) -> Any:
        """Only one program at a time may signal on a channel, or wait on it."""
        return self.program() if _plain(channel) is None else self.integer(channel, "channel")

    def shared_channel(self, mesh: MeshArgument, channel: Any) -> Any:
        """This is the program's own channel if it has one, so its signals cover its puts."""
        if _plain(channel) is not None:
            return self.integer(channel, "channel")
        if mesh.channels == 1:
            return self.wide(0)
        return self.semantic.mod(self.program(), mesh.channels)

    def route(self, mesh: MeshArgument, peer: Any) -> list[Any]:
        return [mesh.table, self.integer(peer, "peer")]

    def value(self, name: str, effect: Effect, arguments: list[Any]) -> Any:
        return self.target.call(self.semantic, name, effect, arguments)

    def succeeds(self, name: str, effect: Effect, arguments: list[Any]) -> Any:
        return self.semantic.equal(self.value(name, effect, arguments), self.wide(lib.CCOMM_OK))

    def is_true(self, name: str, effect: Effect, arguments: list[Any]) -> Any:
        return self.semantic.not_equal(self.value(name, effect, arguments), self.wide(0))


@_builtin
def rank(mesh: Any, _semantic: Any = None) -> Any:
    """Gives this rank's number."""
    call = _Call("rank", _semantic)
    return call.semantic.cast(call.value("rank", Effect.PURE, [call.mesh(mesh).table]), tl.int32)


@_builtin
def size(mesh: Any, _semantic: Any = None) -> Any:
    """Gives the number of ranks, as a constexpr."""
    return tl.constexpr(_Call("size", _semantic).mesh(mesh).size)


@_builtin
def is_mapped(mesh: Any, peer: Any, _semantic: Any = None) -> Any:
    """Gives whether the channels to the peer are memory channels, so that peer_ptr() works."""
    call = _Call("is_mapped", _semantic)
    return call.is_true("is_mapped", Effect.LOOKS_UP, call.route(call.mesh(mesh), peer))


@_builtin
def peer_ptr(mesh: Any, peer: Any, pointer: Any, count: Any, _semantic: Any = None) -> Any:
    """Gives the peer's counterpart of `pointer`, for loads and stores of `count` elements."""
    call = _Call("peer_ptr", _semantic)
    route, semantic = call.route(call.mesh(mesh), peer), call.semantic
    pointer = call.pointer(pointer, "pointer")
    own = call.wide(pointer)
    address = call.value("pointer", Effect.LOOKS_UP, [*route, own, call.bytes(pointer, count)])
    # As a step of whole vectors, this keeps what the compiler knows of the pointer's alignment.
    vectors = semantic.floordiv(semantic.sub(address, own, False), _VECTOR_BYTES)
    step = semantic.mul(vectors, _VECTOR_BYTES // _element_bytes(pointer), False)
    return semantic.add(pointer, step, False)


@_builtin
def put(
    mesh: Any,
    peer: Any,
    target: Any,
    source: Any,
    count: Any,
    channel: Any = None,
    _semantic: Any = None,
) -> Any:
    """Starts a copy to the peer. The source may be changed again after flush()."""
    call = _Call("put", _semantic)
    mesh = call.mesh(mesh)
    call.target.note(puts_by_default=mesh.channels > 1 and _plain(channel) is None)
    route = [*call.route(mesh, peer), call.shared_channel(mesh, channel)]
    return call.succeeds("put", Effect.RELEASES, route + call.copy(target, source, count))


@_builtin
def put_signal(
    mesh: Any,
    peer: Any,
    target: Any,
    source: Any,
    count: Any,
    channel: Any = None,
    _semantic: Any = None,
) -> Any:
    """Does put() and then signal()."""
    call = _Call("put_signal", _semantic)
    route = [*call.route(call.mesh(mesh), peer), call.own_channel(channel)]
    return call.succeeds("put_signal", Effect.RELEASES, route + call.copy(target, source, count))


@_builtin
def put_add(
    mesh: Any,
    peer: Any,
    target: Any,
    source: Any,
    count: Any,
    counter: Any,
    amount: Any = 1,
    _semantic: Any = None,
) -> Any:
    """Does put() on the counter's channel, and then add()."""
    call = _Call("put_add", _semantic)
    route = call.route(call.mesh(mesh), peer)
    call.target.note(remedy=_ADD_REMEDY)
    addition = [call.counter(counter), call.integer(amount, "amount")]
    copy = call.copy(target, source, count)
    return call.succeeds("put_add", Effect.RELEASES, route + addition + copy)


@_builtin
def get(
    mesh: Any,
    peer: Any,
    target: Any,
    source: Any,
    count: Any,
    channel: Any = None,
    flush: Any = True,
    _semantic: Any = None,
) -> Any:
    """Copies from the peer's `source`. With flush=False it only starts, and flush() ends it."""
    call = _Call("get", _semantic)
    mesh = call.mesh(mesh)
    if not isinstance(_plain(flush), bool):
        raise TypeError(f"flush of {call.name} must be the constant True or False")
    route = [*call.route(mesh, peer), call.shared_channel(mesh, channel)]
    started = call.succeeds("get", Effect.RELEASES, route + call.copy(target, source, count))
    # A get that was refused has poisoned the channel, so the flush fails too.
    return call.succeeds("flush", Effect.ACQUIRES, route) if _plain(flush) else started


@_builtin
def put_value(
    mesh: Any, peer: Any, target: Any, value: Any, channel: Any = None, _semantic: Any = None
) -> Any:
    """Stores a 64-bit integer at the peer. It covers what a signal would."""
    call = _Call("put_value", _semantic)
    mesh = call.mesh(mesh)
    route = [*call.route(mesh, peer), call.shared_channel(mesh, channel)]
    store = [call.word(target, "target"), call.integer(value, "value")]
    return call.succeeds("put_value", Effect.RELEASES, route + store)


@_builtin
def wait_until(
    mesh: Any,
    peer: Any,
    word: Any,
    compare: Any,
    value: Any,
    channel: Any = None,
    _semantic: Any = None,
) -> Any:
    """Waits until the peer has made this rank's `word` compare as asked, unsigned, with `value`."""
    call = _Call("wait_until", _semantic)
    mesh, compare = call.mesh(mesh), _plain(compare)
    if not isinstance(compare, str) or compare not in _COMPARISONS:
        choices = ", ".join(map(repr, _COMPARISONS))
        raise TypeError(f"compare of {call.name} must be one of the constants {choices}")
    route = [*call.route(mesh, peer), call.shared_channel(mesh, channel)]
    comparison = call.wide(_COMPARISONS.index(compare))
    test = [call.word(word, "word"), comparison, call.integer(value, "value")]
    return call.succeeds("wait_until", Effect.ACQUIRES, route + test)


@_builtin
def signal(mesh: Any, peer: Any, channel: Any = None, _semantic: Any = None) -> Any:
    """Signals the peer, after this program's loads and stores and the channel's puts."""
    call = _Call("signal", _semantic)
    route = [*call.route(call.mesh(mesh), peer), call.own_channel(channel)]
    places = [call.value(name, Effect.PURE, route) for name in ("state", "outbox")]
    return call.succeeds("signal_at", Effect.RELEASES, route + places)


@_builtin
def wait(mesh: Any, peer: Any, channel: Any = None, _semantic: Any = None) -> Any:
    """Waits for the peer's next signal."""
    call = _Call("wait", _semantic)
    route = [*call.route(call.mesh(mesh), peer), call.own_channel(channel)]
    return call.succeeds("wait", Effect.ACQUIRES, route)


@_builtin
def poll(
    mesh: Any, peer: Any, channel: Any = None, timeout_ns: Any = 0, _semantic: Any = None
) -> Any:
    """Gives True if it took a signal in time, or if the channel has failed, so that loops end."""
    call = _Call("poll", _semantic)
    route = [*call.route(call.mesh(mesh), peer), call.own_channel(channel)]
    timeout_ns = call.semantic.maximum(
        call.integer(timeout_ns, "timeout_ns"), call.wide(0), tl.PropagateNan.NONE
    )
    status = call.value("try_wait", Effect.ACQUIRES, [*route, timeout_ns])
    return call.semantic.not_equal(status, call.wide(lib.CCOMM_PENDING))


@_builtin
def flush(mesh: Any, peer: Any, channel: Any = None, _semantic: Any = None) -> Any:
    """Waits until this program's puts and gets have finished, by default on every channel."""
    call = _Call("flush", _semantic)
    route = call.route(call.mesh(mesh), peer)
    if _plain(channel) is None:
        return call.succeeds("flush_all", Effect.ACQUIRES, route)
    return call.succeeds("flush", Effect.ACQUIRES, [*route, call.integer(channel, "channel")])


@_builtin
def barrier(mesh: Any, channel: Any = None, _semantic: Any = None) -> Any:
    """Signals every rank, and waits for every rank, on one channel to each."""
    call = _Call("barrier", _semantic)
    return call.succeeds("barrier", _BOTH, [call.mesh(mesh).table, call.own_channel(channel)])


@_builtin
def arrive(word: Any, programs: Any, _semantic: Any = None) -> Any:
    """Gives True to the last of this rank's `programs` to call it, which then speaks for all.

    The word starts as 0, and is 0 again afterwards.
    """
    call = _Call("arrive", _semantic)
    call.target.note(remedy=_ARRIVE_REMEDY)
    arguments = [call.word(word, "word"), call.integer(programs, "programs")]
    return call.is_true("arrive", _BOTH, arguments)


@_builtin
def add(mesh: Any, peer: Any, counter: Any, amount: Any = 1, _semantic: Any = None) -> Any:
    """Adds to the peer's counter, after this program's stores and the puts on its channel."""
    call = _Call("add", _semantic)
    route = call.route(call.mesh(mesh), peer)
    call.target.note(remedy=_ADD_REMEDY)
    addition = [call.counter(counter), call.integer(amount, "amount")]
    return call.succeeds("add", Effect.RELEASES, route + addition)


@_builtin
def wait_counter(
    mesh: Any, counter: Any, target: Any, peer: Any = None, _semantic: Any = None
) -> Any:
    """Waits until this rank's counter is at least `target`. Give `peer` if only it adds."""
    call = _Call("wait_counter", _semantic)
    route = call.route(call.mesh(mesh), ALL_RANKS if _plain(peer) is None else peer)
    goal = [call.counter(counter), call.integer(target, "target")]
    return call.succeeds("wait_counter", Effect.ACQUIRES, route + goal)


@_builtin
def read_counter(mesh: Any, counter: Any, _semantic: Any = None) -> Any:
    """Gives the value of this rank's counter. All that its adds cover is then visible.

    After a failure it gives 2**63 - 1, so that loops end.
    """
    call = _Call("read_counter", _semantic)
    arguments = [call.mesh(mesh).table, call.counter(counter)]
    return call.value("read_counter", Effect.ACQUIRES, arguments)
