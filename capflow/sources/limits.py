"""Bounds on what a caption file may ask of memory and time. All are far above real use."""

from pathlib import Path

from capflow.errors import DataError
from capflow.findings import error

MAX_CAPTION_LENGTH = 20_000
MAX_WORD_LENGTH = 1_000
MAX_NAME_BYTES = 16_384
MAX_COLUMNS = 1_000
MAX_EXPANDED_BYTES = 2 << 30
# Real caption files shrink up to about twenty times; a file made to exhaust memory, a thousand.
MAX_EXPANSION = 100
ALWAYS_ALLOWED_BYTES = 64 << 20
# An empty line, cell or JSON record is a byte or two in the file, and far more once it is read.
_BYTES_PER_PIECE = 16
_BYTES_PER_RECORD = 128


def _allowed_bytes(stored: int) -> int:
    return min(MAX_EXPANDED_BYTES, max(ALWAYS_ALLOWED_BYTES, stored * MAX_EXPANSION))


def check_pieces(path: Path, stored: int, pieces: int, records: int) -> None:
    """Refuse a compressed file of `stored` bytes with too many `pieces` (lines and cells) and JSON `records`."""
    if pieces * _BYTES_PER_PIECE + records * _BYTES_PER_RECORD > _allowed_bytes(stored):
        message = (
            "has more records, lines or cells than the limit for a compressed file of its size; "
            "remove the empty ones or, if it really holds captions, give it uncompressed"
        )
        raise DataError(error("too-large", message, file=path))


def check_expansion(path: Path, stored: int, expanded: int) -> None:
    """Refuse a compressed file of `stored` bytes that has grown to `expanded`."""
    allowed = _allowed_bytes(stored)
    if expanded > allowed:
        message = (
            f"expands past {allowed >> 20:,} MiB, the limit for a compressed file of its size; "
            "if it really holds captions, give it uncompressed, as CSV or JSON"
        )
        raise DataError(error("too-large", message, file=path))
