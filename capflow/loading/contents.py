"""What the loaders need of a dataset, whether capflow published it or the original scripts wrote it."""

from abc import ABC, abstractmethod
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from capflow.config.values import canonical_split
from capflow.errors import DataError, UsageError
from capflow.findings import error
from capflow.vocab.label_file import LabelFile
from capflow.vocab.vocabulary import Vocabulary

if TYPE_CHECKING:
    import pyarrow as pa

    from capflow.coco.api import COCO


class Contents(ABC):
    """Arrays are indexed by image position. Subclasses pickle as their paths."""

    folder: Path | None = None
    version: int | None = None
    vocab: Vocabulary
    labels: LabelFile
    splits: dict[str, NDArray[np.int64]]

    @property
    @abstractmethod
    def ids(self) -> NDArray[Any]: ...

    @abstractmethod
    def file_paths(self, positions: NDArray[np.int64]) -> list[str | None]: ...

    @abstractmethod
    def pictures(self, positions: NDArray[np.int64]) -> NDArray[np.uint8] | None: ...

    @abstractmethod
    def image_table(self) -> "pa.Table":
        """`id`, `file_path`, `split`, and whatever else is known."""

    @abstractmethod
    def caption_table(self) -> "pa.Table":
        """`id`, `image_id`, `text` and `label_row`."""

    @abstractmethod
    def fingerprint(self, split: str) -> str:
        """Changes with anything that a loader of this split could give."""

    def annotations(self) -> dict[str, "COCO"]:
        return {}

    def split_name(self, given: str) -> str:
        """A split that was built as `valid` is `val`, and may be asked for either way."""
        name = given if given in self.splits else canonical_split(str(given))
        if name not in self.splits:
            raise UsageError(f"there is no split {given!r}; the splits are {', '.join(map(repr, self.splits))}")
        return name

    def split(self, name: str) -> NDArray[np.int64]:
        return self.splits[self.split_name(name)]

    def caption_ranges(self, positions: NDArray[np.int64]) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        """Each image's first label row, and how many it has."""
        starts = self.labels.starts[positions]
        return starts, self.labels.ends[positions] - starts

    def _check_pair(self, vocab_path: Path, images: int) -> None:
        """Refuse labels that were made with another vocabulary, or for other images."""
        stamped, own = self.labels.fingerprint, self.vocab.fingerprint
        if stamped not in (None, own):
            raise self._mismatch(f"was made with vocabulary {stamped!s:.12}, but {vocab_path} holds {own:.12}")
        if len(self.labels.starts) != images:
            raise self._mismatch(f"has captions for {len(self.labels.starts):,} images, not {images:,}")

    def _mismatch(self, fault: str) -> DataError:
        message = f"{fault}; use files that were written together"
        return DataError(error("mismatched-files", message, file=self.labels.path))


def read_only(array: NDArray[np.int64]) -> NDArray[np.int64]:
    """Shuffling `ds.splits[name]` in place would otherwise change what every loader gives."""
    array.flags.writeable = False
    return array
