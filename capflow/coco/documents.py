"""Records as JSON text and back. Anything that Python's own `json` module writes can be read."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import msgspec

from capflow.errors import DataError

Record = dict[str, Any]

_BATCH = 2000
_decode: Callable[[bytes], list[Record]] = msgspec.json.Decoder().decode


def decode_records(text: bytes) -> list[Record]:
    """From records that each end in a comma."""
    listed = b"[%b0]" % text
    try:
        records = _decode(listed)
    except msgspec.DecodeError:
        # NaN, Infinity and half surrogate pairs are not JSON, but Python writes them and pycocotools reads them.
        records = json.loads(listed)
    del records[-1]
    return records


def encode_records(records: Iterable[Record]) -> Iterator[str]:
    """Runs of records, without brackets."""
    remaining = iter(records)
    while batch := list(islice(remaining, _BATCH)):
        yield _encode(batch)[1:-1]


def document(values: Mapping[str, Any]) -> Iterator[str]:
    """A JSON object in pieces. A value that is an iterator gives the runs of a list's records, already encoded."""
    yield "{"
    for place, (key, value) in enumerate(values.items()):
        yield f"{',' if place else ''}{_encode(str(key))}:"
        if isinstance(value, Iterator):
            yield "["
            yield from (f",{run}" if number else run for number, run in enumerate(value))
            yield "]"
        else:
            yield _encode(value)
    yield "}"


def _plain(value: Any) -> Any:
    if isinstance(value, bytes):
        return value.decode("ascii")  # the counts of a compressed RLE
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Sequence):
        return list(value)
    raise DataError(f"a {type(value).__name__} cannot be part of a COCO record; use numbers, text, lists and dicts")


_encode = json.JSONEncoder(separators=(",", ":"), default=_plain).encode
