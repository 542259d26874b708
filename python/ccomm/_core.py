"""The C context and communicator. The public objects share these, and are not referred to by them.

That lets the garbage collector find a public object whose C objects are still open.
"""

import json
import os
import re
import sys
import time
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from . import _blocking, _tensors
from ._errors import InvalidArgument, check, failure
from ._lifetime import Owner, Resource, release_all
from ._native import address_of, ffi, lib, sized
from ._tensors import CPU, Tensor

_JOIN_POLL_SECONDS = 0.001


def launcher() -> Any:
    info = sized("ccomm_launcher_info_t")
    check(lib.ccomm_launcher_info(info))
    return info


def _default_gpu(count: int) -> int:
    """Follows the program's choice if it has made one, and otherwise the launcher."""
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    uses_torch = torch and torch.cuda.is_initialized()
    chosen = torch.cuda.current_device() if torch and uses_torch else 0
    chosen = chosen or (cupy.cuda.runtime.getDevice() if cupy else 0)
    if chosen:
        return int(chosen)
    # GPU 0 is also current in a program that has chosen none, so it counts only if it is in use.
    if Context.latest_gpu is not None:
        return Context.latest_gpu
    if torch and uses_torch and torch._C._cuda_hasPrimaryContext(0):
        return 0
    return int(launcher().local_rank % count)


def choose_device(device: object) -> int:
    """Takes None, an ordinal, a name such as "cuda:1", or a device of torch or CuPy."""
    ordinal = getattr(device, "id", device)
    name = f"cuda:{ordinal}" if isinstance(ordinal, int) else str(device).strip().lower()
    if name == "cpu":
        return CPU
    match = re.fullmatch(r"cuda(?::(\d{1,4}))?", name)
    if device is not None and not match:
        raise InvalidArgument(f"device must be 'cpu', 'cuda' or like 'cuda:1', not {device!r}")
    if match and match[1]:
        return int(match[1])
    count = ffi.new("int *")
    check(lib.ccomm_device_count(lib.CCOMM_DEVICE_CUDA, count))
    # Without a GPU, asking for "cuda" gets the library's own explanation.
    return _default_gpu(count[0]) if count[0] else 0 if match else CPU


class Context:
    """A device and its memory, which a communicator shares with its children."""

    latest_gpu: int | None = None
    spare = lib.CCOMM_SPARE_CAPTURES
    """Once the process has a port on a GPU, a kernel may wait for a proxy, which comes first."""

    def __init__(self, device: int, proxy: int) -> None:
        kind = lib.CCOMM_DEVICE_CPU if device == CPU else lib.CCOMM_DEVICE_CUDA
        config = sized(
            "ccomm_context_config_t", device_kind=kind, device_index=max(device, 0), proxy=proxy
        )
        made = ffi.new("ccomm_context_t **")
        check(lib.ccomm_context_create(config, made))
        self.pointer = made[0]
        self.device = device
        self.cores: weakref.WeakSet[Core] = weakref.WeakSet()
        self.resource = Resource(lambda: self._wait(lib.ccomm_context_destroy))
        _blocking.start_helper()
        if device != CPU:
            Context.latest_gpu = device

    def _wait(self, function: Callable[[Any], int]) -> None:
        _blocking.interruptibly(lambda: check(function(self.pointer)), self._abort)

    def _abort(self) -> None:
        for core in list(self.cores):
            core.abort()

    def synchronize(self) -> None:
        if self.device != CPU:
            self._wait(lambda context: lib.ccomm_context_synchronize(context, Context.spare))

    def adopt(self, pointer: Any, close: Callable[[Any], int], *needs: Resource) -> Resource:
        """Takes over a C object that queued kernels may use, and so waits for them to close it."""

        def finish() -> None:
            try:
                self.synchronize()
            finally:
                check(close(pointer))

        return Resource(finish, self.resource, *needs)

    def allocate(self, size: int) -> tuple[Any, int, Resource]:
        """Gives zeroed memory that peers can map: its C region, its address and its resource."""
        made = ffi.new("ccomm_memory_t **")
        check(lib.ccomm_memory_alloc(self.pointer, size, lib.CCOMM_MEMORY_DEVICE, made))
        return made[0], region_address(made[0]), self.adopt(made[0], lib.ccomm_memory_close)

    def register(self, address: int, size: int, tensor: Tensor) -> tuple[Any, Resource]:
        """Gives the C region, and a resource that keeps the tensor's memory alive."""
        made = ffi.new("ccomm_memory_t **")
        check(lib.ccomm_memory_register(self.pointer, address, size, made))
        kept = [_tensors.memory_owner(tensor)]
        return made[0], self.adopt(made[0], lib.ccomm_memory_close, Resource(kept.clear))

    def view(self, address: int, shape: Sequence[int], dtype: Any, resource: Resource) -> Tensor:
        """Gives a tensor over memory that `resource` keeps mapped, and holds that."""
        holder = _Holder()
        Owner(holder, resource.hold())
        framework = _tensors.framework_for(dtype, self.device)
        return framework.view(address, shape, dtype, self.device, holder)


