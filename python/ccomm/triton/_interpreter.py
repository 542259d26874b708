"""Kernels on CPU ranks, under Triton's interpreter.

That interpreter runs a grid's programs one after another, so one that waited for a later one would
never end. Here programs run in worker threads, which take turns. One keeps its turn until it waits,
and only while all wait does another worker start. The launching thread just watches, so Ctrl-C
reaches it.
"""

import contextlib
import ctypes
import functools
import inspect
import itertools
import math
import os
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import numpy
import triton.language as tl
from triton.language import core  # noqa: F401 (The interpreter patches the modules that it finds.)
from triton.runtime import interpreter

from .._errors import Error, InvalidArgument, Timeout
from .._native import ROOT, lib
from ._kernel import Kernel, meshes_among
from ._target import Effect, Target, current
from ._threads import per_thread

if TYPE_CHECKING:
    from .._comm import Comm

MAX_WAITING_PROGRAMS = 512

# A program that makes this many atomic or volatile accesses may be polling, and so gives way.
_ACCESSES_PER_TURN = 16
_PAUSE_SECONDS = 0.0005
_WATCH_SECONDS = 0.1
_GIVE_NO_STATUS = {"rank", "is_mapped", "pointer", "state", "outbox", "arrive", "read_counter"}

# The interpreter is not written for threads, so even the launches of different ones share the turn.
_turn = threading.Lock()
_patching = threading.Lock()
_launch_count = 0
_patches: Any = None


class _Cancelled(BaseException):
    """Ends a program whose launch has failed."""


@functools.cache
def _flat_function(name: str, count: int) -> Callable[..., int]:
    """A call through ctypes releases the GIL."""
    library = ctypes.CDLL(os.path.join(ROOT, "lib", "libccomm_flat.so"))
    function = library[f"ccomm_flat_{name}"]
    function.argtypes, function.restype = [ctypes.c_int64] * count, ctypes.c_int64
    return function


def _counting(method: Callable[..., Any], is_atomic: bool) -> Callable[..., Any]:
    def access(*args: Any, **kwargs: Any) -> Any:
        if isinstance(launch := current.get(), _Launch):
            launch.count_access(is_atomic or bool(kwargs.get("is_volatile", args[-1])))
        return method(*args, **kwargs)

    return access


def _patch() -> Any:
    patches = interpreter._patch_lang(_patch)
    # Triton would patch again in each call of a function, and so undo what follows.
    patches.set_attr(interpreter, "_patch_lang", lambda _: interpreter._LangPatchScope())
    # Triton 3.6 converts a loop's bounds in a way that NumPy 2.4 refuses.
    patches.set_attr(tl.tensor, "__index__", lambda tensor: int(tensor.handle.data.item()))
    builder = interpreter.interpreter_builder
    for name in ("create_masked_load", "create_atomic_cas", "create_atomic_rmw"):
        patches.set_attr(builder, name, _counting(getattr(builder, name), "atomic" in name))
    return patches


@contextlib.contextmanager
def _interpreting() -> Iterator[None]:
    """Makes triton.language the interpreter's, for as long as any thread has a launch."""
    global _launch_count, _patches
    with _patching:
        if _launch_count == 0:
            _patches = _patch()
        _launch_count += 1
    try:
        yield
    finally:
        with _patching:
            _launch_count -= 1
            if _launch_count == 0:
                _patches.restore()


# A plain kernel of Triton may run in another thread meanwhile. It must have a grid of its own, and
# must neither remove the patches when it ends nor lose them when another launch does.
interpreter.InterpreterBuilder.grid_dim = per_thread("grid_dim")
interpreter.InterpreterBuilder.grid_idx = per_thread("grid_idx")
interpreter.GridExecutor.__call__ = _interpreting()(interpreter.GridExecutor.__call__)


