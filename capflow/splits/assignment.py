"""Every image's split: the supplied one, else the one it had, else a new one."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from capflow.config.settings import Settings
from capflow.errors import DataError
from capflow.findings import Finding, error, warning
from capflow.records.caption_table import FIELD_PREFIX
from capflow.splits.leaks import find_leaks, separated_groups
from capflow.splits.placement import UNPLACED, Ints, follow_groups, linked_groups, place, shuffled_order

# Every image ever seen. `group` and `sha256` let a newcomer join relatives that have since left.
HISTORY = pa.schema({"key": pa.string(), "split": pa.string(), "group": pa.string(), "sha256": pa.binary()})


@dataclass(frozen=True)
class Assignment:
    """`splits` keeps `restval`; `partitions` is where each image is served."""

    splits: pa.Array
    partitions: pa.Array
    keep: NDArray[np.bool_]
    history: pa.Table
    findings: list[Finding]
    origins: dict[str, int]


def assign_splits(
    images: pa.Table, settings: Settings, *, history: pa.Table | None = None, replace_supplied: bool = False
) -> Assignment:
    """`images` are a caption table's, with `duplicate_group` and `sha256` where the pictures were read."""
    history = HISTORY.empty_table() if history is None else _with_current_keys(history, images)
    nothing = pa.nulls(len(images), pa.string())
    now = pa.table(
        [
            _text(images["key"]),
            nothing if replace_supplied else _text(images["split"]),
            _field(images, settings.group_by, "--group-by"),
            images["sha256"] if "sha256" in images.column_names else pa.nulls(len(images), pa.binary()),
        ],
        schema=HISTORY,
    )
    supplied, carried = _text(now["split"]), _recalled(now, history, "key")
    known = pc.coalesce(supplied, carried)
    findings = _moves(now["key"], supplied, carried, settings)
    splits = known
    if known.null_count:
        splits = pc.coalesce(known, _place_newcomers(images, now, known, history, settings))
    partitions = partitions_of(splits, settings)

    leaks, keep = find_leaks(images, partitions, settings.leaks)
    findings += leaks + separated_groups(_text(now["group"]), partitions, settings.group_by)
    if replace_supplied:
        message = "the split setting replaces the splits that the source supplies; pass --split supplied to keep them"
        findings.append(warning("supplied-splits-replaced", message))
    if supplied.null_count:
        findings += _empty_splits(partitions, settings)

    departed = history.filter(pc.invert(pc.is_in(history["key"], now["key"])))
    ever_seen = pa.concat_tables([now.set_column(1, "split", splits), departed]).sort_by("key")
    origins = {
        "supplied": len(images) - supplied.null_count,
        "carried over": supplied.null_count - known.null_count,
        "newly placed": known.null_count,
    }
    return Assignment(splits, partitions, keep, ever_seen, findings, origins)


def partitions_of(splits: pa.Array, settings: Settings) -> pa.Array:
    return _restval_as(settings.restval, splits)


def _with_current_keys(history: pa.Table, images: pa.Table) -> pa.Table:
    """A key starts with its root's name only while each split has its own folder, and `--images` can change that."""
    unseen = images.filter(pc.invert(pc.is_in(images["key"], history["key"])))
    if not len(unseen):
        return history
    keys, paths, supplied = (_text(unseen[name]) for name in ("key", "file_path", "split"))
    former = [pc.binary_join_element_wise(root, paths, "/") for root in (supplied, _restval_as("train", supplied))]
    olds, news = pa.concat_arrays([paths, *former]), pa.concat_arrays([keys] * 3)
    renamed = news.take(pc.index_in(history["key"], olds))
    current = pc.if_else(pc.is_in(history["key"], images["key"]), history["key"], pc.coalesce(renamed, history["key"]))
    return history.set_column(0, "key", current)


def _restval_as(name: str, splits: pa.Array) -> pa.Array:
    return pc.if_else(pc.equal(splits, "restval"), name, splits)


