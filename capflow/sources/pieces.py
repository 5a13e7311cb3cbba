"""A source as pieces: bounded parts that are read one at a time, each on any worker."""

from pathlib import Path

import msgspec

from capflow.sources.draft import Draft
from capflow.sources.forms.column_roles import Choice
from capflow.sources.forms.form_detector import read_source


class Piece(msgspec.Struct, frozen=True):
    path: Path
    rows: int  # an estimate, from which the executor tells whether more processes pay


def pieces_of(path: Path, choice: Choice, encoding: str | None) -> list[Piece]:
    """The same file always gives the same pieces, whatever the machine. Raises DataError if it cannot be read."""
    return [Piece(path, path.stat().st_size // 200 if path.is_file() else 0)]


def read_piece(piece: Piece, choice: Choice, encoding: str | None) -> Draft:
    """Raises DataError if nothing can be read from it."""
    return read_source(piece.path, choice, encoding)
