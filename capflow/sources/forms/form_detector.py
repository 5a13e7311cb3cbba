"""Telling a source's form from its content, and handing it to the right reader."""

import codecs
import gzip
import io
import re
import zlib
from pathlib import Path

import numpy as np
import pyarrow as pa

from capflow.errors import DataError
from capflow.files import decode_text, reading
from capflow.findings import error
from capflow.records.arrays import sliced_text
from capflow.sources.draft import Draft, not_captions
from capflow.sources.forms.column_roles import Choice
from capflow.sources.forms.delimited import read_text_table
from capflow.sources.forms.folder import read_folder
from capflow.sources.forms.json_file import read_json
from capflow.sources.forms.parquet import read_parquet
from capflow.sources.forms.workbook import read_workbook
from capflow.sources.limits import check_expansion, check_pieces

_HEAD = 4096
_BINARY = re.compile(rb"(?!\xff\xfe|\xfe\xff)(?:[^\0]*+\0){8}")
# A comment or code fence may come first, so that it is reported as a fault in the JSON.
_JSON_START = re.compile(
    rb"\s*+(?:(?://|#|```)[^\n]*+\s*+)*+"
    rb"(?:\{\s*+(?:[\"'}/]|$)|\[\s*+(?:[\[\]{\"]|$|[-\d.]++\s*+(?:,|\]\s*+$)))"
)
_OTHER_FILES = [
    (rb"\xff\xd8\xff|\x89PNG|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|BM....\0\0\0\0", "a picture", "give its captions"),
    (rb"\x89HDF", "an HDF5 file", "give the captions that it was made from"),
    (rb"%PDF", "a PDF document", "save the captions as CSV"),
    (rb"\xd0\xcf\x11\xe0", "an old or password-protected Office file", "save it as XLSX or CSV"),
    (rb"BZh\d1AY|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf|Rar!\x1a|.{257}ustar[\0 ]", "an archive", "unpack it first"),
    (rb"version https://git-lfs", "a Git LFS pointer", "fetch the real file with `git lfs pull`"),
    (rb"(?i)\s*<(?:!doctype|html|\?xml)", "a web page or XML", "check the download, or save the captions as CSV"),
]


def read_source(path: Path, choice: Choice, encoding: str | None, *, tokens_only: bool = False) -> Draft:
    """Raises DataError if nothing can be read from `path`."""
    with reading(path):
        if path.is_dir():
            return read_folder(path, encoding)
        with path.open("rb") as file:
            head = file.peek(_HEAD)
            _refuse_other_files(path, head)
            if head.startswith(b"PAR1\x15"):
                return read_parquet(path, choice)
            if head.startswith(b"PK\3\4"):
                return read_workbook(path, choice)
        data = path.read_bytes()
    if data.startswith(b"\x1f\x8b"):
        data = _gunzipped(path, data)
        _refuse_other_files(path, data[:_HEAD])
    if not encoding and _BINARY.match(data[:_HEAD]):
        raise not_captions(path, "binary data", "if it is UTF-16 text, pass --encoding utf-16le")
    data = _as_utf8(path, data, encoding)
    if not data or data.isspace():
        raise not_captions(path, "an empty file")
    if _JSON_START.match(data):
        return read_json(path, data, choice, tokens_only=tokens_only)
    return read_text_table(path, data.decode(), choice)


def _refuse_other_files(path: Path, head: bytes) -> None:
    for signature, what, remedy in _OTHER_FILES:
        if re.match(signature, head, re.DOTALL):
            raise not_captions(path, what, remedy)


def _gunzipped(path: Path, data: bytes) -> bytes:
    """The size is measured first, keeping nothing, so that a refusal costs no memory."""
    try:
        with gzip.open(io.BytesIO(data)) as stream:
            pieces = records = 0
            while chunk := stream.read(1 << 20):
                pieces += chunk.count(b"\n") + chunk.count(b",")
                records += chunk.count(b"{")
                check_expansion(path, len(data), stream.tell())
                check_pieces(path, len(data), pieces, records)
            size = stream.tell()
            stream.seek(0)
            return stream.read(size)
    except (OSError, EOFError, zlib.error) as fault:
        message = f"the gzip data is damaged ({fault}); download or compress it again"
        raise DataError(error("unparsable", message, file=path)) from None


def _as_utf8(path: Path, data: bytes, encoding: str | None) -> bytes:
    """Large files are UTF-8 already, and are spared a round trip through a string several times their size."""
    if encoding or data.startswith(codecs.BOM_UTF8) or not _is_utf8(data):
        data = decode_text(data, path, encoding).encode()
    return data


def _is_utf8(data: bytes) -> bool:
    try:
        sliced_text(data, np.array([0, len(data)])).validate(full=True)
    except pa.ArrowInvalid:
        return False
    return True
