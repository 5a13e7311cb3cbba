"""What the original commands read: captions as they stand in the file, and pictures' stated sizes."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.errors import DataError
from capflow.findings import Finding, error, format_findings, shortened, warning
from capflow.prepro.verbatim_reader import read_verbatim
from capflow.records.arrays import codes_of, with_column
from capflow.records.caption_table import CaptionTable

# The readers' remedies may name flags that these commands lack.
_ON_FLAGS = "any flag named above belongs to `capflow build`, which reads the same files"


def read_input(path: Path) -> tuple[CaptionTable, list[str]]:
    """The captions, and the lines that warn of what is odd in them or was left out."""
    try:
        table, warnings = read_verbatim(path)
    except DataError as fault:
        fault.args = (f"{fault}\n{_ON_FLAGS}",)
        raise
    shown = format_findings(warnings).splitlines()
    shown += [_ON_FLAGS] if shown else []
    return _with_splits(table), shown + list(map(str, _shared_ids(table, path)))


def _shared_ids(table: CaptionTable, path: Path) -> list[Finding]:
    codes, distinct = codes_of(table.images["id"])
    if len(distinct) == len(codes):
        return []
    commonest = shortened(distinct[int(np.bincount(codes).argmax())])
    cause = f"{len(codes) - len(distinct):,} images repeat another's id, such as {commonest}"
    return [warning("duplicate-image-id", cause, "the trainer finds features by id, so give each its own", file=path)]


def _with_splits(table: CaptionTable) -> CaptionTable:
    """Images without a split get the one that a first `capflow build` would give them, so all commands agree."""
    if not table.images["split"].null_count:
        return table
    from capflow.splits.newcomers import default_splits

    splits = default_splits(table.images)
    return replace(table, images=with_column(table.images, "split", splits))


def require_captions(table: CaptionTable, label_lengths: NDArray[np.integer], path: Path) -> None:
    """The trainer cannot use an image without captions, or a caption without tokens."""
    otherwise = "or use `capflow build --skip-bad`, which leaves it out"
    findings = []
    for image in np.flatnonzero(table.caption_counts == 0):
        cause, remedy = f"{_name(table, image)} has no captions", f"add one, remove the image, {otherwise}"
        findings.append(error("no-captions", cause, remedy, file=path, where=f"images[{image}]"))
    for caption in np.flatnonzero(label_lengths == 0):
        image = np.searchsorted(table.caption_offsets, caption, side="right") - 1
        where = f"images[{image}].sentences[{caption - table.caption_offsets[image]}]"
        cause, remedy = f"{_name(table, image)} has an empty caption", f"fill it in, remove it, {otherwise}"
        findings.append(error("empty-caption", cause, remedy, file=path, where=where))
    if findings:
        raise DataError(findings)


def header_sizes(table: CaptionTable, root: Path) -> pa.Table:
    """`width` and `height` as each picture's header states them, ignoring EXIF orientation as the originals do."""
    from PIL import Image

    sizes: list[tuple[int, int]] = []
    findings: list[Finding] = []
    for image, file_path in enumerate(table.images["file_path"].to_pylist()):
        path = root / (file_path or "")
        try:
            with Image.open(path) as picture:
                sizes.append(picture.size)
        except (OSError, ValueError, Image.DecompressionBombError) as fault:
            cause = f"the picture of {_name(table, image)} cannot be read ({getattr(fault, 'strerror', None) or fault})"
            findings.append(error("unreadable-image", cause, "check it and --images_root", file=path))
    if findings:
        raise DataError(findings)
    return pa.table(list(zip(*sizes, strict=True)), names=["width", "height"])


def _name(table: CaptionTable, image: int | np.integer) -> str:
    return f"image {table.images['id'][int(image)]}"
