"""How Triton's compiler makes the language's calls: from the LLVM IR of the flat functions."""

import functools
import hashlib
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton.language as tl
from triton._C.libtriton import ir, passes
from triton.compiler import ASTSource

from .._errors import Unsupported
from ._target import Effect, Target, current

# The hardware that serves tensor descriptors is not ordered by barriers, nor by ordinary fences.
# Triton waits only until a store has read its source.
_DESCRIPTOR_FENCE = "fence.proxy.async.global;"
_DESCRIPTOR_STORES = "cp.async.bulk.wait_group 0;"
_SYNCHRONISES = Effect.RELEASES | Effect.ACQUIRES

# This matches at every loop of printed IR, nested ones too. The attributes follow the body.
_LOOP = re.compile(r"(?m)^(?=( +)(?:%.* = )?scf\.for .*\n(?P<body>(?:\1 .*\n)*)\1\}(?P<end>.*))")
_FUNCTION = re.compile(
    r"(?m)^( +)tt\.func private @\"?(?P<name>[\w.]*).*\n(?P<body>(?:\1.*\n)*?)\1\}"
)


def _guarded(semantic: Any, mesh: Any, emit: Callable[[], Any]) -> Any:
    """Puts a call under an `if` on the mesh's address, which always holds."""
    builder, zero = semantic.builder, semantic.cast(semantic.to_tensor(0), tl.int64)
    always = semantic.not_equal(mesh, zero)
    branch = builder.create_if_op([tl.int64.to_ir(builder)], always.handle, True)
    place, location = builder.get_insertion_point(), builder.get_loc()
    builder.set_insertion_point_to_end(branch.get_else_block())
    builder.create_yield_op([zero.handle])
    builder.set_insertion_point_to_end(branch.get_then_block())
    builder.set_loc(location)
    builder.create_yield_op([emit().handle])
    builder.restore_insertion_point(place)
    builder.set_loc(location)
    return tl.tensor(branch.get_result(0), tl.int64)


class _Compilation(Target):
    def __init__(self, fences_descriptors: bool = False, guards_calls: bool = False) -> None:
        super().__init__()
        self._fences_descriptors, self.guards_calls = fences_descriptors, guards_calls
        self._effects: dict[str, Effect] = {}

    def effects_in(self, text: str) -> Effect:
        """Gives what the calls in a part of the kernel's IR do."""
        effects = Effect.PURE
        for name in re.findall(r'symbol = "ccomm_flat_(\w+)"', text):
            effects |= self._effects.get(name, Effect.PURE)
        return effects

    def call(self, semantic: Any, name: str, effect: Effect, arguments: list[Any]) -> Any:
        self._effects[name] = effect

        def emit() -> Any:
            if effect & Effect.RELEASES:
                self._fence_descriptors(semantic, f"{_DESCRIPTOR_STORES} {_DESCRIPTOR_FENCE}")
            if effect & _SYNCHRONISES:
                # Unless a loop has one of Triton's own barriers, its loads start some iterations
                # early, and so do the calls near them. A load would then overtake a wait, and a
                # signal the stores that it announces.
                tl.debug_barrier(_semantic=semantic)
            overloads = {(tl.int64,) * len(arguments): (f"ccomm_flat_{name}", tl.int64)}
            result = tl.core.extern_elementwise(
                "", "", arguments, overloads, is_pure=not effect, _semantic=semantic
            )
            if effect & Effect.ACQUIRES:
                self._fence_descriptors(semantic, _DESCRIPTOR_FENCE)
            return result

        if self.guards_calls and effect == Effect.LOOKS_UP:
            return _guarded(semantic, arguments[0], emit)
        return emit()

    def _fence_descriptors(self, semantic: Any, instructions: str) -> None:
        if self._fences_descriptors:
            text = f"{instructions} mov.b32 $0, 0;"
            tl.inline_asm_elementwise(text, "=r", [], tl.int32, False, 1, _semantic=semantic)


