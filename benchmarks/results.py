"""The rows of a run as the table and the chart of the docs."""

import os
import platform
import re
from pathlib import Path

from benchmarks.measure import Row

_RESULTS = re.compile(r"(<!-- results -->\n).*(<!-- end of results -->)", re.DOTALL)


def table(rows: list[Row]) -> str:
    lines = ["| Job | capflow | Against | Its cost | Ratio | Target |", "| --- | ---: | --- | ---: | ---: | --- |"]
    for row in rows:
        target = "" if row.target is None else f"{_figure(row.target)}x{'' if row.ratio >= row.target else ', missed'}"
        ours, theirs = (f"{_figure(cost)} {row.unit}" for cost in (row.capflow_cost, row.peer_cost))
        lines.append(f"| {row.job} | {ours} | {row.peer} | {theirs} | {_figure(row.ratio)}x | {target} |")
    return "\n".join(lines)


def write_results(rows: list[Row], docs: Path) -> None:
    machine = f"{os.cpu_count()} cores, {platform.system()} on {platform.machine()}, Python {platform.python_version()}"
    page = docs / "benchmarks.md"
    results = f"Measured on {machine}.\n\n{table(rows)}\n"
    page.write_text(_RESULTS.sub(lambda found: found[1] + results + found[2], page.read_text("utf-8")), "utf-8")
    _chart([row for row in rows if (row.target or 0) > 1], docs / "benchmarks.png")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def _chart(rows: list[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure((10, 0.42 * len(rows) + 1), dpi=110, layout="constrained")
    axes = figure.subplots()
    names = [f"{row.job}\nagainst {row.peer}" for row in rows]
    bars = axes.barh(names, [row.ratio - 1 for row in rows], left=1, color="#3f6fd8", height=0.6)
    ends = [max(row.ratio, row.target or 0) for row in rows]
    for bar, row, end in zip(bars, rows, ends, strict=True):
        axes.text(end * 1.06, bar.get_center()[1], f"{_figure(row.ratio)}x", va="center")
    axes.scatter([row.target for row in rows], names, marker="|", s=300, color="black", label="target", zorder=3)
    axes.set(xscale="log", xlim=(1, 1.6 * max(ends)), xlabel="the peer's time or memory, divided by capflow's")
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.tick_params(axis="y", labelsize=8, length=0)
    axes.spines[["top", "right"]].set_visible(False)
    axes.invert_yaxis()
    axes.legend(loc="upper right", frameon=False)
    figure.savefig(path)
