"""Filling a picture store: decode what is new, share what is not, and list every picture that fails."""

import os
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import ArrayLike, NDArray

from capflow.execution.threads import thread_count
from capflow.files import flush_to_disk, link_or_copy, replacing
from capflow.findings import Finding, error, warning
from capflow.images.decode_tasks import Job, Outcome, run_here
from capflow.images.digests import DigestMemo
from capflow.images.index import INDEX_NAME, Fit, Recipe, Records, blank_records, column, index_table
from capflow.images.reuse import SHARD_ROWS, Reuse, find_reuse, read_earlier
from capflow.images.shards import row_count
from capflow.records.caption_table import write_table

Progress = Callable[[int, int], None]

_MEMO_NAME = "digests-1.bin"
# A reader maps every shard, and Linux allows a process about 65,000 mappings.
_MOST_NEW_SHARDS = 4096


class Filled(NamedTuple):
    """`faults` are by position. `decoded` and `reused` count the other pictures, as does `modes`."""

    faults: dict[int, Finding]
    decoded: int
    reused: int
    modes: dict[str, int]


class Checked(NamedTuple):
    faults: dict[int, Finding]
    table: pa.Table


def fill_store(
    paths: Sequence[str],
    out: Path,
    cache: Path,
    *,
    size: int,
    fit: Fit = "squeeze",
    workers: int | None = None,
    dask: str | None = None,
    previous: Path | None = None,
    progress: Progress | None = None,
) -> Filled:
    """Write the index and shards of the pictures at `paths` into the empty folder `out`.

    The bytes written depend on the files' contents, `size`, `fit` and the `previous` store alone.
    `cache` keeps finished shards through any failure; one call at a time may use it.
    """
    recipe, threads, cache = Recipe(size, fit), thread_count(workers), cache.absolute()
    cache.mkdir(parents=True, exist_ok=True)
    for abandoned in cache.glob("*.tmp"):
        abandoned.unlink(missing_ok=True)
    memo = DigestMemo(cache / _MEMO_NAME, paths)
    work = _Work(paths, _reusable(memo, len(paths), previous, cache, recipe, threads), recipe, cache, progress)
    if dask and work.chunks:
        from capflow.images.cluster import run_on_cluster

        run_on_cluster(work.jobs(), dask, work.finish, shared=[str(cache), *islice(filter(os.path.isfile, paths), 1)])
    else:
        run_here(work.jobs(), threads, work.finish)

    records = work.records
    shards = _renumber(records, work.shards)
    out.mkdir(parents=True, exist_ok=True)
    for shard in shards:
        link_or_copy(shard, out / shard.name)
    write_table(out / INDEX_NAME, index_table(records, recipe, [shard.name for shard in shards]))
    memo.save(records["sha256"])
    _mirror(out, cache, shards)
    modes = Counter(records["mode"][records["ok"]].astype(str).tolist())
    return Filled(work.faults(), work.decoded, modes.total() - work.decoded, dict(modes.most_common()))


def check_pictures(paths: Sequence[str], workers: int | None = None, progress: Progress | None = None) -> Checked:
    """The faults and the index that `fill_store` would give at size 0, writing nothing."""
    recipe = Recipe(0, "squeeze")
    work = _Work(paths, _nothing_reusable(len(paths)), recipe, None, progress)
    run_here(work.jobs(), thread_count(workers), work.finish)
    return Checked(work.faults(), index_table(work.records, recipe, []))


def size_findings(
    index: pa.Table, stated_widths: ArrayLike, stated_heights: ArrayLike, paths: Sequence[str]
) -> list[Finding]:
    """Where annotations give another size than the picture has. Null, NaN and 0 state nothing."""
    stated = np.stack([np.asarray(stated_widths, np.float64), np.asarray(stated_heights, np.float64)], axis=1)
    shown = np.stack([column(index, "width"), column(index, "height")], axis=1)
    orientations = column(index, "orientation")
    findings = []
    differs = column(index, "ok") & (stated > 0).all(axis=1) & (stated != shown).any(axis=1)
    for position in np.flatnonzero(differs).tolist():
        (width, height), said = shown[position], "{:.0f} x {:.0f}".format(*stated[position])
        if orientations[position] >= 5 and (stated[position] == (height, width)).all():
            code = "exif-swapped-size"
            message = (
                f"is annotated as {said}, its size before EXIF orientation {orientations[position]} turns it to "
                f"{width} x {height}; capflow turns it, so turn any boxes and masks too, or remove the tag"
            )
        else:
            code = "size-mismatch"
            message = f"is {width} x {height} but annotated as {said}; correct the annotation, or use the original file"
        findings.append(warning(code, f"the picture {message}", file=paths[position]))
    return findings


