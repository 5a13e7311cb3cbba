"""Text tables with commas, tabs, semicolons or pipes, and Flickr's token files."""

import csv
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from capflow.errors import DataError
from capflow.findings import Finding, error
from capflow.records.arrays import filled, text_array
from capflow.sources.cells import Cells, is_filled
from capflow.sources.draft import Draft, not_captions
from capflow.sources.forms.column_roles import Choice, is_caption_name, is_picture, is_prose, mostly
from capflow.sources.forms.grid import Grid, header_among, rows_of_grid, trimmed
from capflow.sources.forms.rows import Rows, read_rows
from capflow.sources.picture_names import WRITTEN_PICTURE_NAME
from capflow.sources.places import Place, Places

FORMS = {"\t": "TSV", "|": "pipe-separated table", ";": "semicolon-separated table", ",": "CSV"}
_FLICKR_LINE = re.compile(r"([^\t,;|\"]+?#\d+)(?:[\t ]+(.*))?")
_QUOTED = re.compile(r'"((?:[^"]++|"")*+)"')
_EXCEL_HINT = re.compile(r'"?sep=([\t|;,])"?[\t|;, ]*')
_MAP_LINE = re.compile(r"(\S+) \d+")
_SAMPLE = 200
_SAMPLE_WIDTH = 50_000
_MOST_BROKEN_QUOTES = 100
_LINES_IN_A_CELL = 200


def read_text_table(path: Path, text: str, choice: Choice) -> Draft:
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    if is_flickr(lines, choice):
        return read_rows(_flickr_rows(path, lines), choice)
    separator = separator_of(path, lines, choice)
    unread: list[Finding] = []
    grid = grid_of(path, lines, separator, unread)
    rows = rows_of_grid(path, grid, choice, unread)
    numbers = filled(rows.places.columns["line"])
    widths = np.array(grid.widths)[np.searchsorted(grid.numbers, numbers)]
    rows.warnings = cut_captions(rows, widths, lambda: text_array(lines).take(numbers - 1), separator)
    return read_rows(rows, choice)


def _sample(lines: Sequence[str]) -> list[str]:
    return [line[:_SAMPLE_WIDTH] for line in islice(filter(str.strip, lines), _SAMPLE)]


def is_flickr(lines: Sequence[str], choice: Choice) -> bool:
    return choice.image is None and not choice.captions and mostly(_is_flickr_line, _sample(lines))


def separator_of(path: Path, lines: Sequence[str], choice: Choice) -> str:
    sample = _sample(lines)
    if mostly(lambda line: bool((match := _MAP_LINE.fullmatch(line)) and is_picture(match[1])), sample):
        raise not_captions(path, "a list of pictures with numbers", "for a map file, use `capflow check-map`")
    hint = _EXCEL_HINT.fullmatch(lines[0])
    return hint[1] if hint else _find_separator(path, sample, choice)


def grid_of(path: Path, lines: Sequence[str], separator: str, unread: list[Finding]) -> Grid:
    """`unread` gains a finding for each line that cannot be cut into cells."""
    rows, numbers, widths, counts = [], [], [], []
    starts = range(1 if _EXCEL_HINT.fullmatch(lines[0]) else 0, len(lines))
    for number, count, cells in records_in(path, lines, separator, unread, starts):
        if row := trimmed(cells):
            rows.append(row)
            numbers.append(number)
            widths.append(len(cells))
            counts.append(count)
    if unread and not rows:
        raise DataError(unread)
    return Grid(FORMS[separator], rows, numbers, Places.of(path, lines=numbers), widths, counts)


def cut_captions(
    rows: Rows, widths: NDArray[np.integer], lines_of_rows: Callable[[], pa.Array], separator: str
) -> list[Finding]:
    """Warn of captions that an unquoted separator seems to have cut in two.

    Such a row can pass as regular where the table's last column is mostly blank: the caption's end moves into it.
    """
    named = list(zip(rows.names, rows.columns, strict=True))
    while len(named) > 1 and named[-1][0].isdigit() and not is_filled(named[-1][1]).any():
        named.pop()
    reaches_last = is_filled(named.pop()[1])
    if not rows.has_header or separator not in ",;" or reaches_last.all():
        return []
    captions = [at for at, (name, cells) in enumerate(named) if is_caption_name(name) or mostly(is_prose, cells)]
    if not captions:
        return []
    lines = lines_of_rows()
    is_cut = reaches_last & (widths > max(len(named) + 1, int(np.bincount(widths[~reaches_last]).argmax())))
    # Prose has a space after its commas, which the separators of this line lack.
    suspects = reaches_last & filled(pc.match_substring_regex(lines, rf'^(?:[^"]|"[^"]*")*{separator} '))
    suspects &= filled(pc.match_substring_regex(lines, rf"{separator}[^\s{separator}]"))
    for row in np.flatnonzero(suspects).tolist():
        line = lines[row].as_py()
        halves = [(rows.columns[at][row].as_py(), rows.columns[at + 1][row].as_py()) for at in captions]
        is_cut[row] |= any(
            head[-1:].isalnum() and tail and f"{head}{separator} {tail}" in line for head, tail in halves
        )
    if np.count_nonzero(reaches_last & ~is_cut) > np.count_nonzero(~reaches_last):
        return []
    cause = f"a caption seems cut at a {separator!r}, with its end in the next column"
    remedy = "put quotes around the caption"
    return [rows.places[row].warning("cut-caption", cause, remedy) for row in np.flatnonzero(is_cut)]


