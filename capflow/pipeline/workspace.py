"""A dataset's folder as a build sees it: its stages, their stored outputs, and which are stale."""

import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from capflow.config.file import load_settings
from capflow.config.settings import Settings
from capflow.pipeline.digests import MISSING, Digests, signature_of
from capflow.pipeline.plan import Stage, plan_stages
from capflow.pipeline.stamps import Stamp, digest_of, read_stamp
from capflow.versions.folder import latest_version
from capflow.versions.manifest import Manifest, read_manifest

WORK_FOLDER = ".capflow"
PICTURE_CACHE = "pictures"


@contextmanager
def locked(folder: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """One writer at a time. The holder may enter again, and the system frees the lock of a killed process."""
    from filelock import FileLock, Timeout

    (folder / WORK_FOLDER).mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / WORK_FOLDER / "lock", is_singleton=True)
    with ExitStack() as held:
        try:
            held.enter_context(lock.acquire(blocking=False))
        except Timeout:
            on_wait()
            held.enter_context(lock.acquire())
        yield


def is_locked(folder: Path) -> bool:
    from filelock import FileLock, Timeout

    try:
        with FileLock(folder / WORK_FOLDER / "lock", blocking=False):
            return False
    except Timeout:
        return True


@contextmanager
def scratch_folder(folder: Path) -> Iterator[Path]:
    """An empty folder on the dataset's file system, for the lock's holder. What a killed build left goes first."""
    scratch = folder / WORK_FOLDER / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir()
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


class Workspace:
    """`fresh` is a name for one run that carries nothing over."""

    def __init__(self, folder: Path, settings: Settings | None = None, *, fresh: str | None = None) -> None:
        self.folder = folder.resolve()
        self.settings = settings or load_settings(folder)
        self.stages = plan_stages(self.folder, self.settings)
        self.fresh = fresh
        self.digests = Digests(self.folder / WORK_FOLDER / "digests.json")
        self.latest = latest_version(self.folder)
        self.manifest = read_manifest(self.latest) if self.latest else None

    @property
    def carries_from(self) -> str:
        return f"fresh {self.fresh}" if self.fresh else self.latest.name if self.latest else "nothing"

    @property
    def previous(self) -> tuple[Path, Manifest] | None:
        """The version to carry splits and token ids over from."""
        return (self.latest, self.manifest) if self.latest and self.manifest and not self.fresh else None

    def stage_folder(self, name: str) -> Path:
        return self.folder / WORK_FOLDER / "stages" / name

    def output(self, name: str) -> Path:
        return self.stage_folder(name) / "out"

    def stamp(self, name: str) -> Stamp | None:
        return read_stamp(self.stage_folder(name))

    def built(self, name: str) -> Stamp:
        """The stamp of a stage that is known to be there."""
        stamp = self.stamp(name)
        assert stamp, f"{name} is not built"
        return stamp

    def input_digests(self, stage: Stage) -> dict[str, str]:
        digests = {label: self.digests.of(path) for label, path in stage.inputs.items()}
        self.digests.save()
        return digests

    def watched_files(self, name: str) -> list[str]:
        listing = os.fsdecode((self.stage_folder(name) / "watched").read_bytes())
        return listing.split("\0") if listing else []

    def ancestors(self, name: str) -> list[str]:
        found = set(self.stages[name].needs)
        for earlier in reversed(self.stages):
            if earlier in found:
                found.update(self.stages[earlier].needs)
        return [earlier for earlier in self.stages if earlier in found]

    def stale(self) -> dict[str, list[str]]:
        """The reasons of every stale stage. A stage after a stale one may turn out to be reusable."""
        reasons: dict[str, list[str]] = {}
        for name, stage in self.stages.items():
            waiting = [f"comes after {need}" for need in stage.needs if need in reasons]
            if found := self.why_stale(stage) or waiting:
                reasons[name] = found
        return reasons

    def input_state(self) -> str:
        """A digest of all that a build would start from."""
        inputs = [self.input_digests(stage) for stage in self.stages.values()]
        stamps = {name: self.stamp(name) for name in self.stages}
        watched = [self._watched_now(name) for name, stamp in stamps.items() if stamp and stamp.watched]
        return digest_of([self.settings, inputs, watched])

    def why_stale(self, stage: Stage, *, look_at_inputs: bool = True) -> list[str]:
        """How a stage's stamp differs from its settings, its inputs and the stored stages before it."""
        stamp = self.stamp(stage.name)
        if stamp is None:
            return ["not built yet"]
        reasons = ["capflow builds it differently now"] if stamp.stage_version != stage.version else []
        for key in {**stamp.settings, **stage.settings}:
            if (old := stamp.settings.get(key)) != (new := stage.settings.get(key)):
                reasons.append(f"{key} changed from {_shown(old)} to {_shown(new)}")
        upstream = self.upstream_digests(stage)
        reasons += [
            f"{name} changed" for name in upstream | stamp.upstream if upstream.get(name) != stamp.upstream.get(name)
        ]
        if stage.carries and not self._carries_rightly(stage, stamp):
            reasons.append("--fresh starts it anew" if self.fresh else "it does not follow from the latest version")
        reasons += [f"its output {name} is damaged" for name in stamp.files if not self._is_intact(stage, stamp, name)]
        return reasons + (self.changed_inputs(stage, stamp) if look_at_inputs else [])

    def upstream_digests(self, stage: Stage) -> dict[str, str]:
        stamps = {name: self.stamp(name) for name in (*stage.needs, *stage.collects)}
        return {name: stamp.digest if stamp else MISSING for name, stamp in stamps.items()}

    def changed_inputs(self, stage: Stage, stamp: Stamp) -> list[str]:
        reasons = [
            f"{label} is missing" if digest == MISSING else f"{label} changed"
            for label, digest in self.input_digests(stage).items()
            if stamp.inputs.get(label) != digest
        ]
        if stamp.watched and stamp.watched != self._watched_now(stage.name):
            reasons.append("some of its files were changed, added or removed")
        return reasons

    def _watched_now(self, name: str) -> str:
        return signature_of(self.watched_files(name), self.folder)[0]

    def _carries_rightly(self, stage: Stage, stamp: Stamp) -> bool:
        """False for the leavings of a `--fresh` run that never published, and after `latest` was turned back."""
        published = self.manifest and self.manifest.stages.get(stage.name) == stamp.digest
        return stamp.carried_from == self.carries_from or bool(published and not self.fresh)

    def _is_intact(self, stage: Stage, stamp: Stamp, name: str) -> bool:
        path, record = self.output(stage.name) / name, stamp.files[name]
        if not path.is_file() or (stat := path.stat()).st_size != record.size:
            return False
        intact = stat.st_mtime_ns == stamp.modified[name] or self.digests.of(path) == record.sha256
        self.digests.save()
        return intact


def _shown(value: object) -> str:
    return "none" if value in (None, []) else ", ".join(map(str, value)) if isinstance(value, list) else str(value)
