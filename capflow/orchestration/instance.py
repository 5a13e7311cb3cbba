"""Where Dagster keeps a dataset's runs."""

import json
import os
import re
import sqlite3
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import dagster as dg

from capflow.errors import UsageError
from capflow.pipeline.locks import locked, scratch_folder
from capflow.records.file_names import WORK_FOLDER

_PRIVATE = {"telemetry": {"enabled": False}, "nux": {"enabled": False}}
# Capturing a step's output takes the terminal away, and starts helper processes that Ctrl-C trips up.
_NO_CAPTURE = {"module": "dagster._core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}


@contextmanager
def instance_for_run(folder: Path, run_id: str) -> Iterator[dg.DagsterInstance]:
    home = instance_home(folder)
    overrides = {"compute_logs": _NO_CAPTURE, **_PRIVATE}
    with dg.DagsterInstance.local_temp(str(home), overrides) as instance, ExitStack() as held:
        # Dagster connects anew for each event, and SQLite syncs to disk whenever its last connection closes.
        # An idle one to each database saves a second a build.
        if home.is_relative_to(folder.resolve()) and (home / "history/runs").is_dir():
            for name in ("runs.db", "runs/index.db", f"runs/{run_id}.db"):
                database = held.enter_context(closing(sqlite3.connect(home / "history" / name, timeout=60)))
                database.executescript("PRAGMA journal_mode = WAL; SELECT count(*) FROM sqlite_master")
        yield instance


def instance_home(folder: Path) -> Path:
    """`DAGSTER_HOME` if it is set, else an instance inside the dataset."""
    if given := os.environ.get("DAGSTER_HOME"):
        if not Path(given).expanduser().is_dir():
            raise UsageError(f"DAGSTER_HOME is {given}, which is no folder; create it, or unset the variable")
        return Path(given).expanduser().resolve()
    home = folder.resolve() / WORK_FOLDER / "dagster"
    # Dagster puts the path into a database URL as it is.
    if special := re.search(r"\?|%[0-9A-Fa-f]{2}", str(home)):
        raise UsageError(
            f"Dagster cannot keep its runs in {folder.resolve()}, as that path has {special[0]!r} in it; "
            "rename the folder, or set DAGSTER_HOME to another one"
        )
    if not home.exists():
        # Two processes that create one instance corrupt it, and so would a kill half-way.
        with locked(folder), scratch_folder(folder / WORK_FOLDER, "dagster") as scratch:
            if not home.exists():
                draft = scratch / home.name
                draft.mkdir()
                (draft / "dagster.yaml").write_text(json.dumps(_PRIVATE), "utf-8")
                with dg.DagsterInstance.from_config(str(draft)):
                    pass
                draft.rename(home)
    return home
