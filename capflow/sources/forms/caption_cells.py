"""The captions in a row's cells, each of which may hold text or a list."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from warnings import catch_warnings

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from capflow.records.arrays import filled, lengths_of, text_array
from capflow.sources.cells import Cells, holds_text, is_filled, is_text, values_of
from capflow.sources.forms.column_roles import mostly
from capflow.sources.limits import MAX_CAPTION_LENGTH

_TEXT_FIELDS = ("raw", "caption", "text")
_PYTHON_TEXT = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\"""")


def captions_in(columns: Sequence[Cells], is_untyped: bool) -> tuple[pa.Array, NDArray[np.int64]]:
    """All captions in row order, with null for what is not text, and how many each row has."""
    if is_untyped:
        columns = [
            list(map(_written_list, values_of(cells))) if mostly(_looks_like_list, cells) else cells
            for cells in columns
        ]
    if all(map(holds_text, columns)):
        return _of_text_columns(columns)
    if len(columns) == 1 and _holds_text_lists(lists := columns[0]):
        return pc.list_flatten(lists).cast(pa.large_string()), filled(pc.list_value_length(lists)).astype(np.int64)
    return _of_values(list(map(values_of, columns)))


def _holds_text_lists(cells: Cells) -> bool:
    is_list = isinstance(cells, pa.ListArray | pa.LargeListArray)
    return is_list and is_text(cells.type.value_type) and not cells.null_count


def _of_text_columns(columns: Sequence[pa.Array]) -> tuple[pa.Array, NDArray[np.int64]]:
    texts = [column.cast(pa.large_string()) for column in columns]
    if len(texts) == 1:
        return texts[0], np.ones(len(texts[0]), np.int64)
    # Images need not fill every caption column, but a row must fill one.
    given = np.stack(list(map(is_filled, texts)), axis=1)
    given[:, 0] |= ~given.any(axis=1)
    rows, positions = np.nonzero(given)
    return pa.concat_arrays(texts).take(positions * len(given) + rows), given.sum(axis=1)


def _of_values(columns: Sequence[Sequence[Any]]) -> tuple[pa.Array, NDArray[np.int64]]:
    if len(columns) == 1 and not {list, dict} & set(map(type, columns[0])):
        return text_array(columns[0]), np.ones(len(columns[0]), np.int64)
    per_row = []
    for cells in zip(*columns, strict=True):
        given = [cell for cell in cells if cell not in (None, "")] or cells[:1]
        per_row.append([text for cell in given for text in (cell if type(cell) is list else [cell])])
    return text_array([_text_of(caption) for captions in per_row for caption in captions]), lengths_of(per_row)


def _text_of(caption: Any) -> Any:
    if type(caption) is dict:
        return next((caption[name] for name in _TEXT_FIELDS if name in caption), None)
    return caption


def _looks_like_list(cell: str) -> bool:
    return cell.startswith(('["', "['", "[]")) and cell.endswith("]")


def _written_list(cell: str) -> Any:
    """A list of captions as JSON, Python or NumPy writes it. NumPy puts no commas between them."""
    if not _looks_like_list(cell) or len(cell) > 5 * MAX_CAPTION_LENGTH:
        return cell
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(cell, type=list[str])
    if not _PYTHON_TEXT.sub("", cell[1:-1]).strip(", \n"):
        with suppress(ValueError, SyntaxError), catch_warnings(action="ignore"):
            # The trip through bytes refuses half of a surrogate pair.
            return [ast.literal_eval(text).encode().decode() for text in _PYTHON_TEXT.findall(cell)]
    return cell
