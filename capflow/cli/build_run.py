"""The part of `capflow build` that starts Dagster, shows its progress and tells why it stopped."""

import sys
from functools import partial
from pathlib import Path
from typing import Any, NoReturn

from capflow.cli.terminal import ShowProgress, fault_text, progress_line, say_json
from capflow.config.file import CONFIG_NAME, save_settings, settings_with
from capflow.errors import CapflowError, DataError, UsageError
from capflow.pipeline.locks import locked
from capflow.pipeline.runner import Listener, RunOptions, StageRun
from capflow.versions.folder import latest_version


class _Recorder(Listener):
    def __init__(self, show: ShowProgress) -> None:
        self.results: dict[str, StageRun] = {}
        self.faults: list[BaseException] = []
        self._show = show

    def progressed(self, stage: str, done: int, total: int | None) -> None:
        self._show(stage, done, total)

    def finished(self, stage: str, result: StageRun) -> None:
        self.results[stage] = result

    def failed(self, stage: str, fault: BaseException) -> None:
        self.faults.append(fault)


def run_under_dagster(
    folder: Path, changes: dict[str, Any], options: RunOptions, *, as_json: bool
) -> dict[str, StageRun]:
    """Save the changed settings and build, under one lock."""
    waiting = partial(print, f"Waiting for another build of {folder}.", file=sys.stderr)
    with progress_line() as show:
        show("starting Dagster", 0, None)
        recorder = _Recorder(show)
        from capflow.orchestration.cron import check_schedule
        from capflow.orchestration.launcher import run_build

        if (settings := settings_with(folder, changes)).schedule:
            check_schedule(settings)
        with locked(folder, on_wait=waiting):
            save_settings(folder, changes)
            succeeded = run_build(folder, options, recorder)
    if recorder.faults:
        _stop(folder, recorder.faults, saved_flags=bool(changes.keys() - {"captions"}), as_json=as_json)
    if not succeeded:
        raise CapflowError(f"Dagster stopped the run; `capflow ui {folder}` shows its log")
    return recorder.results


def _stop(folder: Path, faults: list[BaseException], *, saved_flags: bool, as_json: bool) -> NoReturn:
    for fault in faults:
        if not isinstance(fault, Exception):
            raise KeyboardInterrupt
        if not isinstance(fault, CapflowError):
            raise fault
    if as_json:
        say_json({"findings": [found for fault in faults if isinstance(fault, DataError) for found in fault.findings]})
    latest = latest_version(folder)
    state = f"{latest.name} is the latest version." if latest else "No version is published."
    if saved_flags:
        state += f" The flags stay saved in {folder / CONFIG_NAME}; to undo one, give it again or edit that file."
    message = "\n".join([*map(fault_text, faults), f"The build stopped. {state}"])
    raise (UsageError if all(isinstance(fault, UsageError) for fault in faults) else CapflowError)(message)
