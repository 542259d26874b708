"""The process group behind init_process_group("ccomm").

It has a communicator on the CPU from the start. As with NCCL, one on the GPU is made by the first
call that needs it, because a program may choose its GPU after it has made the group.
"""

import atexit
import datetime
import functools
import inspect
import os
import sys
import threading
import types
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend

from .. import Aborted, Comm, InvalidArgument, Unsupported, new_id
from .._lifetime import report_errors
from . import _calls as calls
from ._calls import Reduction, Transfer
from ._methods import keep_eager
from ._work import Gpu, Part, Threads, Work, perform

Tensors = Sequence[Tensor]

_CPU = torch.device("cpu")
_COLLECTIVES = "collectives"
_BATCH_CODE = inspect.unwrap(dist.batch_isend_irecv).__code__

# Before Python could subclass Backend, a back end had to stand in for the whole ProcessGroup.
_IS_BACKEND = not isinstance(Backend.__init__, types.WrapperDescriptorType)
_Base: Any = Backend if _IS_BACKEND else dist.ProcessGroup


def _only(tensors: Sequence[Any]) -> Any:
    if len(tensors) != 1:
        raise Unsupported(f"the call has {len(tensors)} tensors for this rank: give one")
    return tensors[0]


def _device_of(tensors: Tensors) -> torch.device:
    device = tensors[0].device
    for tensor in tensors:
        if tensor.layout != torch.strided or tensor.is_quantized or tensor.is_nested:
            raise Unsupported("ccomm takes only dense tensors: pass .to_dense()")
        if tensor.device != device:
            raise InvalidArgument(
                f"the call has tensors on {device} and on {tensor.device}: move them to one device"
            )
    if device.type not in ("cpu", "cuda"):
        raise Unsupported(f"the tensor is on {device}: move it to the CPU or to a CUDA device")
    return device


