"""The lock on a dataset's folder, and the scratch space that its holder may use."""

import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from capflow.records.file_names import WORK_FOLDER


@contextmanager
def locked(folder: Path, on_wait: Callable[[], None] = lambda: None) -> Iterator[None]:
    """One writer at a time. The holder may enter again, and the system frees the lock of a killed process."""
    from filelock import FileLock, Timeout

    (folder / WORK_FOLDER).mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.resolve() / WORK_FOLDER / "lock", is_singleton=True)
    with ExitStack() as held:
        try:
            held.enter_context(lock.acquire(blocking=False))
        except Timeout:
            on_wait()
            held.enter_context(lock.acquire())
        yield


def is_locked(folder: Path) -> bool:
    from filelock import FileLock, Timeout

    try:
        with FileLock(folder / WORK_FOLDER / "lock", blocking=False):
            return False
    except Timeout:
        return True


@contextmanager
def scratch_folder(work: Path, user: str) -> Iterator[Path]:
    """An empty folder under `work`, for one stage or command at a time. What a killed one left goes first."""
    scratch = work / "scratch" / user
    shutil.rmtree(scratch, ignore_errors=True)
    scratch.mkdir(parents=True)
    try:
        yield scratch
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
