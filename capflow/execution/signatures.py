"""A file's signature: what the file system says of it, which changes whenever its content does."""

import os
import time
from typing import NamedTuple

# A file this young can change again and keep its times, as the coarsest clocks (FAT's) tick so slowly.
SETTLING_SECONDS = 2.0


class Signature(NamedTuple):
    size: int
    modified: int
    changed: int
    inode: int

    def is_settled(self) -> bool:
        """Whether the file is old enough for any later write to show. Ask before reading it."""
        return time.time_ns() - self.changed > SETTLING_SECONDS * 1e9


def signature_of(file: str | os.PathLike[str] | int) -> Signature | None:
    """Of a path or an open descriptor; None where there is no such file."""
    try:
        status = os.stat(file)  # noqa: PTH116 (a Path for each of a million pictures costs more than the call)
    except (OSError, ValueError):
        return None
    return Signature(status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino)
