"""How Triton's compiler makes the language's calls: from the LLVM IR of the flat functions."""

import functools
import hashlib
import re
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


class _Compilation(Target):
    def __init__(self, fences_descriptors: bool) -> None:
        super().__init__()
        self._fences_descriptors = fences_descriptors
        self.synchronises = False

    def call(self, semantic: Any, name: str, effect: Effect, arguments: list[Any]) -> Any:
        self.synchronises |= bool(effect & (Effect.RELEASES | Effect.ACQUIRES))
        if effect & Effect.RELEASES:
            self._fence_descriptors(semantic, f"{_DESCRIPTOR_STORES} {_DESCRIPTOR_FENCE}")
        if effect & Effect.ACQUIRES:
            # Triton starts a loop's loads some iterations early, and so before this call, unless
            # the loop has one of its own barriers.
            tl.debug_barrier(_semantic=semantic)
        overloads = {(tl.int64,) * len(arguments): (f"ccomm_flat_{name}", tl.int64)}
        result = tl.core.extern_elementwise(
            "", "", arguments, overloads, is_pure=effect == Effect.PURE, _semantic=semantic
        )
        if effect & Effect.ACQUIRES:
            self._fence_descriptors(semantic, _DESCRIPTOR_FENCE)
        return result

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
        module, synchronises = self._generate(False, target, options, *others)
        if not synchronises:
            return module
        text = module.str_nodebug()
        if re.search(r"\btt\.warp_specialize\b", text):
            raise TypeError(
                f"{self.name} has a loop with warp_specialize=True, so some of its warps would "
                "never reach the barriers in ccomm's calls: drop that option, or use only rank(), "
                "size(), is_mapped() and peer_ptr() here, and signal and wait in other kernels"
            )
        if options.num_ctas != 1:
            raise TypeError(
                f"{self.name} has num_ctas={options.num_ctas}, so each of a program's blocks "
                "would make ccomm's calls: use num_ctas=1"
            )
        if target.arch >= 90 and "!tt.tensordesc" in text:
            module, _ = self._generate(True, target, options, *others)
        return module

    def _generate(self, fences_descriptors: bool, *arguments: Any) -> tuple[Any, bool]:
        compilation = _Compilation(fences_descriptors)
        token = current.set(compilation)
        try:
            return super().make_ir(*arguments), compilation.synchronises
        finally:
            current.reset(token)
