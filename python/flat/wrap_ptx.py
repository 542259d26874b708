"""Prepares nvcc's PTX of the flat functions for the compilers that link it.

Usage: wrap_ptx.py INPUT.ptx OUTPUT.ptx OUTPUT.ll

Triton links LLVM IR, in which each body becomes one piece of inline assembly. So a kernel makes no
calls, which could keep ptxas from overlapping its matrix instructions, and no compiler has to match
the LLVM that Triton uses.
"""

import re
import sys
from pathlib import Path

# These only read the mesh's table, which never changes, and so may be moved and merged.
PURE = {"ccomm_flat_rank", "ccomm_flat_size", "ccomm_flat_state", "ccomm_flat_outbox"}

FUNCTION = re.compile(r"(?ms)^\.visible \.func\s+\([^)]*\) (\w+)\(([^)]*)\)\s*^\{$(.*?)^\}$")


def assembly(name: str, body: str) -> str:
    """Gives a body whose result is operand 0, and whose parameters are the later operands."""
    # The operands become the kernel's registers, which have names like the body's own.
    body = re.sub(r"%(p|rs|r|rd)(?=[\d<])", r"%flat_\1", body).replace("$L__", "flat_")
    body = re.sub(
        rf"ld\.param\.[bu]64\s+(%\w+), \[{name}_param_(\d+)\]",
        lambda load: f"mov.b64 {load[1]}, ${int(load[2]) + 1}",
        body,
    )
    body = re.sub(r"st\.param\.b64\s+\[func_retval0(?:\+0)?\]", "mov.b64 $0", body)
    body = re.sub(r"\bret;", "bra flat_end;", re.sub(r"//.*", "", body))
    if left := re.search(r".*(\.param|\.local|\.shared|\bcall\b).*", body):
        sys.exit(f"{name} cannot become inline assembly, because it has `{left[0].strip()}`")
    lines = ["{", *(" ".join(line.split()) for line in body.splitlines()), "flat_end:", "}"]
    return r"\0A".join(filter(None, lines)).replace('"', r"\22")


def definition(name: str, count: int, body: str) -> str:
    parameters = ", ".join(f"i64 %a{index}" for index in range(count))
    constraints = "=l" + ",l" * count
    if name in PURE:
        attributes, effect = "nounwind readnone willreturn", ""
    else:
        attributes, effect = "nounwind convergent", "sideeffect "
        constraints += ",~{memory}"
    return (
        f"define i64 @{name}({parameters}) alwaysinline {attributes} {{\n"
        f'  %result = call i64 asm {effect}"{assembly(name, body)}", "{constraints}"'
        f"({parameters}) {attributes}\n"
        "  ret i64 %result\n"
        "}\n"
    )


def main() -> None:
    source, ptx, ir = map(Path, sys.argv[1:])
    text = source.read_text()
    rest = re.sub(r"//.*|\.(version|target|address_size) .*", "", FUNCTION.sub("", text)).strip()
    if rest:
        sys.exit(f"{source} has more than the flat functions: `{rest.splitlines()[0]}`")
    functions = [
        definition(name, parameters.count(".param"), body)
        for name, parameters, body in FUNCTION.findall(text)
    ]
    # nvcc states its own version, which an older linker refuses. Nothing here is newer than sm_80.
    ptx.write_text(re.sub(r"(?m)^\.version .*", ".version 7.0", text))
    ir.write_text("\n".join(['target triple = "nvptx64-nvidia-cuda"\n', *functions]))


if __name__ == "__main__":
    main()
