"""Holds every call of the device API, by every kind of team, to 64 registers and no spill.

A block of 1024 threads launches only if its kernel takes at most 64 registers. So each call gets
kernels of its own, with no launch bounds, as a user would write them. They are made from the
declarations in the headers, so a new call is checked without being named here. Its arguments are
the kernel's own, which keeps every path through it, and both kinds of channel.

    python3 registers.py COMPILER...

It writes its files to the current folder. registers.txt then has the count of every kernel.
"""

import re
import subprocess
import sys
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

INCLUDE = Path(__file__).resolve().parents[2] / "include"
MOST_REGISTERS = 64
STEP_DEPTH = 4

# Each kind of team, and the slice that such a team would take.
TEAMS = {
    "thread": ("ccomm_team_thread()", "threadIdx.x, blockDim.x"),
    "warp": ("ccomm_team_warp()", "threadIdx.x / 32, blockDim.x / 32"),
    "warps": (
        "ccomm_team_warps(threadIdx.x / 128 * 4, 4, threadIdx.x / 128 + 1)",
        "threadIdx.x / 128, blockDim.x / 128",
    ),
    "block": ("ccomm_team_block()", "blockIdx.x, gridDim.x"),
}

# These show that the check notices too many registers, and data that has left the registers.
CONTROLS = {
    "control_with_many_registers": """(volatile float *data) { float held[80];
        _Pragma("unroll") for (int i = 0; i < 80; i++) held[i] = data[i];
        _Pragma("unroll") for (int i = 0; i < 80; i++) data[i] = held[i]; }""",
    "control_with_local_memory": """(int *data, int count) { int held[256];
        _Pragma("unroll 1") for (int i = 0; i < count; i++) held[data[i]] = i;
        data[0] = held[data[count]]; }""",
}


@dataclass
class Call:
    result: str
    name: str
    parameters: list[tuple[str, str]]  # Each is a type and a name.

    def ends(self) -> str | None:
        """Gives the type of the batch, round, message or cursor that the call ends, if any."""
        is_end = re.search("_end|_close", self.name)
        return self.parameters[-1][0].removesuffix(" *") if is_end else None

    def nearest(self, candidates: Iterator["Call"]) -> "Call":
        """Picks the call of the same family, and then of the same direction."""

        def differences(other: Call) -> list[bool]:
            return [
                bool(re.search(trait, self.name)) != bool(re.search(trait, other.name))
                for trait in ("cursor", "receive|read")
            ]

        return min(candidates, key=differences)


@dataclass
class Usage:
    registers: int
    local_bytes: int

    def fits(self) -> bool:
        return self.registers <= MOST_REGISTERS and self.local_bytes == 0


@dataclass
class Kernel:
    """The source of one kernel, as it is put together."""

    calls: list[Call]
    team: str
    parameters: dict[str, str] = field(default_factory=dict)
    before: list[str] = field(default_factory=list)
    after: list[str] = field(default_factory=list)
    begun: set[str] = field(default_factory=set)
    uses_team: bool = False

    def end(self, call: Call, kind: str) -> None:
        last = call.nearest(each for each in self.calls if each.ends() == kind)
        self.after.insert(0, self.statement(last))

    def begin(self, call: Call, kind: str, name: str) -> None:
        """Surrounds the call with those that begin and end its batch, round, message or cursor."""
        if kind not in self.begun:
            first = call.nearest(each for each in self.calls if each.result == kind)
            self.before.append(f"{kind} {name} = {self.invoke(first)};")
            self.begun.add(kind)
            if call.ends() != kind:
                self.end(call, kind)

    def hold_vectors(self, name: str, is_input: bool) -> None:
        self.parameters["kept"] = "ccomm_vector_t *"
        each, kept = f"for (int i = 0; i < {STEP_DEPTH}; i++)", "kept[threadIdx.x + 1024 * i]"
        self.before.append(f"ccomm_vector_t {name}[{STEP_DEPTH}];")
        if is_input:
            self.before.append(f"{each} {name}[i] = {kept};")
        else:
            self.after.insert(0, f"{each} {kept} = {name}[i];")

    def argument(self, call: Call, kind: str, name: str) -> str:
        self.uses_team |= kind in ("ccomm_team_t", "ccomm_pipe_step_t")
        if kind == "ccomm_team_t":
            return "team"
        if kind == "ccomm_pipe_step_t":
            self.parameters["bytes"] = "uint64_t"
            return f"ccomm_pipe_first_step(team, bytes, {STEP_DEPTH})"
        if kind.endswith("ccomm_vector_t *"):
            self.hold_vectors(name, kind.startswith("const"))
        elif re.fullmatch(r"ccomm_\w+_(batch|round|message|cursor)_t \*", kind):
            self.begin(call, kind.removesuffix(" *"), name)
            return f"&{name}"
        else:
            self.parameters.setdefault(name, kind)
        return name

    def invoke(self, call: Call) -> str:
        arguments = [self.argument(call, *parameter) for parameter in call.parameters]
        return f"{call.name}({', '.join(arguments)})"

    def statement(self, call: Call) -> str:
        """Makes the call and stores its result, so that the compiler cannot leave that out."""
        if call.result == "void":
            return f"{self.invoke(call)};"
        self.parameters[f"of_{call.name}"] = f"{call.result} *"
        return f"of_{call.name}[threadIdx.x] = {self.invoke(call)};"

    def write(self, call: Call) -> str:
        use = self.statement(call)
        team = [f"ccomm_team_t team = {self.team};"] if self.uses_team else []
        parameters = ", ".join(f"{kind} {name}" for name, kind in self.parameters.items())
        return f"({parameters}) {{ {' '.join([*team, *self.before, use, *self.after])} }}"


