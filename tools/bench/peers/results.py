"""Reads the figures in the logs, and finds each library's best one in each cell."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

LIBRARIES = {"ccomm": "ccomm", "mscclpp": "MSCCL++", "nvshmem": "NVSHMEM", "nccl": "NCCL"}
PEERS = ["MSCCL++", "NVSHMEM", "NCCL"]
SIZED = ["put", "packet", "pipe", "flagged", "port-put"]

# A collective is compared in several ways, which are the variants of its cells.
ANY = "any buffers"
PLAIN = "plain buffers"
CAPTURED = "plain buffers that peers register at capture"
EAGER = "eager, any buffers"
EAGER_PLAIN = "eager, plain buffers"
ORDERED = "ordered replays"


@dataclass(frozen=True)
class Case:
    benchmark: str
    variant: str
    bytes: int
    unit: str
    ranks: int = 0  # This and the type are given only for a collective.
    type: str = ""


@dataclass(frozen=True)
class Figure:
    case: Case
    column: str
    value: float
    setting: str = ""


Cell = dict[str, Figure]  # By column.


def objects(text: str) -> Iterator[dict[str, str]]:
    """Passes over other lines, and one that a failure has cut short."""
    for line in text.splitlines():
        try:
            if line.startswith("{"):
                yield json.loads(line)
        except json.JSONDecodeError:
            continue


def figures_of(figure: Figure) -> Iterator[Figure]:
    """The row `flagged` allows any way to send data with its flags, with a barrier or without."""
    case = figure.case
    yield figure if case.benchmark in SIZED else replace(figure, case=replace(case, bytes=0))
    if case.benchmark in ("packet", "pipe"):
        yield replace(figure, case=replace(case, benchmark="flagged"))


def read_device_api(text: str, column: str) -> Iterator[Figure]:
    for row in objects(text):
        case = Case(row["benchmark"], row["variant"], int(row["bytes"]), row["unit"])
        yield from figures_of(Figure(case, column, float(row["value"]), row["setting"]))


def read_floors(text: str) -> Iterator[Figure]:
    """Gives ccomm-bench's floors under the names that the drivers have for the same work."""
    for row in objects(text):
        benchmark, variant = row["benchmark"], row["variant"]
        if not row["floor_us"] or row["wrong"]:
            continue
        if benchmark in ("put", "packet", "pipe"):
            variant = ""
        elif benchmark == "put-bandwidth":
            variant = f"{row['blocks']}x{row['floor_threads']}"
        elif benchmark == "port-rate":
            variant = f"{row['link']} {variant.removesuffix(' 1x1')}"
        elif benchmark.startswith("port-"):
            variant = f"{row['link']}, {variant}".removesuffix(", flag on device")
        unit = (row["unit"] or "us").replace(" requests", "")
        case = Case(benchmark, variant, int(row["bytes"]), unit)
        yield from figures_of(Figure(case, "Floor", float(row["floor_value"] or row["floor_us"])))


def variants_of(row: dict[str, str], column: str, mode: str) -> list[str]:
    """Gives the comparisons in which a collective's figure may take part."""
    is_plain = row["buffers"] == "plain"
    if mode == "ordered":
        return [ORDERED]
    if row["launch"] == "eager":
        return [EAGER, EAGER_PLAIN] if is_plain else [EAGER]
    if is_plain and mode != "capture":
        return [ANY, PLAIN, CAPTURED]
    # MSCCL++ registers any operand by itself, when the call is captured.
    return [ANY, CAPTURED] if is_plain or column == "MSCCL++" else [ANY]


def read_collectives(text: str, column: str, mode: str) -> Iterator[Figure]:
    """`mode` is the last part of the run's name: `capture`, `ordered`, or nothing."""
    for row in objects(text):
        setting = f"{'registered at capture' if mode == 'capture' else row['buffers']}, "
        for variant in variants_of(row, column, mode):
            size, ranks = int(row["bytes"]), int(row["ranks"])
            case = Case(row["benchmark"], variant, size, "us", ranks, row["type"])
            yield Figure(case, column, float(row["us"]), setting + row["setting"])


def read_log(name: str, text: str) -> Iterator[Figure]:
    match name.split("."):
        case ["floors", _]:
            yield from read_floors(text)
        case [_, library]:
            yield from read_device_api(text, LIBRARIES[library])
        case [_, _, library, *mode]:
            yield from read_collectives(text, LIBRARIES[library], "".join(mode))


def speed(figure: Figure) -> float:
    return 1 / figure.value if figure.case.unit == "us" else figure.value


def best_figures(figures: Iterable[Figure]) -> dict[Case, Cell]:
    """Leaves out the cells for which ccomm has no figure."""
    cells: dict[Case, Cell] = {}
    for figure in figures:
        cell = cells.setdefault(figure.case, {})
        cell[figure.column] = max(cell.get(figure.column, figure), figure, key=speed)
    return {case: cell for case, cell in cells.items() if "ccomm" in cell}


def best_peer(cell: Cell) -> Figure | None:
    return max((cell[peer] for peer in PEERS if peer in cell), key=speed, default=None)


def lead(cell: Cell) -> float | None:
    """How many times as fast as the best peer ccomm is."""
    peer = best_peer(cell)
    return speed(cell["ccomm"]) / speed(peer) if peer else None
