"""Getting the bytes of a picture, and saying why that failed."""

import errno
import stat
import time
from pathlib import Path

MAX_FILE_BYTES = 2**30

_ATTEMPTS = 3
# Network file systems give these now and then for a file that is fine.
_PASSING = {errno.EIO, errno.ESTALE, errno.ETIMEDOUT, errno.EAGAIN}
# These describe the machine. Blaming the picture would let --skip-bad drop a good one.
_EXHAUSTED = {errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSPC}


class PictureError(Exception):
    """What is wrong with one picture: a finding's code, and words that follow the picture's name."""

    def __init__(self, code: str, reason: str) -> None:
        super().__init__(code, reason)
        self.code = code
        self.reason = reason


def read_picture_file(path: str) -> bytes:
    attempt = 1
    while True:
        try:
            return _read_once(Path(path))
        except (FileNotFoundError, NotADirectoryError, ValueError):
            raise PictureError("missing-image", "does not exist; check its name and the image folder") from None
        except OSError as fault:
            if fault.errno in _EXHAUSTED:
                raise
            if fault.errno not in _PASSING or attempt == _ATTEMPTS:
                reason = f"cannot be read ({fault.strerror}); check the path and its permissions"
                raise PictureError("unreadable-image", reason) from None
        time.sleep(0.1 * attempt)
        attempt += 1


def refuse_huge_file(size: int) -> None:
    if size > MAX_FILE_BYTES:
        raise PictureError("image-too-large", f"has {size:,} bytes, over the limit of {MAX_FILE_BYTES:,}; shrink it")


def _read_once(path: Path) -> bytes:
    status = path.stat()
    # Opening a pipe or a device could block for ever.
    if not stat.S_ISREG(status.st_mode):
        raise PictureError("not-an-image", "is a folder or a device, not a file; name the picture itself")
    refuse_huge_file(status.st_size)
    return path.read_bytes()
