"""The table of images, tied to label rows and annotations."""

import numpy as np
import pyarrow as pa

from capflow.coco.image_matches import match_images
from capflow.coco.merged_index import flattened_kinds, open_flattened, write_renumbered
from capflow.pipeline.job import Job, Outcome
from capflow.pipeline.stages.figures import spread_over
from capflow.records.caption_table import read_table, write_table
from capflow.vocab.label_file import LabelFile


def coco_index(job: Job) -> Outcome:
    images = read_table(job.output_of("assignment") / "images.arrow")
    images = images.append_column("label_start", pa.array(LabelFile(job.output_of("labels") / "labels.h5").starts))
    outcome = Outcome({"dagster/row_count": len(images)})
    shown = ["id", "file_path", "split", "label_start", "caption_count"]
    annotations = job.output_of("annotations")
    for kind in flattened_kinds(annotations) if job.settings.annotations else []:
        ties = match_images(
            images["id"].to_pylist(), images["file_path"].to_pylist(), open_flattened(annotations, kind), kind
        )
        if ties.new_ids:
            write_renumbered(annotations, kind, ties.new_ids, job.out / "annotations")
        images = images.append_column(f"{kind}_count", pa.array(ties.counts))
        outcome.facts[f"images with {kind}"] = int(np.count_nonzero(ties.counts))
        outcome.findings += ties.findings
        shown.append(f"{kind}_count")
    write_table(job.out / "images.arrow", images)
    examples = images.select(shown).take(spread_over(len(images)))
    outcome.facts["examples"] = examples.set_column(0, "id", examples["id"].cast(pa.string())).to_pylist()
    return outcome
