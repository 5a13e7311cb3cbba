"""Publishing the stages' outputs as a version."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

import msgspec

from capflow.files import sha256_of
from capflow.pipeline.job import Job, Outcome
from capflow.pipeline.stamps import Stamp, read_stage_findings
from capflow.versions.diff import compare_with_earlier
from capflow.versions.folder import LATEST
from capflow.versions.manifest import MANIFEST_NAME, Counts, FileRecord, Manifest, Pins, read_manifest
from capflow.versions.publisher import publish

# Where each stage's files go in a version. Of two files with one name, the later stage's stays.
_PLACES = {
    "images": "pictures/",
    "annotations": "annotations/",
    "assignment": "",
    "vocab": "",
    "labels": "",
    "coco_index": "",
    "splits": "splits/",
}


def release(job: Job) -> Outcome:
    workspace = job.workspace
    stamps = {name: workspace.built(name) for name in job.stage.collects}
    paths: dict[str, Path] = {}
    records: dict[str, FileRecord] = {}
    for stage, place in _PLACES.items():
        for name, record in stamps[stage].files.items() if stage in stamps else ():
            paths[place + name], records[place + name] = workspace.output(stage) / name, record
    findings = [read_stage_findings(workspace.stage_folder(name)) for name in stamps]
    listing = paths["findings.json"] = job.scratch / "findings.json"
    listing.write_bytes(msgspec.json.encode([finding for stage in findings for finding in stage.found]))
    records[listing.name] = FileRecord(sha256_of(listing), listing.stat().st_size)

    facts: dict[str, dict[str, Any]] = {name: stamp.facts for name, stamp in stamps.items()}
    manifest = Manifest(
        name=job.settings.name,
        version=0,
        created=datetime.now(UTC).isoformat(timespec="seconds"),
        counts=_counts(facts),
        vocab_fingerprint=facts["vocab"]["fingerprint"],
        vocab_size=facts["vocab"]["dagster/row_count"],
        settings=job.settings.for_data(),
        pins=Pins(
            job.settings.split_pins(),
            job.settings.vocab_pins(),
            facts["assignment"]["supplied splits replaced"],
            facts["vocab"].get("imported"),
        ),
        inputs=_inputs(stamps),
        stages={name: stamp.digest for name, stamp in stamps.items()},
        files=dict(sorted(records.items())),
        dropped=[finding for stage in findings for finding in stage.dropped],
    )
    version = publish(workspace.folder, manifest, paths, job.scratch)
    published = read_manifest(version)
    (job.out / MANIFEST_NAME).write_bytes((version / MANIFEST_NAME).read_bytes())
    outcome = Outcome(
        {
            "version": published.version,
            "new": version != workspace.latest,
            "folder": str(version),
            "dagster/row_count": published.counts.images,
            "captions": published.counts.captions,
            "bytes": sum(record.size for record in published.files.values()),
        },
        watched=[f"{LATEST}/{name}" for name in (MANIFEST_NAME, *published.files)],
    )
    if changes := compare_with_earlier(version):
        outcome.facts[f"changes since v{changes.old}"] = [{"change": line} for line in changes.lines()]
        if version != workspace.latest:
            outcome.notes.append(f"since v{changes.old}: {changes.headline()}")
    return outcome


def _inputs(stamps: dict[str, Stamp]) -> dict[str, str]:
    return {
        label: digest
        for name, stamp in stamps.items()
        if name.startswith("raw_")
        for label, digest in stamp.inputs.items()
    }


def _counts(facts: dict[str, dict[str, Any]]) -> Counts:
    return Counts(
        images=facts["assignment"]["dagster/row_count"],
        captions=facts["labels"]["dagster/row_count"],
        splits={row["split"]: row["images"] for row in facts["splits"]["splits"]},
        dropped_images=facts["captions"]["images left out"] + facts["assignment"]["images left out"],
        dropped_captions=facts["captions"]["captions left out"] + facts["assignment"]["captions left out"],
        cut_captions=facts["labels"]["cut captions"],
        tokens=facts["labels"]["tokens"],
        unknown_tokens=facts["labels"]["unknown tokens"],
    )
