"""Compiles a kernel's source with NVRTC, learns its parameters, and caches both on disk."""

import contextlib
import hashlib
import importlib
import json
import os
import re
import tempfile
from collections.abc import Sequence
from typing import Any, NamedTuple

from ._errors import CompileError, InvalidArgument, Unsupported

_CACHE_FORMAT = 1
_INCLUDE = re.compile(rb'#[ \t]*include\b[ \t]*(?:["<]([^">\n]+))?')

# A parameter's kind is the index of its type here, or that of what it points to.
_TYPES = [
    ("", "other"),
    ("bool", "bool"),
    ("char", "int8"),
    ("signed char", "int8"),
    ("unsigned char", "uint8"),
    ("short", "int16"),
    ("unsigned short", "uint16"),
    ("int", "int32"),
    ("unsigned", "uint32"),
    ("long", "int64"),
    ("unsigned long", "uint64"),
    ("long long", "int64"),
    ("unsigned long long", "uint64"),
    ("::__half", "float16"),
    ("::__nv_bfloat16", "bfloat16"),
    ("float", "float32"),
    ("double", "float64"),
    ("::ccomm_peers", "ccomm_peers_t"),
    ("::ccomm_counters", "ccomm_counters_t"),
]

_SPECIALISATIONS = "\n".join(
    f"template <> constexpr long ccomm_{table}<{c_type}> = {index};"
    for index, (c_type, _) in enumerate(_TYPES)
    for table in ("kind", "target")
    if c_type
)

# NVRTC tells nothing of a kernel's parameters, but it does give a template's mangled name. So this
# is appended to the source, and turns each parameter into one integer argument of a template.
_REFLECTION = """
struct __half;
struct __nv_bfloat16;
struct ccomm_peers;
struct ccomm_counters;
namespace ccomm_python {
template <class T> constexpr long ccomm_kind = __is_enum(T) && sizeof(T) == 4 ? 7 : 0;
template <class T> constexpr long ccomm_target = 0;
SPECIALISATIONS
template <class T> constexpr long ccomm_code = sizeof(T) * 1000 + ccomm_kind<T>;
template <class T> constexpr long ccomm_code<T *> = 8100 + ccomm_target<T>;
template <class T> constexpr long ccomm_code<const T *> = 8200 + ccomm_target<T>;
template <long...> struct ccomm_codes {};
template <class... T> __device__ ccomm_codes<ccomm_code<T>...> ccomm_describe(void (*)(T...));
template <class> __global__ void ccomm_signature() {}
}
""".replace("SPECIALISATIONS", _SPECIALISATIONS)


class Parameter(NamedTuple):
    type: str
    """A tensor's type, a handle's, or "other". For a pointer, that of what it points to."""
    size: int
    is_pointer: bool
    is_written: bool


class Binary(NamedTuple):
    cubin: bytes
    symbol: str
    parameters: list[Parameter]


def bindings(name: str) -> Any:
    try:
        return importlib.import_module(f"cuda.bindings.{name}")
    except ModuleNotFoundError as error:
        raise Unsupported(
            "compiling a kernel needs cuda-bindings and NVRTC: pip install 'ccomm[cuda]'"
        ) from error


def _parameter(code: int) -> Parameter:
    size, pointer, kind = code // 1000, code // 100 % 10, code % 100
    return Parameter(_TYPES[kind][1], size, pointer > 0, pointer == 1)


def _toolkit_includes() -> list[str]:
    from cuda.pathfinder import find_nvidia_header_directory

    return [path for name in ("cudart", "cccl") if (path := find_nvidia_header_directory(name))]


