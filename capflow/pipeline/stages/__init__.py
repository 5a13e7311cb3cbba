"""The function behind each kind of stage."""

from collections.abc import Callable

from capflow.pipeline.job import Job, Outcome
from capflow.pipeline.stages import annotations, captions, deliveries, index, labels, pictures, release, splits, vocab

STAGE_FUNCTIONS: dict[str, Callable[[Job], Outcome]] = {
    "raw_files": captions.raw_files,
    "captions": captions.captions,
    "raw_images": pictures.raw_images,
    "images": pictures.images,
    "map": pictures.map_file,
    "annotations": annotations.annotations,
    "assignment": splits.assignment,
    "vocab": vocab.vocab,
    "labels": labels.labels,
    "coco_index": index.coco_index,
    "splits": splits.splits,
    "release": release.release,
    "report": deliveries.report,
    "export": deliveries.export,
}
