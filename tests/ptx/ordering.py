"""Holds the PTX of ordering.cu to the rules in ordering.txt.

Each kernel becomes a graph of its instructions, with the functions that it calls inlined. Pointers
are followed back to the named constants of ordering.cu, so that an instruction gets a name such as
st.release.sys@outbox. The rules speak of those names and of the paths between them. So they hold
however the compiler arranges branches, and whatever other work a call does.

    python3 ordering.py FILE.ptx [KERNEL...]   checks, or prints the steps of those kernels
"""

import re
import struct
import sys
from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cache, cached_property
from pathlib import Path

START = -1
ACCESSES = {"ld", "st", "atom", "red"}
QUALIFIERS = {"relaxed", "acquire", "release", "acq_rel", "volatile", "nc", "cta", "gpu", "sys"}
# The operands of each instruction through which a pointer can pass into its result.
CARRIERS = {"mov": [1], "cvta": [1], "add": [1, 2], "sub": [1], "selp": [1, 2], "mad": [3]}
FENCES = {"membar.sys": "fence.sys", "membar.gl": "fence.gpu", "membar.cta": "fence.cta"}


@dataclass
class Instruction:
    opcode: list[str]
    operands: list[str] = field(default_factory=list)
    guard: str = ""


@dataclass
class Field:
    is_pointer: bool
    name: str
    offsets: range


@dataclass
class Kernel:
    steps: dict[int, list[str]]  # An instruction has several names if it may touch several places.
    successors: dict[int, set[int]]

    @cached_property
    def places(self):
        """Gives the instructions of each name. Thousands of them have a few dozen names."""
        places = defaultdict(set)
        for at, names in self.steps.items():
            for name in names:
                places[name].add(at)
        return places


def parse_body(body):
    body = re.sub(r"//.*", "", body)
    body = re.sub(r"(\$\w+):", r"label \1;", body)
    for statement in body.split(";"):
        found = re.fullmatch(r"[\s{}]*(?:@(!?\S+)\s+)?([a-z][\w.:]*)\s*(.*)", statement, re.DOTALL)
        if found:
            operands = re.findall(r"\{[^}]*\}|\[[^]]*\]|\([^)]*\)|[^,\s]+", found[3])
            yield Instruction(found[2].split("."), operands, found[1] or "")


def split_address(operand):
    base, _, offset = operand.strip("[]").partition("+")
    return base, int(offset or 0)


def elements(operand):
    return re.findall(r"[^{},\s]+", operand)


def zip_parameter(opcode, registers, address):
    """Pairs each register with a name for its place in a parameter, the same on both sides."""
    parameter, offset = split_address(address)
    parameter = re.sub(r".*_param_", "param", parameter)
    for index, register in enumerate(elements(registers)):
        yield register, f"%{parameter}_{offset + index * int(opcode[-1][1:]) // 8}"


def inline(functions, name, scope=""):
    """Gives a function's code. Each call has its own registers, and parameters become moves."""

    def rename(text):
        return re.sub(r"[%$][\w$]+", lambda found: found[0] + scope, text)

    calls = 0
    for each in functions[name]:
        opcode, guard = each.opcode, rename(each.guard)
        operands = [rename(operand) for operand in each.operands]
        callee = f"{scope}/{calls}"
        if opcode[0] == "call":
            target = next(operand for operand in operands if operand[0] != "(")
            if target in functions:
                yield from inline(functions, target, callee)
            calls += 1
        elif opcode[0] == "ret":
            yield Instruction(["bra"], ["$return" + scope], guard)
        elif opcode[:2] == ["st", "param"]:
            for register, slot in zip_parameter(opcode, operands[1], operands[0]):
                yield Instruction(["mov"], [slot + callee, register])
        elif opcode[:2] == ["ld", "param"]:
            for register, slot in zip_parameter(opcode, operands[0], operands[1]):
                yield Instruction(["mov"], [register, slot + scope])
        else:
            yield Instruction(opcode, operands, guard)
    yield Instruction(["label"], ["$return" + scope])


def find_constants(code):
    """Finds the registers of one known value, such as a `release` that a caller passes as true."""
    definitions = defaultdict(list)
    for each in code:
        if each.operands and each.opcode[0] != "st":
            for register in elements(each.operands[0]):
                definitions[register].append(each)
    known = {}
    for register, (each, *others) in definitions.items():
        values = [
            int(operand) if operand.lstrip("-").isdigit() else known.get(operand)
            for operand in each.operands[1:]
        ]
        if others or each.guard or not values or None in values:
            continue
        match each.opcode:
            case ["mov" | "cvt", *_] if len(values) == 1 and 0 <= values[0] < 128:
                known[register] = values[0]
            case ["and", *_]:
                known[register] = values[0] & values[1]
            case ["setp", "eq" | "ne" as comparison, _]:
                known[register] = int((values[0] == values[1]) == (comparison == "eq"))
    return known


