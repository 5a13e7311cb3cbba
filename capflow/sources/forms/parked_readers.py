"""Readers that cannot jump, kept open between pieces.

Gzipped text and a Parquet row group can only be read from their start. A worker gets the pieces of a file in order, so
it goes on from where it stopped, and the time stays in proportion to the file.
"""

import os
import threading
from pathlib import Path
from typing import Any

from capflow.execution.signatures import signature_of

_slot = threading.local()


def _identity(path: Path, part: int) -> tuple[object, ...]:
    return os.getpid(), path, part, signature_of(path)


def park(path: Path, part: int, position: int, reader: Any) -> None:
    """`reader` stands at `position` in that `part` (row group) of the file. Each thread keeps only its latest."""
    _slot.parked = _identity(path, part), position, reader


def unpark(path: Path, part: int, wanted: int) -> tuple[int, Any]:
    """The parked reader and its position, if it has not passed `wanted`; else 0 and None."""
    identity, position, reader = vars(_slot).pop("parked", (None, 0, None))
    return (position, reader) if identity == _identity(path, part) and position <= wanted else (0, None)
