"""Plots the latency and bandwidth in what `ccomm-bench --json` printed."""

# scripts/plot runs this file where nothing is built, so it imports nothing from the package.

import argparse
import json
import math
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from matplotlib.axes import Axes

FORMAT = 1
MOST_TICKS = 10
MARKERS = "osD^vPX"

Curve = dict[int, list[float]]


class InputError(Exception):
    """A mistake of the user's, which needs no traceback."""


@dataclass(frozen=True)
class Row:
    source: str
    benchmark: str
    variant: str
    link: str
    model: str
    ranks: int
    started_as: str
    device_name: str
    ranks_on_device: int
    size: int
    blocks: int
    unit: str
    figure: float | None
    floor: float | None


@dataclass
class Series:
    figures: Curve = field(default_factory=lambda: defaultdict(list))
    floors: Curve = field(default_factory=lambda: defaultdict(list))


@dataclass
class Panel:
    title: str
    x_label: str
    y_label: str
    series: dict[str, Series] = field(default_factory=lambda: defaultdict(Series))

    def add(self, name: str, x: int, row: Row) -> None:
        if row.figure:
            self.series[name].figures[x].append(row.figure)
        if row.figure and row.floor:
            self.series[name].floors[x].append(row.floor)


def optional_figure(value: Any) -> float | None:
    if value is not None and not 0 <= value < math.inf:
        raise ValueError(value)
    return None if value is None else float(value)


def count_of(value: Any) -> int:
    if not isinstance(value, int) or not 0 <= value < 2**63:
        raise ValueError(value)
    return value


def text_of(value: Any) -> str:
    if not isinstance(value, str | None):
        raise TypeError(value)
    return value or ""


def parse_row(source: str, members: dict[str, Any]) -> Row:
    if members["format"] != FORMAT:
        raise InputError(f"has format {members['format']}, and this command reads {FORMAT}")
    if members["wrong"]:
        raise InputError("had wrong data, so its times mean nothing: run it again")
    unit = text_of(members["unit"])
    return Row(
        source=source,
        benchmark=text_of(members["benchmark"]),
        variant=text_of(members["variant"]),
        link=text_of(members["link"]),
        model=text_of(members.get("model")),
        ranks=count_of(members["ranks"]),
        started_as=text_of(members["started_as"]),
        device_name=text_of(members["device_name"]),
        ranks_on_device=count_of(members["ranks_on_device"]),
        size=count_of(members["bytes"]),
        blocks=count_of(members["blocks"]),
        unit=unit,
        figure=optional_figure(members["value" if unit else "median_us"]),
        floor=optional_figure(members["floor_value" if unit else "floor_us"]),
    )


def read_rows(name: str) -> Iterator[Row]:
    try:
        text = sys.stdin.read() if name == "-" else Path(name).read_text(encoding="utf-8")
    except (OSError, UnicodeError) as error:
        raise InputError(f"cannot read {name}: {error}") from error
    for number, line in enumerate(text.splitlines(), 1):
        try:
            if line.strip():
                yield parse_row(name, json.loads(line))
        except InputError as error:
            raise InputError(f"{name}, line {number}, {error}") from error
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(
                f"{name}, line {number}, is not a result: give what `ccomm-bench --json` printed"
            ) from error


def size_text(size: float) -> str:
    for unit in ("", "K", "M"):
        if size < 1024:
            return f"{size:.4g}{unit}"
        size /= 1024
    return f"{size:.4g}G"


def differ(values: Iterable[object]) -> bool:
    return len(set(values)) > 1


def shows_variant(row: Row, kin: list[Row]) -> bool:
    if counts_blocks(row):
        return False
    if row.link:
        return differ(other.variant for other in kin)
    # A collective chooses its algorithm by size. Its first row at each size makes one curve.
    place = (row.source, row.ranks, row.size)
    first = next(other for other in kin if (other.source, other.ranks, other.size) == place)
    return row.variant != first.variant


