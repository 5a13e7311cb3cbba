"""Adding a version. Callers hold the dataset's lock; each visible step is one rename."""

from collections.abc import Mapping
from pathlib import Path

import msgspec

from capflow.files import flush_to_disk, link_or_copy, sha256_of
from capflow.versions.folder import LATEST, version_folders
from capflow.versions.manifest import MANIFEST_NAME, Manifest, read_manifest, write_manifest


def publish(folder: Path, manifest: Manifest, files: Mapping[str, Path], scratch: Path) -> Path:
    """Make `files` the latest version, unless the newest one already holds the same, and return its folder."""
    _rescue_copied_latest(folder, scratch)
    versions = version_folders(folder)
    number = max(versions, default=0)
    if not (number and _holds(versions[number], manifest, files)):
        number += 1
        draft = scratch / f"v{number}"
        for name, source in files.items():
            link_or_copy(source, draft / name)
        write_manifest(draft, msgspec.structs.replace(manifest, version=number))
        for path in [*draft.rglob("*"), draft]:
            flush_to_disk(path)
        draft.rename(folder / draft.name)
    link = scratch / LATEST
    link.symlink_to(f"v{number}", target_is_directory=True)
    link.replace(folder / LATEST)
    flush_to_disk(folder)
    return folder / f"v{number}"


def _holds(version: Path, manifest: Manifest, files: Mapping[str, Path]) -> bool:
    if not (version / MANIFEST_NAME).is_file():
        return False
    published = read_manifest(version)
    return published.has_same_data(manifest) and all(
        (version / name).is_file()
        and ((version / name).samefile(files[name]) or sha256_of(version / name) == record.sha256)
        for name, record in published.files.items()
    )


def _rescue_copied_latest(folder: Path, scratch: Path) -> None:
    """`scp -r` and zip turn the link into a folder, which a link cannot replace."""
    copy = folder / LATEST
    if copy.is_dir() and not copy.is_symlink():
        original = folder / f"v{read_manifest(copy).version}"
        copy.rename(scratch / "copied-latest" if original.exists() else original)