def find_successors(code):
    known = find_constants(code)
    labels = {each.operands[0]: at for at, each in enumerate(code) if each.opcode == ["label"]}
    successors = defaultdict(set)
    for at, each in enumerate(code[:-1]):
        value = known.get(each.guard.lstrip("!"))
        runs = not each.guard or (None if value is None else value != each.guard.startswith("!"))
        if each.opcode[0] != "bra" or not runs:
            successors[at].add(at + 1)
        if each.opcode[0] == "bra" and runs is not False:
            successors[at].add(labels[each.operands[0]])
        # An instruction with a predicate may do nothing, so a path leads around it.
        if each.opcode[0] != "bra" and not runs:
            for earlier in range(at - 1, -1, -1):
                successors[earlier].add(at + 1)
                if not code[earlier].guard:
                    break
    return successors


class Pointers:
    """The objects to which each register may point at one instruction, and where in them."""

    def __init__(self, sizes, fields):
        self.sizes, self.fields = sizes, fields
        self.targets = {name: {(name, 0)} for name in sizes}

    def moved(self, register, by):
        """Objects may be arrays, so an offset counts from the start of its element."""
        targets = self.targets.get(register, ())
        return {(name, (at + by) % self.sizes.get(name, 1)) for name, at in targets}

    def field_at(self, name, offset, is_pointer):
        for each in self.fields[name]:
            if each.is_pointer == is_pointer and offset in each.offsets:
                return each.name
        return None

    def results(self, each):
        kind, operands = each.opcode[0], each.operands
        if kind in CARRIERS:
            by = int(operands[-1]) if kind == "add" and re.fullmatch(r"-?\d+", operands[-1]) else 0
            yield operands[0], set().union(*(self.moved(operands[i], by) for i in CARRIERS[kind]))
        elif kind == "ld" and each.opcode[-1].endswith("64"):
            base, offset = split_address(operands[1])
            for index, register in enumerate(elements(operands[0])):
                names = (self.field_at(*at, True) for at in self.moved(base, offset + 8 * index))
                yield register, {(name, 0) for name in names if name}

    def follow(self, each):
        for register, targets in list(self.results(each)):
            old = self.targets.pop(register, set())
            if new := targets | old if each.guard else targets:
                self.targets[register] = new

    def places(self, operand):
        targets = self.moved(*split_address(operand))
        return {self.field_at(name, at, False) or name for name, at in targets} or {"unknown"}


def name_steps(each, pointers):
    kind, text = each.opcode[0], ".".join(each.opcode)
    if kind in ACCESSES and not {"const", "local", "shared"} & set(each.opcode):
        operation = ".".join([kind, *(word for word in each.opcode if word in QUALIFIERS)])
        address = next(operand for operand in each.operands if operand[0] == "[")
        return [f"{operation}@{place}" for place in sorted(pointers.places(address))]
    if kind in ("bar", "barrier") and "arrive" not in each.opcode:
        return ["barrier.warp" if "warp" in each.opcode else "barrier"]
    if kind in ("fence", "membar"):
        return [FENCES.get(text) or re.sub(r"\.(acq_rel|sc)", "", text)]
    if "wait_group" in each.opcode:
        return [f"{text}.{each.operands[0]}"]
    return [text] if kind in ("cp", "mbarrier") else []


def in_running_order(successors):
    """Gives the instructions that can run, each after all that lead to it, apart from loops."""
    finished, seen, path = [], {0}, [0]
    while path:
        following = min(successors[path[-1]] - seen, default=None)
        if following is None:
            finished.append(path.pop())
        else:
            seen.add(following)
            path.append(following)
    return reversed(finished)


def contract(steps, successors):
    """Gives the paths among the steps alone."""
    near = {}
    for step in steps:
        seen, pending = set(), list(successors[step])
        while pending:
            at = pending.pop()
            if at not in seen:
                seen.add(at)
                pending += [] if at in steps else successors[at]
        near[step] = seen & steps.keys()
    return near


def read_fields(ptx):
    """Reads the arrays that POINTER and WORD define in ordering.cu."""
    sizes, fields = {}, defaultdict(list)
    for kind, owner, name, data in re.findall(r"(pointer|word)__(\w+)__(\w+)\[6\] = \{(.*)\}", ptx):
        raw = bytes(int(byte) for byte in data.split(",")).ljust(6, b"\0")
        sizes[owner], offset, length = struct.unpack("<3H", raw)
        fields[owner].append(Field(kind == "pointer", name, range(offset, offset + length)))
    return sizes, fields


