"""The tensors and streams of torch, CuPy and NumPy. None of them is imported before it is used."""

import importlib
import math
import sys
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from ._errors import InvalidArgument, Unsupported
from ._native import lib

Tensor = Any
Stream = Any

CPU = -1
"""Stands for the CPU where a GPU's ordinal could be, as in torch's get_device()."""

_CODES = {
    "uint8": lib.CCOMM_UINT8,
    "int8": lib.CCOMM_INT8,
    "uint32": lib.CCOMM_UINT32,
    "int32": lib.CCOMM_INT32,
    "uint64": lib.CCOMM_UINT64,
    "int64": lib.CCOMM_INT64,
    "float8_e4m3fn": lib.CCOMM_FLOAT8_E4M3,
    "float8_e5m2": lib.CCOMM_FLOAT8_E5M2,
    "float16": lib.CCOMM_FLOAT16,
    "bfloat16": lib.CCOMM_BFLOAT16,
    "float32": lib.CCOMM_FLOAT32,
    "float64": lib.CCOMM_FLOAT64,
}


def device_name(device: int) -> str:
    return "cpu" if device == CPU else f"cuda:{device}"


class Type(NamedTuple):
    name: str
    size: int
    code: int | None
    """The ccomm_type_t, if the library can compute with this type."""


def arithmetic_code(element: Type, name: str) -> int:
    if element.code is None:
        raise TypeError(
            f"{name} has the type {element.name}, which ccomm cannot compute with: "
            f"convert it to one of {', '.join(_CODES)}"
        )
    return element.code


Buffer = tuple[int, int, Type, "Framework"]
"""A tensor's address, its number of elements, their type, and whose tensor it is."""


def _wrong_device(name: str, found: object, device: int) -> InvalidArgument:
    return InvalidArgument(
        f"{name} is on {found}, but the communicator is on {device_name(device)}: "
        "move the tensor, or give Comm() that device"
    )


def _not_contiguous(name: str, shape: Sequence[int], remedy: str) -> InvalidArgument:
    return InvalidArgument(
        f"{name}, of shape {tuple(shape)}, is not contiguous: pass a copy from {remedy}"
    )


class _Memory:
    """Presents bytes to a framework, whose tensors then keep this object alive."""

    def __init__(self, address: int, size: int, device: int, holder: object) -> None:
        self._holder = holder
        interface = {"version": 3, "data": (address, False), "shape": (size,), "typestr": "|u1"}
        setattr(self, f"__{'' if device == CPU else 'cuda_'}array_interface__", interface)


class Framework:
    def __init__(self, module: str) -> None:
        self.module: Any = importlib.import_module(module)
        self._types: dict[Any, Type] = {}

    def type_of(self, dtype: Any) -> Type:
        if dtype not in self._types:
            name, size = self._describe(dtype)
            self._types[dtype] = Type(name, size, _CODES.get(name))
        return self._types[dtype]

    def _describe(self, dtype: Any) -> tuple[str, int]:
        dtype = self.module.dtype(dtype)
        if dtype.hasobject:
            raise TypeError("Python objects cannot be sent to other ranks: use a type of numbers")
        return dtype.name if dtype.isnative and not dtype.fields else str(dtype), dtype.itemsize

    def read(self, tensor: Tensor, name: str, device: int, is_output: bool) -> Buffer:
        """Refuses a tensor that is not contiguous on `device`."""
        raise NotImplementedError

    def current_stream(self, device: int) -> int:
        return 0

    def empty(self, shape: Sequence[int], dtype: Any, device: int) -> Tensor:
        """Allocates from the framework."""
        return self.module.empty(shape, dtype)

    def view(
        self, address: int, shape: Sequence[int], dtype: Any, device: int, holder: object
    ) -> Tensor:
        """Gives a tensor over ccomm's memory, which keeps `holder` alive."""
        size = math.prod(shape) * self.type_of(dtype).size
        if size == 0:
            return self.empty(shape, dtype, device)
        flat = self._wrap(_Memory(address, size, device, holder), device)
        if self.read(flat, "memory", device, False)[0] != address:
            raise Unsupported(f"{self.module.__name__} copied ccomm's memory: upgrade it")
        return flat.view(dtype).reshape(shape)

    def _wrap(self, memory: _Memory, device: int) -> Tensor:
        return self.module.asarray(memory)


