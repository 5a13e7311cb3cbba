"""The runs in a dataset's own instance: copied to the one that a UI serves, pruned, or given up when damaged."""

from contextlib import suppress
from pathlib import Path

import dagster as dg
from sqlalchemy.exc import DatabaseError, OperationalError

from capflow.orchestration.instance import create_home, open_instance, own_home, ui_lock
from capflow.pipeline.locks import is_held, locked, scratch_folder
from capflow.records.file_names import WORK_FOLDER

# Copying a run takes about a second, and a tick must stay short.
_MOST_IMPORTED = 5
_FINISHED = [dg.DagsterRunStatus.SUCCESS, dg.DagsterRunStatus.FAILURE, dg.DagsterRunStatus.CANCELED]


def import_runs(folder: Path, target: dg.DagsterInstance, last_imported: str | None = None) -> str | None:
    """Copy the dataset's newest runs that `target` lacks. Returns the id of the newest, for the next call."""
    if not own_home(folder).is_dir():
        return last_imported
    with suppress(DatabaseError), open_instance(own_home(folder)) as source:
        runs = _newest_runs(source, _MOST_IMPORTED)
        ids = [run.run_id for run in runs]
        for run in runs[ids.index(last_imported) + 1 if last_imported in ids else 0 :]:
            if not target.has_run(run.run_id):
                _copy_run(run, source, target)
        return ids[-1] if ids else last_imported
    return last_imported


def prune_runs(folder: Path, keep: int) -> int | None:
    """Keep the newest runs of the dataset's own instance. Returns the bytes freed, or None while a UI serves it.

    Dagster's files do not shrink when a run is deleted, so the runs to keep are copied to a new instance.
    """
    home = own_home(folder)
    with locked(folder), scratch_folder(folder / WORK_FOLDER, "dagster") as scratch:
        if not home.is_dir():
            return 0
        if is_held(ui_lock(folder)):
            return None
        create_home(draft := scratch / "pruned")
        with suppress(DatabaseError), open_instance(home) as old, open_instance(draft) as new:
            if old.get_runs_count() <= keep:
                return 0
            for run in _newest_runs(old, keep):
                _copy_run(run, old, new)
            # Which schedules and sensors were switched on or off.
            for state in old.all_instigator_state():
                new.add_instigator_state(state)
        freed = _bytes_in(home) - _bytes_in(draft)
        home.rename(scratch / "replaced")
        draft.rename(home)
    return max(freed, 0)


def is_damage(fault: DatabaseError) -> bool:
    """False for a database that is only busy, and for a full disk."""
    return not isinstance(fault, OperationalError) or "no such table" in str(fault.orig)


def discard_runs(folder: Path) -> None:
    """Delete the dataset's own instance. No version depends on it."""
    with locked(folder), scratch_folder(folder / WORK_FOLDER, "dagster") as scratch:
        own_home(folder).rename(scratch / "damaged")


def _newest_runs(instance: dg.DagsterInstance, count: int) -> list[dg.DagsterRun]:
    """Finished ones, the oldest first."""
    return list(instance.get_runs(dg.RunsFilter(statuses=_FINISHED), limit=count))[::-1] if count else []


def _copy_run(run: dg.DagsterRun, source: dg.DagsterInstance, target: dg.DagsterInstance) -> None:
    """As `dagster debug import` does. The events also give the run its start and end, which the Overview needs."""
    if run.job_snapshot_id and not target.has_snapshot(run.job_snapshot_id):
        target.add_snapshot(source.get_job_snapshot(run.job_snapshot_id))
    if run.execution_plan_snapshot_id and not target.has_snapshot(run.execution_plan_snapshot_id):
        target.add_snapshot(source.get_execution_plan_snapshot(run.execution_plan_snapshot_id))
    target.add_run(run)
    for event in source.all_logs(run.run_id):
        target.handle_new_event(event)


def _bytes_in(folder: Path) -> int:
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())
