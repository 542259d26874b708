"""torch.distributed's calls, in terms of a communicator's.

They take what the library does not: any strides, every dense type and operator, lists of tensors,
and parts of unequal sizes. Each blocks on the CPU, and uses the current stream on a GPU.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed import ReduceOp

from .. import Comm, Error, InvalidArgument, Mismatch, Timeout, Unsupported
from .._native import lib

_OPERATORS = {"SUM": "sum", "PRODUCT": "prod", "MIN": "min", "MAX": "max", "AVG": "avg"}
_BITWISE = {"BAND": torch.bitwise_and, "BOR": torch.bitwise_or, "BXOR": torch.bitwise_xor}
_FOR_BOOL = {"SUM": "MAX", "BOR": "MAX", "PRODUCT": "MIN", "BAND": "MIN"}
_WIDER = {torch.bool: torch.uint8, torch.int16: torch.int32, torch.uint16: torch.int32}
_MESSAGE_BYTES = 2 << 20


def _flat(tensor: Tensor) -> Tensor:
    """Gives the elements in order. It copies them unless they lie that way in memory."""
    dense = tensor.resolve_conj().resolve_neg().contiguous()
    # A view of one element may keep any stride, which a later change of type would refuse.
    return dense.as_strided((dense.numel(),), (1,))


def _bytes(tensor: Tensor) -> Tensor:
    return _flat(tensor).view(torch.uint8)


@contextlib.contextmanager
def _written(*tensors: Tensor) -> Iterator[list[Tensor]]:
    """Gives the tensors as flat ones, whose contents they have afterwards."""
    flats = [_flat(tensor) for tensor in tensors]
    yield flats
    for tensor, flat in zip(tensors, flats, strict=True):
        if flat.data_ptr() != tensor.data_ptr():
            tensor.copy_(flat.view(tensor.shape))


def _check_match(name: str, tensor: Tensor, like: Tensor, times: int = 1) -> None:
    if tensor.dtype != like.dtype or tensor.numel() != like.numel() * times:
        raise InvalidArgument(
            f"{name} has {tensor.numel()} elements of {tensor.dtype}: "
            f"give it {like.numel() * times} of {like.dtype}"
        )


def _check_list(comm: Comm, name: str, tensors: Sequence[Tensor], like: Tensor) -> None:
    if len(tensors) != comm.size:
        raise InvalidArgument(f"{name} has {len(tensors)} tensors: give one for each rank")
    if any(tensor.dtype != like.dtype for tensor in tensors):
        raise InvalidArgument(f"{name} has a tensor of another type: give all as {like.dtype}")


def _are_even(tensors: Sequence[Tensor]) -> bool:
    return all(tensor.numel() == tensors[0].numel() for tensor in tensors)


def _unpack(whole: Tensor, parts: Sequence[Tensor]) -> None:
    for part, piece in zip(parts, whole, strict=True):
        part.copy_(piece.view(part.shape))


class Reduction:
    """Maps a type and an operator to ones that the library has, and refuses what means nothing."""

    def __init__(self, op: ReduceOp, dtype: torch.dtype) -> None:
        name = getattr(op, "op", op).name
        self._factor: Any = op.__getstate__()[1] if name == "PREMUL_SUM" else None
        is_integer = not (dtype.is_floating_point or dtype.is_complex)
        # It is raised with the call's other refusals, where the peers can be told.
        self._refusal = None
        if (
            (name in _BITWISE and not is_integer)
            or (name == "PREMUL_SUM" and is_integer)
            or (name == "AVG" and dtype == torch.bool)
            or (dtype.is_complex and name not in ("SUM", "AVG", "PREMUL_SUM"))
        ):
            self._refusal = f"ReduceOp.{name} is not defined for {dtype}: convert the tensor"
        name = "SUM" if name == "PREMUL_SUM" else name
        name = _FOR_BOOL.get(name, name) if dtype == torch.bool else name
        self._fold = _BITWISE.get(name)
        self.op = _OPERATORS.get(name, name)
        needs_help = self._fold or self._factor is not None or dtype.is_complex or dtype in _WIDER
        self.is_native = not (needs_help or self._refusal)

    def _operand(self, flat: Tensor) -> Tensor:
        if flat.is_complex():
            return flat.view(flat.dtype.to_real())
        return flat.to(_WIDER.get(flat.dtype, flat.dtype))

    def run(self, comm: Comm, output: Tensor, terms: Tensor, how: str, *root: int) -> None:
        """`how` names the communicator's method."""
        if self._refusal:
            raise Unsupported(self._refusal)
        terms = _flat(terms)
        if self._factor is not None:
            terms = (terms * self._factor).to(terms.dtype)
        with _written(output) as (flat,):
            if self._fold:
                rows = flat.new_empty((comm.size, flat.nbytes), dtype=torch.uint8)
                exchange = comm.all_to_all if how == "reduce_scatter" else comm.all_gather
                exchange(_bytes(terms), out=rows.view(-1))
                result = functools.reduce(self._fold, rows).view(flat.dtype)
            else:
                result = self._operand(flat)
                getattr(comm, how)(self._operand(terms), *root, op=self.op, out=result)
            if result.data_ptr() != flat.data_ptr() and root in ((), (comm.rank,)):
                flat.copy_(result)


