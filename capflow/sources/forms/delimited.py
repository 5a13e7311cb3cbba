"""Text tables with commas, tabs, semicolons or pipes, and Flickr's token files."""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from statistics import mode

from capflow.errors import DataError
from capflow.findings import Finding, error
from capflow.sources.draft import Draft, not_captions
from capflow.sources.forms.column_roles import PICTURE_NAME, Choice, is_caption_name, is_picture, is_prose, mostly
from capflow.sources.forms.grid import Grid, header_among, rows_of_grid, trimmed
from capflow.sources.forms.rows import Rows, read_rows
from capflow.sources.places import Place, Places

_FORMS = {"\t": "TSV", "|": "pipe-separated table", ";": "semicolon-separated table", ",": "CSV"}
_FLICKR_LINE = re.compile(r"([^\t,;|\"]+?#\d+)(?:[\t ]+(.*))?")
_QUOTED = re.compile(r'"((?:[^"]++|"")*+)"')
_MAP_LINE = re.compile(r"(\S+) \d+")
_SAMPLE = 200
_SAMPLE_WIDTH = 50_000
_MOST_BROKEN_QUOTES = 100


def read_text_table(path: Path, text: str, choice: Choice) -> Draft:
    lines = text.replace("\r\n", "\n").replace("\r", "\n").split("\n")
    sample = [line[:_SAMPLE_WIDTH] for line in islice(filter(str.strip, lines), _SAMPLE)]
    if choice.image is None and not choice.captions and mostly(_is_flickr_line, sample):
        return read_rows(_flickr_rows(path, lines), choice)
    if mostly(lambda line: bool((match := _MAP_LINE.fullmatch(line)) and is_picture(match[1])), sample):
        raise not_captions(path, "a list of pictures with numbers", "for a map file, use `capflow check-map`")

    if hint := re.fullmatch(r'"?sep=([\t|;,])"?[\t|;, ]*', lines[0]):
        separator, lines[0] = hint[1], ""
    else:
        separator = _find_separator(path, sample, choice)
    grid, numbers, widths = [], [], []
    unread: list[Finding] = []
    for number, cells in _records(path, lines, separator, unread):
        if row := trimmed(cells):
            grid.append(row)
            widths.append(len(cells))
            numbers.append(number)
    if unread and not grid:
        raise DataError(unread)
    sheet = Grid(_FORMS[separator], grid, numbers, Places.of(path, lines=numbers), widths)
    rows = rows_of_grid(path, sheet, choice, unread)
    draft = read_rows(rows, choice)
    if rows.has_header and separator in ",;":
        draft.findings += _cut_captions(rows, sheet, lines, separator)
    return draft


def _cut_captions(rows: Rows, sheet: Grid, lines: list[str], separator: str) -> list[Finding]:
    """Rows that reach a last column which others leave blank, and show signs of an unquoted separator in a caption."""
    *leading, last = rows.columns
    captions = [at for at, cells in enumerate(leading) if is_caption_name(rows.names[at]) or mostly(is_prose, cells)]
    if not captions or all(last):
        return []
    width_of = dict(zip(sheet.numbers, sheet.widths, strict=True))
    numbers = rows.places.columns["line"].to_pylist()
    blank = [width_of[number] for number, cell in zip(numbers, last, strict=True) if not cell]
    width = max(len(rows.columns), mode(blank))
    unpadded = re.compile(rf"{separator}[^\s{separator}]")

    def is_cut(row: int) -> bool:
        line = lines[numbers[row] - 1]
        halves = [(rows.columns[at][row], rows.columns[at + 1][row]) for at in captions]
        # Prose has a space after its commas, which the separators of this line lack.
        runs_on = any(head[-1:].isalnum() and tail and f"{head}{separator} {tail}" in line for head, tail in halves)
        return width_of[numbers[row]] > width or (runs_on and bool(unpadded.search(line)))

    filled = [row for row, cell in enumerate(last) if cell]
    cut = list(filter(is_cut, filled))
    if len(filled) - len(cut) > len(blank):
        return []
    cause = f"a caption seems cut at a {separator!r}, with its end in the next column"
    return [rows.places[row].warning("cut-caption", cause, "put quotes around the caption") for row in cut]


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
        elif line and (names or PICTURE_NAME.search(line.split()[0])):
            cause = "this line is not `name.jpg#0`, a tab and a caption"
            unread.append(Place(path, number, "column 1").error("unparsable", cause, "correct it"))
    if not names:
        raise DataError(unread) if unread else not_captions(path, "text without image names")
    columns = [names, captions]
    return Rows(path, "Flickr tokens", ["image", "caption"], columns, Places.of(path, lines=numbers), unread=unread)