class _Holder:
    """Lives as long as a tensor and all views of it."""


def region_address(memory: Any) -> int:
    """Gives 0 for an import that is not mapped."""
    info = sized("ccomm_memory_info_t")
    check(lib.ccomm_memory_info(memory, info))
    return int(info.address)


class Core:
    """A C communicator, and all that is closed with it."""

    def __init__(self, context: Context, start: Callable[[Any], int]) -> None:
        """`start` writes a communicator that is still forming. This waits until it has formed."""
        made = ffi.new("ccomm_comm_t **")
        check(start(made))
        self.pointer = made[0]
        self.context = context
        self.device = context.device
        self.resource = Resource(lambda: check(lib.ccomm_comm_destroy(made[0])), context.resource)
        self.coll = ffi.NULL
        self.is_closed = False
        self.members: list[Owner] = []
        self.checks: weakref.WeakKeyDictionary[Owner, Callable[[], None]]
        self.checks = weakref.WeakKeyDictionary()
        # Meshes are numbered alike on all ranks. These are the tensors of those that this rank has
        # closed, which stay allocated until no peer can still be using them.
        self.mesh_count = 0
        self.retired: dict[int, list[object]] = {}
        self._callers: list[None] = []
        self._pid = os.getpid()
        try:
            while (status := lib.ccomm_comm_test(self.pointer)) == lib.CCOMM_PENDING:
                time.sleep(_JOIN_POLL_SECONDS)
            check(status)
        except BaseException:
            self.resource.release()
            raise
        self.size = self._number(lib.ccomm_comm_size)
        self.rank = self._number(lib.ccomm_comm_rank) if self.size else -1
        context.cores.add(self)

    def _number(self, getter: Callable[[Any, Any], int]) -> int:
        number = ffi.new("int *")
        check(getter(self.pointer, number))
        return int(number[0])

    def require_open(self) -> None:
        if self.is_closed:
            raise InvalidArgument("the communicator is closed: create another")
        if self._pid != os.getpid():
            raise InvalidArgument(
                "the communicator belongs to the process that this one was forked from: "
                "create one in this process"
            )

    def check(self, status: int) -> None:
        if status:
            self.require_open()
            raise failure(status, self.pointer)

    def block(self, function: Callable[..., int], *arguments: object) -> None:
        """Makes a call that waits for peers. Ctrl-C aborts the communicator."""
        self._callers.append(None)
        try:
            _blocking.interruptibly(lambda: self.check(function(*arguments)), self.abort)
        finally:
            self._callers.pop()

    def enqueue(self, function: Callable[..., int], *arguments: object) -> None:
        """Makes a call that takes a stream, and so blocks only on a CPU rank."""
        if self.device == CPU:
            self.block(function, *arguments)
        elif status := function(*arguments):
            self.check(status)

    def exchange(self, value: object) -> list[Any]:
        """Gathers a value that JSON can hold from every rank."""
        mine = json.dumps(value).encode()
        length, lengths = ffi.new("uint64_t *", len(mine)), ffi.new("uint64_t[]", self.size)
        self._gather(length, lengths, 8)
        width = max(lengths)
        texts = ffi.new("char[]", width * self.size)
        self._gather(ffi.from_buffer(mine.ljust(width)), texts, width)
        return [json.loads(ffi.unpack(texts + width * rank, width)) for rank in range(self.size)]

    def _gather(self, mine: Any, everyone: Any, size: int) -> None:
        self.block(
            lambda: lib.ccomm_comm_all_gather(
                self.pointer, address_of(mine), address_of(everyone), size
            )
        )

    def raise_failure(self, again: bool = False) -> None:
        """Raises what a kernel or the proxy has recorded, unless it has been raised before."""
        self.require_open()
        health = sized("ccomm_health_t")
        check(lib.ccomm_comm_health(self.pointer, health))
        # A peer may finish first. That is no failure until a wait needs it.
        if health.status and not health.is_only_departure and (again or not health.is_acknowledged):
            raise failure(lib.ccomm_comm_error(self.pointer, ffi.NULL), self.pointer)

    def own(self, holder: object, resource: Resource) -> Owner:
        """Ties a resource to a public object, and to this communicator."""
        owner = Owner(holder, resource)
        self.members = [member for member in self.members if not member.is_released] + [owner]
        return owner

    def abort(self) -> None:
        # This fails only if the communicator is gone, and then nothing waits on it.
        lib.ccomm_comm_abort(self.pointer)

    def close(self) -> None:
        """Waits for queued work, and raises a kernel's failure that nobody has seen."""
        if self._callers:
            self.abort()
        try:
            self.context.synchronize()
            if lib.ccomm_comm_kernel_error(self.pointer):
                self.raise_failure()
        finally:
            self.is_closed = True
            release_all([self.resource, *self.members])
            self.retired.clear()

    def run_checks(self) -> None:
        for owner, run in list(self.checks.items()):
            if not owner.is_released:
                run()
