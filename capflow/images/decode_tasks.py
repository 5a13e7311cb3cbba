"""The unit of work, on this machine or a cluster: some picture files to one shard and its records."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from capflow.execution.threads import map_ahead, thread_pool
from capflow.images.decoder import Pixels, decode, quiet_pillow
from capflow.images.index import RECORD, Recipe, Records, index_table
from capflow.images.perceptual import SKETCH_SIDE, perceptual_hashes, thumbnails
from capflow.images.resizer import Square, squares
from capflow.images.shards import read_row, write_shard
from capflow.records.caption_table import write_table
from capflow.sources.picture_files import PictureError, read_picture_file

# libjpeg can shrink while decoding, with a cruder filter. Leaving the last halving to ours hides that.
_LEAST_DECODED_SIDE = 512


class Job(NamedTuple):
    """`records` are `ok` for pictures decoded before, whose pixels are copied from `sources[record["shard"]]`."""

    number: int
    paths: list[str]
    records: Records
    sources: dict[int, Path]
    recipe: Recipe
    folder: Path | None  # None writes nothing.


class Outcome(NamedTuple):
    """`faults` are by position in the job. Records that have pixels refer to `shard` as number 0."""

    number: int
    records: Records
    shard: str | None
    faults: dict[int, PictureError]
    decoded: int


class _Picture(NamedTuple):
    facts: tuple[bytes, int, int, int, str]
    sketch: Pixels
    planes: Pixels | None


class _Failure(NamedTuple):
    sha256: bytes
    fault: PictureError


def run_here(jobs: Iterable[Job], workers: int, finished: Callable[[Outcome], None]) -> None:
    """All threads decode for the few shards being written, so one small job also uses every core."""
    writer_count = 2 if workers <= 8 else 4
    # The decoders close first: that is what stops a writer in the middle of its shard.
    with quiet_pillow(), thread_pool(writer_count) as writers, thread_pool(workers) as decoders:
        run = partial(run_job, mapper=partial(map_ahead, decoders, ahead=4 * workers + 4))
        for outcome in map_ahead(writers, run, jobs, 2 * writer_count):
            finished(outcome)


def run_job(job: Job, mapper: Callable[..., Iterator[Any]] = map) -> Outcome:
    """Safe to repeat or to kill: what it writes is named by its contents, and checked before it is reused."""
    _keep_freed_memory()
    size = job.recipe.size
    records = job.records.copy()
    new = np.flatnonzero(~records["ok"])
    sketches = np.zeros((len(records), SKETCH_SIDE, SKETCH_SIDE, 3), np.uint8)
    facts = records[["sha256", "width", "height", "orientation", "mode"]]
    faults: dict[int, PictureError] = {}

    def pictures() -> Iterator[Pixels]:
        results = mapper(partial(_prepare, job.recipe), [job.paths[position] for position in new])
        for position, (known, shard, row) in enumerate(job.records[["ok", "shard", "row"]].tolist()):
            if known:
                if size:
                    yield read_row(job.sources[shard], row, size)
            elif isinstance(result := next(results), _Failure):
                records["sha256"][position], faults[position] = result
            else:
                records["ok"][position], facts[position], sketches[position] = True, result.facts, result.sketch
                if size:
                    yield result.planes

    shard = None
    if job.folder and size:
        shard = write_shard(job.folder, pictures(), size, len(records))
        records["shard"][records["ok"]] = 0
        records["row"][records["ok"]] = np.arange(records["ok"].sum())
    else:
        list(pictures())
    records["perceptual_hash"][new] = perceptual_hashes(sketches[new])
    records["thumbnail"][new] = thumbnails(sketches[new]).view(RECORD["thumbnail"]).ravel()
    if job.folder and records["ok"].any():
        name = hashlib.sha256(records["sha256"].tobytes()).hexdigest()
        write_table(job.folder / f"{name}.arrow", index_table(records, job.recipe, [shard] if shard else []))
    return Outcome(job.number, records, shard, faults, len(new) - len(faults))


def _keep_freed_memory() -> None:
    """Once it has freed a block this large, glibc stops handing each picture's buffers back to the system.

    Faulting them in again for the next picture costs up to half as much as decoding it.
    """
    np.empty(2**24, np.uint8)


def _prepare(recipe: Recipe, path: str) -> _Picture | _Failure:
    """The digest is of the very bytes that are decoded, so a file that changes meanwhile cannot mislead a later run."""
    sha256 = b""
    try:
        data = read_picture_file(path)
        sha256 = hashlib.sha256(data).digest()
        picture = decode(data, max(2 * recipe.size, _LEAST_DECODED_SIDE))
    except PictureError as fault:
        # A fresh error, as the caught one holds the file's bytes through its traceback.
        return _Failure(sha256, PictureError(fault.code, fault.reason))
    wanted: list[Square] = [(SKETCH_SIDE, "squeeze")]
    if recipe.size:
        wanted.append((recipe.size, recipe.fit))
    sketch, *stored = squares(picture, wanted)
    planes = np.ascontiguousarray(stored[0].transpose(2, 0, 1)) if stored else None
    return _Picture((sha256, picture.width, picture.height, picture.orientation, picture.mode), sketch, planes)