class _Work:
    """The pictures that need a new shard, cut into jobs in the order given, and the results so far."""

    def __init__(
        self, paths: Sequence[str], reuse: Reuse, recipe: Recipe, folder: Path | None, progress: Progress | None
    ) -> None:
        self.records, self.shards = reuse.records, reuse.shards
        self.decoded = 0
        self._paths, self._recipe, self._folder, self._progress = paths, recipe, folder, progress
        self._faults: dict[int, Finding] = {}
        moving = np.flatnonzero(~reuse.stays)
        rows = SHARD_ROWS << (len(moving) // (SHARD_ROWS * _MOST_NEW_SHARDS)).bit_length()
        chunks = (moving[start : start + rows] for start in range(0, len(moving), rows))
        self.chunks = [chunk for chunk in chunks if not self._is_finished(chunk)]
        self._done = len(paths)
        self._advance(-sum(map(len, self.chunks)))

    def jobs(self) -> Iterator[Job]:
        for number, chunk in enumerate(self.chunks):
            records = self.records[chunk]
            sources = {shard: self.shards[shard] for shard in set(records["shard"].tolist()) - {-1}}
            paths = [self._paths[position] for position in chunk]
            yield Job(number, paths, records, sources, self._recipe, self._folder)

    def finish(self, outcome: Outcome) -> None:
        chunk = self.chunks[outcome.number]
        self.records[chunk] = outcome.records
        if outcome.shard and self._folder:
            self.records["shard"][chunk[outcome.records["ok"]]] = len(self.shards)
            self.shards.append(self._folder / outcome.shard)
            # Here and not in the job, where the decoders would stand idle meanwhile.
            flush_to_disk(self.shards[-1])
        for offset, fault in outcome.faults.items():
            position = int(chunk[offset])
            cause = f"the picture {fault.reason}"
            self._faults[position] = error(fault.code, cause, skippable=True, file=self._paths[position])
        self.decoded += outcome.decoded
        self._advance(len(chunk))

    def faults(self) -> dict[int, Finding]:
        return dict(sorted(self._faults.items()))

    def _advance(self, count: int) -> None:
        self._done += count
        if self._progress:
            self._progress(self._done, len(self._paths))

    def _is_finished(self, chunk: NDArray[np.intp]) -> bool:
        """Whether an earlier run left the very shard that this chunk would give."""
        if not self.records["ok"][chunk].all():
            return False
        if not self._recipe.size:
            return True
        shards = self.records["shard"][chunk]
        return bool(
            (shards == shards[0]).all()
            and np.array_equal(self.records["row"][chunk], range(row_count(self.shards[shards[0]], self._recipe.size)))
        )


def _nothing_reusable(count: int) -> Reuse:
    return Reuse(blank_records(count), [], np.zeros(count, np.bool_))


def _reusable(memo: DigestMemo, count: int, previous: Path | None, cache: Path, recipe: Recipe, threads: int) -> Reuse:
    last = read_earlier(previous.absolute() / INDEX_NAME, recipe) if previous else None
    cached = [earlier for file in sorted(cache.glob("*.arrow")) if (earlier := read_earlier(file, recipe))]
    if not last and not cached:
        return _nothing_reusable(count)
    return find_reuse(memo.digests(threads), last, cached, recipe.size, threads)


def _renumber(records: Records, shards: list[Path]) -> list[Path]:
    """Point equal files at one row, and number the shards in use by first use, as a later run would."""
    stored = np.flatnonzero(records["shard"] >= 0)
    _, first, same = np.unique(records["sha256"][stored], return_index=True, return_inverse=True)
    records["row"][stored] = records["row"][stored[first[same]]]
    old = records["shard"][stored[first[same]]]
    numbers: dict[str, int] = {}
    used: list[Path] = []
    new = np.zeros(len(shards), np.int32)
    for number in dict.fromkeys(old.tolist()):
        new[number] = numbers.setdefault(shards[number].name, len(used))
        if new[number] == len(used):
            used.append(shards[number])
    records["shard"][stored] = new[old]
    return used


def _mirror(out: Path, cache: Path, shards: list[Path]) -> None:
    """Leave the cache with what `out` holds, and nothing else."""
    for source in [*(shard for shard in shards if shard.parent != cache), out / INDEX_NAME]:
        with replacing(cache / source.name) as scratch:
            link_or_copy(source, scratch)
    needed = {INDEX_NAME, _MEMO_NAME, *(shard.name for shard in shards)}
    for file in list(cache.iterdir()):
        if file.name not in needed:
            file.unlink(missing_ok=True)