def _place_newcomers(
    images: pa.Table, now: pa.Table, known: pa.Array, history: pa.Table, settings: Settings
) -> pa.Array:
    shares = settings.shares
    held = partitions_of(known, settings)
    relatives = partitions_of(
        pc.coalesce(_recalled(now, history, "group"), _recalled(now, history, "sha256")), settings
    )
    names = sorted(
        {*shares.names, *pc.unique(held).drop_null().to_pylist(), *pc.unique(relatives).drop_null().to_pylist()}
    )

    def numbered(partitions: pa.Array) -> Ints:
        return np.asarray(pc.index_in(partitions, pa.array(names)).fill_null(UNPLACED), np.int64)

    labelings = [_labels(_text(now["group"]))]
    if "duplicate_group" in images.column_names:
        labelings.append(_labels(images["duplicate_group"].combine_chunks()))
    groups = linked_groups(labelings)
    splits = follow_groups(numbered(held), groups)
    splits = follow_groups(np.where(splits == UNPLACED, numbered(relatives), splits), groups)

    sizes = dict(zip(names, np.bincount(splits[splits != UNPLACED], minlength=len(names)).tolist(), strict=True))
    elsewhere = sum(size for name, size in sizes.items() if name not in shares.names)
    sizes |= shares.sizes(len(images) - elsewhere, data_changed=len(history) > 0)

    order = np.flatnonzero(splits == UNPLACED)
    if settings.split_method == "shuffled":
        order = order[shuffled_order(now["key"].take(order).to_pylist(), settings.seed)]
    order = np.concatenate([order, np.flatnonzero(splits != UNPLACED)])
    strata = _field(images, settings.stratify_by, "--stratify-by").fill_null("")
    ranked_strata = np.asarray(pc.rank(strata, tiebreaker="dense"), np.int64) - 1
    targets = np.array([sizes[name] for name in names])
    splits[order] = place(splits[order], targets, groups[order], ranked_strata[order])
    return pa.array(names).take(splits)


def _text(column: pa.ChunkedArray) -> pa.Array:
    return column.cast(pa.string()).combine_chunks()


def _labels(values: pa.Array) -> Ints:
    """A number for each distinct value, and one of its own for each null."""
    codes = np.asarray(values.dictionary_encode().indices.fill_null(-1), np.int64)
    return np.where(codes < 0, len(codes) + np.arange(len(codes)), codes)


def _recalled(now: pa.Table, history: pa.Table, column: str) -> pa.Array:
    return _text(history["split"].take(pc.index_in(now[column], history[column], skip_nulls=True)))


def _field(images: pa.Table, name: str | None, flag: str) -> pa.Array:
    if name is None:
        return pa.nulls(len(images), pa.string())
    fields = {
        column.removeprefix(FIELD_PREFIX).strip().lower(): column
        for column in images.column_names
        if column.startswith(FIELD_PREFIX)
    }
    if (wanted := name.strip().lower()) in fields:
        values = pc.utf8_trim_whitespace(_text(images[fields[wanted]]))
    elif wanted == "folder":
        values = pc.replace_substring_regex(_text(images["file_path"]), r"/?[^/]*$", "", max_replacements=1)
    else:
        message = f"{flag} names {name!r}, which the images do not have; choose from {', '.join([*fields, 'folder'])}"
        raise DataError(error("unknown-field", message))
    return pc.if_else(pc.equal(values, ""), None, values)


def _moves(keys: pa.ChunkedArray, supplied: pa.Array, carried: pa.Array, settings: Settings) -> list[Finding]:
    moved = pc.not_equal(partitions_of(supplied, settings), partitions_of(carried, settings))
    columns = (column.filter(moved).to_pylist() for column in (keys, carried, supplied))
    remedy = "if that is not meant, mend the source, as models trained earlier are no longer comparable"
    return [
        warning("split-moved", f"{key} moves from {old} to {new}, as the source now says; {remedy}", where=key)
        for key, old, new in zip(*columns, strict=True)
    ]


def _empty_splits(partitions: pa.Array, settings: Settings) -> list[Finding]:
    shares, used = settings.shares, set(pc.unique(partitions).to_pylist())
    asked = [
        name for name in shares.names if name == shares.rest or shares.fractions.get(name) or shares.counts.get(name)
    ]
    return [
        warning(
            "empty-split", f"{name} gets no image, as there are too few images or groups; raise its share in --split"
        )
        for name in asked
        if name not in used
    ]
