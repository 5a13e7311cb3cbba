"""The records that `--exclude` names, and keeping their captions out of what earlier stages publish."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np
import pyarrow.compute as pc
from numpy.typing import NDArray

from capflow.config.values import Source
from capflow.curation.image_names import ImageNames
from capflow.curation.quotes import forbid_quoting
from capflow.curation.review_files import Exclusion
from capflow.curation.takedown import Takedown
from capflow.findings import Finding, shortened, warning
from capflow.records.caption_table import read_table, write_table
from capflow.records.file_names import LEFT_OUT
from capflow.records.left_out import left_out_files, without_captions
from capflow.records.sharded_records import Records
from capflow.sources.downloads.outcomes import TAKEN_DOWN
from capflow.sources.forms.column_roles import is_remark


class ExcludedRecords:
    """`folders` has the output of the stage `images`, if there is one, which knows the excluded pictures' copies."""

    def __init__(self, lines: Sequence[Exclusion], roots: Sequence[Source], folders: Sequence[Path]) -> None:
        self._lines, self._roots = lines, roots
        self._takedown = Takedown([line.image for line in lines], roots, folders)
        self._found = self._takedown.found_lines()
        self._paths: list[str] = []

    def among(self, records: Records) -> NDArray[np.bool_]:
        is_excluded = np.zeros(records.image_count, np.bool_)
        for shard, at in records.image_ranges():
            if (digests := shard.images(["sha256"])).num_columns:
                is_excluded[at] = self._takedown.holds(digests[0])
            for row, number in self._takedown.names.in_shard(shard):
                is_excluded[at.start + row] = True
                self._found.add(number)
            self._paths += shard.images(["file_path"])[0].filter(is_excluded[at]).drop_null().to_pylist()
        return is_excluded

    def hide_captions(self, as_read: Records, outputs: Iterable[Path], out: Path) -> None:
        """Call `among` first. Each left-out list that has such a caption is written to `out` again without it."""
        tables = {path.name: read_table(path) for folder in outputs for path in left_out_files(folder)}
        for table in tables.values():
            self._paths += table["file_path"].filter(pc.equal(table["reason"], TAKEN_DOWN)).drop_null().to_pylist()
        names, captions = ImageNames([*(line.image for line in self._lines), *self._paths], self._roots), []
        for shard in as_read.shards:
            if named := names.in_shard(shard):
                self._found.update(number for _, number in named)
                captions += shard.read(np.unique([row for row, _ in named])).captions["text"].to_pylist()
        for name, table in tables.items():
            if named := names.in_table(table):
                self._found.update(number for _, number in named)
                is_named = np.isin(np.arange(len(table)), [row for row, _ in named])
                captions += table["caption"].filter(is_named).drop_null().to_pylist()
                (out / LEFT_OUT).mkdir(exist_ok=True)
                write_table(out / LEFT_OUT / name, without_captions(table, is_named))
        forbid_quoting(captions, out)

    def unknown_lines(self) -> list[Finding]:
        remedy = "write its path as the captions have it, or its id, address or SHA-256, alone on the line"
        return [
            warning("unknown-exclusion", f"no image is {shortened(line.image)}", remedy, file=line.file, line=line.line)
            for number, line in enumerate(self._lines)
            if number not in self._found and not is_remark(line.image)
        ]
