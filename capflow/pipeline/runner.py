"""Bringing one stage up to date."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from threading import Thread

import msgspec

from capflow.errors import DataError
from capflow.files import flush_to_disk, sha256_of
from capflow.findings import Finding, errors_in
from capflow.pipeline.digests import signature_of
from capflow.pipeline.job import Job, Outcome, RunOptions
from capflow.pipeline.plan import Stage
from capflow.pipeline.stamps import StageFindings, Stamp, digest_of, read_stage_findings
from capflow.pipeline.workspace import Workspace, locked, scratch_folder
from capflow.versions.manifest import FileRecord

PREVIEW_NAME = "preview.jpg"


@dataclass(frozen=True)
class StageResult:
    stamp: Stamp
    reused: bool
    findings: list[Finding]
    preview: bytes | None


class Listener:
    """Hears how the stages of a run are doing."""

    def progressed(self, stage: str, done: int, total: int | None) -> None: ...

    def finished(self, stage: str, result: StageResult) -> None: ...

    def failed(self, stage: str, fault: BaseException) -> None: ...


def run_stage(folder: Path, name: str, options: RunOptions, listener: Listener | None = None) -> StageResult:
    """Reuse the stage's output if it is current, else build it. A failure leaves the old output in place."""
    listener = listener or Listener()
    listener.progressed(name, 0, None)
    try:
        with locked(folder):
            result = _update(Workspace(folder, fresh=options.fresh), name, options, partial(listener.progressed, name))
    except BaseException as fault:
        listener.failed(name, fault)
        raise
    listener.finished(name, result)
    return result


def _update(workspace: Workspace, name: str, options: RunOptions, progress: Callable[[int, int], None]) -> StageResult:
    if name not in workspace.stages:
        raise DataError(f"the settings no longer call for {name}; reload the definitions")
    stage = workspace.stages[name]
    _require_current_upstream(workspace, stage)
    reused = not workspace.why_stale(stage)
    if not reused:
        _build(workspace, stage, options, progress)
    kept = workspace.stage_folder(name)
    preview = (kept / PREVIEW_NAME).read_bytes() if (kept / PREVIEW_NAME).exists() else None
    return StageResult(workspace.built(name), reused, read_stage_findings(kept).found, preview)


def _require_current_upstream(workspace: Workspace, stage: Stage) -> None:
    """Stages must agree with each other. Only publishing also waits for the inputs to hold still."""
    for name in workspace.ancestors(stage.name):
        if reasons := workspace.why_stale(workspace.stages[name], look_at_inputs=bool(stage.collects)):
            raise DataError(
                f"{stage.name} cannot be built while {name} is out of date ({'; '.join(reasons)}); "
                "run `capflow build`, or materialise the assets before it too"
            )


def _build(workspace: Workspace, stage: Stage, options: RunOptions, progress: Callable[[int, int], None]) -> None:
    # The stages' libraries take long to import, and a run that reuses everything needs none of them.
    from capflow.pipeline.stages import STAGE_FUNCTIONS

    with scratch_folder(workspace.folder) as scratch:
        draft = scratch / "stage"
        (draft / "out").mkdir(parents=True)
        job = Job(workspace, stage, workspace.input_digests(stage), draft / "out", scratch, options, progress)
        try:
            outcome = STAGE_FUNCTIONS[stage.kind or stage.name](job)
        finally:
            # A file read while it was being written gives faults that are not the data's.
            _require_steady_inputs(workspace, stage, job.input_digests)
        if any(errors_in(check.failures(outcome.findings)) for check in stage.checks if check.blocking):
            raise DataError(outcome.findings)
        _write_stamp(job, outcome, draft)
        kept = workspace.stage_folder(stage.name)
        kept.parent.mkdir(exist_ok=True)
        if kept.exists():
            kept.rename(scratch / "replaced")
        draft.rename(kept)
    Thread(target=_start_saving, args=[kept], daemon=True).start()


def _start_saving(folder: Path) -> None:
    """Publishing waits until all is on the disk. Begun now, that is done while the later stages run."""
    with suppress(OSError):
        for path in folder.rglob("*"):
            flush_to_disk(path)


def _require_steady_inputs(workspace: Workspace, stage: Stage, inputs: dict[str, str]) -> None:
    changes = [
        f"{label} changed" for label, digest in workspace.input_digests(stage).items() if digest != inputs[label]
    ]
    for name in stage.needs:
        if name.startswith("raw_"):
            changes += workspace.changed_inputs(workspace.stages[name], workspace.built(name))
    if changes:
        raise DataError(
            f"the inputs of {stage.name} are not as this build first saw them ({'; '.join(changes)}); "
            "nothing is published. Build again once they are complete."
        )


def _write_stamp(job: Job, outcome: Outcome, draft: Path) -> None:
    workspace, stage, inputs = job.workspace, job.stage, job.input_digests
    paths = {path.relative_to(job.out).as_posix(): path for path in sorted(job.out.rglob("*")) if path.is_file()}

    def record(name: str) -> FileRecord:
        # Versions share this file through hard links, so a write to it would damage them all.
        paths[name].chmod(paths[name].stat().st_mode & ~0o222)
        return FileRecord(outcome.digests.get(name) or sha256_of(paths[name]), paths[name].stat().st_size)

    with ThreadPoolExecutor(job.workers) as threads:
        files = dict(zip(paths, threads.map(record, paths), strict=True))
    watched = None
    if outcome.watched is not None:
        (draft / "watched").write_bytes(os.fsencode("\0".join(outcome.watched)))
        watched = signature_of(outcome.watched, workspace.folder)[0]
    if outcome.preview:
        outcome.preview.convert("RGB").save(draft / PREVIEW_NAME, quality=85)
    upstream = workspace.upstream_digests(stage)
    stamp = Stamp(
        stage_version=stage.version,
        settings=dict(stage.settings),
        upstream=upstream,
        inputs=inputs,
        watched=watched,
        carried_from=workspace.carries_from if stage.carries else None,
        files=files,
        modified={name: path.stat().st_mtime_ns for name, path in paths.items()},
        digest=digest_of(files or [list(inputs.items()), watched, upstream]),
        facts=outcome.facts,
        notes=outcome.notes,
    )
    (draft / "findings.json").write_bytes(msgspec.json.encode(StageFindings(outcome.findings, outcome.dropped)))
    (draft / "stamp.json").write_bytes(msgspec.json.encode(stamp))
