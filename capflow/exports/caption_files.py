"""Captions without pictures: COCO JSON, Karpathy JSON and Parquet."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from pathlib import Path
from typing import Any, TextIO

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from numpy.typing import NDArray

from capflow.exports.exported import Exported, records, runs
from capflow.records.tokens import offsets_of, run_positions

Record = dict[str, Any]

_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")


def write_coco(exported: Exported, folder: Path) -> None:
    manifest = exported.contents.manifest
    info = {"description": manifest.name, "version": str(manifest.version)}
    images = exported.images
    if "file_path" in images.column_names:
        images = images.rename_columns({"file_path": "file_name"})
    captions = exported.contents.caption_table().select(["id", "image_id", "text"]).rename_columns({"text": "caption"})
    # pycocotools keeps one annotation for each id, so repeated ids would lose captions.
    if pc.count_distinct(captions["id"]).as_py() < len(captions):
        captions = captions.set_column(0, "id", pa.array(np.arange(len(captions)) + 1))
    for split, positions in exported.splits.items():
        with (folder / f"captions_{split}.json").open("w", encoding="ascii") as file:
            file.write(f'{{"info": {json.dumps(info)}, "licenses": [], "type": "captions", "images": ')
            _write_list(file, (records(images.take(run)) for run in runs(positions)))
            file.write(', "annotations": ')
            _write_list(file, (records(captions.take(exported.caption_rows(run))) for run in runs(positions)))
            file.write("}")


def write_karpathy(exported: Exported, folder: Path) -> None:
    everything = np.arange(len(exported.images))
    with (folder / "dataset.json").open("w", encoding="ascii") as file:
        file.write(f'{{"dataset": {json.dumps(exported.contents.manifest.name)}, "images": ')
        _write_list(file, (list(_karpathy_images(exported, run)) for run in runs(everything)))
        file.write("}")


def write_parquet(exported: Exported, folder: Path) -> None:
    for split, positions in exported.splits.items():
        schema = exported.with_captions(positions[:1]).schema
        with pq.ParquetWriter(folder / f"{split}.parquet", schema) as writer:
            for run in runs(positions):
                writer.write_table(exported.with_captions(run))


def _karpathy_images(exported: Exported, positions: NDArray[np.int64]) -> Iterator[Record]:
    """`imgid` and `sentid` are positions, as in the published files; the image's id is `cocoid`."""
    table, rows = exported.table, exported.caption_rows(positions)
    tokens = table.tokens
    starts, lengths = tokens.offsets[rows], tokens.offsets[rows + 1] - tokens.offsets[rows]
    words = np.array(tokens.words, object)[tokens.ids[run_positions(starts, lengths)]].tolist()
    token_lists = (words[start:end] for start, end in pairwise(offsets_of(lengths).tolist()))
    captions = zip(rows.tolist(), table.captions["text"].take(rows).to_pylist(), token_lists, strict=True)
    for position, image in zip(positions.tolist(), records(exported.images.take(positions)), strict=True):
        sentences = [
            {"tokens": caption_words, "raw": text, "imgid": position, "sentid": row}
            for row, text, caption_words in islice(captions, table.caption_counts[position])
        ]
        if "file_path" in image:
            path = image.pop("file_path")
            folder, slash, name = path.rpartition("/")
            # A web address may end in a slash, or have two in a row, which joining the parts would not restore.
            if not name or folder.endswith("/"):
                folder, slash, name = "", "", path
            image |= {"filepath": folder or slash, "filename": name}
        ids = {"cocoid": image.pop("id"), "imgid": position, "sentids": [each["sentid"] for each in sentences]}
        yield image | ids | {"sentences": sentences}


def _write_list(file: TextIO, pieces: Iterable[list[Record]]) -> None:
    """Non-ASCII text is escaped, because pycocotools and the original scripts read in the locale's encoding."""
    file.write("[")
    for number, piece in enumerate(pieces):
        text = msgspec.json.encode(piece).decode()[1:-1]
        if not text.isascii():
            text = _NOT_ASCII.sub(lambda match: json.dumps(match[0])[1:-1], text)
        file.write("," + text if number else text)
    file.write("]")
