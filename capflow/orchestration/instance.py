"""Where Dagster keeps a dataset's runs."""

import json
import os
import re
from pathlib import Path

import dagster as dg

from capflow.errors import UsageError
from capflow.pipeline.locks import locked, scratch_folder
from capflow.records.file_names import WORK_FOLDER

_PRIVATE = {"telemetry": {"enabled": False}, "nux": {"enabled": False}}
# Capturing a step's output takes the terminal away, and starts helper processes that Ctrl-C trips up.
# The module is spelt as Dagster's reference for dagster.yaml has it.
_NO_CAPTURE = {"module": "dagster.core.storage.noop_compute_log_manager", "class": "NoOpComputeLogManager"}


def instance_for_run(folder: Path) -> dg.DagsterInstance:
    return dg.DagsterInstance.local_temp(str(instance_home(folder)), {"compute_logs": _NO_CAPTURE, **_PRIVATE})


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
