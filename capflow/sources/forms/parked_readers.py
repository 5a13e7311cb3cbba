"""Readers that cannot jump, kept open between pieces.

Gzipped text and a Parquet row group can only be read from their start. A worker gets the pieces of a file in order, so
it goes on from where it stopped, and the time stays in proportion to the file.
"""

import os
import threading
from pathlib import Path
from typing import Any

_slot = threading.local()


def _identity(path: Path, part: int) -> tuple[object, ...]:
    status = path.stat()
    return os.getpid(), path, part, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def park(path: Path, part: int, position: int, reader: Any) -> None:
    """Keep `reader`, which stands at `position` in that `part` of the file, in place of this thread's last."""
    _slot.parked = _identity(path, part), position, reader


def unpark(path: Path, part: int, wanted: int) -> tuple[int, Any]:
    """The parked reader and its position, if it has not passed `wanted`; else 0 and None."""
    identity, position, reader = vars(_slot).pop("parked", (None, 0, None))
    return (position, reader) if identity == _identity(path, part) and position <= wanted else (0, None)
