"""What the original commands read: captions as they stand in the file, and pictures' stated sizes."""

import re
from dataclasses import replace
from pathlib import Path

import msgspec
import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.errors import DataError
from capflow.findings import Finding, error, format_findings, warning
from capflow.records.arrays import codes_of
from capflow.records.caption_table import CaptionTable
from capflow.sources.caption_reader import read_verbatim
from capflow.sources.draft import shortened

_BUILD_FLAG = re.compile("--(?:skip-bad|(?:image|caption)-column|encoding|tokenizer)")


def read_input(path: Path) -> tuple[CaptionTable, list[str]]:
    """The captions, and the lines that warn of what is odd in them or was left out."""
    try:
        table, warnings = read_verbatim(path)
    except DataError as fault:
        raise DataError(map(_with_build_flags, fault.findings)) from None
    shown = format_findings(map(_with_build_flags, warnings + _shared_ids(table, path)))
    return _with_splits(table), shown.splitlines()


def _with_build_flags(finding: Finding) -> Finding:
    """The readers' remedies name flags that these commands lack."""
    message = _BUILD_FLAG.sub(r"`capflow build \g<0>`", finding.message.replace("pass --", "use --"))
    return msgspec.structs.replace(finding, message=message)


def _shared_ids(table: CaptionTable, path: Path) -> list[Finding]:
    codes, distinct = codes_of(table.images["id"])
    if len(distinct) == len(codes):
        return []
    message = (
        f"{len(codes) - len(distinct):,} images repeat another's id, such as "
        f"{shortened(distinct[int(np.bincount(codes).argmax())])}; "
        "the trainer finds features by id, so give each its own"
    )
    return [warning("duplicate-image-id", message, file=path)]


def _with_splits(table: CaptionTable) -> CaptionTable:
    """Images without a split get the one that a first `capflow build` would give them, so all commands agree."""
    if not table.images["split"].null_count:
        return table
    from capflow.config.settings import Settings
    from capflow.splits.assignment import assign_splits

    splits = assign_splits(table.images, Settings()).splits
    return replace(table, images=table.images.set_column(table.images.column_names.index("split"), "split", splits))


def require_captions(table: CaptionTable, label_lengths: NDArray[np.integer], path: Path) -> None:
    """The trainer cannot use an image without captions, or a caption without tokens."""
    remedy = "or use `capflow build --skip-bad`, which leaves it out"
    findings = []
    for image in np.flatnonzero(table.caption_counts == 0):
        message = f"{_name(table, image)} has no captions; add one, remove the image, {remedy}"
        findings.append(error("no-captions", message, file=path, where=f"images[{image}]"))
    for caption in np.flatnonzero(label_lengths == 0):
        image = np.searchsorted(table.caption_offsets, caption, side="right") - 1
        where = f"images[{image}].sentences[{caption - table.caption_offsets[image]}]"
        message = f"{_name(table, image)} has an empty caption; fill it in, remove it, {remedy}"
        findings.append(error("empty-caption", message, file=path, where=where))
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
            cause = getattr(fault, "strerror", None) or fault
            message = f"the picture of {_name(table, image)} cannot be read ({cause}); check it and --images_root"
            findings.append(error("unreadable-image", message, file=path))
    if findings:
        raise DataError(findings)
    return pa.table(list(zip(*sizes, strict=True)), names=["width", "height"])


def _name(table: CaptionTable, image: int | np.integer) -> str:
    return f"image {table.images['id'][int(image)]}"