def build_kernel(code, pointers):
    successors = find_successors(code)
    steps = {START: ["start"]}
    arriving = {0: pointers.targets}
    for at in in_running_order(successors):
        pointers.targets = arriving.pop(at)
        if names := name_steps(code[at], pointers):
            steps[at] = names
        pointers.follow(code[at])
        for following in successors[at]:
            if following in arriving:
                joined = arriving[following]
                for register, targets in pointers.targets.items():
                    joined[register] = joined.get(register, set()) | targets
            else:
                alone = len(successors[at]) == 1
                arriving[following] = pointers.targets if alone else dict(pointers.targets)
    successors[START] = {0}
    return Kernel(steps, contract(steps, successors))


def read_kernels(ptx):
    functions, entries = {}, []
    for text in re.split(r"^(?=(?:\.\w+ )?\.(?:entry|func)\b)", ptx, flags=re.MULTILINE)[1:]:
        heading, _, body = text.partition("\n{")
        if ";" not in heading:
            name = re.search(r"(\w+)\(", heading)[1]
            functions[name] = list(parse_body(body))
            entries += [name] if ".entry" in heading else []
    layout = read_fields(ptx)
    codes = {name: list(inline(functions, name)) for name in entries}
    return {name: build_kernel(code, Pointers(*layout)) for name, code in codes.items()}


@cache
def matches(name, pattern):
    return any(fnmatchcase(name, choice) for choice in pattern.split("|"))


def select(kernel, pattern):
    return set().union(*(at for name, at in kernel.places.items() if matches(name, pattern)))


def reach(kernel, sources, avoided):
    seen, pending = set(), set(sources)
    while pending:
        new = kernel.successors[pending.pop()] - seen - avoided
        seen |= new
        pending |= new
    return seen


def objection(kernel, rule):
    """Says how the kernel breaks the rule, if it does."""
    match rule.split():
        case ["has", pattern]:
            return None if select(kernel, pattern) else "it has none"
        case ["lacks", pattern]:
            return "it has one" if select(kernel, pattern) else None
        case ["every", pattern, "is", allowed]:
            names = {name for name in kernel.places if matches(name, pattern)}
            wrong = [n for n in names if not matches(n.split("@")[0], allowed)]
            return f"it has {min(wrong)}" if wrong else None
        case ["between", first, "and", last, "lies", middle]:
            sources, targets = select(kernel, first), select(kernel, last)
            if not reach(kernel, sources, set()) & targets:
                return "no path leads from the one to the other"
            avoids = reach(kernel, sources, select(kernel, middle)) & targets
            return "a path avoids it" if avoids else None
        case [first, "precedes", last]:
            sources, targets = select(kernel, first), select(kernel, last)
            if not reach(kernel, sources, set()) & targets:
                return "no path leads from the one to the other"
            return "a path leads back" if reach(kernel, targets, set()) & sources else None
    raise ValueError(f"this is no rule: {rule}")


def read_rules(kernels):
    """Gives each kernel's rules."""
    rules, chosen = defaultdict(list), set()
    for line in Path(__file__).with_suffix(".txt").read_text().splitlines():
        if not line.strip() or line.lstrip().startswith("#"):
            continue
        if line[0] == " ":
            for name in chosen:
                rules[name].append(line.strip())
            continue
        chosen = set()
        for pattern in line.split():
            named = {name for name in kernels if matches(name, pattern.lstrip("!"))}
            if not named:
                raise ValueError(f"no kernel is named {pattern}")
            chosen = chosen - named if pattern[0] == "!" else chosen | named
    return rules


def breaches(kernel, rules):
    return (f"{rule}: {why}" for rule in rules if (why := objection(kernel, rule)))


def check(kernels):
    """Gives the broken rules of each kernel that has any."""
    rules = read_rules(kernels)
    broken = {name: list(breaches(kernel, rules[name])) for name, kernel in kernels.items()}
    return {name: lines for name, lines in broken.items() if lines}


def describe(broken):
    return "".join(f"\n{name} breaks: {line}" for name, lines in broken.items() for line in lines)


if __name__ == "__main__":
    compiled = read_kernels(Path(sys.argv[1]).read_text())
    for wanted in sys.argv[2:]:
        print(wanted, *("|".join(names) for names in compiled[wanted].steps.values()), sep="\n  ")
    sys.exit(describe(check(compiled)).strip() or None)