class _NumPy(Framework):
    def read(self, tensor: Tensor, name: str, device: int, is_output: bool) -> Buffer:
        if device != CPU:
            raise _wrong_device(name, "cpu", device)
        if not tensor.flags.c_contiguous:
            raise _not_contiguous(name, tensor.shape, "numpy.ascontiguousarray()")
        if is_output and not tensor.flags.writeable:
            raise InvalidArgument(f"{name} is read-only, but would be written: pass a copy")
        return tensor.ctypes.data, tensor.size, self.type_of(tensor.dtype), self


class _CuPy(Framework):
    def read(self, tensor: Tensor, name: str, device: int, is_output: bool) -> Buffer:
        memory = tensor.data
        if memory.device_id != device:
            raise _wrong_device(name, device_name(memory.device_id), device)
        if not tensor.flags.c_contiguous:
            raise _not_contiguous(name, tensor.shape, "cupy.ascontiguousarray()")
        return memory.ptr, tensor.size, self.type_of(tensor.dtype), self

    def current_stream(self, device: int) -> int:
        return int(self.module.cuda.get_current_stream(device).ptr)

    def empty(self, shape: Sequence[int], dtype: Any, device: int) -> Tensor:
        with self.module.cuda.Device(device):
            return self.module.empty(shape, dtype)

    def _wrap(self, memory: _Memory, device: int) -> Tensor:
        # asarray() would ask the driver for the device, and get the peer's for an import.
        cuda, interface = self.module.cuda, vars(memory)["__cuda_array_interface__"]
        block = cuda.UnownedMemory(interface["data"][0], interface["shape"][0], memory, device)
        return self.module.ndarray(interface["shape"], "uint8", cuda.MemoryPointer(block, 0))


class _Torch(Framework):
    def __init__(self, module: str) -> None:
        super().__init__(module)
        self._mark_written = self.module._C._increment_version

    def _describe(self, dtype: Any) -> tuple[str, int]:
        return str(dtype).removeprefix("torch."), dtype.itemsize

    def read(self, tensor: Tensor, name: str, device: int, is_output: bool) -> Buffer:
        try:
            address, count, element = tensor.data_ptr(), tensor.numel(), self._types[tensor.dtype]
        except KeyError:
            self.type_of(tensor.dtype)
            return self.read(tensor, name, device, is_output)
        except RuntimeError:
            raise self._not_dense(tensor, name) from None
        if tensor.get_device() != device or not (tensor.is_cuda or tensor.is_cpu):
            raise _wrong_device(name, tensor.device, device)
        if not address and count:
            raise self._not_dense(tensor, name)
        if not tensor.is_contiguous():
            raise _not_contiguous(name, tensor.shape, ".contiguous()")
        if tensor.requires_grad and self.module.is_grad_enabled():
            raise InvalidArgument(
                f"{name} requires a gradient, but autograd cannot follow this call: "
                "use ccomm.torch, pass .detach(), or call it under torch.no_grad()"
            )
        if element.code is None and tensor.is_conj():
            raise InvalidArgument(f"{name} is a conjugate view: pass .resolve_conj()")
        # torch negates lazily only in the imaginary part of a conjugate, whose elements have gaps.
        if count == 1 and tensor.is_neg():
            raise InvalidArgument(f"{name} is a negated view: pass .resolve_neg()")
        if is_output:
            # A backward pass that has saved the old values then fails, and does not use the new.
            self._mark_written((tensor,))
        return address, count, element, self

    @staticmethod
    def _not_dense(tensor: Tensor, name: str) -> TypeError:
        return TypeError(
            f"{name} is a {type(tensor).__name__} with no dense memory of its own: "
            "pass a plain tensor, such as its to_local() or to_dense()"
        )

    def current_stream(self, device: int) -> int:
        # Triton and inductor ask this way too. The public call builds a Stream, which is slow.
        stream: int = self.module._C._cuda_getCurrentRawStream(device)
        return stream

    def empty(self, shape: Sequence[int], dtype: Any, device: int) -> Tensor:
        return self.module.empty(shape, dtype=dtype, device=device_name(device))

    def _wrap(self, memory: _Memory, device: int) -> Tensor:
        if device != CPU:
            return self.module.as_tensor(memory, device=device_name(device))
        # torch has no use for the CPU's array interface, but takes the buffer protocol.
        import ctypes

        interface = vars(memory)["__array_interface__"]
        buffer = (ctypes.c_char * interface["shape"][0]).from_address(interface["data"][0])
        vars(buffer)["memory"] = memory
        return self.module.frombuffer(buffer, dtype=self.module.uint8)