def series_name(row: Row, rows: list[Row]) -> str:
    """Names only what tells a row from the others."""
    kin = [other for other in rows if other.benchmark == row.benchmark]
    parts = [
        row.benchmark,
        row.variant if shows_variant(row, kin) else "",
        row.variant.partition(", ")[2] if counts_blocks(row) else "",
        row.link if row.link not in ("memory", "modelled") else "",
        f"modelled at {row.model}" if row.model else "",
        f"{row.ranks} ranks" if differ(other.ranks for other in rows) else "",
        row.started_as if differ(other.started_as for other in rows) else "",
        row.device_name if differ(other.device_name for other in rows) else "",
        row.source if differ(other.source for other in kin) else "",
    ]
    return ", ".join(part for part in parts if part)


def counts_blocks(row: Row) -> bool:
    return row.variant.startswith(f"{row.blocks} block")


def make_panels(rows: list[Row]) -> list[Panel]:
    latency = Panel("Latency, one way", "bytes", "µs")
    by_blocks = Panel("Bandwidth by blocks", "blocks", "GB/s")
    by_size = Panel("Bandwidth by size", "bytes", "GB/s")
    for row in rows:
        if row.size == 0:
            continue
        name = series_name(row, rows)
        if not row.unit:
            latency.add(name, row.size, row)
        elif row.unit.startswith("GB/s") and counts_blocks(row):
            by_blocks.add(f"{name}, {size_text(row.size)}", row.blocks, row)
        elif row.unit.startswith("GB/s"):
            by_size.add(name, row.size, row)
    return [panel for panel in (latency, by_blocks, by_size) if panel.series]


def draw_curve(axes: "Axes", curve: Curve, **style: Any) -> None:
    xs = sorted(curve)
    axes.plot(xs, [median(curve[x]) for x in xs], **style)


def draw_panel(axes: "Axes", panel: Panel) -> None:
    from matplotlib.ticker import FormatStrFormatter, LogLocator, NullFormatter

    for index, (name, series) in enumerate(panel.series.items()):
        colour = f"C{index}"
        marker = MARKERS[index % len(MARKERS)]
        draw_curve(axes, series.figures, color=colour, marker=marker, markersize=4, label=name)
        draw_curve(axes, series.floors, color=colour, marker="_", linestyle=":", linewidth=1.2)
    if any(series.floors for series in panel.series.values()):
        axes.plot([], [], color="grey", linestyle=":", label="floor: the same with no library")

    xs = sorted({x for series in panel.series.values() for x in series.figures})
    ticks = xs[:: -(-len(xs) // MOST_TICKS)]
    axes.set_xscale("log", base=2)
    axes.set_xticks(ticks, [size_text(x) for x in ticks])
    axes.set_yscale("log")
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(FormatStrFormatter("%g"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set(title=panel.title, xlabel=panel.x_label, ylabel=panel.y_label)
    axes.grid(alpha=0.3)
    axes.legend(fontsize="small", loc="upper center", bbox_to_anchor=(0.5, -0.16), frameon=False)


def describe_hardware(row: Row) -> str:
    if row.ranks_on_device == row.ranks:
        return f"{row.ranks} ranks ({row.started_as}) on one {row.device_name}"
    return f"{row.ranks} ranks ({row.started_as}), {row.device_name}"


def draw(rows: list[Row], output: str) -> None:
    panels = make_panels(rows)
    if not panels:
        raise InputError("no row has a latency or a bandwidth: try `ccomm-bench put --json`")
    try:
        from matplotlib.figure import Figure
    except ImportError as error:
        raise InputError("it needs Matplotlib: pip install matplotlib") from error

    legend_lines = max(len(panel.series) for panel in panels) + 1
    figure = Figure(figsize=(4.8 * len(panels), 4 + 0.18 * legend_lines), layout="constrained")
    figure.suptitle("; ".join(dict.fromkeys(map(describe_hardware, rows))), wrap=True)
    for index, panel in enumerate(panels, 1):
        draw_panel(figure.add_subplot(1, len(panels), index), panel)
    try:
        figure.savefig(output, dpi=110)
    except (OSError, ValueError) as error:
        raise InputError(f"cannot write {output}: {error}") from error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", nargs="+", help="files of results, or - for standard input")
    parser.add_argument("-o", "--output", required=True, help="a .png, .svg or .pdf to write")
    arguments = parser.parse_args()
    try:
        draw([row for name in arguments.results for row in read_rows(name)], arguments.output)
    except InputError as error:
        print(f"{Path(sys.argv[0]).stem}: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
