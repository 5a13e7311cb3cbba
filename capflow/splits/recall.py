"""The split that an image had before, by the strongest evidence that it is an image seen before."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from capflow.execution.database import Database
from capflow.splits.arrivals import Arrivals
from capflow.splits.lineage import Part
from capflow.splits.marks import MARKS
from capflow.splits.names import UNPLACED, SplitCodes, SplitNames
from capflow.splits.tables import load_marks, number_batches

# Of all that an image matches in the history, the highest score gives its split. From the highest bits down, a score
# has: the strength of the evidence, whether the split is held out, whether the name is the same, age, and the split.
# The split counts from 1, so that 0 is no match. The table `now` has this build's images, and `past` the history.
_PICTURE, _TWO_MARKS, _ONE_MARK = 3 << 48, 2 << 48, 1 << 48
_HELD_OUT, _SAME_NAME = 1 << 47, 1 << 46
# `_BY_NAME` also gives a second score, which has only age, split and this bit: all marks are the same.
_UNCHANGED = 1 << 48
_AGE_SHIFT = 16
_AGE_AND_SPLIT, _SPLIT = _SAME_NAME - 1, (1 << _AGE_SHIFT) - 1

_BY_NAME = f"""
    SELECT row, score + {_SAME_NAME} + CASE
        WHEN now.digest = past.digest THEN {_PICTURE}
        WHEN now.captions = past.captions THEN {_TWO_MARKS}
        WHEN past.digest IS NULL AND past.captions IS NOT NULL AND now.id IS NOT DISTINCT FROM past.id THEN {_TWO_MARKS}
        ELSE {_ONE_MARK} END,
        CASE WHEN {" AND ".join(f"now.{mark} IS NOT DISTINCT FROM past.{mark}" for mark in MARKS.names)}
        THEN (score & {_AGE_AND_SPLIT}) + {_UNCHANGED}
        WHEN now.digest != past.digest THEN 0 ELSE score & {_AGE_AND_SPLIT} END
    FROM now JOIN past USING (name)"""
# A key may gain or lose what it has beside the path, as when --images gives each split a folder of its own.
_BY_PATH = f"""
    SELECT row, score + CASE WHEN now.captions = past.captions THEN {_TWO_MARKS} ELSE {_ONE_MARK} END
    FROM now JOIN past ON coalesce(now.path, now.name) = coalesce(past.path, past.name)
    WHERE (now.path IS NULL) != (past.path IS NULL)"""
_BY_ID = f"""
    SELECT row, score + CASE WHEN now.captions = past.captions THEN {_TWO_MARKS} ELSE {_ONE_MARK} END
    FROM now JOIN past USING (id) WHERE now.captions = past.captions OR now.file_name = past.file_name"""
# Copies and kin can be many, so the past is grouped first.
_BY_PICTURE = f"""
    SELECT row, score + {_PICTURE} FROM (SELECT row, digest FROM now UNION ALL SELECT row, digest FROM likenesses)
    JOIN (SELECT digest, max(score) AS score FROM past GROUP BY digest) USING (digest)"""
_BY_KIN = "SELECT row, score FROM now JOIN (SELECT kin, max(score) AS score FROM past GROUP BY kin) USING (kin)"
# A known file needs a second look too, if another file of its name was held out: that may be the same picture.
_TO_LOOK_AT = f"""
    SELECT row FROM now ANTI JOIN past USING (digest) UNION
    SELECT row FROM now JOIN past USING (name) WHERE now.digest != past.digest AND (score & {_HELD_OUT}) != 0
    ORDER BY row"""
# An image that was held out in a build without pictures has no digest. It passes its split on to the file that it
# had in another build.
_UNSEEN = f"(SELECT * FROM past WHERE digest IS NULL AND (score & {_HELD_OUT}) != 0) AS unseen"
_PAIRS = "SELECT seen.*, unseen.name AS its_name, unseen.captions AS its_captions, unseen.score AS its_score"
_FILES_OF_UNSEEN = f"""
    SELECT * REPLACE (its_score AS score) FROM (
        {_PAIRS} FROM past AS seen JOIN {_UNSEEN} ON coalesce(seen.path, seen.name) = coalesce(unseen.path, unseen.name)
        WHERE seen.name = unseen.name OR (seen.path IS NULL) != (unseen.path IS NULL)
        UNION ALL
        {_PAIRS} FROM past AS seen JOIN {_UNSEEN} ON seen.id = unseen.id
        WHERE seen.captions = unseen.captions OR seen.file_name = unseen.file_name
    ) AS pairs
    WHERE digest IS NOT NULL
        AND (captions = its_captions OR (score & {_AGE_AND_SPLIT}) < (its_score & {_AGE_AND_SPLIT}))
    QUALIFY (pairs.score & {_SPLIT}) != (its_score & {_SPLIT}) AND 1 = row_number() OVER (
        PARTITION BY its_name, its_score
        ORDER BY coalesce(captions = its_captions, false) DESC, pairs.score & {_AGE_AND_SPLIT} DESC, digest)"""


class Recalled(NamedTuple):
    """Four earlier splits for each row, any of which may be `UNPLACED`."""

    own: SplitCodes  # by the strongest evidence
    last: SplitCodes  # the last one under its name
    unchanged: SplitCodes  # the last one with just the marks that it has now
    of_kin: SplitCodes  # that of its --group-by value
    renamed: int  # how many rows were known under another name


def recall(
    database: Database, arrivals: Arrivals, columns: set[str], parts: Sequence[Part], names: SplitNames
) -> Recalled:
    """For the images in the table `now`, which has values in `columns`."""
    known = load_marks(database, "past", [part.marks for part in parts], _scored(parts, names), score=pa.int64())
    if "digest" in columns & known and any("digest" not in part.marks.columns for part in parts):
        database.run(f"INSERT INTO past_marks BY NAME SELECT {', '.join(known)}, score FROM ({_FILES_OF_UNSEEN})")
    best, last = (np.zeros(len(arrivals), np.int64) for _ in range(2))
    for rows, scores, last_scores in number_batches(database, _BY_NAME):
        np.maximum.at(best, rows, scores)
        np.maximum.at(last, rows, last_scores)
    if "path" in columns | known:
        _raise_scores(best, database, _BY_PATH)
    if "id" in columns & known:
        _raise_scores(best, database, _BY_ID)
    if "digest" in columns & known:
        _raise_scores(best, database, _BY_PICTURE, likenesses=_likenesses(database, arrivals, parts))
    found = best[best != 0]
    renamed, of_kin = np.count_nonzero(found & _SAME_NAME == 0), np.zeros(len(arrivals), np.int64)
    if "kin" in columns & known:
        _raise_scores(of_kin, database, _BY_KIN)
    unchanged = np.where(last >= _UNCHANGED, _splits_in(last), np.int16(UNPLACED))
    return Recalled(_splits_in(best), _splits_in(last), unchanged, _splits_in(of_kin), int(renamed))


def _scored(parts: Sequence[Part], names: SplitNames) -> Iterator[pa.Table]:
    for age, part in enumerate(parts):
        splits = names.read(part.splits)
        scores = names.is_held_out(splits) * np.int64(_HELD_OUT) + (age << _AGE_SHIFT) + splits + 1
        yield part.marks.read().append_column("score", pa.array(scores))


def _raise_scores(best: NDArray[np.int64], database: Database, query: str, **tables: pa.Table) -> None:
    for rows, scores in number_batches(database, query, **tables):
        np.maximum.at(best, rows, scores)


def _splits_in(scores: NDArray[np.int64]) -> SplitCodes:
    return scores.astype(np.int16) - np.int16(1)


def _likenesses(database: Database, arrivals: Arrivals, parts: Sequence[Part]) -> pa.Table:
    """Match files with earlier ones that are gone and showed the same picture. Present copies are grouped elsewhere."""
    rows = np.asarray(database.table(_TO_LOOK_AT)["row"])
    present = pa.concat_tables(marks.read().select(["digest"]) for marks in arrivals.marks if marks.count)
    query = "SELECT DISTINCT digest FROM past ANTI JOIN present USING (digest) WHERE digest IS NOT NULL"
    return arrivals.likenesses(rows, np.asarray(database.table(query, present=present)["digest"]), parts)
