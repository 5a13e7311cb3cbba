"""The rows of a part as a table, and their place in docs/benchmarks.md."""

import re
from pathlib import Path

from benchmarks.measure import Row

PAGE = Path(__file__).parents[1] / "docs" / "benchmarks.md"


def table(rows: list[Row]) -> str:
    lines = ["| Job | capflow | Against | Its cost | Ratio |", "| --- | ---: | --- | ---: | ---: |"]
    for row in rows:
        theirs = ratio = ""
        if row.peer_cost is not None:
            theirs, ratio = f"{_figure(row.peer_cost)} {row.unit}", f"{_figure(row.peer_cost / row.capflow_cost)}x"
        lines.append(f"| {row.job} | {_figure(row.capflow_cost)} {row.unit} | {row.peer} | {theirs} | {ratio} |")
    return "\n".join(lines)


def write_results(part: str, rows: list[Row]) -> None:
    """Replace what stands between the part's two marks."""
    marks = re.compile(rf"(<!-- {part} -->\n).*?(<!-- end -->)", re.DOTALL)
    PAGE.write_text(marks.sub(lambda found: f"{found[1]}{table(rows)}\n{found[2]}", PAGE.read_text("utf-8")), "utf-8")


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