def skip(comm: Comm) -> None:
    """Counts a refused call, so that peers that make it fail and do not take this rank's next one.

    Their call is a collective or a group of transfers, depending on arguments that only they know.
    """
    peers = [peer for peer in range(comm.size) if peer != comm.rank]
    comm._skip(1, [{"peer": peer, "is_send": way} for peer in peers for way in (False, True)])


def all_reduce(comm: Comm, tensor: Tensor, reduction: Reduction) -> None:
    # The commonest call skips the views, which would cost more than the rest of it.
    if reduction.is_native and tensor.is_contiguous() and not tensor.is_neg():
        comm.all_reduce(tensor, reduction.op)
    else:
        reduction.run(comm, tensor, tensor, "all_reduce")


def reduce(comm: Comm, tensor: Tensor, root: int, reduction: Reduction) -> None:
    reduction.run(comm, tensor, tensor, "reduce", root)


def reduce_scatter(comm: Comm, output: Tensor, terms: Tensor, reduction: Reduction) -> None:
    _check_match("the input", terms, output, comm.size)
    reduction.run(comm, output, terms, "reduce_scatter")


def reduce_scatter_list(
    comm: Comm, output: Tensor, parts: Sequence[Tensor], reduction: Reduction
) -> None:
    _check_list(comm, "the input list", parts, output)
    _check_match("the output", output, parts[comm.rank])
    if _are_even(parts):
        return reduce_scatter(comm, output, torch.cat([_flat(part) for part in parts]), reduction)
    # The output may be one of the parts that are still to be sent.
    sums = [_flat(part).clone() for part in parts]
    for root, part in enumerate(sums):
        reduce(comm, part, root, reduction)
    output.copy_(sums[comm.rank].view(output.shape))


def broadcast(comm: Comm, tensor: Tensor, root: int) -> None:
    if comm.rank == root:
        comm.broadcast(_bytes(tensor), root)
        return
    with _written(tensor) as (flat,):
        comm.broadcast(_bytes(flat), root)


def all_gather(comm: Comm, output: Tensor, part: Tensor) -> None:
    _check_match("the output", output, part, comm.size)
    with _written(output) as (flat,):
        comm.all_gather(_bytes(part), out=_bytes(flat))


def all_gather_list(comm: Comm, outputs: Sequence[Tensor], part: Tensor) -> None:
    _check_list(comm, "the output list", outputs, part)
    _check_match("this rank's output", outputs[comm.rank], part)
    if not _are_even(outputs):
        return all_to_all_list(comm, outputs, [_flat(part)] * comm.size)
    whole = part.new_empty((comm.size, part.numel()))
    all_gather(comm, whole, part)
    _unpack(whole, outputs)


def gather(comm: Comm, output: Tensor | None, part: Tensor, root: int) -> None:
    if comm.rank != root or output is None:
        comm.gather(_bytes(part), root)
        return
    _check_match("the output", output, part, comm.size)
    with _written(output) as (flat,):
        comm.gather(_bytes(part), root, out=_bytes(flat))


def gather_list(comm: Comm, outputs: Sequence[Tensor], part: Tensor, root: int) -> None:
    if comm.rank != root:
        return gather(comm, None, part, root)
    _check_list(comm, "the output list", outputs, part)
    for output in outputs:
        _check_match("an output", output, part)
    whole = part.new_empty((comm.size, part.numel()))
    gather(comm, whole, part, root)
    _unpack(whole, outputs)


def scatter_list(comm: Comm, output: Tensor, parts: Sequence[Tensor], root: int) -> None:
    whole = None
    if comm.rank == root:
        _check_list(comm, "the input list", parts, output)
        for part in parts:
            _check_match("an input", part, output)
        whole = torch.cat([_bytes(part) for part in parts])
    with _written(output) as (flat,):
        comm.scatter(whole, root, out=_bytes(flat))


