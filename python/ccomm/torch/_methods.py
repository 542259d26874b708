"""What torch.compile traces in place of the methods of Comm and MoE.

Each function does with operators what its method does, and writes the same arguments.
"""

import functools
import sys
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._C._dynamo import eval_frame
from torch.compiler import is_dynamo_compiling
from torch.utils._pytree import tree_leaves

from .._collectives import Collectives, Transfers
from .._comm import Comm
from .._errors import InvalidArgument
from .._moe import Dispatched, MoE
from ._operators import Function, ops

_NUMPY_ARRAY = getattr(sys.modules.get("numpy"), "ndarray", ())
_REASON = (
    "ccomm compiles the collectives and MoE, on tensors of torch and without `stream`. "
    "A mesh needs ccomm.torch.Buffer, and the put() and wait() of ccomm.torch"
)


def _start_no_graph(function: Callable[..., Any]) -> None:
    skip = eval_frame._FrameAction.SKIP
    eval_frame.set_code_exec_strategy(function.__code__, eval_frame._FrameExecStrategy(skip, skip))


def keep_eager(owner: type | types.ModuleType) -> None:
    """Has the compiler call the functions of a class or a module, and not look inside them.

    It cannot follow cffi. torch.compiler.disable() would do this too, but it slows each eager call.
    """
    home = owner.__module__ if isinstance(owner, type) else owner.__name__
    for member in list(vars(owner).values()):
        if isinstance(member, types.FunctionType) and member.__module__ == home:
            _start_no_graph(member)
            vars(member).update(_torchdynamo_disable=True, _torchdynamo_disable_msg=_REASON)
        elif isinstance(member, type) and member.__module__ == home:
            if not issubclass(member, tuple):
                keep_eager(member)


for _name, _module in list(sys.modules.items()):
    if _name.startswith("ccomm._"):
        keep_eager(_module)


def _traces(owner: type) -> Callable[[Function], Function]:
    """Makes the owner's method of the same name turn to this function while it is compiled."""

    def install(traced: Function) -> Function:
        eager = vars(owner)[traced.__name__]

        @functools.wraps(eager, updated=())
        def method(*arguments: Any, **options: Any) -> Any:
            if is_dynamo_compiling() and options.get("stream") is None:
                leaves = tree_leaves((arguments[1:], options))
                if not any(isinstance(leaf, _NUMPY_ARRAY) for leaf in leaves):
                    options.pop("stream", None)
                    return traced(*arguments, **options)
            return eager(*arguments, **options)

        _start_no_graph(method)
        setattr(owner, traced.__name__, method)
        return traced

    return install


def _store(result: Tensor, out: Tensor | None) -> Tensor:
    if out is None:
        return result
    if (out.dtype, out.device, out.numel()) != (result.dtype, result.device, result.numel()):
        raise InvalidArgument("out must have the result's type, device and number of elements")
    return out.copy_(result.view(out.shape))


@_traces(Collectives)
def all_reduce(self: Comm, x: Tensor, op: str = "sum", *, out: Tensor = None) -> Tensor:
    return _store(ops.all_reduce(x, self._key, op), x if out is None else out)


@_traces(Collectives)
def reduce(
    self: Comm, x: Tensor, root: int, op: str = "sum", *, out: Tensor = None
) -> Tensor | None:
    result = ops.reduce(x, self._key, root, op)
    return _store(result, x if out is None else out) if root == self.rank else None


@_traces(Collectives)
def reduce_scatter(self: Comm, x: Tensor, op: str = "sum", *, out: Tensor = None) -> Tensor:
    return _store(ops.reduce_scatter(x, self._key, self.size, op), out)


@_traces(Collectives)
def all_gather(self: Comm, x: Tensor, *, out: Tensor = None) -> Tensor:
    return _store(ops.all_gather(x, self._key, self.size), out)


@_traces(Collectives)
def all_to_all(self: Comm, x: Tensor, *, out: Tensor = None) -> Tensor:
    return _store(ops.all_to_all(x, self._key), out)


@_traces(Collectives)
def all_to_all_v(
    self: Comm,
    x: Tensor,
    counts: Tensor,
    *,
    out: Tensor = None,
    out_counts: Tensor = None,
) -> tuple[Tensor, Tensor]:
    rows, received = ops.all_to_all_v(x, counts, out, self._key)
    received = received if out_counts is None else received.to(out_counts.dtype)
    return _store(rows, out), _store(received, out_counts)


