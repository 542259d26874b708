"""CUDA kernels from source: loading them, checking their arguments, and launching them."""

import contextlib
import functools
import os
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ._arguments import integer
from ._core import Context, choose_device
from ._errors import Error, InvalidArgument, Unsupported
from ._mesh import Handle, Mesh
from ._native import ROOT, address_of, ffi
from ._tensors import CPU, Framework, Stream, common_stream, device_name, read

if TYPE_CHECKING:
    from ._nvrtc import Binary, Parameter

_FLOAT_FORMATS = {"float16": "e", "float32": "f", "float64": "d"}

# The dynamic shared memory that each loaded function has been allowed. Kernels can share one.
_shared_limits: dict[int, int] = {}


@functools.cache
def _driver() -> Any:
    from ._nvrtc import bindings

    return bindings("driver")


def _call(function: str, *arguments: object) -> Any:
    status, *results = getattr(_driver(), function)(*arguments)
    if status:
        reason = _driver().cuGetErrorString(status)[1].decode()
        raise Error(f"{function} failed with {status.name}: {reason}")
    return results[0] if results else None


@functools.cache
def _primary_context(device: int) -> Any:
    _call("cuInit", 0)
    return _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", device))


@contextlib.contextmanager
def _current(device: int) -> Iterator[None]:
    _call("cuCtxPushCurrent", _primary_context(device))
    try:
        yield
    finally:
        _call("cuCtxPopCurrent")


def _architecture(device: int) -> str:
    attributes = _driver().CUdevice_attribute
    with _current(device):
        major, minor = (
            _call("cuDeviceGetAttribute", attribute, _call("cuCtxGetDevice"))
            for attribute in (
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR,
                attributes.CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR,
            )
        )
    return f"sm_{major}{minor}"


@functools.cache
def _load(cubin: bytes, symbol: str, device: int) -> Any:
    """A module stays loaded, since a graph may use it, and unloading would wait for the GPU."""
    with _current(device):
        module = _call("cuModuleLoadData", cubin)
        function = _call("cuModuleGetFunction", module, symbol.encode())
        # A first launch would load it otherwise, and that blocks while another kernel spins.
        _call("cuFuncLoad", function)
    return function


def _dimensions(value: int | Sequence[int], name: str) -> list[int]:
    lengths = list(value) if isinstance(value, Sequence) else [value]
    if not 1 <= len(lengths) <= 3:
        raise InvalidArgument(f"{name} must have one to three dimensions, not {value!r}")
    return [integer(length, name, 1) for length in lengths] + [1] * (3 - len(lengths))


class _Arguments:
    """Turns Python's values into the bytes of a kernel's parameters."""

    def __init__(self, device: int) -> None:
        self._device = device
        self.frameworks: set[Framework] = set()

    def pack(self, value: Any, parameter: "Parameter", name: str) -> bytes:
        if parameter.is_pointer:
            return self._address(value, parameter, name).to_bytes(8, "little")
        if parameter.type == "bool":
            return bytes([integer(value, name, 0, 1)])
        if "int" in parameter.type:
            bits = 8 * parameter.size
            least = 0 if parameter.type.startswith("u") else -(2 ** (bits - 1))
            number = integer(value, name, least, least + 2**bits - 1)
            return number.to_bytes(parameter.size, "little", signed=least < 0)
        if parameter.type in _FLOAT_FORMATS:
            try:
                return struct.pack(_FLOAT_FORMATS[parameter.type], value)
            except struct.error:
                raise TypeError(f"{name} must be a number, not {value!r}") from None
        if parameter.type.startswith("ccomm_"):
            return self._handle(value, parameter.type, name)
        content = value.tobytes() if hasattr(value, "tobytes") else value
        if not isinstance(content, bytes | bytearray) or len(content) != parameter.size:
            raise TypeError(
                f"{name} is a struct of {parameter.size} bytes: "
                "pass that many bytes, or a NumPy scalar of that size"
            )
        return bytes(content)

    def _address(self, value: Any, parameter: "Parameter", name: str) -> int:
        if value is None:
            return 0
        address, _, element, framework = read(value, name, self._device, parameter.is_written)
        self.frameworks.add(framework)
        # Bytes may stand for anything, and torch has little use for unsigned types.
        wanted = parameter.type.removeprefix("u")
        if wanted not in ("other", "int8", element.name.removeprefix("u")):
            raise TypeError(f"{name} must be a tensor of {parameter.type}, not of {element.name}")
        return address

    def _handle(self, value: Any, c_type: str, name: str) -> bytes:
        handle = value.handle() if isinstance(value, Mesh) else value
        if not isinstance(handle, Handle) or handle.c_type != c_type:
            found = getattr(handle, "c_type", type(handle).__name__)
            raise TypeError(f"{name} must be a {c_type} from mesh.handle(name), not a {found}")
        core = handle.mesh._core
        handle.mesh._require_open()
        if core.device != self._device:
            raise InvalidArgument(
                f"{name} belongs to a communicator on {device_name(core.device)}, but the kernel "
                f"is on {device_name(self._device)}: give compile() and Comm() the same GPU"
            )
        core.raise_failure()
        self.frameworks |= handle.mesh._frameworks()
        return handle