def _is_flickr_line(line: str) -> bool:
    match = _FLICKR_LINE.fullmatch(line.strip())
    return bool(match and match[2] and "\t" not in match[2] and (" " not in match[1] or is_picture(match[1])))


def _unquoted(caption: str) -> str:
    """Flickr's own files give quotes no meaning, but a spreadsheet puts them around a caption that has some."""
    match = _QUOTED.fullmatch(caption)
    return match[1].replace('""', '"').strip() if match else caption


def _flickr_rows(path: Path, lines: list[str]) -> Rows:
    names, captions, numbers, unread = [], [], [], []
    for number, line in enumerate(map(str.strip, lines), 1):
        if match := _FLICKR_LINE.fullmatch(line):
            names.append(match[1])
            captions.append(_unquoted(match[2] or ""))
            numbers.append(number)
        elif line and (names or WRITTEN_PICTURE_NAME.search(line.split()[0])):
            cause = "this line is not `name.jpg#0`, a tab and a caption"
            unread.append(Place(path, number, "column 1").error("unparsable", cause, "correct it"))
    if not names:
        raise DataError(unread) if unread else not_captions(path, "text without image names")
    columns: list[Cells] = [names, captions]
    return Rows(path, "Flickr tokens", ["image", "caption"], columns, Places.of(path, lines=numbers), unread=unread)


def _find_separator(path: Path, sample: list[str], choice: Choice) -> str:
    """Best is one that shows a known header, then one that sets picture names apart, then one that cuts rows alike."""

    def merit(separator: str) -> tuple[bool, bool, float]:
        rows = [trimmed(cells) for _, _, cells in records_in(path, sample, separator, [])]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        names_pictures = mostly(lambda row: len(row) > 1 and any(map(is_picture, row)), rows)
        alike = max(widths.values(), default=0) / max(len(rows), 1)
        is_table = alike > 0.5
        return header_among(rows, choice) is not None, names_pictures, alike if is_table or names_pictures else 0

    merits = {separator: merit(separator) for separator in FORMS}
    best = max(merits, key=merits.__getitem__)
    if not any(merits[best]):
        if mostly(is_picture, sample):
            raise not_captions(path, "a list of pictures", "if it is a split, pass it as --split-list NAME=FILE")
        raise not_captions(path, "text without columns", "put the image's name and a tab before each caption")
    return best


def records_in(
    path: Path,
    lines: Sequence[str],
    separator: str,
    unread: list[Finding],
    starts: Iterable[int] | None = None,
    first_line: int = 1,
) -> Iterator[tuple[int, int, list[str]]]:
    """Each record's first line, its count of lines and its cells. With `starts`, only records that begin there.

    A line with stray quotes is read alone, and spoils no other.
    """
    end = broken = 0
    for start in range(len(lines)) if starts is None else starts:
        if start < end:
            continue
        line, number = lines[start], first_line + start
        if '"' not in line:
            yield number, 1, line.split(separator)
            continue
        last = len(lines) if separator in ",;" else min(len(lines), start + _LINES_IN_A_CELL)
        following = (lines[at] + "\n" for at in range(start, last))
        reader = csv.reader(following, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells: list[str] | None = next(reader)
        except csv.Error:
            cells = None
        if cells is not None and (reader.line_num == 1 or not any(_holds_rows(cell, separator) for cell in cells)):
            end = start + reader.line_num
            yield number, reader.line_num, cells
            continue
        # Between tabs and pipes, quotes that never close are ordinary text.
        broken += reader.line_num > _SAMPLE and separator in ",;"
        cells = _with_escaped_quotes(line, separator) or _loosely_quoted(line, separator)
        if cells is not None:
            yield number, 1, cells
        else:
            column = line.rindex('"') + 1
            cause = f"the quote at column {column} is never closed"
            unread.append(Place(path, number, f"column {column}").error("unparsable", cause, "close it"))
        if broken > _MOST_BROKEN_QUOTES:
            cause = "too many quotes are never closed to read on"
            raise DataError([*unread, error("unparsable", cause, "export the table again", file=path, line=number)])


def _holds_rows(cell: str, separator: str) -> bool:
    """Whether a quoted cell is really several rows: a stray quote in one was closed by a quote in a later one."""
    if "\n" not in cell or separator not in cell:
        return False
    return separator in "\t|" or any(is_picture(part.strip('" ')) for part in re.split(f"[\n{separator}]", cell))


def _with_escaped_quotes(line: str, separator: str) -> list[str] | None:
    r"""Cells of a line that has `\"` where CSV has two quotes."""
    with suppress(csv.Error):
        if '\\"' in line:
            return next(
                csv.reader([line.replace('\\"', '""')], delimiter=separator, skipinitialspace=True, strict=True)
            )
    return None


def _loosely_quoted(line: str, separator: str) -> list[str] | None:
    """Cells of a line typed by hand. Tab- and pipe-separated files often give quotes no meaning at all."""
    if separator in ",;" and line.count('"') % 2:
        return None
    cell = re.compile(rf" *+{_QUOTED.pattern} *+(?:{re.escape(separator)})|([^{separator}]*+){re.escape(separator)}")
    return [quoted.replace('""', '"') or plain for quoted, plain in cell.findall(line + separator)]
