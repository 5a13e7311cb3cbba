"""JSON in pieces. Non-ASCII text is escaped, because pycocotools and most trainers read in the locale's encoding."""

import json
import re
from collections.abc import Iterable
from typing import Any, TextIO

import msgspec
import pyarrow as pa

JsonObject = dict[str, Any]

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


def ascii_json(value: object) -> str:
    text = msgspec.json.encode(value).decode()
    return text if text.isascii() else _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text)


def json_objects(table: pa.Table) -> list[JsonObject]:
    """An object for each row, without the fields that are null."""
    names, columns = table.column_names, [column.to_pylist() for column in table.columns]
    return [
        {name: value for name, value in zip(names, row, strict=True) if value is not None}
        for row in zip(*columns, strict=True)
    ]


def write_list(file: TextIO, pieces: Iterable[list[JsonObject]]) -> None:
    file.write("[")
    for number, piece in enumerate(filter(None, pieces)):
        file.write(("," if number else "") + ascii_json(piece)[1:-1])
    file.write("]")
