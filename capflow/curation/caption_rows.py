"""A shard as `--where` and `--rule` see it: a row for each caption, with its image's columns beside it."""

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from capflow.curation.junk import SIGNS, captions_with
from capflow.curation.revision import CORRECTED
from capflow.records.arrays import common_schema, conformed
from capflow.records.caption_table import FIELD_PREFIX, MATCH, CaptionTable, owners_of
from capflow.records.sharded_records import Records

ROW = "row_number"
_OF_THE_IMAGE = ("file_path", "id", "split", "width", "height")
OWN_COLUMNS = ("caption", "words", *_OF_THE_IMAGE, MATCH, *SIGNS, ROW)


def field_schema(records: Records) -> bytes:
    """Every field that any shard has, with one type for all. It is serialised, to be part of a task."""
    tables = [part for shard in records.shards for part in (shard.images(checked=False), shard.captions(checked=False))]
    schema = common_schema([table.schema for table in tables])
    return bytes(pa.schema(field for field in schema if field.name.startswith(FIELD_PREFIX)).serialize())


def fields_by_name(fields: bytes) -> dict[str, pa.Field]:
    """By the names that users write. A field keeps its prefix only where another column has its name, in any case."""
    named: dict[str, pa.Field] = {}
    taken = set(OWN_COLUMNS)
    for field in pa.ipc.read_schema(pa.py_buffer(fields)):
        plain = field.name.removeprefix(FIELD_PREFIX)
        named[field.name if plain.lower() in taken else plain] = field
        taken.add(plain.lower())
    return named


def caption_rows(table: CaptionTable, fields: bytes, signs: Collection[str] = tuple(SIGNS)) -> pa.Table:
    """Signs of junk cost a pass over the text each, so only those in `signs` are there."""
    images, captions, owners = table.images, table.captions, owners_of(table.images)
    columns = {"caption": captions["text"], "words": pa.array(table.tokens.lengths)}
    columns |= {name: images[name].take(owners) for name in _OF_THE_IMAGE}
    # The product of two sides would overflow 32 bits.
    columns |= {name: columns[name].cast(pa.int64()) for name in ("width", "height")}
    if MATCH in captions.column_names:
        columns[MATCH] = captions[MATCH]
    if CORRECTED in captions.column_names:
        # A person has looked at a corrected caption, so no threshold may remove it.
        columns[MATCH] = pc.if_else(captions[CORRECTED].fill_null(False), 1.0, captions[MATCH]).cast(pa.float32())
    columns |= {sign: pa.array(captions_with(sign, images, captions["text"])) for sign in signs}
    of_captions = table.caption_fields()
    for name, field in fields_by_name(fields).items():
        schema = pa.schema([field])
        values = conformed(captions, schema)[0]
        if values.null_count and field.name not in of_captions:
            values = conformed(images, schema)[0].take(owners)
        columns[name] = values
    return pa.table(columns)
