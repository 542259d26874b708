"""Dispatch and combine for a mixture-of-experts layer."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, NamedTuple

from ._arguments import choice, integer
from ._errors import InvalidArgument, Unsupported, failure
from ._lifetime import Owned, collect, new_key
from ._mesh import CHANNEL_KINDS
from ._native import ffi, lib, sized
from ._tensors import (
    Framework,
    Stream,
    Tensor,
    framework_for,
    new_result,
    read,
    read_as,
    stream_address,
)

if TYPE_CHECKING:
    from ._comm import Comm


class Dispatched(NamedTuple):
    """What this rank's experts have received. Rows past an expert's count are undefined."""

    tokens: Tensor
    """(local experts, capacity, hidden)."""
    counts: Tensor
    """(local experts,) of int32."""
    origins: Tensor
    """(local experts, capacity) of int32: a row's rank times `max_tokens`, plus its token."""
    scales: Tensor | None
    """With fp8, (local experts, capacity, hidden / 128): what to multiply the codes by."""


class MoE(Owned):
    """Channels and buffers for one batch at a time, from Comm.moe(). All layers can share it."""

    def __init__(
        self,
        comm: "Comm",
        experts: int,
        top_k: int,
        hidden: int,
        max_tokens: int,
        dtype: Any,
        fp8: bool,
        capacity: int | None,
        kind: str,
    ) -> None:
        self._comm, self._core, self._key = comm, comm._core, new_key(self)
        core = self._core
        core.require_open()
        collect()
        self._framework = framework_for(dtype, core.device)
        self._type = self._framework.type_of(dtype)
        if self._type.name not in ("bfloat16", "float16"):
            raise TypeError(f"dtype must be bfloat16 or float16, not {self._type.name}")
        self.dtype, self.fp8 = dtype, bool(fp8)
        self._token_dtype = _named_type(self._framework, "float8_e4m3fn") if fp8 else dtype
        self.experts = integer(experts, "experts", 1)
        self.local_experts = self.experts // core.size
        self.top_k, self.hidden = integer(top_k, "top_k", 1), integer(hidden, "hidden", 1)
        self.max_tokens = integer(max_tokens, "max_tokens", 1)
        rows = core.size * self.max_tokens if capacity is None else capacity
        self.capacity = integer(rows, "capacity", 1)
        config = sized(
            "ccomm_moe_config_t",
            experts=self.experts,
            top_k=self.top_k,
            hidden=self.hidden,
            max_tokens=self.max_tokens,
            type=self._type.code,
            fp8=self.fp8,
            kind=choice(kind, "kind", CHANNEL_KINDS),
            capacity=self.capacity,
        )
        made = ffi.new("ccomm_moe_t **")
        core.block(lib.ccomm_moe_create, core.pointer, config, made)
        self._pointer = pointer = made[0]
        self._failures = _Failures(pointer, core.size)
        resource = core.context.adopt(pointer, self._failures.check_and_destroy, core.resource)
        self._owner = core.own(self, resource)
        core.checks[self._owner] = self._failures.check
        self._tokens: int | None = None
        self._codes: Tensor = None

    def _run(self, function: Any, call: Any, stream: Stream) -> None:
        if self._owner.is_released:
            raise InvalidArgument("the MoE object is closed: create another")
        queue = stream_address(stream, self._framework, self._core.device)
        self._core.enqueue(function, self._pointer, call, queue)

    def _empty(self, stream: Stream, dtype: Any, *shape: int) -> Tensor:
        return new_result(self._framework, shape, dtype, self._core.device, stream)

    def _dispatch(
        self, halves: int, inputs: dict[str, int], out: Dispatched | None, stream: Stream
    ) -> Dispatched:
        rows = (self.local_experts, self.capacity)
        scales = (*rows, self.hidden // lib.MOE_SCALE_CHANNELS)
        if out is None:
            module = self._framework.module
            out = Dispatched(
                self._empty(stream, self._token_dtype, *rows, self.hidden),
                self._empty(stream, module.int32, self.local_experts),
                self._empty(stream, module.int32, *rows),
                self._empty(stream, module.float32, *scales) if self.fp8 else None,
            )
        device, tokens = self._core.device, self._framework.type_of(self._token_dtype).name
        call = sized(
            "ccomm_moe_dispatch_t",
            halves=halves,
            output=read_as(out.tokens, "out.tokens", device, [tokens], (*rows, self.hidden), True),
            counts=read_as(out.counts, "out.counts", device, ["int32"], rows[:1], True),
            origins=read_as(out.origins, "out.origins", device, ["int32"], rows, True),
            **inputs,
        )
        if self.fp8:
            call.scales = read_as(out.scales, "out.scales", device, ["float32"], scales, True)
        self._run(lib.ccomm_moe_dispatch, call, stream)
        if self.fp8:
            # A combine refuses answers at this address, so the allocator must not hand it out.
            self._codes = out.tokens
        return out

    def _dispatch_inputs(self, x: Tensor, indices: Tensor, layer: int) -> dict[str, int]:
        device = self._core.device
        read(x, "x", device)
        tokens = x.shape[0] if len(x.shape) else 0
        index_type = read(indices, "indices", device)[2]
        return {
            "tokens": integer(tokens, "the number of tokens", 0, self.max_tokens),
            "input": read_as(x, "x", device, [self._type.name], (tokens, self.hidden)),
            "indices": read_as(
                indices, "indices", device, ["int64", "int32"], (tokens, self.top_k)
            ),
            "index_type": index_type.code or 0,
            "layer": integer(layer, "layer"),
        }

    def dispatch(
        self,
        x: Tensor,
        indices: Tensor,
        *,
        layer: int = 0,
        out: Dispatched | None = None,
        stream: Stream = None,
    ) -> Dispatched:
        """Sends each row of `x` to the experts in its row of `indices`, where -1 is none."""
        inputs = self._dispatch_inputs(x, indices, layer)
        out = self._dispatch(lib.CCOMM_MOE_BOTH, inputs, out, stream)
        self._tokens = inputs["tokens"]
        return out

    def send_dispatch(
        self, x: Tensor, indices: Tensor, *, layer: int = 0, stream: Stream = None
    ) -> None:
        """The first half of dispatch(), which waits for no peer."""
        inputs = self._dispatch_inputs(x, indices, layer)
        call = sized("ccomm_moe_dispatch_t", halves=lib.CCOMM_MOE_SEND, **inputs)
        self._run(lib.ccomm_moe_dispatch, call, stream)
        self._tokens = inputs["tokens"]

    def receive_dispatch(
        self, *, out: Dispatched | None = None, stream: Stream = None
    ) -> Dispatched:
        """The second half of dispatch()."""
        inputs = {"tokens": self._dispatched(), "index_type": lib.CCOMM_INT64}
        return self._dispatch(lib.CCOMM_MOE_RECEIVE, inputs, out, stream)

    def _dispatched(self) -> int:
        if self._tokens is None:
            raise InvalidArgument("no tokens have been sent yet: call dispatch() first")
        return self._tokens

    def _answers(self, answers: Tensor) -> int:
        shape = (self.local_experts, self.capacity, self.hidden)
        return read_as(answers, "answers", self._core.device, [self._type.name], shape)

    def _combine(
        self, halves: int, answers: int, weights: Tensor, out: Tensor, stream: Stream
    ) -> Tensor:
        device, tokens = self._core.device, self._dispatched()
        out = self._empty(stream, self.dtype, tokens, self.hidden) if out is None else out
        call = sized(
            "ccomm_moe_combine_t",
            halves=halves,
            tokens=tokens,
            input=answers,
            weights=read_as(weights, "weights", device, ["float32"], (tokens, self.top_k)),
            output=read_as(out, "out", device, [self._type.name], (tokens, self.hidden), True),
        )
        self._run(lib.ccomm_moe_combine, call, stream)
        # Raising here and not earlier leaves this rank in step with its peers.
        self.check()
        return out

    def combine(
        self, answers: Tensor, weights: Tensor, *, out: Tensor = None, stream: Stream = None
    ) -> Tensor:
        """Brings the experts' answers back, and gives each token's weighted sum of them."""
        return self._combine(lib.CCOMM_MOE_BOTH, self._answers(answers), weights, out, stream)

    def send_combine(self, answers: Tensor, *, stream: Stream = None) -> None:
        """The first half of combine(), which waits for no peer."""
        call = sized(
            "ccomm_moe_combine_t",
            halves=lib.CCOMM_MOE_SEND,
            tokens=self._dispatched(),
            input=self._answers(answers),
        )
        self._run(lib.ccomm_moe_combine, call, stream)

    def receive_combine(
        self, weights: Tensor, *, out: Tensor = None, stream: Stream = None
    ) -> Tensor:
        """The second half of combine()."""
        return self._combine(lib.CCOMM_MOE_RECEIVE, 0, weights, out, stream)

    def check(self) -> None:
        """Raises what a kernel has found wrong since the last check. It waits for nothing."""
        self._failures.check()

    def missing(self) -> list[int]:
        """Gives the ranks that were lost or too late, and that have not been excluded."""
        return _missing(self._pointer, self._core.size)

    def exclude(self, ranks: Iterable[int]) -> None:
        """Goes on for good without these ranks, whose experts then count as -1."""
        mask = ffi.new("uint8_t[]", self._core.size)
        for rank in ranks:
            mask[integer(rank, "a rank", 0, self._core.size - 1)] = 1
        self._core.block(lib.ccomm_moe_exclude, self._pointer, mask)


def _missing(pointer: Any, size: int) -> list[int]:
    mask = ffi.new("uint8_t[]", size)
    if status := lib.ccomm_moe_missing(pointer, mask):
        raise failure(status)
    return [rank for rank in range(size) if mask[rank]]


class _Failures:
    """Raises what an object's kernels have found. It does not refer to the public object."""

    def __init__(self, pointer: Any, size: int) -> None:
        self._pointer, self._size = pointer, size
        # Some failures cannot be cleared, and closing must not raise one a second time.
        self._lasting = lib.CCOMM_OK

    def check(self) -> None:
        if status := lib.ccomm_moe_error(self._pointer):
            error = failure(status)
            error.peer = next(iter(_missing(self._pointer, self._size)), None)
            lib.ccomm_moe_clear_error(self._pointer)
            self._lasting = lib.ccomm_moe_error(self._pointer)
            raise error

    def check_and_destroy(self, pointer: Any) -> int:
        try:
            if lib.ccomm_moe_error(pointer) not in (self._lasting, lib.CCOMM_ERR_ABORTED):
                self.check()
        finally:
            status: int = lib.ccomm_moe_destroy(pointer)
        return status


def _named_type(framework: Framework, name: str) -> Any:
    try:
        return getattr(framework.module, name, None) or framework.module.dtype(name)
    except TypeError:
        raise Unsupported(
            f"{framework.module.__name__} has no type {name}: import ml_dtypes, or use torch"
        ) from None
