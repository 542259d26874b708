"""How Triton's compiler makes the language's calls: from the LLVM IR of the flat functions."""

import functools
import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import Any

import triton.language as tl
from triton.compiler import ASTSource

from .._errors import Unsupported
from ._target import Effect, Target, current

# The hardware that serves tensor descriptors is not ordered by barriers, nor by ordinary fences.
# Triton waits only until a store has read its source.
_DESCRIPTOR_FENCE = "fence.proxy.async.global;"
_DESCRIPTOR_STORES = "cp.async.bulk.wait_group 0;"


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
        self._fences_descriptors, self._guards_calls = fences_descriptors, guards_calls
        self.effects = Effect.PURE

    def call(self, semantic: Any, name: str, effect: Effect, arguments: list[Any]) -> Any:
        self.effects |= effect

        def emit() -> Any:
            if effect & Effect.RELEASES:
                self._fence_descriptors(semantic, f"{_DESCRIPTOR_STORES} {_DESCRIPTOR_FENCE}")
            if effect & Effect.ACQUIRES:
                # Triton starts a loop's loads some iterations early, and so before this call,
                # unless the loop has one of its own barriers.
                tl.debug_barrier(_semantic=semantic)
            overloads = {(tl.int64,) * len(arguments): (f"ccomm_flat_{name}", tl.int64)}
            result = tl.core.extern_elementwise(
                "", "", arguments, overloads, is_pure=not effect, _semantic=semantic
            )
            if effect & Effect.ACQUIRES:
                self._fence_descriptors(semantic, _DESCRIPTOR_FENCE)
            return result

        if self._guards_calls and effect and not effect & Effect.ACQUIRES:
            return _guarded(semantic, arguments[0], emit)
        return emit()

    def _fence_descriptors(self, semantic: Any, instructions: str) -> None:
        if self._fences_descriptors:
            text = f"{instructions} mov.b32 $0, 0;"
            tl.inline_asm_elementwise(text, "=r", [], tl.int32, False, 1, _semantic=semantic)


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
        first = _Compilation()
        module = self._generate(first, target, options, *others)
        text = module.str_nodebug() if first.effects else ""
        synchronises = bool(first.effects & (Effect.RELEASES | Effect.ACQUIRES))
        specialises = "tt.warp_specialize" in text
        if synchronises:
            self._check_blocks(specialises, options.num_ctas)
        fences = synchronises and target.arch >= 90 and "!tt.tensordesc" in text
        # A pipelined loop switches its calls off in the iterations that do not exist. Triton 3.6
        # can do that only to an `if`, but cannot flatten or specialise a loop that has one.
        pipelines = "scf.for" in text and ("tt.dot" in text or "tt.num_stages" in text)
        guards = pipelines and not specialises and "tt.flatten" not in text
        if fences or guards:
            module = self._generate(_Compilation(fences, guards), target, options, *others)
        return module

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
            return super().make_ir(*arguments)
        finally:
            current.reset(token)