def _without_flattening(module: Any, compilation: _Compilation) -> Any:
    """Keeps the nests that have calls apart where needed, so that their inner loops are pipelined.

    A flattened nest is one loop, which a barrier or a guard anywhere in it would spoil.
    """
    text = original = module.str()
    for loop in reversed(list(_LOOP.finditer(original))):
        effects = compilation.effects_in(loop["body"])
        if "tt.flatten" in loop["end"] and (
            effects & _SYNCHRONISES or (effects and compilation.guards_calls)
        ):
            start, end = loop.span("end")
            text = text[:start] + loop["end"].replace("tt.flatten", "ccomm.nested") + text[end:]
    if text == original:
        return module
    with tempfile.NamedTemporaryFile("w", encoding="utf-8", suffix=".ttir") as file:
        file.write(text)
        file.flush()
        parsed = ir.parse_mlir_module(file.name, module.context)
    parsed.context = module.context
    return parsed


@functools.cache
def _language_digest() -> str:
    """Triton's cache takes the code of builtins to be part of its own release."""
    modules = sorted(Path(__file__).parent.glob("*.py"))
    return hashlib.sha256(b"".join(module.read_bytes() for module in modules)).hexdigest()


class Source(ASTSource):
    """A kernel that may use the language."""

    def hash(self) -> str:
        return f"{super().hash()}-{_language_digest()}"

    def make_ir(self, target: Any, options: Any, *others: Any) -> Any:
        if target.backend != "cuda" or target.arch < 80:
            raise Unsupported(
                f"ccomm.triton needs an NVIDIA GPU of sm_80 or later, not {target.backend} "
                f"{target.arch}: write the kernel in CUDA C or HIP"
            )
        # What the calls need depends on the whole kernel, which a first pass shows.
        compilation = _Compilation()
        module = self._generate(compilation, target, options, *others)
        text = module.str_nodebug()
        synchronises = bool(compilation.effects_in(text) & _SYNCHRONISES)
        specialises = "tt.warp_specialize" in text
        if synchronises:
            self._check_blocks(specialises, options.num_ctas)
            self._check_functions(text, compilation)
        fences = synchronises and target.arch >= 90 and "!tt.tensordesc" in text
        # A pipelined loop switches its calls off in the iterations that do not exist, and Triton
        # 3.6 can do that only to an `if`. Flattening puts the rest of a nest under one by itself.
        guards = ("tt.dot" in text or "tt.num_stages" in text) and any(
            "scf.for" not in loop["body"]
            and compilation.effects_in(loop["body"]) == Effect.LOOKS_UP
            for loop in _LOOP.finditer(text)
        )
        if fences or guards:
            compilation = _Compilation(fences, guards)
            module = self._generate(compilation, target, options, *others)
        return _without_flattening(module, compilation) if "tt.flatten" in text else module

    def _check_functions(self, text: str, compilation: _Compilation) -> None:
        for function in _FUNCTION.finditer(text):
            if compilation.effects_in(function["body"]) & _SYNCHRONISES:
                raise TypeError(
                    f"{self.name} makes ccomm's calls in a function that Triton does not inline "
                    f"({function['name']}), so the caller's loads and stores could move past "
                    "them: drop its noinline=True, and let it return only at its end"
                )

    def _check_blocks(self, specialises: bool, blocks: int) -> None:
        if specialises:
            raise TypeError(
                f"{self.name} has a loop with warp_specialize=True, so some of its warps would "
                "never reach the barriers in ccomm's calls: drop that option, or use only rank(), "
                "size(), is_mapped() and peer_ptr() here, and signal and wait in other kernels"
            )
        if blocks != 1:
            raise TypeError(
                f"{self.name} has num_ctas={blocks}, so each of a program's blocks "
                "would make ccomm's calls: use num_ctas=1"
            )

    def _generate(self, compilation: _Compilation, *arguments: Any) -> Any:
        token = current.set(compilation)
        try:
            module = super().make_ir(*arguments)
        finally:
            current.reset(token)
        # This is Triton's next step too, and shows which loops each call lies in.
        manager = ir.pass_manager(module.context)
        passes.common.add_inliner(manager)
        manager.run(module, "inline")
        return module
