"""Kernels that take meshes and counters as arguments."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterable
from typing import Any

import triton
import triton.language as tl
from triton.runtime import Autotuner, JITFunction, driver

from .._errors import InvalidArgument
from .._mesh import Counters, Handle, Mesh
from .._tensors import CPU
from ..flat import llvm_ir_path
from ._compiler import Source
from ._target import MeshArgument

_OURS = frozenset([Mesh, Handle, Counters])
_UNCHANGED = contextlib.nullcontext()


def meshes_among(arguments: Iterable[Any]) -> list[Mesh]:
    return [argument for argument in arguments if type(argument) is Mesh]


def on_device_of(meshes: list[Mesh]) -> contextlib.AbstractContextManager[Any]:
    """Triton launches on the current GPU, which need not be the one that ccomm chose."""
    device = meshes[0].comm._core.device if meshes else CPU
    if any(mesh.comm._core.device != device for mesh in meshes):
        raise InvalidArgument("a kernel's meshes must all be on one device")
    if device == CPU or device == driver.active.get_current_device():
        return _UNCHANGED
    switch: contextlib.AbstractContextManager[Any]
    switch = driver.active.get_device_interface().device(device)
    return switch


@functools.lru_cache(maxsize=256)
def _mesh_argument(table: int, size: int, channels: int) -> MeshArgument:
    return MeshArgument(table, tl.constexpr(size), tl.constexpr(channels))


def _convert(argument: Any) -> Any:
    if type(argument) is Mesh:
        argument.comm.check()
        return _mesh_argument(argument.scalar, argument.size, argument.channels)
    if type(argument) is Counters:
        raise TypeError("Counters() only asks for counters: give the kernel mesh.NAME instead")
    return argument.scalar


class Kernel:
    """What compiled and interpreted kernels share."""

    @property
    def fn(self) -> Callable[..., Any]:
        """A tuner reads this when it is made, which is the only sign of it that always comes."""
        caller = sys._getframe(1)
        if caller.f_code is Autotuner.__init__.__code__:
            tuner = caller.f_locals["self"]
            if len(tuner.configs) > 1 and not getattr(tuner, "keeps_ranks_in_step", False):
                raise TypeError(
                    f"triton.autotune cannot tune {self._function.__name__}: it repeats launches, "
                    "which puts the ranks' signals and counters out of step, and each rank would "
                    "make its own choice. Use ccomm.triton.autotune"
                )
        return self._function

    @fn.setter
    def fn(self, function: Callable[..., Any]) -> None:
        self._function = function

    @staticmethod
    def convert(args: Iterable[Any], kwargs: dict[str, Any]) -> list[Any]:
        """Gives the arguments as Triton takes them, and changes the keywords in place."""
        given = (*args, *kwargs.values())
        for name, argument in kwargs.items():
            if type(argument) in _OURS:
                kwargs[name] = _convert(argument)
        converted = [_convert(each) if type(each) in _OURS else each for each in args]
        for counters in given:
            if type(counters) is Handle and counters.mesh not in meshes_among(given):
                raise InvalidArgument("counters work only with their own mesh: pass that one too")
        return converted


@functools.cache
def _libraries() -> dict[str, str]:
    return {"ccomm": llvm_ir_path()}


class CompiledKernel(Kernel, JITFunction):
    def create_binder(self) -> Any:
        binder = super().create_binder()
        self.ASTSource = Source
        return binder

    def run(self, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        meshes = meshes_among((*args, *kwargs.values()))
        if not warmup and any(mesh.comm.device == "cpu" for mesh in meshes):
            raise InvalidArgument(
                f"{self.__name__} is compiled for a GPU, but its mesh is on the CPU: "
                "set TRITON_INTERPRET=1 before the program starts"
            )
        converted = self.convert(args, kwargs)
        kwargs["extern_libs"] = dict(kwargs.get("extern_libs") or (), **_libraries())
        with on_device_of(meshes):
            return super().run(*converted, grid=grid, warmup=warmup, **kwargs)


def jit(function: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Takes the place of triton.jit, and has the same options."""
    if function is None:
        return functools.partial(jit, **options)
    if triton.knobs.runtime.interpret:
        if isinstance(tl.zeros, JITFunction):
            raise InvalidArgument(
                "TRITON_INTERPRET was set after Triton had been imported, which is too late for "
                "Triton's own functions: set it before the program or the notebook starts"
            )
        from ._interpreter import InterpretedKernel

        return InterpretedKernel(function, **options)
    return CompiledKernel(function, **options)
