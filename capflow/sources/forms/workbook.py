"""Excel workbooks: the first sheet that holds captions."""

import re
import warnings
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from capflow.errors import DataError
from capflow.findings import error, warning
from capflow.sources.draft import Draft, not_captions
from capflow.sources.forms.column_roles import Choice
from capflow.sources.forms.grid import Grid, rows_of_grid, trimmed
from capflow.sources.forms.rows import read_rows
from capflow.sources.limits import MAX_COLUMNS, check_expansion
from capflow.sources.places import Places

_LAST_ROW = 1 << 20
_MERGED_RANGE = re.compile(rb"""mergeCell\s+ref=["']([A-Z]{1,3})(\d{1,7}):[A-Z]{1,3}(\d{1,7})["']""")


def read_workbook(path: Path, choice: Choice) -> Draft:
    drafts, faults = {}, []
    for title, grid in _sheets(path).items():
        try:
            drafts[title] = read_rows(rows_of_grid(path, grid, choice, []), choice)
        except DataError as fault:
            faults.append((len(grid.rows), fault))
    if not drafts:
        raise max(faults, key=lambda fault: fault[0])[1] if faults else not_captions(path, "an empty workbook")
    first, *others = sorted(drafts, key=lambda title: any(f.code == "guessed-column" for f in drafts[title].findings))
    for title in others:
        message = f"only the sheet {first!r} is read, not {title!r}; save that one as a file of its own to use it too"
        drafts[first].findings.append(warning("unread-sheet", message, file=path))
    return drafts[first]


def _sheets(path: Path) -> dict[str, Grid]:
    import openpyxl

    try:
        with zipfile.ZipFile(path) as archive:
            if "xl/workbook.xml" not in archive.namelist():
                raise not_captions(path, "a zip archive or a document", "unpack it, or save it as XLSX or CSV")
            check_expansion(path, path.stat().st_size, sum(member.file_size for member in archive.infolist()))
        # openpyxl warns of styles and extensions that it skips, none of which matter here.
        with path.open("rb") as file, warnings.catch_warnings(action="ignore"):
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
            return {title: grid for title, grid in _read_sheets(path, book) if grid.rows}
    except DataError:
        raise
    except Exception as fault:  # openpyxl passes on whatever its zip and XML readers raise
        message = f"the workbook is damaged ({type(fault).__name__}); open it and save it again, as XLSX or CSV"
        raise DataError(error("unparsable", message, file=path)) from None


def _read_sheets(path: Path, book: Any) -> Iterator[tuple[str, Grid]]:
    stored, expanded = path.stat().st_size, 0
    for sheet in book.worksheets:
        # Many writers state a wrong size for the sheet.
        sheet.reset_dimensions()
        grid, numbers = [], []
        for number, row in enumerate(_shown_rows(sheet), 1):
            if number > _LAST_ROW:
                raise not_captions(path, "a workbook with more rows than Excel allows")
            if row:
                grid.append(row)
                numbers.append(number)
                # One stored string can fill any number of cells.
                expanded += len(row) + sum(map(len, row))
                check_expansion(path, stored, expanded)
        # A cell cannot spill into the next, so no row is wider than the table.
        places = Places.of(path, (f"sheet {sheet.title}, row ",), numbers, lines=numbers)
        yield sheet.title, Grid("XLSX", grid, numbers, places, [MAX_COLUMNS] * len(grid), [1] * len(grid))


def _shown_rows(sheet: Any) -> Iterator[list[str]]:
    """A cell that is merged downwards counts in each of its rows that has something of its own."""
    merges = _downward_merges(sheet)
    reaching: dict[int, tuple[int, str]] = {}  # by column: the last row and the text
    for number, cells in enumerate(sheet.iter_rows(), 1):
        row = trimmed(list(map(_as_shown, cells[: MAX_COLUMNS + 1])))
        if row and reaching:
            reaching = {column: merge for column, merge in reaching.items() if merge[0] >= number}
            for column, (_, text) in reaching.items():
                row += [""] * (column + 1 - len(row))
                row[column] = text
        for column, last in merges.get(number, ()):
            if column < len(row) and row[column]:
                reaching[column] = last, row[column]
        yield row


def _downward_merges(sheet: Any) -> dict[int, list[tuple[int, int]]]:
    """By first row: the column from 0, and the last row. openpyxl tells these only if it holds every cell in memory."""
    from openpyxl.utils import column_index_from_string

    merges: dict[int, list[tuple[int, int]]] = {}
    with sheet._get_source() as xml:
        for letters, first, last in _MERGED_RANGE.findall(xml.read()):
            merges.setdefault(int(first), []).append((column_index_from_string(letters.decode()) - 1, int(last)))
    return merges


def _as_shown(cell: Any) -> str:
    value = cell.value
    if value is None:
        return ""
    if type(value) is str:
        return value.replace("_x000D_", "").replace("\r\n", "\n")
    if type(value) in (int, float) and value % 1 == 0:
        digits = len(cell.number_format) if re.fullmatch("0+", cell.number_format) else 1
        return str(int(value)).zfill(digits)
    return str(value)
