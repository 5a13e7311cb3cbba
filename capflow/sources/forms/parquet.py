"""Parquet tables. Columns of bytes, such as embedded pictures, are not read."""

from pathlib import Path
from typing import Any

import pyarrow as pa

from capflow.errors import DataError
from capflow.findings import error
from capflow.sources.draft import Draft, not_captions, shortened
from capflow.sources.forms.column_roles import Choice
from capflow.sources.forms.rows import Rows, read_rows
from capflow.sources.limits import check_expansion
from capflow.sources.places import Places

# Few enough that a long value, stored once and repeated in every row, is caught before it fills memory.
_ROWS_PER_BATCH = 256


def read_parquet(path: Path, choice: Choice) -> Draft:
    try:
        columns = _columns(path)
    except DataError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError, KeyError) as fault:
        message = f"the Parquet data is damaged ({shortened(fault)}); download or write it again"
        raise DataError(error("unparsable", message, file=path)) from None
    if not any(columns.values()):
        raise not_captions(path, "a table without rows")
    cells = list(columns.values())
    places = Places.of(path, ("row ",), range(1, len(cells[0]) + 1))
    return read_rows(Rows(path, "Parquet", list(columns), cells, places), choice)


def _columns(path: Path) -> dict[str, list[Any]]:
    import pyarrow.parquet as pq

    stored = path.stat().st_size
    columns: dict[str, list[Any]] = {}
    with pq.ParquetFile(path) as file:
        leaves = {
            at: leaf.path
            for at, leaf in enumerate(file.schema)
            if (leaf.physical_type != "BYTE_ARRAY" or leaf.logical_type.type != "NONE")
            and not leaf.path.startswith("__index_level_")
        }
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        # Runs of one value take no room in the file, so each value counts for the pointer that it becomes.
        chunks = [group.column(at) for group in groups for at in leaves]
        check_expansion(path, stored, sum(chunk.total_uncompressed_size + 8 * chunk.num_values for chunk in chunks))
        expanded = 0
        for batch in file.iter_batches(_ROWS_PER_BATCH, columns=list(leaves.values()), use_threads=False):
            batch.validate(full=True)
            for name, column in dict(zip(batch.schema.names, batch.columns, strict=True)).items():
                values = column.dictionary_decode() if pa.types.is_dictionary(column.type) else column
                expanded += values.nbytes
                check_expansion(path, stored, expanded)
                columns.setdefault(name, []).extend(values.to_pylist())
    return columns
