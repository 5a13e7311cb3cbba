"""Rows with named columns, from a table or a list of records: each mentions an image and holds some captions."""

import ast
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from warnings import catch_warnings

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.findings import Finding, warning
from capflow.records.arrays import codes_of, lengths_of, take, text_array
from capflow.sources.draft import Draft, entry_table, id_array, name_array, shortened
from capflow.sources.forms.column_roles import PICTURE_NAME, Choice, Roles, find_roles, is_prose, mostly, plain_name
from capflow.sources.limits import MAX_CAPTION_LENGTH
from capflow.sources.places import Places

_CAPTION_NUMBER = re.compile(r"#\d+$")
_WHOLE_NUMBER = re.compile(r"(0|-?[1-9][0-9]{0,17})(?:\.0+)?")
_TEXT_FIELDS = ("raw", "caption", "text")
_PYTHON_TEXT = re.compile(r"""'(?:[^'\\]++|\\.)*+'|"(?:[^"\\]++|\\.)*+\"""")


@dataclass
class Rows:
    path: Path
    form: str
    names: list[str]
    columns: Sequence[Sequence[Any]]
    places: Places
    has_header: bool = True
    is_untyped: bool = False  # every cell is text, even a number or a list
    unread: list[Finding] = field(default_factory=list)  # one for each row that could not be parsed


def read_rows(rows: Rows, choice: Choice) -> Draft:
    roles = find_roles(rows.path, rows.names, rows.columns, choice, has_header=rows.has_header)
    absent = [None] * len(rows.columns[0])

    def column(at: int | None) -> Sequence[Any]:
        return absent if at is None else rows.columns[at]

    def ids(at: int | None) -> Sequence[Any]:
        return _typed_ids(column(at)) if rows.is_untyped and at is not None else column(at)

    paths = _paths(column(roles.path), column(roles.folder))
    image_id, caption_id = _id_columns(roles, paths, column(roles.bare_id))
    used = {roles.path, roles.folder, image_id, caption_id, roles.split, *roles.captions}
    others = {
        plain_name(name) if plain_name(name) in ("width", "height") else name: rows.columns[at]
        for at, name in enumerate(rows.names)
        if at not in used and (any(rows.columns[at]) or not rows.is_untyped)
    }
    texts, counts = _captions([rows.columns[at] for at in roles.captions], rows.is_untyped)
    owners = np.repeat(np.arange(len(counts)), counts)
    return Draft(
        form=rows.form,
        entries=entry_table(paths, ids(image_id), column(roles.split), others),
        entry_places=rows.places,
        owners=owners,
        texts=pa.chunked_array([text_array(texts)]),
        caption_ids=take(id_array(ids(caption_id)), np.where(counts[owners] == 1, owners, -1)),
        caption_places=rows.places.take(owners),
        unread_captions=len(rows.unread),
        findings=rows.unread + ([] if choice.captions else _column_warnings(rows, roles)),
    )


def _column_warnings(rows: Rows, roles: Roles) -> list[Finding]:
    taken = shortened(", ".join(rows.names[at] for at in roles.captions))
    if roles.guessed:
        message = f"took column {taken} for the captions; confirm or change that with --caption-column"
        return [warning("guessed-column", message, file=rows.path)]
    passed_over = [
        name
        for at, name in enumerate(rows.names)
        if at not in roles.captions and "caption" in plain_name(name) and mostly(is_prose, rows.columns[at])
    ]
    message = f"captions come from {taken}, not {shortened(', '.join(passed_over))}; choose with --caption-column"
    return [warning("unread-column", message, file=rows.path)] if passed_over else []


def _paths(names: Sequence[Any], folders: Sequence[Any]) -> Sequence[Any]:
    if mostly(lambda name: type(name) is dict, names):
        names = [name.get("path") if type(name) is dict else name for name in names]
    if _has_caption_numbers(names):
        names = [_CAPTION_NUMBER.sub("", name) if type(name) is str else name for name in names]
    if any(folders):
        pairs = zip(folders, names, strict=True)
        names = [f"{str(folder).rstrip('/')}/{name}" if folder and name else name for folder, name in pairs]
    return names


def _has_caption_numbers(names: Sequence[Any]) -> bool:
    """Flickr's `#n` follows an extension, or starts at 0. `Photo #1` and `Photo #2` are two images."""
    if not mostly(lambda name: type(name) is str and bool(_CAPTION_NUMBER.search(name)), names):
        return False
    texts = (name for name in names if type(name) is str)
    return any(PICTURE_NAME.search(name) or (name.endswith("#0") and not name.endswith(" #0")) for name in texts)


def _id_columns(roles: Roles, paths: Sequence[Any], bare_ids: Sequence[Any]) -> tuple[int | None, int | None]:
    """The columns of image ids and caption ids. A bare `id` is the image's, unless one image has several."""
    if roles.bare_id is None:
        return roles.image_id, roles.caption_id
    is_the_images = roles.image_id is None
    if is_the_images and roles.path is not None:
        images, ids = codes_of(name_array(paths))[0], codes_of(name_array(bare_ids))[0]
        pairs = np.unique(np.stack([images, ids])[:, (images >= 0) & (ids >= 0)], axis=1)
        is_the_images = len(np.unique(pairs[0])) == pairs.shape[1]
    if is_the_images:
        return roles.bare_id, roles.caption_id
    return roles.image_id, roles.bare_id if roles.caption_id is None else roles.caption_id


def _typed_ids(cells: Sequence[str]) -> Sequence[Any]:
    """Numbers, if all are written as numbers are: `007` is a name."""
    matches = [_WHOLE_NUMBER.fullmatch(cell) for cell in cells]
    if any(cell and not match for cell, match in zip(cells, matches, strict=True)):
        return cells
    return [int(match[1]) if match else None for match in matches]


def _captions(columns: Sequence[Sequence[Any]], is_untyped: bool) -> tuple[Sequence[Any], NDArray[np.int64]]:
    """All captions in row order, and how many each row has."""
    if is_untyped:
        columns = [list(map(_written_list, cells)) if mostly(_looks_like_list, cells) else cells for cells in columns]
    if len(columns) == 1 and not {list, dict} & set(map(type, columns[0])):
        return columns[0], np.ones(len(columns[0]), np.int64)
    per_row = []
    for cells in zip(*columns, strict=True):
        # Images need not fill every caption column, but a row must fill one.
        filled = [cell for cell in cells if cell not in (None, "")] or cells[:1]
        per_row.append([text for cell in filled for text in (cell if type(cell) is list else [cell])])
    return [_text_of(caption) for captions in per_row for caption in captions], lengths_of(per_row)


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
