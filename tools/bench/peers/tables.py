"""Lays out the best figures as Markdown tables."""

from collections.abc import Callable, Iterable, Iterator
from statistics import geometric_mean

from results import (
    ANY,
    CAPTURED,
    EAGER,
    EAGER_PLAIN,
    ORDERED,
    PEERS,
    PLAIN,
    Case,
    Cell,
    best_peer,
    lead,
)

KIB, MIB = 1 << 10, 1 << 20
COLUMNS = ["ccomm", "Floor", *PEERS]
MAIN_COLLECTIVES = ["all-reduce", "all-gather", "reduce-scatter"]
COLLECTIVES = [*MAIN_COLLECTIVES, "broadcast", "all-to-all", "grouped-sends"]
ORDER = [
    *["signal", "put", "packet", "pipe", "flagged", "put-bandwidth", "ring"],
    *["port-signal", "port-put", "port-rate", *COLLECTIVES],
]


def is_main(case: Case) -> bool:
    return case.benchmark in MAIN_COLLECTIVES and case.variant == ANY and case.type == "fp32"


GROUPS: dict[str, Callable[[Case], bool]] = {
    "all-reduce, all-gather and reduce-scatter, fp32, up to 64 MiB": lambda case: (
        is_main(case) and case.bytes <= 64 * MIB
    ),
    "the same at 256 MiB": lambda case: is_main(case) and case.bytes > 64 * MIB,
    "sums in bf16": lambda case: case.variant == ANY and case.type == "bf16",
    "broadcast": lambda case: (case.benchmark, case.variant) == ("broadcast", ANY),
    "all-to-all": lambda case: (case.benchmark, case.variant) == ("all-to-all", ANY),
    "grouped sends": lambda case: (case.benchmark, case.variant) == ("grouped-sends", ANY),
    PLAIN: lambda case: case.variant == PLAIN,
    CAPTURED: lambda case: case.variant == CAPTURED,
    EAGER_PLAIN: lambda case: case.variant == EAGER_PLAIN,
    EAGER: lambda case: case.variant == EAGER,
    ORDERED: lambda case: case.variant == ORDERED,
    "packets, 1 to 64 KiB": lambda case: case.benchmark == "packet" and case.bytes <= 64 * KIB,
    "a put by 32 blocks of 256": lambda case: (
        (case.benchmark, case.variant) == ("put-bandwidth", "32x256")
    ),
}


def name_size(size: int) -> str:
    return "" if size < KIB else f"{size // KIB} KiB" if size % MIB else f"{size // MIB} MiB"


def name(case: Case) -> str:
    """Leaves out a collective's variant."""
    details = [f"{case.ranks} ranks", case.type] if case.ranks else [case.variant]
    return ", ".join(filter(None, [f"`{case.benchmark}`", *details, name_size(case.bytes)]))


def three_digits(value: float) -> str:
    return f"{value:.0f}" if value >= 99.95 else f"{value:#.3g}"


def show_lead(ratio: float | None) -> str:
    return "" if ratio is None else f"{ratio:.2f}" if round(ratio, 2) >= 1 else f"**{ratio:.2f}**"


def show_figures(cell: Cell, columns: list[str]) -> list[str]:
    return [three_digits(cell[column].value) if column in cell else "" for column in columns]


def markdown(headings: list[str], alignments: str, rows: Iterable[list[str]]) -> Iterator[str]:
    """`alignments` has an l or an r for each column. A table with no rows is left out."""
    lines = ["| " + " | ".join(row) + " |" for row in [headings, *rows]]
    if len(lines) > 1:
        rule = "".join("|--:" if side == "r" else "|---" for side in alignments) + "|"
        yield from [lines[0], rule, *lines[1:], ""]


def summary(cells: dict[Case, Cell]) -> Iterator[str]:
    """A cell counts only if both ccomm and a peer have a figure for it."""
    rows = []
    for label, includes in GROUPS.items():
        leads = {case: ratio for case in filter(includes, cells) if (ratio := lead(cells[case]))}
        if leads:
            worst = min(leads, key=leads.__getitem__)
            peer = best_peer(cells[worst])
            mean = geometric_mean(leads.values())
            where = f"{name(worst)}, to {peer.column}" if peer else ""
            rows.append([label, str(len(leads)), show_lead(mean), show_lead(leads[worst]), where])
    return markdown(["Group", "Cells", "Mean lead", "Worst lead", "Worst cell"], "lrrrl", rows)


def device_api_table(cells: dict[Case, Cell]) -> Iterator[str]:
    cases = sorted((c for c in cells if not c.ranks), key=lambda case: ORDER.index(case.benchmark))
    rows = (
        [name(case), case.unit.replace("us", "µs")]
        + [*show_figures(cells[case], COLUMNS), show_lead(lead(cells[case]))]
        for case in cases
    )
    return markdown(["Case", "Unit", *COLUMNS, "Lead"], "ll" + "r" * (len(COLUMNS) + 1), rows)


def sorted_collectives(cells: dict[Case, Cell]) -> list[Case]:
    return sorted(
        (case for case in cells if case.ranks),
        key=lambda c: (c.variant, ORDER.index(c.benchmark), c.type != "fp32", c.ranks, c.bytes),
    )


def collectives_table(cells: dict[Case, Cell]) -> Iterator[str]:
    """Gives ccomm's time and lead in fp32 and any buffers, with a column for each size."""
    rows: dict[tuple[str, int], dict[int, str]] = {}
    for case in sorted_collectives(cells):
        if case.variant == ANY and case.type == "fp32":
            parts = [*show_figures(cells[case], ["ccomm"]), show_lead(lead(cells[case]))]
            row = rows.setdefault((case.benchmark, case.ranks), {})
            row[case.bytes] = " / ".join(filter(None, parts))
    sizes = sorted({size for row in rows.values() for size in row})
    return markdown(
        ["µs / lead", "Ranks", *map(name_size, sizes)],
        "l" + "r" * (len(sizes) + 1),
        (
            [f"`{benchmark}`", str(ranks), *(row.get(size, "") for size in sizes)]
            for (benchmark, ranks), row in rows.items()
        ),
    )


def every_collective(cells: dict[Case, Cell]) -> Iterator[str]:
    """Gives every cell, with the settings that won it."""
    columns = ["ccomm", "MSCCL++", "NCCL"]
    rows = []
    for case in sorted_collectives(cells):
        cell = cells[case]
        peer = best_peer(cell)
        figures = [*show_figures(cell, columns), show_lead(lead(cell))]
        settings = [cell["ccomm"].setting, peer.setting if peer else ""]
        rows.append([name(case), case.variant, *figures, *settings])
    headings = ["µs", "Variant", *columns, "Lead", "ccomm's setting", "The best peer's"]
    return markdown(headings, "llrrrrll", rows)
