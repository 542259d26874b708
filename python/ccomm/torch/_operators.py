"""The operators of torch.ops.ccomm.

The compiler keeps operators with an ordered effect, and keeps them in order, but only if they write
to no argument. So each of these returns new tensors, an empty one where it has no result.

An operator finds its object by a key. Whatever decides the shapes of its results is an argument,
because compiled graphs are cached on disk, and in another run the key may name another object.
"""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._library.effects import EffectType
from torch.autograd import forward_ad

from .._errors import InvalidArgument, Unsupported
from .._lifetime import by_key
from .._moe import Dispatched
from .._native import lib

Function = TypeVar("Function", bound=Callable[..., Any])

_NONLINEAR = ("prod", "min", "max")

_library = torch.library.Library("ccomm", "DEF")
ops = torch.ops.ccomm


class _Linear(torch.autograd.Function):
    """A collective whose gradient is another collective, with the same other arguments."""

    @staticmethod
    def forward(ctx: Any, operator: Any, transpose: Any, x: Tensor, *rest: object) -> Tensor:
        ctx.transpose, ctx.rest, ctx.shape = transpose, rest, x.shape
        return operator(x, *rest)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        result = ctx.transpose(gradient, *ctx.rest).view(ctx.shape)
        return None, None, result, *(None for _ in ctx.rest)


def _define(
    schema: str, fake: Callable[..., Any], transpose: Callable[..., Tensor] | None = None
) -> Callable[[Function], Function]:
    name = schema.partition("(")[0]

    def follow_gradients(*arguments: Any) -> Any:
        operator = getattr(ops, name).default
        flat = [x for each in arguments for x in (each if isinstance(each, list) else [each])]
        tensors = [x for x in flat if isinstance(x, Tensor)]
        if any(forward_ad.unpack_dual(x).tangent is not None for x in tensors):
            raise Unsupported(f"ccomm's {name} has no forward-mode derivative: use backward()")
        if not (torch.is_grad_enabled() and any(x.requires_grad for x in tensors)):
            with torch._C._AutoDispatchBelowAutograd():
                return operator(*arguments)
        if not transpose or any(each in _NONLINEAR for each in flat if isinstance(each, str)):
            raise Unsupported(
                f"this {name} has no gradient in ccomm: pass .detach(), or use torch.no_grad()"
            )
        return _Linear.apply(operator, transpose, *arguments)

    def register(real: Function) -> Function:
        # Without the tag, the compiler would run an operator on constant inputs while it traces.
        _library.define(schema, tags=[torch.Tag.nondeterministic_seeded])
        _library.impl(name, real, "CompositeExplicitAutograd")
        _library.impl(name, follow_gradients, "Autograd")
        torch.library.register_fake(f"ccomm::{name}", fake, lib=_library)
        _library._register_effectful_op(f"ccomm::{name}", EffectType.ORDERED)
        return real

    return register


def _find(key: str) -> Any:
    found = by_key.get(key)
    if found is None:
        raise InvalidArgument("the graph uses an object of ccomm that is gone: keep a reference")
    return found


def _aligned(x: Tensor) -> Tensor:
    """The compiler chooses where its tensors lie, and some calls need multiples of 16 bytes."""
    x = x.contiguous()
    return x.clone() if x.data_ptr() % 16 else x


