"""A source as pieces: bounded parts that are read one at a time, each on any worker."""

from functools import partial
from pathlib import Path

import msgspec

from capflow.files import reading
from capflow.sources.draft import Draft
from capflow.sources.forms import large_json_lines, large_table
from capflow.sources.forms.column_roles import Choice
from capflow.sources.forms.containers import BYTES_PER_ROW, is_container, read_container
from capflow.sources.forms.form_detector import is_json, is_parquet, large_text_head, read_source
from capflow.sources.forms.json_file import has_a_record_a_line, read_karpathy_lines, rows_of_lines
from capflow.sources.forms.parquet import RowRun, parquet_rows, row_runs
from capflow.sources.forms.rows import ColumnLayout, Rows, layout_of, read_rows
from capflow.sources.forms.text_spans import Span, read_span, spans_of

# Columns get their roles from this many rows at the start of a file.
_SAMPLE_ROWS = 10_000
_TEXT_BYTES_PER_ROW = 200


class Piece(msgspec.Struct, frozen=True):
    """Some rows of a Parquet file (`run`), some lines of a text file (`span`), or else the whole source.

    With a span, `table` or `json_lines` says how its file is written.
    """

    path: Path
    rows: int  # an estimate, from which the executor tells whether more processes pay
    run: RowRun | None = None
    span: Span | None = None
    table: large_table.TableStyle | None = None
    json_lines: large_json_lines.LinesStyle | None = None
    layout: ColumnLayout | None = None  # None where the piece is the whole file, and settles its own
    is_container: bool = False


def pieces_of(path: Path, choice: Choice, encoding: str | None) -> list[Piece]:
    """The same file always gives the same pieces, whatever the machine. Raises DataError if it cannot be read."""
    with reading(path):
        if is_container(path, choice):
            return _container_pieces(path)
        if not path.is_file():
            return [Piece(path, 0)]
        if is_parquet(path):
            pieces = [Piece(path, run.rows, run=run) for run in row_runs(path)]
        else:
            pieces = _text_pieces(path, choice, encoding) or [Piece(path, path.stat().st_size // _TEXT_BYTES_PER_ROW)]
        return pieces if len(pieces) == 1 or _is_karpathy(pieces[0]) else _with_layout(pieces, choice, encoding)


def read_piece(piece: Piece, choice: Choice, encoding: str | None) -> Draft:
    """Raises DataError if nothing can be read from it. One of several pieces may have no entries."""
    if piece.is_container:
        with reading(piece.path):
            return read_container(piece.path, piece.run, choice, encoding)
    if piece.run is None and piece.span is None:
        return read_source(piece.path, choice, encoding)
    with reading(piece.path):
        if piece.span and _is_karpathy(piece):
            data = read_span(piece.path, piece.span, encoding)
            return read_karpathy_lines(piece.path, data, piece.span.first_line, choice)
        return read_rows(_rows_of(piece, choice, encoding), choice, piece.layout)


def _container_pieces(path: Path) -> list[Piece]:
    rows = path.stat().st_size // BYTES_PER_ROW
    runs = row_runs(path) if path.is_file() and is_parquet(path) else [None]
    return [Piece(path, rows // len(runs), run=run, is_container=True) for run in runs]


def _is_karpathy(piece: Piece) -> bool:
    return piece.json_lines is not None and piece.json_lines.is_karpathy


def _text_pieces(path: Path, choice: Choice, encoding: str | None) -> list[Piece]:
    """No pieces for text that is small, or that cannot be cut between lines."""
    head = large_text_head(path, encoding)
    if head is None:
        return []
    if is_json(head):
        if not has_a_record_a_line(head):
            return []
        lines = large_json_lines.lines_style(path, head, choice)
        return [Piece(path, span.lines, span=span, json_lines=lines) for span in spans_of(path, lambda *_: 0)]
    table = large_table.table_style(path, head, choice)
    if table is None:
        return []
    spans = spans_of(path, partial(large_table.rest_of_record, path, table.separator))
    return [Piece(path, span.lines, span=span, table=table) for span in spans]


def _with_layout(pieces: list[Piece], choice: Choice, encoding: str | None) -> list[Piece]:
    first = pieces[0]
    if first.run:
        sample = parquet_rows(first.path, first.run._replace(rows=min(first.rows, _SAMPLE_ROWS)))
    else:
        sample = _text_rows(first, large_text_head(first.path, encoding) or b"\n", 1, choice)
    layout = layout_of(sample, choice, (_rows_of(piece, choice, encoding) for piece in pieces))
    # Only the first piece reports the layout's warnings.
    quiet = msgspec.structs.replace(layout, warnings=[])
    return [msgspec.structs.replace(piece, layout=layout if piece is first else quiet) for piece in pieces]


def _rows_of(piece: Piece, choice: Choice, encoding: str | None) -> Rows:
    if piece.run:
        return parquet_rows(piece.path, piece.run)
    assert piece.span
    return _text_rows(piece, read_span(piece.path, piece.span, encoding), piece.span.first_line, choice)


def _text_rows(piece: Piece, data: bytes, first_line: int, choice: Choice) -> Rows:
    if piece.table:
        return large_table.table_rows(piece.path, data, first_line, piece.table)
    assert piece.json_lines
    rows = large_json_lines.regular_rows(piece.path, data, first_line, piece.json_lines)
    return rows_of_lines(piece.path, data, first_line, choice) if rows is None else rows
