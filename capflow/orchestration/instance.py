"""Where Dagster keeps a dataset's runs."""

import os
from pathlib import Path

import dagster as dg

from capflow.errors import UsageError
from capflow.pipeline.workspace import WORK_FOLDER, locked, scratch_folder

_SETTINGS = """\
telemetry:
  enabled: false
nux:
  enabled: false
"""


def instance_home(folder: Path) -> Path:
    """`DAGSTER_HOME` if it is set, else an instance inside the dataset."""
    if given := os.environ.get("DAGSTER_HOME"):
        if not Path(given).expanduser().is_dir():
            raise UsageError(f"DAGSTER_HOME is {given}, which is no folder; create it, or unset the variable")
        return Path(given).expanduser().resolve()
    home = folder.resolve() / WORK_FOLDER / "dagster"
    if not home.exists():
        # Two processes that create one instance corrupt it, and so would a kill half-way.
        with locked(folder), scratch_folder(folder) as scratch:
            if not home.exists():
                draft = scratch / home.name
                draft.mkdir()
                (draft / "dagster.yaml").write_text(_SETTINGS, "utf-8")
                with dg.DagsterInstance.from_config(str(draft)):
                    pass
                draft.rename(home)
    return home
