"""The files in which a person says what to exclude and what to correct, as the report or a spreadsheet saves them."""

import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from capflow.errors import DataError
from capflow.files import decode_text, reading
from capflow.findings import Finding, error
from capflow.sources.forms.column_roles import is_image_name
from capflow.sources.forms.grid import Grid
from capflow.sources.forms.text_table import FORMS, grid_of

COLUMNS = ("image", "caption", "new_caption")

_ZIP = b"PK\x03\x04"
# The report puts an apostrophe before a cell that a spreadsheet would take for a formula.
_GUARD = re.compile(r"^'(?=[=+\-@'\t\r])")
_TOP_ROWS = 20


class Exclusion(NamedTuple):
    image: str
    file: Path
    line: int


class Correction(NamedTuple):
    """An empty `new_caption` drops the caption."""

    image: str
    caption: str
    new_caption: str
    file: Path
    line: int


def read_exclusions(paths: Sequence[Path]) -> list[Exclusion]:
    return [exclusion for path in paths for exclusion in _exclusions_in(path)]


def read_corrections(paths: Sequence[Path]) -> list[Correction]:
    return [correction for path in paths for correction in _corrections_in(path)]


def is_remark(exclusion: Exclusion) -> bool:
    """A comment or a heading. It still counts as a name where an image has it."""
    return exclusion.image.startswith("#") or is_image_name(exclusion.image)


def _exclusions_in(path: Path) -> Iterator[Exclusion]:
    if (data := _bytes_of(path)).startswith(_ZIP):
        raise DataError(error("not-a-list", "this is a workbook or a zip", "save the names as text", file=path))
    for number, line in enumerate(_lines(data, path), 1):
        name = line.strip().strip(",;").strip()
        if len(name) > 1 and name[0] == name[-1] == '"':
            name = name[1:-1].replace('""', '"').strip()
        if name:
            yield Exclusion(name, path, number)


def _corrections_in(path: Path) -> Iterator[Correction]:
    for grid, unread in _grids(path):
        for top, row in enumerate(grid.rows[:_TOP_ROWS]):
            if set(COLUMNS) <= set(header := _as_header(row)):
                if faults := unread + _uneven_rows(path, grid, header, top):
                    raise DataError(faults)
                for cells, line in zip(grid.rows[top + 1 :], grid.numbers[top + 1 :], strict=True):
                    # Two downloads from the report, joined, have two headers.
                    if _as_header(cells) != header:
                        named = dict(zip(header, cells, strict=False))
                        image, old, new = (_GUARD.sub("", named.get(name, "")) for name in COLUMNS)
                        yield Correction(image, old, new, path, line)
                return
    cause = f"no row has the column names {', '.join(COLUMNS)}"
    raise DataError(error("not-corrections", cause, "put them in the first row of a CSV or Excel file", file=path))


def _as_header(row: list[str]) -> list[str]:
    return [re.sub(r"[\s-]+", "_", cell.lower()) for cell in row]


def _grids(path: Path) -> Iterator[tuple[Grid, list[Finding]]]:
    """Each sheet, or the text as each separator would cut it, with the lines that could not be cut."""
    if (data := _bytes_of(path)).startswith(_ZIP):
        from capflow.sources.forms.workbook import visible_grids

        yield from ((grid, []) for grid in visible_grids(path))
        return
    lines = _lines(data, path)
    header = next((line for line in lines[:_TOP_ROWS] if re.search("new.caption", line, re.IGNORECASE)), "")
    for separator in (separator for separator in FORMS if separator in header):
        unread: list[Finding] = []
        yield grid_of(path, lines, separator, unread), unread


def _uneven_rows(path: Path, grid: Grid, header: list[str], top: int) -> list[Finding]:
    """A stray separator would cut a caption short, and a lost one would drop it."""
    least = max(map(header.index, COLUMNS)) + 1 if grid.form in FORMS.values() else 0
    remedy = "give it an image, a caption and a new caption, each in quotes if it holds the separator"
    return [
        error("not-corrections", f"this row has {width} cells, not {len(header)}", remedy, file=path, line=line)
        for row, width, line in list(zip(grid.rows, grid.widths, grid.numbers, strict=True))[top + 1 :]
        if len(row) > len(header) or width < least
    ]


def _bytes_of(path: Path) -> bytes:
    with reading(path):
        return path.read_bytes()


def _lines(data: bytes, path: Path) -> list[str]:
    """`--encoding` is for the delivery, and does not apply: the report writes UTF-8."""
    try:
        text = decode_text(data, path)
    except DataError as fault:
        (found,) = fault.findings
        raise DataError(error(found.code, found.cause, "save the file as UTF-8", file=path, line=found.line)) from None
    return re.split("\r\n?|\n", text.replace("\ufeff", ""))
