"""From the users' caption files to one table."""

import numpy as np

from capflow.errors import DataError
from capflow.findings import error
from capflow.pipeline.digests import MISSING
from capflow.pipeline.examining import tolerated
from capflow.pipeline.job import Job, Outcome
from capflow.pipeline.sources import read_sources
from capflow.pipeline.stages.figures import length_histogram, spread_over

# Warnings about images that are left out even without --skip-bad.
_LEFT_OUT = {"no-captions", "not-in-split-list"}


def raw_files(job: Job) -> Outcome:
    message = "there is no such file; restore it, or correct the path in capflow.toml"
    if gone := [path for label, path in job.stage.inputs.items() if job.input_digests[label] == MISSING]:
        raise DataError(error("missing-file", message, file=path) for path in gone)
    files = [
        {"file": label, "bytes": path.stat().st_size, "sha256": job.input_digests[label]}
        for label, path in job.stage.inputs.items()
    ]
    return Outcome({"files": files})


def captions(job: Job) -> Outcome:
    early = job.run.read_ahead.take(job.workspace) if job.run.read_ahead else None
    reading = early or read_sources(job.workspace.folder, job.settings)
    table = reading.table
    if table is None:
        raise DataError(reading.findings)
    table.save(job.out)
    findings = tolerated(reading.findings) if job.settings.skip_bad else reading.findings
    dropped = [
        after
        for before, after in zip(reading.findings, findings, strict=True)
        if before.severity == "error" or before.code in _LEFT_OUT
    ]
    examples = [
        {
            "image": table.images["key"][int(np.searchsorted(table.caption_offsets, row, "right")) - 1].as_py(),
            "caption": table.captions["text"][row].as_py(),
            "tokens": " | ".join(table.tokens[row]),
        }
        for row in spread_over(len(table.captions))
    ]
    return Outcome(
        {
            "dagster/row_count": len(table.captions),
            "images": len(table.images),
            "forms": ", ".join(dict.fromkeys(reading.forms)),
            "images left out": reading.dropped_images,
            "captions left out": reading.dropped_captions,
            "caption lengths": length_histogram(table.tokens.lengths),
            "examples": examples,
        },
        findings,
        dropped,
    )