class _Launch(Target):
    def __init__(self, program: Callable[[], None], grid: list[int], comms: list["Comm"]) -> None:
        super().__init__()
        self._program, self._grid, self._comms = program, grid, comms
        self._indices = itertools.product(*map(range, grid))
        self._unstarted = math.prod(grid)
        self._workers = 0
        self._working = 0
        # A signal that interrupts a thread's join() can leave that thread marked as finished.
        self._is_idle = threading.Event()
        self._waiting = 0
        self._pauses = 0
        self._accesses = 0
        self._has_communicated = False
        self._error: BaseException | None = None

    def run(self) -> None:
        try:
            self._start_worker()
            self._watch()
        except BaseException as error:
            self._fail(error)
        while self._working:
            time.sleep(_PAUSE_SECONDS)
        if isinstance(self._error, Timeout) and self._is_at_limit():
            self._error.args = (f"{self._error}. {self._describe_limit()}",)
        if self._error:
            raise self._error

    def _is_at_limit(self) -> bool:
        return self._unstarted > 0 and self._workers == MAX_WAITING_PROGRAMS

    def _describe_limit(self) -> str:
        return (
            f"The interpreter starts no more programs while {MAX_WAITING_PROGRAMS} wait, and "
            f"{self._unstarted} of this rank's have not started: if programs wait for later ones, "
            "launch fewer"
        )

    def _watch(self) -> None:
        while True:
            may_grow = self._unstarted and not self._is_at_limit() and not self._error
            pauses, unstarted = self._pauses, self._unstarted
            # A peer that is only slow should not cost hundreds of threads, so each comes later.
            delay = _PAUSE_SECONDS * (4 + self._workers / 32) if may_grow else _WATCH_SECONDS
            if self._is_idle.wait(delay):
                return
            is_stalled = self._waiting == self._workers or self._pauses != pauses
            if may_grow and is_stalled and self._unstarted == unstarted:
                self._start_worker()
                # A kernel's own polling has no timeout, whose error would say this.
                if self._pauses and self._is_at_limit():
                    warnings.warn(self._describe_limit(), RuntimeWarning, stacklevel=1)

    def _start_worker(self) -> None:
        self._workers += 1
        threading.Thread(target=self._work, name="ccomm-program", daemon=True).start()

    def _work(self) -> None:
        current.set(self)
        with _turn:
            self._working += 1
            try:
                while not self._error and self._unstarted:
                    self._unstarted -= 1
                    self._accesses = 0
                    interpreter.interpreter_builder.set_grid_dim(*self._grid)
                    interpreter.interpreter_builder.set_grid_idx(*next(self._indices))
                    self._program()
            except BaseException as error:
                self._fail(error)
            self._working -= 1
            if not self._working:
                self._is_idle.set()

    def _fail(self, error: BaseException) -> None:
        if self._error:
            return
        # Triton wraps what is raised in a function that the kernel calls.
        while isinstance(error, interpreter.InterpreterError) and error.__cause__:
            error = error.__cause__
        self._error = error
        # Only an abort ends this rank's other waits, or tells the peers that a kernel broke off.
        if self._waiting or (self._has_communicated and not isinstance(error, Error)):
            for comm in self._comms:
                comm.abort()

    @contextlib.contextmanager
    def _giving_way(self) -> Iterator[None]:
        self._waiting += 1
        # A failure in another thread either finds this program waiting, or is found here.
        is_cancelled = self._error is not None
        _turn.release()
        try:
            if is_cancelled:
                raise _Cancelled
            yield
        finally:
            _turn.acquire()
            self._waiting -= 1
        if self._error:
            raise _Cancelled

    def count_access(self, may_poll: bool) -> None:
        if self._error:
            raise _Cancelled
        self._accesses += may_poll
        if self._accesses >= _ACCESSES_PER_TURN:
            self._accesses = 0
            self._pauses += 1
            with self._giving_way():
                time.sleep(_PAUSE_SECONDS * 4 * self._workers)

    def call(self, semantic: Any, name: str, effect: Effect, arguments: list[Any]) -> Any:
        self.count_access(name in ("try_wait", "read_counter"))
        self._has_communicated |= bool(effect & (Effect.RELEASES | Effect.ACQUIRES))
        function = _flat_function(name, len(arguments))
        numbers = [argument.handle.data.item() for argument in arguments]
        with self._giving_way() if effect & Effect.ACQUIRES else contextlib.nullcontext():
            result = function(*numbers)
        # The error is raised where it arises, so that its traceback shows the kernel's line.
        if name in _GIVE_NO_STATUS or result > lib.CCOMM_PENDING:
            for comm in self._comms:
                comm.check()
        return tl.tensor(interpreter.TensorHandle(numpy.array([result]), tl.int64), tl.int64)


class InterpretedKernel(Kernel, interpreter.InterpretedFunction):
    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        meshes = meshes_among((*args, *kwargs.values()))
        converted = self.convert(args, kwargs)
        if warmup:
            return
        for hook in self.pre_run_hooks:
            hook(*converted, **kwargs)
        function = self.rewrite()
        # The other keywords are options of the compiler.
        keywords = {name: kwargs[name] for name in self.arg_names if name in kwargs}
        named = inspect.getcallargs(function, *converted, **keywords)
        devices = [mesh.comm.device for mesh in meshes]
        devices += [str(value.device) for value in named.values() if hasattr(value, "data_ptr")]
        if gpu := next((device for device in devices if device != "cpu"), None):
            raise InvalidArgument(
                f"under TRITON_INTERPRET=1 {self.__name__} runs on the CPU, but it was given a "
                f"mesh or a tensor on {gpu}: use Comm(device='cpu'), and tensors on comm.device"
            )
        extents = [*map(int, grid(named) if callable(grid) else grid), 1, 1][:3]
        constants = interpreter.GridExecutor(function, self.arg_names, grid).constexprs
        with _interpreting(), contextlib.ExitStack() as holds:
            for mesh in meshes:
                holds.enter_context(mesh._in_use())
            values = {
                name: value if name in constants else interpreter._implicit_cvt(value)
                for name, value in named.items()
            }
            _Launch(lambda: function(**values), extents, [mesh.comm for mesh in meshes]).run()
