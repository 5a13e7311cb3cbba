"""The table of images, tied to label rows and annotations."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa

from capflow.captions.table import read_table, write_table
from capflow.coco.api import COCO
from capflow.coco.merging import flattened_kinds, open_flattened
from capflow.findings import Finding, warning
from capflow.pipeline.job import Job, Outcome
from capflow.pipeline.stages.figures import spread_over
from capflow.vocab.label_file import LabelFile


def coco_index(job: Job) -> Outcome:
    images = read_table(job.output_of("assignment") / "images.arrow")
    images = images.append_column("label_start", pa.array(LabelFile(job.output_of("labels") / "labels.h5").starts))
    outcome = Outcome({"dagster/row_count": len(images)})
    shown = ["id", "file_path", "split", "label_start", "caption_count"]
    for kind in flattened_kinds(job.output_of("annotations")) if job.settings.annotations else []:
        coco = open_flattened(job.output_of("annotations"), kind)
        ids = coco.columns.image_ids.tolist()
        found = _counterparts(images, coco)
        counts = np.append(np.diff(coco.columns.image_offsets), 0)[found]
        theirs = [ids[position] if position >= 0 else None for position in found]
        if not all(isinstance(image_id, int) and abs(image_id) < 2**63 for image_id in ids):
            theirs = [None if image_id is None else str(image_id) for image_id in theirs]
        images = images.append_column(f"{kind}_image_id", pa.array(theirs))
        images = images.append_column(f"{kind}_count", pa.array(counts))
        outcome.facts[f"images with {kind}"] = int(np.count_nonzero(counts))
        outcome.findings += _mismatches(kind, images["id"].to_pylist(), ids, found)
        shown.append(f"{kind}_count")
    write_table(job.out / "images.arrow", images)
    examples = images.select(shown).take(spread_over(len(images)))
    outcome.facts["examples"] = examples.set_column(0, "id", examples["id"].cast(pa.string())).to_pylist()
    return outcome


def _counterparts(images: pa.Table, coco: COCO) -> list[int]:
    """Each image's position among the annotated ones, or -1.

    By a unique path, else by id where the file names agree, else by a unique file name.
    """
    records = coco.loadImgs(coco.columns.image_ids.tolist())
    paths = [_path(record.get("file_name")) for record in records]
    ours = images["file_path"].to_pylist()
    by_id = {str(record["id"]): position for position, record in enumerate(records)}
    by_path = _unique_pairs(ours, paths)
    by_name = _unique_pairs([*map(_name, ours)], [*map(_name, paths)])
    taken = set(by_path.values())

    def counterpart(image_id: object, path: str | None) -> int:
        if path in by_path:
            return by_path[path]
        position, name = by_id.get(str(image_id)), _name(path)
        if position is not None and position not in taken and (not name or _name(paths[position]) in (None, name)):
            return position
        return by_name.get(name, -1)

    return list(map(counterpart, images["id"].to_pylist(), ours))


def _unique_pairs(ours: list[str | None], theirs: list[str | None]) -> dict[str | None, int]:
    """The positions among `theirs` of the texts that each side has once."""
    here, there = Counter(ours), Counter(theirs)
    return {text: position for position, text in enumerate(theirs) if text and here[text] == there[text] == 1}


def _path(path: object) -> str | None:
    return path.replace("\\", "/").removeprefix("./") if isinstance(path, str) else None


def _name(path: str | None) -> str | None:
    return path and path.rpartition("/")[2]


def _mismatches(kind: str, ours: list[Any], theirs: list[Any], found: list[int]) -> list[Finding]:
    if all(position < 0 for position in found):
        return [warning("annotations-unrelated", f"the {kind} files list none of the images; check --annotations")]
    listed = set(theirs)
    differing = [
        image_id
        for image_id, position in zip(ours, found, strict=True)
        if (theirs[position] != image_id if position >= 0 else image_id in listed)
    ]
    message = (
        f"the {kind} files number {len(differing):,} images otherwise than the captions do; "
        f"look their annotations up by the column {kind}_image_id of the dataset's images"
    )
    return [warning("annotation-ids-differ", message, where=f"image {differing[0]}")] if differing else []
