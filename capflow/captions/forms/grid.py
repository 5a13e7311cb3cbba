"""A sheet of text cells as people lay one out: perhaps a title, perhaps a header, empty rows anywhere."""

from collections import Counter
from collections.abc import Callable, Sequence
from itertools import zip_longest

from capflow.captions.draft import Place, not_captions
from capflow.captions.forms.naming import (
    Choice,
    is_caption_name,
    is_image_name,
    is_picture,
    is_prose,
    mostly,
    plain_name,
)
from capflow.captions.forms.rows import Rows
from capflow.captions.limits import MAX_COLUMNS
from capflow.errors import DataError
from capflow.findings import Finding

_TOP_ROWS = 50
_SAMPLE = 500


def trimmed(cells: Sequence[str]) -> list[str]:
    """Without padding, and without the empty cells at the end of the row."""
    row = list(map(str.strip, cells))
    while row and not row[-1]:
        row.pop()
    return row


def header_among(rows: Sequence[list[str]], choice: Choice) -> int | None:
    """The first row that names both an image column and a caption column."""
    chosen_captions = {plain_name(name) for name in choice.captions if not name.isdigit()}
    chosen_image = {plain_name(name) for name in [choice.image] if name and not name.isdigit()}
    for at, row in enumerate(rows[:_TOP_ROWS]):
        if any(map(is_picture, row)):
            break
        has_image = any(is_image_name(cell) or plain_name(cell) in chosen_image for cell in row)
        if has_image and any(is_caption_name(cell) or plain_name(cell) in chosen_captions for cell in row):
            return at
    return None


def _find_top(rows: Sequence[list[str]], choice: Choice) -> tuple[int | None, int]:
    """Where the header is, if anywhere, and where the data starts. A title fills only one cell of its row."""
    header = header_among(rows, choice)
    if header is not None:
        return header, header + 1
    for at, row in enumerate(rows[:_TOP_ROWS]):
        if any(map(is_picture, row)):
            return None, at
        if len(row) - row.count("") > 1:
            return (at, at + 1) if _is_header(row, rows[at + 1 : at + _SAMPLE], choice) else (None, at)
    return None, 0


def _is_header(row: list[str], below: Sequence[list[str]], choice: Choice) -> bool:
    chosen = {plain_name(name) for name in (choice.image, *choice.captions) if name and not name.isdigit()}
    if any(is_image_name(cell) or is_caption_name(cell) or plain_name(cell) in chosen for cell in row):
        return True
    if any(map(is_prose, row)) or any(map(str.isdigit, row)):
        return False
    return any(mostly(is_picture, cells) or mostly(is_prose, cells) for cells in zip_longest(*below, fillvalue=""))


def rows_of_grid(
    form: str,
    grid: list[list[str]],
    places: Sequence[int],
    place_of: Callable[[int], Place],
    choice: Choice,
    unread: list[Finding],
) -> Rows:
    """`grid` holds the trimmed rows that are not empty, and `places` their line numbers."""
    path = place_of(1).file
    if not grid:
        raise not_captions(path, "a table without rows")
    if max(map(len, grid)) > MAX_COLUMNS:
        raise not_captions(path, f"a table of over {MAX_COLUMNS:,} columns")
    header, start = _find_top(grid, choice)
    names = [] if header is None else grid[header]
    widths = Counter(len(row) for row in grid[start:] if len(row) > 1)
    width = len(names) or max(sorted(widths), key=widths.__getitem__, default=1)
    if width < 2:
        raise not_captions(path, "a single column of text", "for a list of images, use --split-list NAME=FILE")

    kept, numbers = [], []
    for row, number in zip(grid[start:], places[start:], strict=True):
        if len(row) > width:
            message = (
                f"this row has {len(row)} cells where the table has {width}; put quotes around a caption that holds "
                "the separator, name every column in a header, or pass --skip-bad"
            )
            unread.append(place_of(number).finding("error", "extra-cells", message))
        elif row != names:
            kept.append(row)
            numbers.append(number)
    if not kept:
        raise DataError(unread) if unread else not_captions(path, "a header without rows")
    columns = list(zip_longest(*kept, fillvalue=""))
    columns += [("",) * len(kept)] * (width - len(columns))
    names = [name or str(at) for at, name in enumerate([*names, *[""] * (width - len(names))], 1)]
    return Rows(path, form, names, columns, lambda row: place_of(numbers[row]), header is not None, True, unread)