_ADAPTERS = {"torch": (_Torch, "Tensor"), "cupy": (_CuPy, "ndarray"), "numpy": (_NumPy, "ndarray")}
_by_name: dict[str, Framework] = {}
by_class: dict[type, Framework] = {}


def framework(name: str) -> Framework:
    if name not in _by_name:
        _by_name[name] = _ADAPTERS[name][0](name)
    return _by_name[name]


def framework_of(tensor: Tensor, name: str) -> Framework:
    for module, (_, class_name) in _ADAPTERS.items():
        if isinstance(tensor, getattr(sys.modules.get(module), class_name, ())):
            return by_class.setdefault(type(tensor), framework(module))
    raise TypeError(
        f"{name} is a {type(tensor).__name__}: pass a tensor of torch, CuPy or NumPy, "
        "which their from_dlpack() makes from others without a copy"
    )


def framework_for(dtype: Any, device: int) -> Framework:
    """Chooses who makes a tensor of this type."""
    if isinstance(dtype, getattr(sys.modules.get("torch"), "dtype", ())):
        return framework("torch")
    name = "numpy" if device == CPU else "cupy"
    try:
        return framework(name)
    except ModuleNotFoundError as error:
        raise Unsupported(
            f"a tensor of the type {dtype!r} on {device_name(device)} needs {name}: "
            "install that, or give a type of torch"
        ) from error


def read(tensor: Tensor, name: str, device: int, is_output: bool = False) -> Buffer:
    owner = by_class.get(type(tensor)) or framework_of(tensor, name)
    return owner.read(tensor, name, device, is_output)


def memory_owner(tensor: Tensor) -> object:
    """Gives what keeps a tensor's memory allocated, even if its `.data` is set to another."""
    return tensor.untyped_storage() if hasattr(tensor, "untyped_storage") else tensor


def read_as(
    tensor: Tensor,
    name: str,
    device: int,
    types: Sequence[str],
    shape: Sequence[int],
    is_output: bool = False,
) -> int:
    """Gives the address of a tensor that must have this shape, and one of these types."""
    address, _, element, _ = read(tensor, name, device, is_output)
    if element.name not in types:
        raise TypeError(f"{name} must have the type {' or '.join(types)}, not {element.name}")
    if tuple(tensor.shape) != tuple(shape):
        raise InvalidArgument(
            f"{name} must have the shape {tuple(shape)}, not {tuple(tensor.shape)}"
        )
    return address


def stream_address(stream: Stream, owner: Framework | None, device: int) -> int:
    """Gives a cudaStream_t. None is the current stream of `owner`, or of the framework in use."""
    if stream is None:
        if device == CPU:
            return 0
        if not owner:
            in_use = (framework(name) for name in ("torch", "cupy") if name in sys.modules)
            owner = next(in_use, None)
        return owner.current_stream(device) if owner else 0
    if device == CPU:
        raise InvalidArgument("a communicator on the CPU has no streams: leave `stream` out")
    if isinstance(stream, int):
        return stream
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    # The streams of torch.accelerator lack that protocol.
    if hasattr(stream, "native_handle"):
        return int(stream.native_handle)
    raise TypeError(
        f"stream is a {type(stream).__name__}: give a stream of torch, CuPy or cuda.core, "
        "or a cudaStream_t as an integer"
    )


def common_stream(stream: Stream, owners: Iterable[Framework], device: int) -> int:
    """stream_address() for a call that has tensors of any number of frameworks."""
    found = {stream_address(stream, owner, device) for owner in owners}
    if len(found) > 1:
        raise InvalidArgument(
            "there are tensors of both torch and CuPy, whose current streams differ: give `stream`"
        )
    return found.pop() if found else stream_address(stream, None, device)


def new_result(
    owner: Framework, shape: Sequence[int], dtype: Any, device: int, stream: Stream
) -> Tensor:
    """The frameworks' pools hand out memory that is free on their current stream alone."""
    if stream is not None and stream_address(stream, owner, device) != owner.current_stream(device):
        raise InvalidArgument(
            "a result cannot be allocated for another stream than the current one: "
            "give the output tensors, or make that stream current"
        )
    return owner.empty(shape, dtype, device)