class Group(_Base):
    """Its methods are torch's, and take torch's lists of tensors and options."""

    supports_coalescing = True
    supports_splitting = False

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: datetime.timedelta):
        super().__init__(rank, size)
        self._store = store
        self._timeout = timeout
        self._pid = os.getpid()
        self._everyone = tuple(range(size))
        self._threads = Threads()
        self._gpus: dict[tuple[int, ...], Gpu] = {}
        self._is_closed = False
        self._collectives_made = 0
        self._batch = threading.local()
        self._cpu = self._connect(self._everyone, "cpu")
        atexit.register(self._exit)

    def _connect(self, ranks: tuple[int, ...], device: str) -> Comm:
        rank = ranks.index(self.rank())
        members = "all" if ranks is self._everyone else f"{ranks[0]}-{ranks[1]}"
        key = f"ccomm/{torch.device(device).type}/{members}"
        if rank == 0:
            self._store.set(key, new_id())
        self._store.wait([key], self._timeout)
        comm = Comm(
            id=self._store.get(key),
            rank=rank,
            size=len(ranks),
            device=device,
            timeout=self._timeout,
            setup_timeout=self._timeout,
        )
        # A later group may have the same store and name, and must not find this id.
        if rank == 0:
            self._store.delete_key(key)
        comm.barrier(synchronize=False)
        return comm

    def _gpu(self, ranks: tuple[int, ...], device: torch.device) -> Gpu:
        key = () if ranks is self._everyone else ranks
        if key not in self._gpus:
            if torch.cuda.is_current_stream_capturing():
                raise Unsupported(
                    "a group's first call on a GPU, or with this peer, connects the ranks, which a "
                    "graph cannot capture: make the call once before the capture"
                )
            self._gpus[key] = Gpu(self._connect(ranks, str(device)))
        gpu = self._gpus[key]
        if gpu.stream.device != device:
            raise InvalidArgument(
                f"the tensor is on {device}, but this rank of the group uses {gpu.stream.device}: "
                "make a group for each GPU"
            )
        return gpu

    def _check_open(self) -> None:
        if self._is_closed:
            raise Aborted("the process group was destroyed or aborted: make a new one")

    def _work(self, parts: Sequence[Part], outputs: Tensors) -> Work:
        if getattr(self._batch, "transfers", None) is not None:
            self._batch.parts += parts
        return Work(self._threads, parts, outputs)

    def _run(
        self,
        opts: Any,
        outputs: Tensors,
        inputs: Tensors,
        call: Callable[..., None],
        *jobs: Sequence[object],
    ) -> Work:
        """Calls `call` with the communicator and each job's arguments, as one piece of work."""
        self._check_open()
        self._collectives_made += 1
        tensors = [*outputs, *inputs]

        def run(comm: Comm) -> None:
            try:
                for job in jobs:
                    call(comm, *job)
            except (InvalidArgument, Unsupported, TypeError):
                calls.skip(comm)
                raise

        try:
            device = _device_of(tensors) if tensors else _CPU
        except (InvalidArgument, Unsupported):
            meant = next((tensor.device for tensor in tensors if tensor.is_cuda), _CPU)
            self._start(None, meant, [], [], calls.skip)
            raise
        return self._start(opts, device, outputs, tensors, run)

    def _start(
        self,
        opts: Any,
        device: torch.device,
        outputs: Tensors,
        tensors: Tensors,
        call: Callable[[Comm], None],
    ) -> Work:
        is_async = opts is None or opts.asyncOp
        gpu = self._gpu(self._everyone, device) if device.type == "cuda" else None
        run = functools.partial(call, gpu.comm if gpu else self._cpu)
        if gpu and is_async:
            return self._work([gpu.submit(run, tensors)], outputs)
        has_timeout = opts is not None and opts.timeout.total_seconds() > 0
        if gpu or not (is_async or has_timeout or _COLLECTIVES in self._threads.busy()):
            perform(run)
            return self._work([], outputs)
        work = self._work([self._threads.submit(_COLLECTIVES, run)], outputs)
        if not is_async:
            try:
                work.wait(opts.timeout)
            finally:
                # The caller gets no Work by which to learn when its tensors are free again.
                if not work.is_completed():
                    self.abort()
        return work

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        return self.allreduce_coalesced([_only(tensors)], opts)

    def allreduce_coalesced(self, tensors: Tensors, opts: Any = None) -> Work:
        jobs = [(tensor, _reduction(opts, tensor)) for tensor in tensors]
        return self._run(opts, tensors, [], calls.all_reduce, *jobs)

    allreduce_sparse = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        tensor = _only(tensors)
        job = tensor, opts.rootRank, _reduction(opts, tensor)
        return self._run(opts, tensors, [], calls.reduce, job)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        job = _only(tensors), opts.rootRank
        return self._run(opts, tensors, [], calls.broadcast, job)

    def allgather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None) -> Work:
        job = list(_only(outputs)), _only(inputs)
        return self._run(opts, job[0], inputs, calls.all_gather_list, job)

    def allgather_coalesced(
        self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any = None
    ) -> Work:
        jobs = list(zip(zip(*outputs, strict=True), inputs, strict=True))
        written = [tensor for row in outputs for tensor in row]
        return self._run(opts, written, inputs, calls.all_gather_list, *jobs)

    def all_gather_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [input], opts)

    def all_gather_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        jobs = list(zip(outputs, inputs, strict=True))
        return self._run(opts, outputs, inputs, calls.all_gather, *jobs)

    def reduce_scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any = None) -> Work:
        output = _only(outputs)
        job = output, list(_only(inputs)), _reduction(opts, output)
        return self._run(opts, outputs, job[1], calls.reduce_scatter_list, job)

    def reduce_scatter_single(self, output: Tensor, input: Tensor, opts: Any = None) -> Work:
        return self.reduce_scatter_single_coalesced([output], [input], opts)

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        jobs = [(*pair, _reduction(opts, pair[0])) for pair in zip(outputs, inputs, strict=True)]
        return self._run(opts, outputs, inputs, calls.reduce_scatter, *jobs)

    def gather(self, outputs: Sequence[Tensors], inputs: Tensors, opts: Any) -> Work:
        job = list(_only(outputs or [[]])), _only(inputs), opts.rootRank
        return self._run(opts, job[0], inputs, calls.gather_list, job)

    def gather_single(self, output: Tensor, input: Tensor, opts: Any) -> Work:
        job = output, input, opts.rootRank
        return self._run(opts, [output], [input], calls.gather, job)

    def scatter(self, outputs: Tensors, inputs: Sequence[Tensors], opts: Any) -> Work:
        job = _only(outputs), list(_only(inputs or [[]])), opts.rootRank
        return self._run(opts, outputs, job[1], calls.scatter_list, job)

    def alltoall(self, outputs: Tensors, inputs: Tensors, opts: Any = None) -> Work:
        job = list(outputs), list(inputs)
        return self._run(opts, outputs, inputs, calls.all_to_all_list, job)

    def all_to_all_single(
        self,
        output: Tensor,
        input: Tensor,
        output_rows: Sequence[int],
        input_rows: Sequence[int],
        opts: Any = None,
    ) -> Work:
        job = output, input, list(output_rows), list(input_rows)
        return self._run(opts, [output], [input], calls.all_to_all, job)

    def barrier(self, opts: Any = None) -> Work:
        """As with NCCL, a rank arrives once its GPU has finished what was queued before.

        That leaves out a pair's transfers, whose other end may come after the barrier.
        """
        gpus = list(self._gpus.values())
        streams = [self._gpus[()].stream] if () in self._gpus else []
        if gpus:
            streams.append(torch.cuda.current_stream(gpus[0].stream.device))
        elif torch.cuda.is_initialized() and torch._C._cuda_hasPrimaryContext(
            torch.cuda.current_device()
        ):
            streams.append(torch.cuda.current_stream())
        ends = [stream.record_event() for stream in streams]

        def arrive(comm: Comm) -> None:
            for end in ends:
                end.synchronize()
            for gpu in gpus:
                gpu.comm.check()
            comm.stream_barrier()

        return self._run(opts, [], [], arrive, ())

    def send(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._post(Transfer(_only(tensors), peer, True, tag))

    def recv(self, tensors: Tensors, peer: int, tag: int = 0) -> Work | None:
        return self._post(Transfer(_only(tensors), peer, False, tag))

    def recv_anysource(self, tensors: Tensors, tag: int = 0) -> Work:
        raise Unsupported("ccomm cannot receive from any source: give `src`")

    def _post(self, transfer: Transfer) -> Work | None:
        if getattr(self._batch, "transfers", None) is None:
            return self._transfer([transfer], is_batch=False)
        self._batch.transfers.append(transfer)
        return None

    def start_coalescing(self) -> None:
        self._batch.transfers, self._batch.parts = [], []

    def end_coalescing(self) -> Work:
        transfers, self._batch.transfers = self._batch.transfers, None
        last = self._transfer(transfers, is_batch=True) if transfers else self._work([], [])
        return self._work([*self._batch.parts, *last.parts], last.outputs)

    def _transfer(self, transfers: Sequence[Transfer], is_batch: bool) -> Work:
        self._check_open()
        for _, peer, _, tag in transfers:
            if not 0 <= peer < self.size():
                raise InvalidArgument(f"the peer must be from 0 to {self.size() - 1}, not {peer}")
            if not 0 <= tag < 2**31:
                raise InvalidArgument(f"the tag must be from 0 to {2**31 - 1}, not {tag}")
        tensors = [each.tensor for each in transfers]
        device = _device_of(tensors)
        if device.type == "cpu":
            return self._work([self._submit_messages(each) for each in transfers], tensors)
        # As with NCCL, a lone transfer involves only its two ranks, and waits for no collective.
        ranks = self._everyone
        peers = {each.peer for each in transfers} - {self.rank()}
        if peers and (self.size() == 2 or not is_batch):
            ranks = tuple(sorted({self.rank(), *peers}))
            transfers = [each._replace(peer=ranks.index(each.peer)) for each in transfers]
        gpu = self._gpu(ranks, device)
        queued = gpu.submit(lambda: calls.send_receive(gpu.comm, transfers), tensors)
        return self._work([queued], tensors)

    def _submit_messages(self, transfer: Transfer) -> Part:
        key = transfer.is_send, transfer.peer, transfer.tag
        seconds = self._timeout.total_seconds()
        return self._threads.submit(
            key, lambda: calls.transfer_on_host(self._cpu, transfer, seconds)
        )

    def getBackendName(self) -> str:
        return "ccomm"

    def _get_sequence_number_for_group(self) -> int:
        """With TORCH_DISTRIBUTED_DEBUG=DETAIL, torch compares this among the ranks."""
        return self._collectives_made

    def _comms(self) -> list[Comm]:
        return [self._cpu, *(gpu.comm for gpu in self._gpus.values())]

    def set_timeout(self, timeout: datetime.timedelta) -> None:
        for comm in self._comms():
            comm.set_timeout(timeout)
        self._timeout = timeout

    def shutdown(self) -> None:
        """Finishes the calls that peers may be waiting for. A receive is not one of them."""

        def is_needed(key: Hashable) -> bool:
            return not isinstance(key, tuple) or key[0]

        if not self._is_closed:
            self._threads.finish(is_needed)
        self._close()

    def abort(self) -> None:
        if not self._is_closed:
            for comm in self._comms():
                comm.abort()
        self._close()

    def _close(self) -> None:
        self._is_closed = True
        atexit.unregister(self._exit)
        for comm in self._comms():
            # If this raised, torch would keep the group, and the program could make no other.
            report_errors(comm.close)
        self._threads.join()

    def _exit(self) -> None:
        """The communicators see to themselves, but no thread may outlast them."""
        if self._pid == os.getpid():
            if self._threads.busy():
                self._cpu.abort()
            self._threads.join()


def _reduction(opts: Any, tensor: Tensor) -> Reduction:
    return Reduction(dist.ReduceOp.SUM if opts is None else opts.reduceOp, tensor.dtype)


def _with_overloads(name: str) -> Callable[..., Work]:
    """Programs also give a group a bare tensor, root or operator. The base class turns those into
    lists and options, and calls again."""

    def method(self: Group, *arguments: object, **named: object) -> Any:
        given = [*arguments, *named.values()]
        has_options = any(type(each).__name__.endswith("Options") for each in given)
        owner = Group if has_options else dist.ProcessGroup
        return getattr(owner, name)(self, *arguments, **named)

    return method


class WholeGroup(Group):
    """Adds what a ProcessGroup would do around its back end, for the torch that needs it."""

    _device_types = [torch.device("cpu"), torch.device("cuda")]

    allreduce = _with_overloads("allreduce")
    broadcast = _with_overloads("broadcast")
    allgather = _with_overloads("allgather")
    reduce_scatter = _with_overloads("reduce_scatter")

    _allgather_base = Group.all_gather_single
    allgather_into_tensor_coalesced = Group.all_gather_single_coalesced
    _reduce_scatter_base = Group.reduce_scatter_single
    reduce_scatter_tensor_coalesced = Group.reduce_scatter_single_coalesced
    alltoall_base = Group.all_to_all_single

    def _get_backend(self, device: torch.device) -> "WholeGroup":
        return self

    def get_group_store(self) -> dist.Store:
        return self._store

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    def _start_coalescing(self, device: torch.device) -> None:
        self.start_coalescing()

    def _end_coalescing(self, device: torch.device) -> Work:
        return self.end_coalescing()

    def _post(self, transfer: Transfer) -> Work | None:
        """batch_isend_irecv() makes plain calls on a subclass, so only its frame shows a batch.

        On a GPU those would deadlock each other. So the first starts the whole batch.
        """
        frame: Any = sys._getframe()
        while frame and frame.f_code is not _BATCH_CODE:
            frame = frame.f_back
        if not frame:
            return super()._post(transfer)
        started: list[Work] = frame.f_locals["reqs"]
        if started:
            return started[0]
        transfers = [
            Transfer(each.tensor, each.group_peer, each.op is dist.isend, each.tag)
            for each in frame.f_locals["p2p_op_list"]
        ]
        return self._transfer(transfers, is_batch=True)


def create(store: dist.Store, rank: int, size: int, timeout: datetime.timedelta) -> Group:
    return (Group if _IS_BACKEND else WholeGroup)(store, rank, size, timeout)


keep_eager(Group)
keep_eager(WholeGroup)
