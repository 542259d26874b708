"""The collectives, sends and receives, and the fused norm, as methods of a communicator."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from ._arguments import choice, integer
from ._core import Core
from ._errors import InvalidArgument
from ._lifetime import Owned, Resource, collect
from ._native import ffi, lib, sized
from ._tensors import (
    CPU,
    Buffer,
    Stream,
    Tensor,
    Type,
    arithmetic_code,
    by_class,
    framework_of,
    new_result,
    read,
    read_as,
    stream_address,
)

_OPS = {
    "sum": lib.CCOMM_OP_SUM,
    "prod": lib.CCOMM_OP_PRODUCT,
    "min": lib.CCOMM_OP_MIN,
    "max": lib.CCOMM_OP_MAX,
    "avg": lib.CCOMM_OP_AVERAGE,
}
_SUM, _all_reduce = lib.CCOMM_OP_SUM, lib.ccomm_all_reduce
_NORM_TYPES = ("bfloat16", "float16", "float32")
_FP8_TYPES = ("float8_e4m3fn", "float8_e5m2")
_COUNT_TYPES = ("int32", "uint32")

Transfers = Iterable[tuple[Tensor, int]]


class Registration(Owned):
    """Keeps a tensor registered, and alive, until it is closed or collected."""

    def __init__(self, comm: "Collectives", resource: Resource) -> None:
        self._comm = comm
        self._owner = comm._core.own(self, resource)


class Collectives:
    """Each call checks its arguments inside a `try`, so that a refusal counts as the library's own
    do: peers that make the call then fail, and do not pair it with this rank's next one."""

    _core: Core

    def _open_collectives(self) -> None:
        core, made = self._core, ffi.new("ccomm_coll_t **")
        core.block(lib.ccomm_coll_create, core.pointer, ffi.NULL, made)
        core.coll = made[0]
        self._coll = core.context.adopt(made[0], lib.ccomm_coll_destroy, core.resource)
        core.own(self, self._coll)

    def _require_collectives(self) -> None:
        self._core.require_open()
        if not self._core.coll:
            raise InvalidArgument("this communicator was created with collectives=False: drop that")

    def _skip(self, calls: int = 1, transfers: Sequence[dict[str, int]] = ()) -> None:
        core = self._core
        # The refusal that is being raised says more than a failure here could.
        listed = ffi.new("ccomm_coll_transfer_t[]", list(transfers))
        lib.ccomm_coll_skip(
            core.coll, calls, listed, len(listed), stream_address(None, None, core.device)
        )

    def _run(self, function: Callable[..., int], *arguments: object) -> None:
        core = self._core
        if not core.coll:
            self._require_collectives()
        core.enqueue(function, core.coll, *arguments)

    def _move(
        self,
        collective: int,
        send: int,
        receive: int,
        count: int,
        element: Type,
        queue: int,
        root: int = 0,
    ) -> None:
        """The collectives' own functions take bytes, but this form has the ranks compare types."""
        is_known = element.code is not None
        call = sized(
            "ccomm_coll_call_t",
            collective=collective,
            send=send,
            receive=receive,
            count=count if is_known else count * element.size,
            type=element.code if is_known else lib.CCOMM_UINT8,
            root=root,
        )
        self._run(lib.ccomm_coll_run, call, queue)

    def _output(
        self,
        out: Tensor,
        x: Tensor,
        source: Buffer,
        shape: Sequence[int],
        count: int,
        stream: Stream,
    ) -> tuple[Tensor, int]:
        """Gives `out` and its address. It is allocated if it is None."""
        device = self._core.device
        if out is None:
            out = new_result(source[3], shape, x.dtype, device, stream)
        address, found, element, _ = read(out, "out", device, True)
        if element.name != source[2].name:
            raise TypeError(f"out must have the type of x, {source[2].name}, not {element.name}")
        if found != count:
            raise InvalidArgument(
                f"out must have {count} elements, as the shape {tuple(shape)} does, "
                f"but its shape is {tuple(out.shape)}"
            )
        return out, address

    def _part_shape(self, x: Tensor) -> tuple[int, ...]:
        size, shape = self._core.size, tuple(x.shape)
        if not shape or shape[0] % size:
            raise InvalidArgument(
                f"the first dimension of x must divide among {size} ranks, but its shape is {shape}"
            )
        return (shape[0] // size, *shape[1:])

    def _whole_shape(self, x: Tensor) -> tuple[int, ...]:
        shape = tuple(x.shape) or (1,)
        return (shape[0] * self._core.size, *shape[1:])

    def _rank(self, rank: int, name: str) -> int:
        return integer(rank, name, 0, self._core.size - 1)

    def all_reduce(
        self, x: Tensor, op: str = "sum", *, out: Tensor = None, stream: Stream = None
    ) -> Tensor:
        """Combines `x` over all ranks, in place unless `out` is given."""
        # Decoding makes this call in every layer, so its usual path has few calls of Python's.
        core = self._core
        device = core.device
        try:
            framework = by_class.get(type(x)) or framework_of(x, "x")
            source = send, count, element, _ = framework.read(x, "x", device, out is None)
            if out is None:
                out, receive = x, send
            else:
                out, receive = self._output(out, x, source, x.shape, count, stream)
            code = element.code or arithmetic_code(element, "x")
            how = _SUM if op == "sum" else choice(op, "op", _OPS)
            queue = stream_address(stream, framework, device)
        except Exception:
            self._skip()
            raise
        if device == CPU or not core.coll:
            self._run(_all_reduce, send, receive, count, code, how, queue)
        elif status := _all_reduce(core.coll, send, receive, count, code, how, queue):
            core.check(status)
        return out

    def reduce(
        self, x: Tensor, root: int, op: str = "sum", *, out: Tensor = None, stream: Stream = None
    ) -> Tensor | None:
        """Like all_reduce(), but only `root` gets the result. The others get None."""
        device = self._core.device
        try:
            root = self._rank(root, "root")
            is_root = root == self._core.rank
            source = send, count, element, framework = read(x, "x", device, is_root and out is None)
            out = x if out is None else out
            out, receive = (
                self._output(out, x, source, x.shape, count, stream) if is_root else (None, 0)
            )
            code, how = arithmetic_code(element, "x"), choice(op, "op", _OPS)
            queue = stream_address(stream, framework, device)
        except Exception:
            self._skip()
            raise
        self._run(lib.ccomm_reduce, send, receive, count, code, how, root, queue)
        return out

    def reduce_scatter(
        self, x: Tensor, op: str = "sum", *, out: Tensor = None, stream: Stream = None
    ) -> Tensor:
        """Combines `x` over all ranks, and gives this rank's part of its first dimension."""
        device = self._core.device
        try:
            source = send, count, element, framework = read(x, "x", device)
            count //= self._core.size
            out, receive = self._output(out, x, source, self._part_shape(x), count, stream)
            code, how = arithmetic_code(element, "x"), choice(op, "op", _OPS)
            queue = stream_address(stream, framework, device)
        except Exception:
            self._skip()
            raise
        self._run(lib.ccomm_reduce_scatter, send, receive, count, code, how, queue)
        return out

    def all_gather(self, x: Tensor, *, out: Tensor = None, stream: Stream = None) -> Tensor:
        """Joins every rank's `x` along the first dimension."""
        device, size = self._core.device, self._core.size
        try:
            source = send, count, element, framework = read(x, "x", device)
            out, receive = self._output(out, x, source, self._whole_shape(x), count * size, stream)
            queue = stream_address(stream, framework, device)
        except Exception:
            self._skip()
            raise
        self._move(lib.CCOMM_ALL_GATHER, send, receive, count, element, queue)
        return out

    def all_to_all(self, x: Tensor, *, out: Tensor = None, stream: Stream = None) -> Tensor:
        """Sends part r of the first dimension to rank r, and joins the parts that come."""
        device, size = self._core.device, self._core.size
        try:
            source = send, count, element, framework = read(x, "x", device)
            self._part_shape(x)
            out, receive = self._output(out, x, source, x.shape, count, stream)
            queue = stream_address(stream, framework, device)
        except Exception:
            self._skip()
            raise
        self._move(lib.CCOMM_ALL_TO_ALL, send, receive, count // size, element, queue)
        return out

    def all_to_all_v(
        self,
        x: Tensor,
        counts: Tensor,
        *,
        out: Tensor = None,
        out_counts: Tensor = None,
        stream: Stream = None,
    ) -> tuple[Tensor, Tensor]:
        """Sends `x[r, :counts[r]]` to rank r. Gives the rows that came, and their counts."""
        device, size = self._core.device, self._core.size
        try:
            source = send, count, element, framework = read(x, "x", device)
            if len(x.shape) < 2 or x.shape[0] != size:
                raise InvalidArgument(
                    f"x must have the shape ({size}, capacity, ...), not {tuple(x.shape)}"
                )
            capacity = x.shape[1]
            row_bytes = count // max(size * capacity, 1) * element.size
            out, receive = self._output(out, x, source, x.shape, count, stream)
            sent = read_as(counts, "counts", device, _COUNT_TYPES, [size])
            if out_counts is None:
                out_counts = new_result(
                    read(counts, "counts", device)[3], [size], counts.dtype, device, stream
                )
            received = read_as(out_counts, "out_counts", device, _COUNT_TYPES, [size], True)
            queue = stream_address(stream, framework, device)
        except Exception:
            self._skip()
            raise
        self._run(lib.ccomm_all_to_all_v, send, sent, receive, received, capacity, row_bytes, queue)
        return out, out_counts

    def broadcast(self, x: Tensor, root: int, *, stream: Stream = None) -> Tensor:
        """Overwrites `x` with that of `root`."""
        device = self._core.device
        try:
            root = self._rank(root, "root")
            address, count, element, framework = read(x, "x", device, root != self._core.rank)
            queue = stream_address(stream, framework, device)
        except Exception:
            self._skip()
            raise
        self._move(lib.CCOMM_BROADCAST, address, address, count, element, queue, root)
        return x

    def gather(
        self, x: Tensor, root: int, *, out: Tensor = None, stream: Stream = None
    ) -> Tensor | None:
        """Like all_gather(), but only `root` gets the result. The others get None."""
        device, size = self._core.device, self._core.size
        try:
            root = self._rank(root, "root")
            source = send, count, element, framework = read(x, "x", device)
            if root == self._core.rank:
                out, receive = self._output(
                    out, x, source, self._whole_shape(x), count * size, stream
                )
            else:
                out, receive = None, 0
            queue = stream_address(stream, framework, device)
        except Exception:
            self._skip()
            raise
        self._move(lib.CCOMM_GATHER, send, receive, count, element, queue, root)
        return out

    def scatter(
        self, x: Tensor | None, root: int, *, out: Tensor = None, stream: Stream = None
    ) -> Tensor:
        """Gives each rank its part of the root's `x`. The others give `out`, or an `x` like it."""
        device, size = self._core.device, self._core.size
        try:
            root = self._rank(root, "root")
            if x is None and root != self._core.rank:
                send = 0
                receive, count, element, framework = read(out, "out", device, True)
            else:
                source = send, count, element, framework = read(x, "x", device)
                count //= size
                out, receive = self._output(out, x, source, self._part_shape(x), count, stream)
            queue = stream_address(stream, framework, device)
        except Exception:
            self._skip()
            raise
        self._move(lib.CCOMM_SCATTER, send, receive, count, element, queue, root)
        return out

    def stream_barrier(self, *, stream: Stream = None) -> None:
        """Holds the stream until every rank's stream has reached its own call."""
        try:
            queue = stream_address(stream, None, self._core.device)
        except Exception:
            self._skip()
            raise
        self._run(lib.ccomm_barrier, queue)

    def all_reduce_rms_norm(
        self,
        x: Tensor,
        weight: Tensor,
        residual: Tensor = None,
        *,
        eps: float = 1e-6,
        weight_offset: float = 0.0,
        out: Tensor = None,
        residual_out: Tensor = None,
        fp8_out: Tensor = None,
        fp8_scale: Tensor = None,
        stream: Stream = None,
    ) -> tuple[Tensor, Tensor | None]:
        """Sums `x` over all ranks, adds `residual`, and applies RMSNorm to the last dimension.

        Gives the result and the sum with the residual. By default they replace `x` and `residual`.
        """
        device = self._core.device
        out = x if out is None else out
        residual_out = residual if residual_out is None else residual_out
        try:
            send, count, element, framework = read(x, "x", device)
            read_as(x, "x", device, _NORM_TYPES, x.shape)
            hidden = x.shape[-1] if len(x.shape) else 1

            def like_x(tensor: Tensor, name: str, is_output: bool) -> int:
                if tensor is None:
                    return 0
                return read_as(tensor, name, device, [element.name], x.shape, is_output)

            call = sized(
                "ccomm_rms_norm_t",
                send=send,
                residual=like_x(residual, "residual", False),
                weight=read_as(weight, "weight", device, [element.name], [hidden]),
                receive=like_x(out, "out", True),
                residual_out=like_x(residual_out, "residual_out", True),
                tokens=count // max(hidden, 1),
                hidden=hidden,
                type=element.code,
                epsilon=eps,
                weight_offset=weight_offset,
            )
            self._add_fp8(call, x, fp8_out, fp8_scale)
            queue = stream_address(stream, framework, device)
        except Exception:
            self._skip()
            raise
        self._run(lib.ccomm_all_reduce_rms_norm, call, queue)
        return out if fp8_out is None else fp8_out, residual_out

    def _add_fp8(self, call: Any, x: Tensor, out: Tensor, scale: Tensor) -> None:
        device = self._core.device
        if out is not None:
            call.fp8_output = read_as(out, "fp8_out", device, _FP8_TYPES, x.shape, True)
            call.fp8_type = read(out, "fp8_out", device)[2].code
        if scale is not None:
            if out is None:
                raise InvalidArgument("fp8_scale has no effect without fp8_out: give both")
            read(scale, "fp8_scale", device)
            call.fp8_scale = read_as(scale, "fp8_scale", device, ["float32"], [1] * scale.ndim)

    def send_receive(
        self, sends: Transfers = (), receives: Transfers = (), *, stream: Stream = None
    ) -> None:
        """Runs transfers, each a tensor and a peer, as a group in which none waits for another."""
        device = self._core.device
        given = [(x, peer, True) for x, peer in sends] + [(x, peer, False) for x, peer in receives]
        transfers = [
            {"peer": int(peer), "is_send": is_send}
            for _, peer, is_send in given
            if peer in range(self._core.size)
        ]
        framework = None
        try:
            for _, peer, _ in given:
                self._rank(peer, "peer")
            for transfer, (x, peer, is_send) in zip(transfers, given, strict=True):
                name = f"the tensor {'to' if is_send else 'from'} rank {peer}"
                address, count, element, framework = read(x, name, device, not is_send)
                transfer.update(data=address, bytes=count * element.size)
            queue = stream_address(stream, framework, device)
        except Exception:
            self._skip(0, transfers)
            raise
        listed = ffi.new("ccomm_coll_transfer_t[]", transfers)
        self._run(lib.ccomm_send_receive, listed, len(listed), queue)

    def send(self, x: Tensor, peer: int, *, stream: Stream = None) -> None:
        """It may wait for the peer's receive, so ranks that swap tensors use send_receive()."""
        self.send_receive(sends=[(x, peer)], stream=stream)

    def receive(self, x: Tensor, peer: int, *, stream: Stream = None) -> Tensor:
        """Overwrites `x` with what the peer sends next."""
        self.send_receive(receives=[(x, peer)], stream=stream)
        return x

    def register(self, x: Tensor) -> Registration:
        """Lets peers read and write `x` in place during long collectives. No peer takes part."""
        self._require_collectives()
        collect()
        core = self._core
        address, count, element, _ = read(x, "x", core.device)
        memory, region = core.context.register(address, count * element.size, x)
        try:
            core.check(lib.ccomm_coll_register_local(core.coll, memory))
            undo = Resource(
                lambda: core.block(lib.ccomm_coll_deregister, core.coll, memory), region, self._coll
            )
            return Registration(self, undo)
        finally:
            region.release()
