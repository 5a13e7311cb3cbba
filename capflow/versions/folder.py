"""Finding the versions in a dataset's folder."""

import os
import re
from pathlib import Path

from capflow.errors import DataError
from capflow.versions.manifest import MANIFEST_NAME, read_manifest

LATEST = "latest"
_VERSION_NAME = re.compile(r"v([1-9][0-9]*)")


def version_folders(folder: Path) -> dict[int, Path]:
    """Every `vN` in the folder, oldest first."""
    matches = (_VERSION_NAME.fullmatch(entry.name) for entry in folder.glob("v*"))
    return dict(sorted((int(match[1]), folder / match[0]) for match in matches if match))


def latest_version(folder: Path) -> Path | None:
    """Where `latest` leads or, in a copy that lost the link, the highest complete version."""
    link = folder / LATEST
    if link.is_symlink() and (link / MANIFEST_NAME).is_file():
        return link.resolve()
    for path in [*reversed(version_folders(folder).values()), link]:
        if _is_complete(path):
            return path.resolve()
    return None


def find_version(folder: str | os.PathLike[str], version: int | None = None) -> Path:
    """The real folder of a version, so that a reader stays with it when `latest` moves on.

    `folder` is a dataset's folder, or one of its versions.
    """
    folder = Path(folder)
    if version is None:
        found = folder.resolve() if (folder / MANIFEST_NAME).is_file() else latest_version(folder)
        if found is None:
            raise DataError(f"{folder} holds no complete version; check the path, or run `capflow build` there")
        return found
    versions = version_folders(folder)
    if version not in versions:
        raise DataError(f"{folder} has no version {version!r}; it has {', '.join(map(str, versions)) or 'none'}")
    return versions[version].resolve()


def intended_latest(folder: Path) -> Path:
    """As `find_version`, but a damaged version is not passed over for an older one."""
    if (folder / LATEST).is_symlink() and (folder / LATEST).is_dir():
        return (folder / LATEST).resolve()
    return next(reversed(version_folders(folder).values()), None) or find_version(folder)


def version_before(version_folder: Path) -> Path | None:
    number = read_manifest(version_folder).version
    older = [path for other, path in version_folders(version_folder.parent).items() if other < number]
    return next((path for path in reversed(older) if _is_complete(path)), None)


def _is_complete(version_folder: Path) -> bool:
    """False for a copy that stopped half-way."""
    if not (version_folder / MANIFEST_NAME).is_file() or not (version_folder / MANIFEST_NAME).stat().st_size:
        return False
    sizes = {version_folder / name: record.size for name, record in read_manifest(version_folder).files.items()}
    return all(path.is_file() and path.stat().st_size == size for path, size in sizes.items())
