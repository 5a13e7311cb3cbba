"""Which column is which: by what the user says, else by usual names, else by what the cells look like."""

import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from capflow.config.values import STANDARD_SPLITS, canonical_split
from capflow.errors import DataError
from capflow.findings import error
from capflow.records.tokenizers import HAN_OR_KANA
from capflow.sources.draft import not_captions, shortened

PICTURE_NAME = re.compile(r"\.(?:jpe?g|jfif|png|gif|bmp|webp|tiff?|p[pgb]m|avif|heic|jp2)(?:#\d+)?\s*$", re.IGNORECASE)
_ADDRESS = re.compile(r"\s*(?:https?|s3|gs)://")
_SAMPLE = 200

# Each list is in order of preference, and spelled as `plain_name` leaves it.
_PATH_NAMES = (
    *("filepath", "imagepath", "imgpath", "path", "filename", "imagefilename", "imagefile", "imagename", "imgname"),
    *("image", "img", "file", "photo", "picture", "images", "photoname", "imageurl", "imgurl", "url"),
)
_ID_NAMES = ("cocoid", "imageid", "imgid", "photoid")
_CAPTION_ID_NAMES = ("captionid", "sentid", "annotationid")
_SPLIT_NAMES = ("split", "subset", "partition", "set")
_CAPTION_NAMES = (
    "caption",
    "captionstr",
    "captiontext",
    "sentence",
    "text",
    "description",
    "comment",
    "alttext",
    "raw",
)
_CAPTION_NAME = re.compile(rf"({'|'.join(_CAPTION_NAMES)})s?\d*")


class Choice(NamedTuple):
    """The columns that the user named, by name or by number from 1."""

    image: str | None = None
    captions: Sequence[str] = ()


class Roles(NamedTuple):
    """Positions of columns. `guessed` is true if cells settled what names could not."""

    path: int | None
    folder: int | None
    image_id: int | None
    caption_id: int | None
    bare_id: int | None
    split: int | None
    captions: list[int]
    guessed: bool


def plain_name(name: str) -> str:
    """` Image_Name` is `imagename`."""
    return re.sub(r"[\W_]+", "", name).casefold()


def is_caption_name(name: str) -> bool:
    return bool(_CAPTION_NAME.fullmatch(plain_name(name)))


def is_image_name(name: str) -> bool:
    return plain_name(name) in (*_PATH_NAMES, *_ID_NAMES, "id")


def is_picture(cell: Any) -> bool:
    return type(cell) is str and bool(PICTURE_NAME.search(cell[-40:]) or _ADDRESS.match(cell))


def is_prose(cell: Any) -> bool:
    if type(cell) is list and cell:
        cell = cell[0]
    if type(cell) is not str or is_picture(cell):
        return False
    words = sum(any(map(str.isalpha, word)) for word in cell[:200].split())
    return words >= 3 or len(HAN_OR_KANA.findall(cell[:200])) >= 3


def _is_number(cell: Any) -> bool:
    return bool(re.fullmatch(r"[-+\d.,:/ ]+", str(cell)))


