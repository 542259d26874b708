"""Reads figures from what the measuring programs print, and lays them out as one table."""

import json
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from statistics import geometric_mean

PEERS = ["MSCCL++", "NVSHMEM", "NCCL"]
COLUMNS = ["ccomm", "Floor", *PEERS]
COLLECTIVES = ["all-reduce", "all-gather", "reduce-scatter"]
SIZED = ["put", "packet", "pipe", "flagged", "port-put", *COLLECTIVES]
ORDER = [
    *["signal", "put", "packet", "pipe", "flagged", "put-bandwidth", "ring"],
    *["port-signal", "port-put", "port-rate", *COLLECTIVES],
]
# Size, count, type, operation and root; then time, two bandwidths and errors, out of place and in.
NCCL_TESTS_ROW = re.compile(r" *(\d+) +\d+ +\w+ +\w+ +-?\d+" + r" +(\S+) +\S+ +\S+ +(\S+)" * 2)


@dataclass(frozen=True)
class Case:
    benchmark: str
    variant: str
    bytes: int
    unit: str


@dataclass(frozen=True)
class Figure:
    case: Case
    column: str
    value: float


def objects(text: str) -> Iterator[dict[str, str]]:
    return (json.loads(line) for line in text.splitlines() if line.startswith("{") and "}" in line)


def figures_of(case: Case, column: str, value: float) -> Iterator[Figure]:
    """The row `flagged` allows any way to send data with its flags, with a barrier or without."""
    yield Figure(case if case.benchmark in SIZED else replace(case, bytes=0), column, value)
    if case.benchmark in ("packet", "pipe"):
        yield Figure(replace(case, benchmark="flagged"), column, value)


def read_driver(text: str, column: str) -> Iterator[Figure]:
    for row in objects(text):
        case = Case(row["benchmark"], row["variant"], int(row["bytes"]), row["unit"])
        yield from figures_of(case, column, float(row["value"]))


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
            variant = row["link"]
        unit = (row["unit"] or "us").replace(" requests", "")
        case = Case(benchmark, variant, int(row["bytes"]), unit)
        yield from figures_of(case, "Floor", float(row["floor_value"] or row["floor_us"]))


def read_nccl_tests(text: str, column: str, benchmark: str, ranks: str) -> Iterator[Figure]:
    for row in map(NCCL_TESTS_ROW.match, text.splitlines()):
        if row and row[3] == row[5] == "0":
            case = Case(benchmark, f"{ranks} ranks", int(row[1]), "us")
            yield Figure(case, column, float(row[2]))


def speed(case: Case, value: float) -> float:
    return 1 / value if case.unit == "us" else value


def lead(case: Case, cells: dict[str, float]) -> float | None:
    """How many times as fast as the best peer ccomm is."""
    peers = [speed(case, cells[peer]) for peer in PEERS if peer in cells]
    return speed(case, cells["ccomm"]) / max(peers) if peers else None


def name(case: Case) -> str:
    mebibytes, kibibytes = divmod(case.bytes >> 10, 1024)
    size = f"{case.bytes >> 10} KiB" if kibibytes else f"{mebibytes} MiB" if mebibytes else ""
    return ", ".join(filter(None, [f"`{case.benchmark}`", case.variant, size]))


def three_digits(value: float | None) -> str:
    return "" if value is None else f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def line(label: str, unit: str, cells: dict[str, float], ratio: float | None) -> str:
    shown = "" if ratio is None else f"{ratio:.2f}" if round(ratio, 2) >= 1 else f"**{ratio:.2f}**"
    values = [three_digits(cells.get(column)) for column in COLUMNS]
    return "| " + " | ".join([label, unit.replace("us", "µs"), *values, shown]) + " |"


def best_figures(figures: Iterable[Figure]) -> dict[Case, dict[str, float]]:
    rows: dict[Case, dict[str, float]] = {}
    for figure in figures:
        cells = rows.setdefault(figure.case, {})
        known = cells.get(figure.column)
        if known is None or speed(figure.case, figure.value) > speed(figure.case, known):
            cells[figure.column] = figure.value
    return {case: cells for case, cells in rows.items() if "ccomm" in cells}


def mean_line(label: str, rows: dict[Case, dict[str, float]]) -> str:
    """A library that lacks a size gets no mean, since it would not be comparable."""
    means = {
        column: geometric_mean(cells[column] for cells in rows.values())
        for column in COLUMNS
        if all(column in cells for cells in rows.values())
    }
    return line(f"{label}, geometric mean", "us", means, lead(next(iter(rows)), means))


def table(figures: Iterable[Figure]) -> Iterator[str]:
    groups: dict[tuple[str, str], dict[Case, dict[str, float]]] = {}
    for case, cells in best_figures(figures).items():
        groups.setdefault((case.benchmark, case.variant), {})[case] = cells
    yield "| " + " | ".join(["Case", "Unit", *COLUMNS, "Lead"]) + " |"
    yield "|---|---" + "|--:" * (len(COLUMNS) + 1) + "|"
    for benchmark, variant in sorted(groups, key=lambda group: ORDER.index(group[0])):
        rows = groups[benchmark, variant]
        for case, cells in rows.items():
            yield line(name(case), case.unit, cells, lead(case, cells))
        if benchmark in COLLECTIVES:
            yield mean_line(f"`{benchmark}`, {variant}", rows)
