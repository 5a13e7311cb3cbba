"""The info JSON, byte for byte as `json.dump` writes it in the original scripts."""

import json
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from capflow.records.arrays import text_scalar
from capflow.vocab.learned import LearnedVocabulary

IMAGE_KEYS = ("split", "file_path", "id", "width", "height")

_ESCAPED_IN_JSON = r'[^ -~]|["\\]'


def write_info(path: Path, vocab: LearnedVocabulary, images: pa.Table) -> None:
    """An image gets those of `IMAGE_KEYS` that are columns of `images` and not null."""
    images = images.select([key for key in IMAGE_KEYS if key in images.column_names])
    with path.open("w", encoding="ascii") as file:
        file.write(f'{{"ix_to_word": {json.dumps(vocab.ix_to_word)}, "images": [')
        for start in range(0, len(images), 8192):
            file.write((", " if start else "") + _records(images.slice(start, 8192)))
        file.write("]}" if vocab.codes is None else f'], "bpe": {json.dumps(vocab.codes)}}}')


def _records(images: pa.Table) -> str:
    """Arrow joins values that JSON writes as they are, in a fifth of the time that dumping dicts takes."""
    texts = [column.cast(pa.large_string()) for column in images.columns]
    if any(text.null_count or pc.any(pc.match_substring_regex(text, _ESCAPED_IN_JSON)).as_py() for text in texts):
        records = [{key: value for key, value in image.items() if value is not None} for image in images.to_pylist()]
        return json.dumps(records)[1:-1]
    fields = [f'"{field.name}": ' + ("|" if pa.types.is_integer(field.type) else '"|"') for field in images.schema]
    between = [text_scalar(part) for part in ("{" + ", ".join(fields) + "}").split("|")]
    parts = [part for pair in zip(between, texts, strict=False) for part in pair]
    return ", ".join(pc.binary_join_element_wise(*parts, between[-1], text_scalar("")).to_pylist())
