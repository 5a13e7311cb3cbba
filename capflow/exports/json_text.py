"""JSON in pieces. Non-ASCII text is escaped, because pycocotools and most trainers read in the locale's encoding."""

import json
import re
from collections.abc import Iterable
from typing import TextIO

import msgspec

from capflow.exports.exported_version import Record

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


def ascii_json(value: object) -> str:
    text = msgspec.json.encode(value).decode()
    return text if text.isascii() else _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text)


def write_list(file: TextIO, pieces: Iterable[list[Record]]) -> None:
    file.write("[")
    for number, piece in enumerate(filter(None, pieces)):
        file.write(("," if number else "") + ascii_json(piece)[1:-1])
    file.write("]")
