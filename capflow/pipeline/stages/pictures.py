"""The stages that decode pictures."""

import msgspec
import numpy as np

from capflow.config.settings import MapFile, resolve
from capflow.errors import DataError
from capflow.images.maps import check_map
from capflow.images.sheet import contact_sheet
from capflow.images.store import PictureStore
from capflow.images.store_builder import fill_store
from capflow.pipeline.examining import locate_pictures, picture_findings, tolerated
from capflow.pipeline.job import Job, Outcome
from capflow.pipeline.stages.figures import spread_over
from capflow.pipeline.workspace import PICTURE_CACHE, WORK_FOLDER
from capflow.records.caption_table import CaptionTable, read_table


def raw_images(job: Job) -> Outcome:
    roots = job.sources(job.settings.images)
    paths = locate_pictures(read_table(job.output_of("captions") / "images.arrow"), roots)
    folders = [{"split": root.split or "all", "folder": str(root.path)} for root in roots]
    return Outcome({"dagster/row_count": len(paths), "folders": folders}, watched=paths)


def images(job: Job) -> Outcome:
    workspace, settings = job.workspace, job.settings
    table = CaptionTable.load(job.output_of("captions"))
    paths = workspace.watched_files("raw_images")
    filled = fill_store(
        paths,
        job.out,
        workspace.folder / WORK_FOLDER / PICTURE_CACHE,
        size=settings.image_size,
        fit=settings.image_fit,
        workers=job.workers,
        dask=job.run.dask or settings.dask,
        previous=workspace.latest / "pictures" if workspace.latest else None,
        progress=job.progress,
    )
    store = PictureStore(job.out)
    findings = picture_findings(table.images, store.index, filled.faults, paths)
    good = np.flatnonzero(np.asarray(store.index["ok"]))
    if not len(good):
        raise DataError(findings)
    if settings.skip_bad:
        findings = tolerated(findings)
    shown = good[spread_over(len(good), 12)]
    texts = [[text] for text in table.captions["text"].take(table.caption_offsets[shown]).to_pylist()]
    return Outcome(
        {
            "dagster/row_count": len(good),
            "size": settings.image_size,
            "decoded": filled.decoded,
            "reused": filled.reused,
            "left out": len(filled.faults),
            "colour modes": [{"mode": mode, "pictures": count} for mode, count in filled.modes.items()],
        },
        findings,
        dropped=findings[: len(filled.faults)],
        notes=[f"pictures: {filled.decoded:,} decoded, {filled.reused:,} reused"],
        digests={shard.name: shard.stem for shard in job.out.glob("*.h5")},
        preview=contact_sheet(store.read(shown), texts) if settings.image_size else None,
    )


def map_file(job: Job) -> Outcome:
    entry, folder = msgspec.convert(job.stage.settings["map"], MapFile), job.workspace.folder
    report = check_map(
        resolve(entry.path, folder),
        classes=entry.classes,
        root=resolve(entry.root, folder) if entry.root else None,
        images=entry.check_images,
        encoding=job.settings.encoding,
        workers=job.workers,
    )
    counts = [{"class": label, "samples": count} for label, count in sorted(report.class_counts.items())]
    return Outcome(
        {"dagster/row_count": report.samples, "classes": len(counts), "samples per class": counts[:1000]},
        report.findings,
        watched=report.files if entry.check_images else None,
    )
