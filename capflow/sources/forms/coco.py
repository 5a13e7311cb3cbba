"""COCO captions: a list of images, and a list of annotations that point to them by id."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from capflow.records.arrays import filled, in_one_piece, is_given, text_array
from capflow.records.tokens import BATCH
from capflow.sources.cells import id_array
from capflow.sources.draft import (
    Draft,
    alike_ids,
    entry_table,
    field_columns,
    joined_entries,
    joined_fields,
    joined_ids,
    shortened,
)
from capflow.sources.forms.json_text import Records, batches, decode_columns
from capflow.sources.places import Places

_PATH_FIELDS = ("file_name", "filename", "file_path")


def read_coco(path: Path, images: Records, annotations: Records, caption_field: str) -> Draft:
    known: set[str] = set()
    entries = joined_entries([_entries(path, batch, known) for batch in batches(images, BATCH // 4)])
    image_ids, caption_ids, texts, fields = [], [], [], []
    for batch in batches(annotations, BATCH):
        columns, absent = decode_columns(path, batch, known), [None] * len(batch)
        image_ids.append(id_array(columns.pop("image_id", absent)))
        caption_ids.append(id_array(columns.pop("id", absent)))
        texts.append(text_array(columns.pop(caption_field, absent)))
        fields.append(field_columns(columns))

    wanted, listed = alike_ids([joined_ids(image_ids), in_one_piece(entries["id"])])
    owners = filled(pc.index_in(wanted, listed, skip_nulls=True), null=-1)
    if (owners < 0).any():
        # An image without an id can only be pointed to by its file name.
        by_name = filled(pc.index_in(wanted.cast(pa.large_string()), entries["file_path"], skip_nulls=True), null=-1)
        owners = np.where(owners < 0, by_name, owners)

    draft = Draft(
        form="COCO captions",
        entries=entries,
        entry_places=Places.of(path, ("images[", "]"), np.arange(len(entries))),
        owners=owners,
        texts=pa.chunked_array(texts, pa.large_string()),
        caption_ids=joined_ids(caption_ids),
        caption_places=Places.of(path, ("annotations[", "]"), np.arange(len(owners))),
        caption_fields=joined_fields(fields, list(map(len, texts))),
        lists_images_once=True,
    )
    has_image_id = is_given(wanted)
    for caption in np.flatnonzero(owners < 0).tolist():
        if has_image_id[caption]:
            cause = f"a caption belongs to image {shortened(wanted[caption].as_py())}, which is not in `images`"
            remedy = "list that image"
        else:
            cause, remedy = "a caption has no usable `image_id`", "give it the id of its image"
        draft.findings.append(draft.caption_places[caption].error("unlisted-image", cause, remedy))
    return draft


def _entries(path: Path, batch: Records, known: set[str]) -> pa.Table:
    columns = decode_columns(path, batch, known)
    absent = [None] * len(batch)
    paths = next((columns.pop(name) for name in _PATH_FIELDS if name in columns), absent)
    return entry_table(paths, columns.pop("id", absent), columns.pop("split", absent), columns)
