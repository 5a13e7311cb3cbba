"""Putting an export's files into a folder that may also hold the user's own."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from filelock import FileLock

from capflow.errors import DataError, UsageError
from capflow.files import flush_to_disk, replacing

RECEIPT_FORMAT = 1


class Receipt(msgspec.Struct):
    """The files that the last export of one format wrote: the only ones that the next may replace or remove."""

    format: int
    files: list[str]


class Output:
    """The files of one export, written aside and moved into `folder` only when all of them are complete."""

    def __init__(self, folder: Path, form: str) -> None:
        self.folder = folder
        self.staging = folder / f".capflow-{form}.tmp"
        self._receipt = folder / f".capflow-{form}.json"

    @contextmanager
    def writing(self) -> Iterator[Path]:
        """Yield an empty folder to write into."""
        self.folder.mkdir(parents=True, exist_ok=True)
        with FileLock(self.folder / ".capflow-export.lock"):
            earlier = set(self._recorded())
            shutil.rmtree(self.staging, ignore_errors=True)
            self.staging.mkdir()
            try:
                yield self.staging
                self._move_in(earlier)
            finally:
                shutil.rmtree(self.staging, ignore_errors=True)

    @property
    def files(self) -> list[Path]:
        return [self.folder / name for name in self._recorded()]

    def _move_in(self, earlier: set[str]) -> None:
        names = {path.name for path in self.staging.iterdir()}
        present = {path.name: path for path in self.folder.iterdir()}
        ours = {name for name in earlier & present.keys() if present[name].is_file()}
        if in_the_way := sorted(name for name in names - ours if (self.folder / name).exists()):
            raise UsageError(
                f"{self.folder} already holds {', '.join(in_the_way)}, which no earlier export of this format wrote; "
                "move that away, or export to another folder"
            )
        for name in names:
            flush_to_disk(self.staging / name)
        # Claiming both sets first lets the next export tidy up after a kill between these renames.
        self._record(names | ours)
        for name in names:
            (self.staging / name).replace(self.folder / name)
        for name in ours - names:
            present[name].unlink()
        self._record(names)

    def _recorded(self) -> list[str]:
        if not self._receipt.exists():
            return []
        try:
            receipt = msgspec.json.decode(self._receipt.read_bytes(), type=Receipt)
        except msgspec.DecodeError:
            raise DataError(f"{self._receipt} is damaged; delete it and the files of that export") from None
        if receipt.format > RECEIPT_FORMAT:
            raise DataError(f"{self._receipt} is from a newer capflow; upgrade, or export to another folder")
        return receipt.files

    def _record(self, names: set[str]) -> None:
        with replacing(self._receipt) as scratch:
            scratch.write_bytes(msgspec.json.encode(Receipt(RECEIPT_FORMAT, sorted(names))))