def _find_separator(path: Path, sample: list[str], choice: Choice) -> str:
    """The one that shows a known header; else that sets picture names apart; else that cuts most rows alike."""

    def merit(separator: str) -> tuple[bool, bool, float]:
        rows = [trimmed(cells) for _, cells in _records(path, sample, separator, [])]
        widths = Counter(len(row) for row in rows if len(row) > 1)
        names_pictures = mostly(lambda row: len(row) > 1 and any(map(is_picture, row)), rows)
        alike = max(widths.values(), default=0) / max(len(rows), 1)
        is_table = alike > 0.5
        return header_among(rows, choice) is not None, names_pictures, alike if is_table or names_pictures else 0

    merits = {separator: merit(separator) for separator in _FORMS}
    best = max(merits, key=merits.__getitem__)
    if not any(merits[best]):
        if mostly(is_picture, sample):
            raise not_captions(path, "a list of pictures", "if it is a split, pass it as --split-list NAME=FILE")
        raise not_captions(path, "text without columns", "put the image's name and a tab before each caption")
    return best


def _records(path: Path, lines: list[str], separator: str, unread: list[Finding]) -> Iterator[tuple[int, list[str]]]:
    """Each record with its first line's number. A line with stray quotes is read alone, and spoils no other."""
    at = broken = 0
    while at < len(lines):
        start, line = at, lines[at]
        at += 1
        if '"' not in line:
            yield at, line.split(separator)
            continue
        following = (lines[number] + "\n" for number in range(start, len(lines)))
        reader = csv.reader(following, delimiter=separator, skipinitialspace=True, strict=True)
        try:
            cells: list[str] | None = next(reader)
        except csv.Error:
            cells = None
        if cells is not None and (reader.line_num == 1 or not any(_holds_rows(cell, separator) for cell in cells)):
            at = start + reader.line_num
            yield start + 1, cells
            continue
        broken += reader.line_num > _SAMPLE
        cells = _loosely_quoted(line, separator)
        if cells is not None:
            yield at, cells
        else:
            column = line.rindex('"') + 1
            cause = f"the quote at column {column} is never closed"
            unread.append(Place(path, at, f"column {column}").error("unparsable", cause, "close it"))
        if broken > _MOST_BROKEN_QUOTES:
            message = "too many quotes are never closed to read on; export the table again"
            raise DataError([*unread, error("unparsable", message, file=path, line=at)])


def _holds_rows(cell: str, separator: str) -> bool:
    """Whether a quoted cell is really several rows, between a quote that one opened and one that another had."""
    if "\n" not in cell or separator not in cell:
        return False
    return separator in "\t|" or any(is_picture(part.strip('" ')) for part in re.split(f"[\n{separator}]", cell))


def _loosely_quoted(line: str, separator: str) -> list[str] | None:
    """Cells of a line typed by hand. Tab- and pipe-separated files often give quotes no meaning at all."""
    if separator in ",;" and line.count('"') % 2:
        return None
    cell = re.compile(rf" *+{_QUOTED.pattern} *+(?:{re.escape(separator)})|([^{separator}]*+){re.escape(separator)}")
    return [quoted.replace('""', '"') or plain for quoted, plain in cell.findall(line + separator)]