def _run_nvrtc(source: str, name: str, options: list[str]) -> Binary:
    nvrtc = bindings("nvrtc")
    options = [*options, *(f"-I{folder}" for folder in _toolkit_includes())]

    def call(function: str, *arguments: object) -> Any:
        status, *results = getattr(nvrtc, f"nvrtc{function}")(*arguments)
        if status:
            raise CompileError(f"nvrtc{function} failed with {status.name}")
        return results[0] if results else None

    def output(what: str) -> bytes:
        buffer = bytearray(call(f"Get{what}Size", program))
        call(f"Get{what}", program, buffer)
        return bytes(buffer)

    signature = f"ccomm_python::ccomm_signature<decltype(ccomm_python::ccomm_describe(&{name}))>"
    expressions = [name.encode(), signature.encode()]
    text = f'{source}\n#line 1 "ccomm"\n{_REFLECTION}'
    program = call("CreateProgram", text.encode(), b"kernel.cu", 0, [], [])
    try:
        for expression in expressions:
            call("AddNameExpression", program, expression)
        if nvrtc.nvrtcCompileProgram(program, len(options), list(map(os.fsencode, options)))[0]:
            log = output("ProgramLog").rstrip(b"\0\n").decode(errors="replace")
            if re.search(r"\A__nv_name_map|^__nv_name_map.*error", log) and "kernel.cu(" not in log:
                log = f"the source has no single __global__ function named {name!r}"
            raise CompileError(f"{name} does not compile:\n{log}")
        symbol, codes = (call("GetLoweredName", program, one).decode() for one in expressions)
        parameters = [_parameter(int(code)) for code in re.findall(r"Ll(\d+)E", codes)]
        return Binary(output("CUBIN"), symbol, parameters)
    finally:
        call("DestroyProgram", program)


def _headers(source: str, folders: Sequence[str]) -> dict[str, str] | None:
    """Digests each file that the source may include, or gives None if a macro names one."""
    digests: dict[str, str] = {}
    # Each text comes with the folder of its file.
    unread: list[tuple[bytes, list[str]]] = [(source.encode(), [])]
    while unread:
        text, beside = unread.pop()
        for name in set(_INCLUDE.findall(text)):
            if not name:
                return None
            for folder in [*beside, *folders]:
                path = os.path.join(folder, os.fsdecode(name))
                if os.path.isfile(path) and (real := os.path.realpath(path)) not in digests:
                    with open(path, "rb") as file:
                        content = file.read()
                    digests[real] = hashlib.sha256(content).hexdigest()
                    unread.append((content, [os.path.dirname(path)]))
    return digests


def _load(path: str) -> Binary | None:
    """A file that is missing or damaged is compiled again."""
    try:
        with open(path, "rb") as file:
            digest, content = file.readline(), file.read()
    except OSError:
        return None
    if digest.strip() != hashlib.sha256(content).hexdigest().encode():
        return None
    header, _, cubin = content.partition(b"\n")
    symbol, parameters = json.loads(header)
    return Binary(cubin, symbol, [Parameter(*fields) for fields in parameters])


def _store(path: str, binary: Binary) -> None:
    """Ranks may store the same file at once. A cache that cannot be written only costs time."""
    content = json.dumps([binary.symbol, binary.parameters]).encode() + b"\n" + binary.cubin
    with contextlib.suppress(OSError):
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with tempfile.TemporaryDirectory(dir=os.path.dirname(path)) as folder:
            with open(os.path.join(folder, "kernel"), "wb") as file:
                file.write(hashlib.sha256(content).hexdigest().encode() + b"\n" + content)
            os.replace(file.name, path)


def build(
    source: str, name: str, arch: str, options: Sequence[str], folders: Sequence[str]
) -> Binary:
    for option in options:
        if option.strip().startswith(("-I", "--include-path", "-include", "--pre-include")):
            raise InvalidArgument(
                f"the cache could not tell when the headers of {option!r} change: "
                "give their folder in include_dirs, and #include them"
            )
    for folder in folders:
        if not os.path.isdir(folder):
            raise InvalidArgument(f"{folder!r}, in include_dirs, is not a folder")
    if not arch.startswith("sm_"):
        raise InvalidArgument(f"arch must be like 'sm_90' or 'sm_90a', not {arch!r}")
    folders = [os.path.abspath(folder) for folder in folders]
    standard = [] if any("-std" in option for option in options) else ["-std=c++17"]
    flags = [f"-arch={arch}", "--no-source-include", *standard, *options]
    flags += [f"-I{folder}" for folder in folders]
    headers = _headers(source, folders)
    if headers is None:
        return _run_nvrtc(source, name, flags)
    version = bindings("_version").__version__
    key = json.dumps([source, name, flags, _REFLECTION, version, sorted(headers.items())])
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = os.path.join(
        cache, "ccomm", f"kernels-{_CACHE_FORMAT}", hashlib.sha256(key.encode()).hexdigest()
    )
    binary = _load(path)
    if not binary:
        binary = _run_nvrtc(source, name, flags)
        _store(path, binary)
    return binary