def mostly(test: Callable[[Any], bool], column: Sequence[Any]) -> bool:
    cells = [cell for cell in column[:: len(column) // _SAMPLE + 1] if cell not in (None, "")]
    return 2 * sum(map(test, cells)) > len(cells)


def find_roles(
    path: Path, names: Sequence[str], columns: Sequence[Sequence[Any]], choice: Choice, *, has_header: bool
) -> Roles:
    plain = list(map(plain_name, names))

    def named(wanted: Sequence[str]) -> list[int]:
        return [at for name in wanted for at, other in enumerate(plain) if other == name]

    def unclear(fault: str, flag: str) -> DataError:
        shown = [f"{name} ({shortened(column[0], 30)!r})" for name, column in zip(names[:20], columns, strict=False)]
        message = f"{fault}; its columns are {shortened(', '.join(shown), 900)}; name the right one with {flag}"
        return DataError(error("unclear-columns", message, file=path))

    def chosen(name: str, flag: str) -> list[int]:
        found = [at for at, other in enumerate(names) if other == name] or named([plain_name(name)])
        found = found or [at for at in range(len(names)) if str(at + 1) == name]
        if not found:
            raise unclear(f"there is no column {name!r}", flag)
        return found

    captions = list(dict.fromkeys(at for name in choice.captions for at in chosen(name, "--caption-column")))
    captions = captions or _usual_captions(plain)
    ids, bare_ids, splits = named(_ID_NAMES), named(["id"]), named(_SPLIT_NAMES)
    pictures = [at for at, column in enumerate(columns) if at not in captions and mostly(is_picture, column)]
    files = [at for at in pictures if not mostly(lambda cell: bool(_ADDRESS.match(str(cell))), columns[at])]
    usual = [at for at in named(_PATH_NAMES) if at not in captions]
    guessed = False

    if choice.image is not None:
        image: int | None = chosen(choice.image, "--image-column")[0]
        if image in ids + bare_ids and image not in pictures:
            ids, image = [at for at in ids + bare_ids if at == image], None
    else:
        candidates = [at for at in usual + ids + bare_ids if at in files] or (files if len(files) == 1 else usual)
        if not candidates and not ids:
            candidates = files or pictures or ([] if has_header else _plain_column(columns, captions))
            if len(candidates) > 1 or not (candidates or bare_ids):
                raise unclear("cannot tell which column names the images", "--image-column")
        image = candidates[0] if candidates else None

    if not captions:
        free = [at for at in range(len(names)) if at not in (image, *ids, *bare_ids, *splits, *pictures)]
        captions = [at for at in free if mostly(is_prose, columns[at])]
        if not has_header and not captions:
            captions = [at for at in free if any(columns[at]) and not mostly(_is_number, columns[at])]
            if not captions and pictures:
                raise not_captions(path, "a list of pictures with numbers", "for a map file, use `capflow check-map`")
            captions = captions if len(captions) == 1 else []
        if not captions or (has_header and len(captions) > 1):
            raise unclear("cannot tell which column holds the captions", "--caption-column")
        # Ragged rows without a header may be one caption, cut at its commas.
        guessed = has_header or any(any(columns[at]) and not all(columns[at]) for at in free if at > captions[0])
    if not has_header:
        splits = [at for at, column in enumerate(columns) if at not in captions and mostly(_is_split, column)]

    def first(candidates: Sequence[int]) -> int | None:
        return next((at for at in candidates if at != image and at not in captions), None)

    is_bare_name = image is not None and plain[image] == "filename"
    folder = first([at for at in named(["filepath"]) if is_bare_name and at not in pictures])
    caption_id = first(named(_CAPTION_ID_NAMES))
    return Roles(image, folder, first(ids), caption_id, first(bare_ids), first(splits), captions, guessed)


def _usual_captions(plain: Sequence[str]) -> list[int]:
    """Every column of the best family: `caption_1` and `caption_2`, but not a `comment` beside them."""
    families = [match and match[1] for match in map(_CAPTION_NAME.fullmatch, plain)]
    best = next((name for name in _CAPTION_NAMES if name in families), "")
    return [at for at, family in enumerate(families) if family == best]


def _plain_column(columns: Sequence[Sequence[Any]], captions: Sequence[int]) -> list[int]:
    """Names without an extension: the only column in which no cell has words."""
    others = [
        at
        for at, column in enumerate(columns)
        if at not in captions and not any(" " in cell or is_prose(cell) for cell in column[:_SAMPLE])
        if any(column) and not mostly(_is_split, column)
    ]
    return others if len(others) == 1 else []


def _is_split(cell: Any) -> bool:
    return canonical_split(str(cell)) in (*STANDARD_SPLITS, "restval")
