"""Bringing a stage's output to the disk while the later stages run, so that publishing has little to wait for."""

import threading
from contextlib import suppress
from pathlib import Path

from capflow.files import flush_to_disk


class _Saver(threading.Thread):
    def __init__(self, folder: Path, cache: Path) -> None:
        super().__init__(daemon=True)
        self.folder, self._cache = folder, cache

    def run(self) -> None:
        with suppress(OSError):
            for path in filter(Path.is_file, self.folder.rglob("*")):
                try:
                    flush_to_disk(path)
                except FileNotFoundError:
                    return  # A newer output has taken this one's place.
                except OSError:
                    # The system reports a failed write just once. Without the file, the stage must be built again.
                    (self._cache / path.name).unlink(missing_ok=True)
                    path.unlink()


def start_saving(folder: Path, cache: Path) -> None:
    """`cache` is the stage's, which may share blobs with its `folder`."""
    _Saver(folder, cache).start()


def finish_saving(work: Path) -> None:
    """Wait for the stages in a dataset's `work` folder. Afterwards, a file that did not reach the disk is missing."""
    for thread in threading.enumerate():
        if isinstance(thread, _Saver) and thread.folder.is_relative_to(work) and thread.is_alive():
            thread.join()
