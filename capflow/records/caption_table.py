"""The one table that every caption file is read into, and its form on disk."""

from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.records.arrays import filled, in_one_piece, text_array
from capflow.records.tokens import Tokens, offsets_of

FIELD_PREFIX = "field:"


@dataclass(frozen=True)
class CaptionTable:
    """Images, and their captions in image order.

    `images` has the columns:
      key            what identifies the image from one version to the next
      id             int64, or string where a source gives ids that are not integers
      source_id      the given id, as text, where a derived one replaced it; else null
      file_path      with forward slashes; null where the source has no paths
      root           the split whose image folder holds the file; null where there is one folder
      split          as supplied (`restval` stays); null where none is
      width, height  int32, as the source states them; else null
      caption_count  int32, at least 1
      field:NAME     any other field of the source, as text

    `captions` has `id` (int64 or string) and `text`; `tokens` has the same rows.
    """

    images: pa.Table
    captions: pa.Table
    tokens: Tokens

    @cached_property
    def caption_counts(self) -> NDArray[np.int32]:
        return filled(self.images["caption_count"])

    @cached_property
    def caption_offsets(self) -> NDArray[np.int64]:
        """Image `i` owns the captions from `caption_offsets[i]` up to `caption_offsets[i + 1]`."""
        return offsets_of(self.caption_counts)

    def select(self, keep: NDArray[np.bool_]) -> "CaptionTable":
        """The images where `keep` is true, with their captions."""
        if keep.all():
            return self
        rows = np.repeat(keep, self.caption_counts)
        images, captions = self.images.filter(pa.array(keep)), self.captions.filter(pa.array(rows))
        return CaptionTable(images, captions, self.tokens.select(rows))

    def save(self, folder: Path) -> None:
        tokens = pa.LargeListArray.from_arrays(pa.array(self.tokens.offsets), pa.array(self.tokens.ids))
        write_table(folder / "images.arrow", self.images)
        write_table(folder / "captions.arrow", self.captions.append_column("tokens", tokens))
        write_table(folder / "words.arrow", pa.table({"word": text_array(self.tokens.words)}))

    @classmethod
    def load(cls, folder: Path) -> "CaptionTable":
        captions = read_table(folder / "captions.arrow")
        lists = in_one_piece(captions["tokens"])
        words = read_table(folder / "words.arrow")["word"].to_pylist()
        tokens = Tokens(words, filled(lists.values), filled(lists.offsets))
        return cls(read_table(folder / "images.arrow"), captions.drop_columns("tokens"), tokens)


def write_table(path: Path, table: pa.Table) -> None:
    """Write one uncompressed batch, so that equal tables give equal bytes and columns map without a copy."""
    with path.open("wb") as file, pa.ipc.new_file(file, table.schema) as writer:
        writer.write_table(table.combine_chunks())


def read_table(path: Path) -> pa.Table:
    return pa.ipc.open_file(pa.memory_map(str(path))).read_all()