class Kernel:
    """From compile(). Launch it as kernel[grid, block](...) or kernel[grid, block, shared](...)."""

    def __init__(self, name: str, binary: "Binary", device: int) -> None:
        self.name, self.cubin = name, binary.cubin
        self._parameters, self._device = binary.parameters, device
        self._function = None if device == CPU else _load(binary.cubin, binary.symbol, device)

    def __call__(self, *arguments: object) -> None:
        raise TypeError(f"give the grid and the block: {self.name}[grid, block](...)")

    def __getitem__(self, shape: tuple[Any, ...]) -> Callable[..., None]:
        if not isinstance(shape, tuple) or len(shape) not in (2, 3):
            raise TypeError("launch it as kernel[grid, block] or kernel[grid, block, shared_bytes]")
        dimensions = _dimensions(shape[0], "grid") + _dimensions(shape[1], "block")
        shared = integer(shape[2], "the shared bytes") if len(shape) == 3 else 0
        return functools.partial(self._launch, dimensions, shared)

    def _pack(self, values: Sequence[object]) -> tuple[list[bytes], set[Framework]]:
        if len(values) != len(self._parameters):
            raise TypeError(
                f"{self.name} takes {len(self._parameters)} arguments, not {len(values)}"
            )
        arguments = _Arguments(self._device)
        packed = [
            arguments.pack(value, parameter, f"argument {index + 1} of {self.name}")
            for index, (value, parameter) in enumerate(zip(values, self._parameters, strict=True))
        ]
        return packed, arguments.frameworks

    def _launch(
        self, dimensions: list[int], shared: int, /, *values: object, stream: Stream = None
    ) -> None:
        if self._function is None:
            raise Unsupported(f"{self.name} was compiled without a GPU, and cannot be launched")
        packed, frameworks = self._pack(values)
        queue = common_stream(stream, frameworks, self._device)
        buffers = [ffi.from_buffer(content) for content in packed]
        pointers = ffi.new("void *[]", buffers)
        with _current(self._device):
            if shared > _shared_limits.get(int(self._function), 0):
                limit = (
                    _driver().CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                )
                _call("cuFuncSetAttribute", self._function, limit, shared)
                _shared_limits[int(self._function)] = shared
            parameters = address_of(pointers) if buffers else 0
            _call("cuLaunchKernel", self._function, *dimensions, shared, queue, parameters, 0)


def include_dir() -> str:
    """Gives the folder with ccomm's headers, for other compilers."""
    return os.path.join(ROOT, "include")


def compile(
    source: "str | os.PathLike[str]",
    name: str,
    *,
    options: Sequence[str] = (),
    include_dirs: "Sequence[str | os.PathLike[str]]" = (),
    device: object = None,
    arch: str | None = None,
) -> Kernel:
    """Compiles the kernel `name` of CUDA source, or of a file's Path, and loads it at once.

    With `arch`, such as "sm_90", a machine without a GPU can check that it compiles.
    """
    # It brings hashlib and tempfile, which would slow `import ccomm`.
    from ._nvrtc import build

    if isinstance(options, str) or isinstance(include_dirs, str | os.PathLike):
        raise TypeError("options and include_dirs are lists, even if they have one item")
    folders = [include_dir(), *(os.fspath(folder) for folder in include_dirs)]
    if isinstance(source, os.PathLike):
        folders.append(os.path.dirname(os.path.abspath(source)))
        with open(source, encoding="utf-8-sig", errors="replace") as file:
            source = file.read()
    elif source.endswith((".cu", ".cuh")) and "\n" not in source:
        raise InvalidArgument(f"{source!r} is taken as code: to name a file, pass a pathlib.Path")
    ordinal = Context.latest_gpu if device is None else None
    ordinal = choose_device(device) if ordinal is None else ordinal
    if ordinal == CPU and not arch:
        raise Unsupported(
            "a CUDA kernel needs a GPU: give arch='sm_90' only to check that it compiles, "
            "or write it in Triton to run it on CPU ranks"
        )
    return Kernel(
        name, build(source, name, arch or _architecture(ordinal), options, folders), ordinal
    )
