"""The last step of a takedown: removing what a dataset's folder still has of the excluded images."""

import os
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from capflow.config.addresses import MIRROR
from capflow.config.file import CONFIG_NAME, load_settings
from capflow.config.settings import sources
from capflow.curation.takedown import Takedown
from capflow.execution.blobs import digest_of
from capflow.exports.output import remove_exports
from capflow.exports.report.page import write_report
from capflow.pipeline.cleaner import bytes_only_in
from capflow.pipeline.exclusions import read_takedown
from capflow.pipeline.locks import locked, scratch_folder
from capflow.pipeline.workspace import Workspace
from capflow.records.file_names import DOWNLOADS, EXPORTS, REPORT, SCRATCH, WORK_FOLDER
from capflow.sources.downloads.store import LEDGER, DownloadStore
from capflow.versions.past import published_versions

# These stages never keep an excluded picture, and their work is costly. All other working files go.
_PICTURE_STAGES = {"images", "embeddings", "features"}
# Holds the digest of the exclusions that were last swept, and says whether a version still had any of them.
_SWEPT = "swept"


class Sweep(NamedTuple):
    """`holders` are the versions that still have an excluded image. `exports` are the folders that lost an export."""

    holders: list[Path]
    exports: list[Path]
    freed: int


def takedown_of(folder: Path) -> Takedown | None:
    """None where the dataset excludes nothing."""
    if not (folder / CONFIG_NAME).is_file():
        return None
    settings, folder = load_settings(folder), folder.resolve()
    if not settings.exclude:
        return None
    roots, versions = sources(settings.images, folder), published_versions(folder).values()
    takedown = read_takedown(settings.exclude, folder, roots, versions)
    return takedown if takedown.line_digests else None


def sweep_excluded(folder: Path) -> Sweep | None:
    """Remove every working file and export that may hold an excluded image. The next build makes them again.

    Versions stay. Returns None where the dataset excludes nothing.
    """
    if not (takedown := takedown_of(folder)):
        return None
    with locked(folder), scratch_folder(folder / WORK_FOLDER, "clean") as scratch:
        workspace, marker = Workspace(folder), folder / WORK_FOLDER / _SWEPT
        holders = [version for version in workspace.past.versions if takedown.is_in(version)]
        state = digest_of([takedown.line_digests, sorted(takedown.digests)]).encode()
        before = marker.read_bytes() if marker.is_file() else b""
        trusted = set() if workspace.latest in holders else _current_stages(workspace)
        if before.startswith(state):
            # A stage without a stamp has not run since the last sweep, which was for the same exclusions.
            trusted |= {name for name in workspace.stages if not workspace.stamp(name)}

        exports = [place for place in _export_folders(workspace, trusted) if before != state and remove_exports(place)]
        for path in folder.glob(f".{REPORT}.*.tmp"):
            path.unlink()
        if workspace.latest and (folder / REPORT).exists():
            write_report(workspace.latest, folder / REPORT)
        for number, path in enumerate(_working_files(workspace.work, trusted & _PICTURE_STAGES, scratch)):
            shutil.move(path, scratch / str(number))
        freed = bytes_only_in(scratch)
        if (folder / DOWNLOADS / LEDGER).is_file():
            with DownloadStore(folder / DOWNLOADS) as store:
                freed += store.take_down(_excluded_downloads(takedown, store))
        marker.write_bytes(state + (b" in part" if holders else b""))
    return Sweep(holders, exports, freed)


def _current_stages(workspace: Workspace) -> set[str]:
    """The stages that were built with today's exclusions. The sources are not looked at, as they may be far away."""
    current: set[str] = set()
    for name, stage in workspace.stages.items():
        reads_exclusions = name in ("images", "selection")
        if current.issuperset(stage.needs) and not workspace.why_stale(stage, look_at_inputs=reads_exclusions):
            current.add(name)
    return current


def _export_folders(workspace: Workspace, trusted: set[str]) -> Iterator[Path]:
    """Where an export may lie that no build keeps up to date."""
    fresh = {workspace.folder / EXPORTS / form for form in workspace.settings.exports if f"export_{form}" in trusted}
    skipped = {workspace.folder / DOWNLOADS, *workspace.past.versions, *fresh}
    for parent, children, _ in os.walk(workspace.folder):
        # Another dataset's exports are its own.
        inner = (Path(parent, name) for name in sorted(children) if not name.startswith("."))
        children[:] = [path.name for path in inner if path not in skipped and not os.path.lexists(path / CONFIG_NAME)]
        yield Path(parent)


def _excluded_downloads(takedown: Takedown, store: DownloadStore) -> set[str]:
    """The digests of the excluded downloads. Addresses are looked up too, as no kept version may know the picture."""
    by_address = {outcome.sha256 for outcome in store.outcomes(takedown.names.as_written).values() if outcome.sha256}
    return by_address | {digest.hex() for digest in [*takedown.digests, *takedown.names.digests]}


def _working_files(work: Path, spared: set[str], own: Path) -> list[Path]:
    caches = [path for path in work.glob("cache/*") if path.name not in spared]
    leavings = [path for path in work.glob(f"{SCRATCH}/*") if path.name != own.name]
    return [*caches, *leavings, *work.glob(MIRROR), *work.glob("stages")]
