"""Whether a dataset needs a build, for a caller that cannot wait for a slow disk."""

import time
from concurrent.futures import Future, wait
from dataclasses import dataclass, field, replace
from pathlib import Path
from threading import Lock, Thread
from typing import Any

from capflow.config.settings import Settings
from capflow.errors import CapflowError
from capflow.execution.blobs import digest_of
from capflow.pipeline.refusals import forget_refusal, refusing_stages, would_refuse
from capflow.pipeline.runner import visitors
from capflow.pipeline.stage import Stage
from capflow.pipeline.workspace import Workspace

PATIENCE_SECONDS = 5.0
# After a slow look, the disk is left alone for this many times as long.
_REST = 10


@dataclass
class Look:
    """The first stale stages: those `due` to run, and those that have `refused` the same inputs.

    `changed` has a digest of the present files of each observation that has not seen them yet.
    """

    settings: Settings
    version: str | None
    is_turned_back: bool
    due: list[str] = field(default_factory=list)
    refused: list[str] = field(default_factory=list)
    unchanged: list[str] = field(default_factory=list)
    changed: dict[str, str] = field(default_factory=dict)


def look_at(folder: Path) -> Look:
    workspace = Workspace(folder)
    look = Look(workspace.settings, workspace.latest.name if workspace.latest else None, _is_turned_back(workspace))
    for name, stage in workspace.stages.items():
        if not set(stage.needs) <= set(look.unchanged):
            continue
        if _is_stale(workspace, stage, look):
            (look.refused if would_refuse(workspace, stage) else look.due).append(name)
        else:
            look.unchanged.append(name)
    # Bad input that was taken back needs no run, which would otherwise be the one to forget it.
    for name in refusing_stages(folder):
        if name in look.unchanged or name not in workspace.stages:
            forget_refusal(folder, name)
    return look


def _is_stale(workspace: Workspace, stage: Stage[Any], look: Look) -> bool:
    try:
        if stage.is_observation and (stamp := workspace.stamp(stage.name)):
            if (observed := workspace.observe(stage)) != stamp.observed:
                look.changed[stage.name] = digest_of(observed)
            return stage.name in look.changed or bool(workspace.why_stale(stage, look_at_inputs=False))
        if look.is_turned_back:
            # A build would undo the rollback, so only a change of inputs or settings calls for one.
            watches_latest = "release" in (stage.name, *workspace.ancestors(stage.name))
            return bool(workspace.why_stale(replace(stage, carries=False), look_at_inputs=not watches_latest))
        return bool(workspace.why_stale(stage))
    except CapflowError:
        # A run will say what is wrong.
        return True


def _is_turned_back(workspace: Workspace) -> bool:
    stamp, manifest = workspace.stamp("release"), workspace.manifest
    return bool(stamp and manifest and stamp.figures["version"] != manifest.version)


class Lookout:
    """Looks in a thread. A look that takes too long goes on there, and serves a later call."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, Lock()
        self._looking: Future[Look] | None = None
        self._rests_until = 0.0
        self._slow_look: tuple[list[bytes], Look] | None = None

    def look(self, *, urgent: bool = False) -> Look | None:
        """How things stand now, or None if that takes too long. An `urgent` look is begun even during a rest."""
        with self._lock:
            if not self._looking or self._looking.done():
                if time.monotonic() < self._rests_until and not urgent and self.earlier_look():
                    return None
                self._looking = Future()
                Thread(target=self._look_into, args=[self._looking], daemon=True).start()
            looking = self._looking
        return looking.result() if wait([looking], PATIENCE_SECONDS).done else None

    def earlier_look(self) -> Look | None:
        """The last look that took too long, unless a run has begun since."""
        slow = self._slow_look
        return slow[1] if slow and slow[0] == visitors(self._folder) else None

    def _look_into(self, answer: Future[Look]) -> None:
        began, runs = time.monotonic(), visitors(self._folder)
        try:
            look = look_at(self._folder)
        except BaseException as fault:
            answer.set_exception(fault)
            return
        seconds = time.monotonic() - began
        self._slow_look = (runs, look) if seconds >= PATIENCE_SECONDS else None
        self._rests_until = time.monotonic() + _REST * seconds
        answer.set_result(look)
