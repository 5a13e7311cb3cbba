"""The info JSON, byte for byte as `json.dump` writes it in the original scripts."""

import json
from json.encoder import encode_basestring_ascii
from pathlib import Path

import pyarrow as pa

from capflow.vocab.vocabulary import Vocabulary

IMAGE_KEYS = ("split", "file_path", "id", "width", "height")


def write_info(path: Path, vocab: Vocabulary, images: pa.Table) -> None:
    """An image gets those of `IMAGE_KEYS` that are columns of `images` and not null."""
    images = images.select([key for key in IMAGE_KEYS if key in images.column_names])
    with path.open("w", encoding="ascii") as file:
        file.write(f'{{"ix_to_word": {json.dumps(vocab.ix_to_word)}, "images": [')
        for start in range(0, len(images), 8192):
            file.write((", " if start else "") + _records(images.slice(start, 8192)))
        file.write("]}" if vocab.codes is None else f'], "bpe": {json.dumps(vocab.codes)}}}')


def _records(images: pa.Table) -> str:
    if any(column.null_count for column in images.columns):
        records = [{key: value for key, value in image.items() if value is not None} for image in images.to_pylist()]
        return json.dumps(records)[1:-1]
    # Filling one pattern takes a third of the time that building and dumping dicts does.
    pattern = "{" + ", ".join(f'"{key}": %s' for key in images.column_names) + "}"
    columns = [
        column.to_pylist() if pa.types.is_integer(column.type) else map(encode_basestring_ascii, column.to_pylist())
        for column in images.columns
    ]
    return ", ".join(map(pattern.__mod__, zip(*columns, strict=True)))
