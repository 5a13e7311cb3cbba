"""What there is to draw for an annotation, whichever library draws it."""

import colorsys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from capflow.coco.documents import Record
from capflow.coco.ids import Id
from capflow.coco.masks import MAX_COORDINATE, polygons_of, to_mask, to_rle

Points = NDArray[np.float64]

_GOLDEN_TURN = 0.618034


class Shape(NamedTuple):
    """One object. Points are rows of x and y; `box` is its two corners, and each bone its two ends."""

    name: str
    colour: tuple[int, int, int]
    polygons: list[Points]
    mask: NDArray[np.uint8] | None
    box: Points | None
    bones: list[Points]
    visible_points: Points
    hidden_points: Points


def captions_of(annotations: Iterable[Record]) -> list[str]:
    return [" ".join(str(record["caption"]).split()) for record in annotations if record.get("caption")]


def shapes_of(annotations: Iterable[Record], categories: Mapping[Id, Record]) -> Iterator[Shape]:
    for number, record in enumerate(_objects(annotations)):
        category_id: Id = record.get("category_id")
        if hasattr(category_id, "tolist"):  # straight from a model
            category_id = category_id.tolist()
        category = {} if isinstance(category_id, list | dict) else categories.get(category_id, {})
        name = str(category.get("name", "" if category_id is None or "caption" in record else category_id))
        if isinstance(record.get("score"), int | float):
            name += f" {record['score']:.2f}"
        red, green, blue = (round(255 * part) for part in colorsys.hsv_to_rgb(number * _GOLDEN_TURN % 1, 0.7, 1))
        segmentation = record.get("segmentation")
        is_rle = isinstance(segmentation, dict)
        yield Shape(
            f"{name} (crowd)" if record.get("iscrowd") else name,
            (red, green, blue),
            polygons_of(record) if segmentation and not is_rle else [],
            to_mask(record, to_rle(record, lambda: (None, None))) if segmentation and is_rle else None,
            _box(record),
            *_pose(record, category),
        )


def _objects(annotations: Iterable[Record]) -> Iterator[Record]:
    for record in annotations:
        segments = record.get("segments_info")
        yield from (item for item in segments if isinstance(item, dict)) if isinstance(segments, list) else [record]


def _rows(values: Any, width: int) -> Points:
    """No rows for whatever is not a list of such rows of numbers."""
    try:
        rows = np.array(values, np.float64).reshape(-1, width)
    except (TypeError, ValueError, OverflowError):
        return np.empty((0, width))
    return rows.clip(-MAX_COORDINATE, MAX_COORDINATE)


def _box(record: Record) -> Points | None:
    rows = _rows(record.get("bbox"), 2)
    if len(rows) != 2 or np.isnan(rows).any():
        return None
    return np.sort(rows.cumsum(axis=0), axis=0)


def _pose(record: Record, category: Record) -> tuple[list[Points], Points, Points]:
    keypoints = _rows(None if record.get("iscrowd") else record.get("keypoints"), 3)
    points, flags = keypoints[:, :2], np.where(np.isnan(keypoints).any(axis=1), 0, keypoints[:, 2])
    skeleton = np.nan_to_num(_rows(category.get("skeleton"), 2), nan=-1).astype(int)
    # COCO counts the points from 1, and some tools from 0.
    skeleton -= 0 not in skeleton
    labelled = set(np.flatnonzero(flags > 0))
    bones = [points[pair] for pair in skeleton if labelled.issuperset(pair)]
    # In predictions the flag is a confidence, and says nothing of being hidden.
    hidden = (flags == 1) & ("score" not in record)
    return bones, points[(flags > 0) & ~hidden], points[hidden]
