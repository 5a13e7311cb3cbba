"""Freeing the space that no kept version needs."""

from collections import Counter
from pathlib import Path

from capflow.config.file import CONFIG_NAME
from capflow.errors import UsageError
from capflow.pipeline.locks import locked, scratch_folder
from capflow.pipeline.workspace import Workspace
from capflow.records.file_names import WORK_FOLDER
from capflow.versions.folder import find_version, version_folders
from capflow.versions.manifest import MANIFEST_NAME, read_manifest


def clean_dataset(folder: Path, keep: int) -> tuple[list[int], int]:
    """Remove all versions but the newest `keep` and `latest`. Returns their numbers, and the bytes freed."""
    if find_version(folder) == folder.resolve():
        raise UsageError(f"{folder} is one version; give its dataset's folder, {folder.resolve().parent}")
    with locked(folder), scratch_folder(folder / WORK_FOLDER, "clean") as scratch:
        latest = find_version(folder)
        read_manifest(latest)  # Nothing is removed beside a version that this release cannot read.
        versions = [(n, path) for n, path in version_folders(folder).items() if (path / MANIFEST_NAME).is_file()]
        old = {number: path for number, path in versions[:-keep] if path.resolve() != latest}
        # Renaming first means that a kill leaves no half-removed version.
        for number, path in enumerate([*old.values(), *_unused_work(folder)]):
            path.rename(scratch / str(number))
        return list(old), _bytes_only_in(scratch)


def _unused_work(folder: Path) -> list[Path]:
    if not (folder / CONFIG_NAME).is_file():
        return []
    stages, work = Workspace(folder).stages, folder / WORK_FOLDER
    unused = [path for kind in ("stages", "cache") for path in work.glob(f"{kind}/*") if path.name not in stages]
    # The first release kept decoded pictures here.
    return [*unused, *work.glob("pictures")]


def _bytes_only_in(folder: Path) -> int:
    stats = [path.lstat() for path in folder.rglob("*") if path.is_file()]
    links = Counter(stat.st_ino for stat in stats)
    return sum({stat.st_ino: stat.st_size for stat in stats if links[stat.st_ino] == stat.st_nlink}.values())
