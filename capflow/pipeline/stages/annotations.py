"""Flattening instance, keypoint and other annotation files."""

from capflow.coco.merged_index import flatten_annotations
from capflow.pipeline.job import Job, Outcome


def annotations(job: Job) -> Outcome:
    files = job.sources(job.settings.annotations)
    flattened = flatten_annotations(files, job.out, keyed_by_split=job.stage.settings["roots_differ"])
    return Outcome(
        {"kinds": [{"kind": kind, **counts} for kind, counts in flattened.kinds.items()]}, flattened.findings
    )