def read_headers() -> str:
    text = "".join(path.read_text() for path in sorted(INCLUDE.glob("ccomm/device/*.h")))
    return " ".join(re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL).split())


def declared_calls(headers: str) -> Iterator[Call]:
    for result, name, text in re.findall(r"CCOMM_INLINE ([\w ]+[ *])(\w+)\(([^)]*)\);", headers):
        parameters = re.findall(r"(\w[\w ]*[ *])(\w+)(?:,|$)", text)
        yield Call(result.strip(), name, [(kind.strip(), each) for kind, each in parameters])


def write_kernels(calls: list[Call]) -> Iterator[tuple[str, str]]:
    # A call that begins something needs no kernel of its own, since that of its end has it.
    begun = {call.ends() for call in calls}
    for call in (each for each in calls if each.result not in begun):
        for kind, (team, part) in TEAMS.items():
            kernel = Kernel(calls, team)
            yield f"{call.name}_by_{kind}", kernel.write(call)
            if not kernel.uses_team:
                break
            # A slice means nothing to a call that has neither a length nor a buffer.
            if kernel.parameters.keys() & {"bytes", "send_bytes", "packets", "pipe"}:
                sliced = Kernel(calls, f"ccomm_team_slice({team}, {part})")
                yield f"{call.name}_by_sliced_{kind}", sliced.write(call)


def write_source(kernels: dict[str, str]) -> str:
    lines = (f'extern "C" __global__ void {name}{text}\n' for name, text in kernels.items())
    return "#include <ccomm/device.h>\n" + "".join(lines)


def measure(compiler: list[str], source: str) -> dict[str, Usage]:
    Path("registers.cu").write_text(source)
    flags = ["-std=c++17", "-gencode=arch=compute_90,code=sm_90", "-Xptxas=-v", f"-I{INCLUDE}"]
    command = [*compiler, *flags, "-c", "registers.cu", "-o", "registers.o"]
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if done.returncode != 0:
        sys.exit(done.stdout)
    usages = {}
    # A kernel's report goes on with the functions that it calls, each with a frame of its own.
    for report in done.stdout.split("Compiling entry function '")[1:]:
        registers = re.findall(r"Used (\d+) registers", report)
        local = re.findall(r"(\d+) bytes (?:stack frame|spill stores)", report)
        usages[report.partition("'")[0]] = Usage(int(registers[0]), max(map(int, local)))
    return usages


def called_names(text: str) -> set[str]:
    return set(re.findall(r"\b(ccomm_\w+) ?\(", text))


def objections(headers: str, kernels: dict[str, str], usages: dict[str, Usage]) -> Iterator[str]:
    # This search is looser than that for declarations, so it finds those that the other misses.
    for name in sorted(called_names(headers) - called_names("".join(kernels.values()))):
        yield f"{name} has no kernel: declare it as the other calls are"
    for name in CONTROLS:
        if usages[name].fits():
            yield f"the check does not notice {name}"
    for name in kernels:
        if not (usage := usages[name]).fits():
            yield f"{name} takes {usage.registers} registers and {usage.local_bytes} local bytes"


def main(compiler: list[str]) -> str | None:
    headers = read_headers()
    kernels = dict(write_kernels(list(declared_calls(headers))))
    usages = measure(compiler, write_source(kernels | CONTROLS))
    Path("registers.txt").write_text("".join(f"{usages[n].registers} {n}\n" for n in kernels))
    print(f"{len(kernels)} kernels, each held to {MOST_REGISTERS} registers")
    return "\n".join(objections(headers, kernels, usages)) or None


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
