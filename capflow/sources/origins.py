"""What a file's place among the sources adds to its records: a split, and where its pictures are."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from capflow.config.values import Source
from capflow.records.arrays import Column, in_one_piece, text_scalar, with_column
from capflow.sources.draft import Draft
from capflow.sources.entry_names import clean_paths
from capflow.sources.shard_files import ShardFile, base_of


class Origin(NamedTuple):
    """`folder` leads from the first root of pictures to the file's folder, and is empty or ends with a slash.

    `split` is for the records that name none. `subfolder` is given for a table of an image folder: it leads from
    the source to the table, and keeps `train/1.jpg` apart from `test/1.jpg`.
    """

    folder: str = ""
    split: str | None = None
    subfolder: str | None = None


def origin_of(file: ShardFile, source: Source, roots: Sequence[Source]) -> Origin:
    folder = _way(base_of(roots[0].path), file.path.parent) if roots else ""
    subfolder = _way(source.path, file.path.parent) if file.names_pictures_beside_it else None
    return Origin(folder, file.split, subfolder)


def with_origin(draft: Draft, origin: Origin) -> Draft:
    entries = draft.entries
    if origin.split:
        entries = with_column(entries, "split", entries["split"].cast(pa.large_string()).fill_null(origin.split))
    if origin.subfolder is not None and "ref:container" not in entries.column_names:
        names = clean_paths(in_one_piece(entries["file_path"]))
        entries = with_column(entries, "file_path", _below(origin.subfolder, names))
        entries = entries.append_column("ref:container", names)
    if "ref:container" in entries.column_names:
        entries = with_column(entries, "ref:container", _below(origin.folder, entries["ref:container"]))
    draft.entries = entries
    return draft


def _way(start: Path, folder: Path) -> str:
    return "" if start == folder else Path(os.path.relpath(folder, start)).as_posix() + "/"


def _below(folder: str, names: Column) -> Column:
    return pc.binary_join_element_wise(text_scalar(folder), names, text_scalar(""))