def _like(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


def _whole(x: Tensor, key: str, size: int, *_: object) -> Tensor:
    shape = x.shape or (1,)
    return x.new_empty((shape[0] * size, *shape[1:]))


def _part(x: Tensor, key: str, size: int, *_: object) -> Tensor:
    shape = x.shape or (1,)
    return x.new_empty((shape[0] // size, *shape[1:]))


def _nothing(device: torch.device, *_: object) -> Tensor:
    """Its device keeps the operator inside the CUDA graphs that inductor makes."""
    return torch.empty(0, device=device)


def _nothing_from(x: Tensor, *_: object) -> Tensor:
    return _nothing(x.device)


@_define(
    "all_reduce(Tensor x, str comm, str op) -> Tensor", _like, lambda *given: ops.all_reduce(*given)
)
def _all_reduce(x: Tensor, comm: str, op: str) -> Tensor:
    return _find(comm).all_reduce(x.contiguous(), op, out=_like(x))


@_define(
    "reduce_scatter(Tensor x, str comm, int size, str op) -> Tensor",
    _part,
    lambda x, comm, size, op: ops.all_gather(x / size if op == "avg" else x, comm, size),
)
def _reduce_scatter(x: Tensor, comm: str, size: int, op: str) -> Tensor:
    return _find(comm).reduce_scatter(x.contiguous(), op)


@_define(
    "all_gather(Tensor x, str comm, int size) -> Tensor",
    _whole,
    lambda *given: ops.reduce_scatter(*given, "sum"),
)
def _all_gather(x: Tensor, comm: str, size: int) -> Tensor:
    return _find(comm).all_gather(x.contiguous())


@_define("all_to_all(Tensor x, str comm) -> Tensor", _like, lambda *given: ops.all_to_all(*given))
def _all_to_all(x: Tensor, comm: str) -> Tensor:
    return _find(comm).all_to_all(x.contiguous())


@_define(
    "all_to_all_v(Tensor x, Tensor counts, Tensor? out, str comm) -> (Tensor, Tensor)",
    lambda x, counts, *_: (_like(x), _like(counts)),
)
def _all_to_all_v(x: Tensor, counts: Tensor, out: Tensor | None, comm: str) -> Any:
    """The rows that do not come keep the values of `out`."""
    out = _like(x) if out is None else _like(x).copy_(out.reshape(x.shape))
    return _find(comm).all_to_all_v(x.contiguous(), counts.contiguous(), out=out)


@_define("reduce(Tensor x, str comm, int root, str op) -> Tensor", _like)
def _reduce(x: Tensor, comm: str, root: int, op: str) -> Tensor:
    """Only the root's result is defined."""
    out = _like(x)
    _find(comm).reduce(x.contiguous(), root, op, out=out)
    return out


@_define("broadcast(Tensor x, str comm, int root) -> Tensor", _like)
def _broadcast(x: Tensor, comm: str, root: int) -> Tensor:
    return _find(comm).broadcast(_like(x).copy_(x), root)


@_define("gather(Tensor x, str comm, int size, int root) -> Tensor", _whole)
def _gather(x: Tensor, comm: str, size: int, root: int) -> Tensor:
    """`size` is 0 except at the root."""
    out = _whole(x, comm, size)
    _find(comm).gather(x.contiguous(), root, out=out)
    return out


@_define("scatter(Tensor x, str comm, int size, int root) -> Tensor", _part)
def _scatter(x: Tensor, comm: str, size: int, root: int) -> Tensor:
    """A rank other than the root may give a tensor like its result, and a `size` of 1."""
    found = _find(comm)
    whole = x.contiguous() if size == found.size else None
    return found.scatter(whole, root, out=_part(x, comm, size))


@_define("stream_barrier(Device device, str comm) -> Tensor", _nothing)
def _stream_barrier(device: torch.device, comm: str) -> Tensor:
    _find(comm).stream_barrier()
    return _nothing(device)


def _received(device: torch.device, like: list[Tensor], *_: object) -> list[Tensor]:
    return [*map(_like, like), _nothing(device)]


@_define(
    "send_receive(Device device, Tensor[] like, int[] sources, Tensor[] sends, int[] targets, "
    "str comm) -> Tensor[]",
    _received,
)
def _send_receive(
    device: torch.device,
    like: list[Tensor],
    sources: list[int],
    sends: list[Tensor],
    targets: list[int],
    comm: str,
) -> list[Tensor]:
    results = _received(device, like)
    _find(comm).send_receive(
        zip(map(Tensor.contiguous, sends), targets, strict=True),
        zip(results[:-1], sources, strict=True),
    )
    return results


def _normed(x: Tensor, fp8: torch.dtype | None, has_sum: bool, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape, dtype=fp8), _like(x) if has_sum else x.new_empty(0)


@_define(
    "all_reduce_rms_norm(Tensor x, ScalarType? fp8, bool has_sum, Tensor weight, Tensor? residual, "
    "Tensor? fp8_scale, float eps, float weight_offset, str comm) -> (Tensor, Tensor)",
    _normed,
)
def _all_reduce_rms_norm(
    x: Tensor,
    fp8: torch.dtype | None,
    has_sum: bool,
    weight: Tensor,
    residual: Tensor | None,
    fp8_scale: Tensor | None,
    eps: float,
    weight_offset: float,
    comm: str,
) -> tuple[Tensor, Tensor]:
    out, total = _normed(x, fp8, has_sum)
    _find(comm).all_reduce_rms_norm(
        _aligned(x),
        _aligned(weight),
        None if residual is None else _aligned(residual),
        eps=eps,
        weight_offset=weight_offset,
        out=_like(x) if fp8 else out,
        residual_out=total if has_sum else None,
        fp8_out=out if fp8 else None,
        fp8_scale=fp8_scale,
    )
    return out, total


def _dispatched(
    device: torch.device, shape: list[int], dtype: torch.dtype, *_: object
) -> tuple[Tensor, ...]:
    experts, capacity, hidden = shape
    scales = hidden // lib.MOE_SCALE_CHANNELS if dtype == torch.float8_e4m3fn else 0
    return (
        torch.empty(shape, dtype=dtype, device=device),
        torch.empty(experts, dtype=torch.int32, device=device),
        torch.empty(experts, capacity, dtype=torch.int32, device=device),
        torch.empty(experts, capacity, scales, dtype=torch.float32, device=device),
    )


@_define(
    "moe_dispatch(Device device, int[] shape, ScalarType dtype, Tensor? x, Tensor? indices, "
    "int layer, str moe) -> (Tensor, Tensor, Tensor, Tensor)",
    _dispatched,
)
def _moe_dispatch(
    device: torch.device,
    shape: list[int],
    dtype: torch.dtype,
    x: Tensor | None,
    indices: Tensor | None,
    layer: int,
    moe: str,
) -> tuple[Tensor, ...]:
    """Without `x` it is the receiving half."""
    out = Dispatched(*_dispatched(device, shape, dtype))
    if x is None or indices is None:
        _find(moe).receive_dispatch(out=out)
    else:
        _find(moe).dispatch(_aligned(x), indices.contiguous(), layer=layer, out=out)
    return tuple(out)


@_define("moe_send_dispatch(Tensor x, Tensor indices, int layer, str moe) -> Tensor", _nothing_from)
def _moe_send_dispatch(x: Tensor, indices: Tensor, layer: int, moe: str) -> Tensor:
    _find(moe).send_dispatch(_aligned(x), indices.contiguous(), layer=layer)
    return _nothing_from(x)


@_define(
    "moe_combine(Tensor weights, int hidden, ScalarType dtype, Tensor? answers, str moe) -> Tensor",
    lambda weights, hidden, dtype, *_: weights.new_empty((weights.shape[0], hidden), dtype=dtype),
)
def _moe_combine(
    weights: Tensor, hidden: int, dtype: torch.dtype, answers: Tensor | None, moe: str
) -> Tensor:
    """Without `answers` it is the receiving half."""
    if answers is None:
        return _find(moe).receive_combine(weights.contiguous())
    return _find(moe).combine(_aligned(answers), weights.contiguous())


@_define("moe_send_combine(Tensor answers, str moe) -> Tensor", _nothing_from)
def _moe_send_combine(answers: Tensor, moe: str) -> Tensor:
    _find(moe).send_combine(_aligned(answers))
    return _nothing_from(answers)


@_define(
    "read(Device device, int[] shape, ScalarType dtype, str buffer) -> Tensor",
    lambda device, shape, dtype, _: torch.empty(shape, dtype=dtype, device=device),
)
def _read(device: torch.device, shape: list[int], dtype: torch.dtype, buffer: str) -> Tensor:
    view = _find(buffer)._view
    return _like(view).copy_(view)


@_define("write(Tensor x, str buffer) -> Tensor", _nothing_from)
def _write(x: Tensor, buffer: str) -> Tensor:
    _find(buffer)._view.copy_(x)
    return _nothing_from(x)


@_define(
    "put(Device device, str mesh, str target, str source, int peer, bool signal, bool flush, "
    "int channel) -> Tensor",
    _nothing,
)
def _put(
    device: torch.device,
    mesh: str,
    target: str,
    source: str,
    peer: int,
    signal: bool,
    flush: bool,
    channel: int,
) -> Tensor:
    views = _find(target)._view, _find(source)._view
    _find(mesh).put(*views, peer, signal=signal, flush=flush, channel=channel)
    return _nothing(device)


@_define(
    "get(Device device, str mesh, str target, str source, int peer, bool flush, int channel) "
    "-> Tensor",
    _nothing,
)
def _get(
    device: torch.device, mesh: str, target: str, source: str, peer: int, flush: bool, channel: int
) -> Tensor:
    _find(mesh).get(_find(target)._view, _find(source)._view, peer, flush=flush, channel=channel)
    return _nothing(device)


@_define(
    "put_value(Device device, str mesh, str target, int value, int peer, int channel) -> Tensor",
    _nothing,
)
def _put_value(
    device: torch.device, mesh: str, target: str, value: int, peer: int, channel: int
) -> Tensor:
    _find(mesh).put_value(_find(target)._view, value, peer, channel=channel)
    return _nothing(device)


def _define_channel_call(name: str) -> None:
    @_define(f"{name}(Device device, str mesh, int peer, int channel) -> Tensor", _nothing)
    def call(device: torch.device, mesh: str, peer: int, channel: int) -> Tensor:
        getattr(_find(mesh), name)(peer, channel=channel)
        return _nothing(device)


for _name in ("signal", "wait", "flush"):
    _define_channel_call(_name)