@_traces(Collectives)
def broadcast(self: Comm, x: Tensor, root: int) -> Tensor:
    result = ops.broadcast(x, self._key, root)
    return x if root == self.rank else _store(result, x)


@_traces(Collectives)
def gather(self: Comm, x: Tensor, root: int, *, out: Tensor = None) -> Tensor | None:
    result = ops.gather(x, self._key, self.size if root == self.rank else 0, root)
    return _store(result, out) if root == self.rank else None


@_traces(Collectives)
def scatter(self: Comm, x: Tensor | None, root: int, *, out: Tensor = None) -> Tensor:
    if x is None and (root == self.rank or out is None):
        raise InvalidArgument("the root of a scatter gives x, and the other ranks x or out")
    like, size = (out, 1) if x is None else (x, self.size)
    return _store(ops.scatter(like, self._key, size, root), out)


@_traces(Collectives)
def stream_barrier(self: Comm) -> None:
    ops.stream_barrier(torch.device(self.device), self._key)


@_traces(Collectives)
def send_receive(self: Comm, sends: Transfers = (), receives: Transfers = ()) -> None:
    sends, receives = list(sends), list(receives)
    inputs, outputs = [x for x, _ in sends], [x for x, _ in receives]
    targets, sources = [peer for _, peer in sends], [peer for _, peer in receives]
    device = torch.device(self.device)
    results = ops.send_receive(device, outputs, sources, inputs, targets, self._key)
    for index, output in enumerate(outputs):
        _store(results[index], output)


@_traces(Collectives)
def send(self: Comm, x: Tensor, peer: int) -> None:
    send_receive(self, sends=[(x, peer)])


@_traces(Collectives)
def receive(self: Comm, x: Tensor, peer: int) -> Tensor:
    send_receive(self, receives=[(x, peer)])
    return x


@_traces(Collectives)
def all_reduce_rms_norm(
    self: Comm,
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
) -> tuple[Tensor, Tensor | None]:
    out = fp8_out if fp8_out is not None else x if out is None else out
    residual_out = residual if residual_out is None else residual_out
    fp8, has_sum = None if fp8_out is None else fp8_out.dtype, residual_out is not None
    result, total = ops.all_reduce_rms_norm(
        x, fp8, has_sum, weight, residual, fp8_scale, eps, weight_offset, self._key
    )
    return _store(result, out), _store(total, residual_out) if has_sum else None


def _dispatch(
    moe: MoE, x: Tensor, indices: Tensor, layer: int, out: Dispatched | None
) -> Dispatched:
    device, shape = torch.device(moe._comm.device), [moe.local_experts, moe.capacity, moe.hidden]
    tokens, counts, origins, scales = ops.moe_dispatch(
        device, shape, moe._token_dtype, x, indices, layer, moe._key
    )
    out = Dispatched(None, None, None, None) if out is None else out
    return Dispatched(
        _store(tokens, out.tokens),
        _store(counts, out.counts),
        _store(origins, out.origins),
        _store(scales, out.scales) if moe.fp8 else None,
    )


@_traces(MoE)
def dispatch(
    self: MoE,
    x: Tensor,
    indices: Tensor,
    *,
    layer: int = 0,
    out: Dispatched | None = None,
) -> Dispatched:
    return _dispatch(self, x, indices, layer, out)


@_traces(MoE)
def send_dispatch(self: MoE, x: Tensor, indices: Tensor, *, layer: int = 0) -> None:
    ops.moe_send_dispatch(x, indices, layer, self._key)


@_traces(MoE)
def receive_dispatch(self: MoE, *, out: Dispatched | None = None) -> Dispatched:
    return _dispatch(self, None, None, 0, out)


@_traces(MoE)
def combine(self: MoE, answers: Tensor, weights: Tensor, *, out: Tensor = None) -> Tensor:
    return _store(ops.moe_combine(weights, self.hidden, self.dtype, answers, self._key), out)


@_traces(MoE)
def send_combine(self: MoE, answers: Tensor) -> None:
    ops.moe_send_combine(answers, self._key)


@_traces(MoE)
def receive_combine(self: MoE, weights: Tensor, *, out: Tensor = None) -> Tensor:
    return combine(self, None, weights, out=out)