def all_to_all_list(comm: Comm, outputs: Sequence[Tensor], inputs: Sequence[Tensor]) -> None:
    """A rank whose own parts are even cannot tell that all are, so this is always a group."""
    _check_list(comm, "the input list", inputs, inputs[0])
    _check_list(comm, "the output list", outputs, inputs[0])
    written = [(out.data_ptr(), out.data_ptr() + out.nbytes) for out in outputs]
    first, last = min(start for start, _ in written), max(end for _, end in written)
    transfers = [Transfer(output, peer, False) for peer, output in enumerate(outputs)]
    for peer, part in enumerate(inputs):
        may_overlap = first < part.data_ptr() + part.nbytes and part.data_ptr() < last
        transfers.append(Transfer(part.clone() if may_overlap else part, peer, True))
    send_receive(comm, transfers)


def _split(comm: Comm, name: str, tensor: Tensor, rows: Sequence[int]) -> Sequence[Tensor]:
    length = len(tensor) if tensor.dim() else 1
    if not rows and length % comm.size:
        raise InvalidArgument(
            f"{name} has {length} rows, which {comm.size} ranks cannot share: give its split sizes"
        )
    rows = rows or [length // comm.size] * comm.size
    if len(rows) != comm.size or sum(rows) != length or min(rows) < 0:
        raise InvalidArgument(
            f"{name} has the split sizes {list(rows)}: give {comm.size} that add up to {length}"
        )
    parts: Sequence[Tensor] = torch.atleast_1d(tensor).split(list(rows))
    return parts


def all_to_all(
    comm: Comm, output: Tensor, whole: Tensor, output_rows: Sequence[int], rows: Sequence[int]
) -> None:
    outputs = _split(comm, "the output", output, output_rows)
    all_to_all_list(comm, outputs, _split(comm, "the input", whole, rows))


class Transfer(NamedTuple):
    tensor: Tensor
    peer: int
    is_send: bool
    tag: int = 0


def send_receive(comm: Comm, transfers: Sequence[Transfer]) -> None:
    """Runs one group of the library's, which knows no tags."""
    receives = [each for each in transfers if not each.is_send]
    with _written(*(each.tensor for each in receives)) as flats:
        comm.send_receive(
            sends=[(_bytes(each.tensor), each.peer) for each in transfers if each.is_send],
            receives=[
                (_bytes(flat), each.peer) for flat, each in zip(flats, receives, strict=True)
            ],
        )


def _pass_messages(comm: Comm, transfer: Transfer) -> None:
    """The sender gives its length. The receiver then asks for each piece by giving its own, so
    nothing piles up at a rank that has not posted its receive."""
    tensor, peer, is_send, tag = transfer
    forth, back = 2 * tag, 2 * tag + 1
    mine = torch.tensor([tensor.nbytes], device="cpu")
    theirs = mine.clone()

    def move(function: Any, data: Tensor, tag: int) -> None:
        # The library's deadline is that of the group's creation. The caller has the current one.
        while True:
            with contextlib.suppress(Timeout):
                core = comm._core
                return core.block(function, core.pointer, peer, tag, data.data_ptr(), data.nbytes)

    def compare() -> None:
        if theirs.item() != tensor.nbytes:
            raise Mismatch(
                f"rank {comm.rank} {'sends' if is_send else 'receives'} {tensor.nbytes} bytes with "
                f"tag {tag}, but rank {peer} gave {theirs.item()}: give both ends the same size"
            )

    if is_send:
        move(lib.ccomm_comm_send, mine, forth)
        for piece in _bytes(tensor).split(_MESSAGE_BYTES):
            move(lib.ccomm_comm_receive, theirs, back)
            compare()
            move(lib.ccomm_comm_send, piece, forth)
        return
    move(lib.ccomm_comm_receive, theirs, forth)
    with _written(tensor) as (flat,):
        for piece in _bytes(flat).split(_MESSAGE_BYTES):
            move(lib.ccomm_comm_send, mine, back)
            compare()
            move(lib.ccomm_comm_receive, piece, forth)


def transfer_on_host(comm: Comm, transfer: Transfer, seconds: float) -> None:
    """Moves a CPU tensor as host messages, which have tags and never wait for each other."""
    has_expired = threading.Event()

    def expire() -> None:
        # Nothing less would do, since the next transfer could take this one's late messages.
        has_expired.set()
        comm.abort()

    timer = threading.Timer(min(seconds, threading.TIMEOUT_MAX), expire)
    timer.start()
    try:
        _pass_messages(comm, transfer)
    except Error as error:
        error.peer = transfer.peer
        if not has_expired.is_set():
            raise
        late = Timeout(
            f"rank {comm.rank} waited {seconds:g} s to "
            f"{'send to' if transfer.is_send else 'receive from'} rank {transfer.peer} with tag "
            f"{transfer.tag}: check that the peer makes its call, or raise the group's timeout"
        )
        late.peer = transfer.peer
        raise late from None
    finally:
        timer.cancel()
