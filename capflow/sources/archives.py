"""Pictures inside zip files, from any thread or forked process."""

import os
import threading
import zipfile
from functools import lru_cache
from pathlib import Path

from capflow.sources.picture_files import PictureError, refuse_huge_file


def read_member(archive: str, member: str) -> bytes:
    if not os.path.isfile(archive):  # noqa: PTH113 (Path's raises on an overlong name)
        raise PictureError("missing-image", "is in a zip file that does not exist; check its name and the image folder")
    try:
        status = Path(archive).stat()
        return _opened(archive, os.getpid(), status.st_mtime_ns, status.st_size).read(member)
    except (PictureError, MemoryError):
        raise
    except Exception as fault:  # Each compression method has errors of its own.
        reason = f"cannot be read from its zip file ({fault}); copy the file again, or unpack it"
        raise PictureError("unreadable-image", reason) from None


class _Archive:
    def __init__(self, path: str) -> None:
        self._file = zipfile.ZipFile(path)
        self._members = {entry.filename.replace("\\", "/"): entry for entry in self._file.infolist()}
        self._lock = threading.Lock()

    def read(self, member: str) -> bytes:
        if not (entry := self._members.get(member)):
            raise PictureError("missing-image", "is not in its zip file; check the name after the @")
        refuse_huge_file(entry.file_size)
        with self._lock, self._file.open(entry) as file:
            return file.read(entry.file_size)


@lru_cache(maxsize=64)
def _opened(path: str, process: int, modified: int, size: int) -> _Archive:
    """Listing a large zip takes seconds, so it stays open: for one process, as forks would share its position."""
    return _Archive(path)
