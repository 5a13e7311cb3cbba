"""Digests of inputs, remembered so that an unchanged file is not read again."""

import hashlib
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import msgspec

from capflow.config.file import CONFIG_NAME
from capflow.execution.signatures import SETTLING_SECONDS
from capflow.files import reading, replacing, sha256_of
from capflow.pipeline.plan import REPORT_NAME
from capflow.versions.folder import LATEST, version_folders
from capflow.versions.manifest import MANIFEST_NAME

MISSING = "missing"


def signature_of(paths: Iterable[str], dataset: Path | str = "") -> tuple[str, int]:
    """A digest of the files' sizes, times and inodes, and the time of the newest change among them.

    Relative paths are the dataset's own files. Their change time is left out, as each new hard link moves it.
    """
    digest, newest = hashlib.sha256(), 0
    for path in paths:
        ours = not os.path.isabs(path)  # noqa: PTH117 - pathlib would triple the time for each picture
        try:
            stat = os.stat(f"{dataset}/{path}" if ours else path)  # noqa: PTH116
        except (OSError, ValueError):
            digest.update(os.fsencode(f"{path} missing;"))
            continue
        changed = 0 if ours else stat.st_ctime_ns
        newest = max(newest, changed)
        digest.update(os.fsencode(f"{path} {stat.st_size} {stat.st_mtime_ns} {changed} {stat.st_ino};"))
    return digest.hexdigest(), newest


class _Memo(msgspec.Struct):
    format: int = 1
    digests: dict[str, tuple[str, str]] = {}


class Digests:
    def __init__(self, memo_path: Path) -> None:
        self._path = memo_path
        self._changed = False
        try:
            self._memo = msgspec.json.decode(memo_path.read_bytes(), type=_Memo)
        except (FileNotFoundError, ValueError):
            self._memo = _Memo()

    def of(self, path: Path) -> str:
        """A file's SHA-256 or, for a folder of captions, a digest of its names and texts."""
        if not path.exists():
            return MISSING
        names = sorted(_files_below(path)) if path.is_dir() else None
        signature, newest_change = signature_of([str(path)] if names is None else (f"{path}/{name}" for name in names))
        remembered = self._memo.digests.get(str(path))
        if remembered and remembered[0] == signature:
            return remembered[1]
        settled = time.time_ns() - newest_change > int(SETTLING_SECONDS * 1e9)
        with reading(path):
            digest = sha256_of(path) if names is None else _folder_digest(path, names)
        if settled:
            self._memo.digests[str(path)] = (signature, digest)
            self._changed = True
        return digest

    def save(self) -> None:
        if self._changed:
            # Only time is lost where the memo cannot be kept, as for `status` on a read-only folder.
            with suppress(OSError), replacing(self._path) as scratch:
                scratch.write_bytes(msgspec.json.encode(self._memo))
            self._changed = False


def _files_below(root: Path) -> Iterator[str]:
    """Without hidden files, and without what capflow writes where the dataset lies among its pictures."""
    seen = set()
    for folder, subfolders, names in os.walk(root, followlinks=True):
        # A link may lead back to a folder that was already listed.
        if (real := os.path.realpath(folder)) in seen:
            subfolders.clear()
            continue
        seen.add(real)
        ours = _written_by_builds(Path(folder)) if CONFIG_NAME in names else set()
        subfolders[:] = sorted(name for name in subfolders if name[0] != "." and name not in ours)
        prefix = os.path.relpath(folder, root)
        yield from (f"{prefix}/{name}" for name in names if name[0] != "." and name not in ours)


def _written_by_builds(dataset: Path) -> set[str]:
    versions = (path.name for path in version_folders(dataset).values() if (path / MANIFEST_NAME).is_file())
    return {CONFIG_NAME, LATEST, "exports", REPORT_NAME, *versions}


def _folder_digest(root: Path, names: list[str]) -> str:
    digest = hashlib.sha256()
    for name in names:
        text = sha256_of(root / name) if name.lower().endswith(".txt") else ""
        digest.update(os.fsencode(f"{name}\0{text}\0"))
    return digest.hexdigest()
