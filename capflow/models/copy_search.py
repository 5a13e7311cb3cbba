"""Cropped, mirrored and padded copies. Embeddings name each picture's nearest neighbours, and thumbnails confirm."""

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.execution.executor import Executor
from capflow.images.index import IndexReader, batch_ranges, column
from capflow.models.alignment import Thumbnails, agreement
from capflow.models.vector_store import VectorStore
from capflow.records.arrays import RowNumbers

# benchmarks/model_accuracy.py shows how these two were chosen.
LEAST_COSINE = 0.65
LEAST_AGREEMENT = 0.95
_NEIGHBOURS = 8
_ROWS_AT_ONCE = 1024
# Aligning two thumbnails holds Python's interpreter lock for about as long as reading this many captions.
_ROWS_PER_PAIR = 100


class EmbeddedPictures(NamedTuple):
    """A picture index, and the embeddings of its rows."""

    pictures: pa.Table
    embeddings: VectorStore

    def distinct_rows(self) -> RowNumbers:
        """One for each file, in the order of the digests, so that the order of the records changes nothing."""
        rows = np.flatnonzero(column(self.pictures, "ok"))
        return rows[np.unique(column(self.pictures, "sha256")[rows], return_index=True)[1]]

    def as_int8(self, rows: RowNumbers) -> NDArray[np.int8]:
        """The embeddings scaled to int8, which takes a quarter of the memory and sums without rounding."""
        vectors = self.embeddings.read(rows)["embedding"]
        return np.asarray(np.rint(127 * vectors / abs(vectors).max(axis=1, keepdims=True).clip(1e-12)), np.int8)


class CopySearch:
    def __init__(
        self, own: EmbeddedPictures, executor: Executor, cores: int, progress: Callable[[int, int], None]
    ) -> None:
        from usearch.index import Index

        self._own, self._executor, self._cores, self._progress = own, executor, cores, progress
        rows = own.distinct_rows()
        self._graph = Index(ndim=own.as_int8(rows[:1]).shape[1], metric="cos", dtype="i8")
        for part in batch_ranges(len(rows), _ROWS_AT_ONCE):
            # With more threads, the graph and so the neighbours would differ from run to run.
            self._graph.add(rows[part], own.as_int8(rows[part]), threads=1)
            progress(len(self._graph), len(rows))

    def copies(self) -> RowNumbers:
        """Pairs (2, n) of rows that show one picture."""
        pairs = np.sort(self._neighbours_of(self._own), axis=0)
        return self._confirmed(np.unique(pairs[:, pairs[0] != pairs[1]], axis=1), self._own)

    def copies_of(self, others: EmbeddedPictures) -> RowNumbers:
        """The rows that show one of the `others`."""
        return np.unique(self._confirmed(self._neighbours_of(others), others)[0])

    def _neighbours_of(self, others: EmbeddedPictures) -> RowNumbers:
        """Pairs (2, n) of an own row and a row of `others`."""
        rows, pairs = others.distinct_rows(), [np.empty((2, 0), np.int64)]
        for part in batch_ranges(len(rows), _ROWS_AT_ONCE):
            # One more, as a picture finds itself.
            found = self._graph.search(others.as_int8(rows[part]), _NEIGHBOURS + 1, threads=self._cores)
            keys, distances = np.atleast_2d(found.keys, found.distances)
            # For a single query, usearch gives just the matches, and no counts.
            counts = getattr(found, "counts", np.array([keys.shape[1]]))
            queries, ranks = np.nonzero((np.arange(keys.shape[1]) < counts[:, None]) & (distances <= 1 - LEAST_COSINE))
            pairs.append(np.stack([keys[queries, ranks].astype(np.int64), rows[part][queries]]))
        return np.concatenate(pairs, axis=1)

    def _confirmed(self, pairs: RowNumbers, others: EmbeddedPictures) -> RowNumbers:
        total, readers = pairs.shape[1], [IndexReader(side.pictures) for side in (self._own, others)]

        def tasks() -> Iterator[tuple[Thumbnails, Thumbnails]]:
            for part in batch_ranges(total, _ROWS_AT_ONCE):
                yield readers[0].thumbnails(pairs[0, part]), readers[1].thumbnails(pairs[1, part])

        verdicts, done = [np.empty(0, np.bool_)], 0
        for verdict in self._executor.map(_agree, tasks(), rows=total * _ROWS_PER_PAIR):
            verdicts.append(verdict)
            self._progress(done := done + len(verdict), total)
        return pairs[:, np.concatenate(verdicts)]


def _agree(task: tuple[Thumbnails, Thumbnails]) -> NDArray[np.bool_]:
    return agreement(*task) >= LEAST_AGREEMENT
