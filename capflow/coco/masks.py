"""Polygons and run lengths as pycocotools' RLE. Its C code trusts its input, so the input is checked here."""

import warnings
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray
from pycocotools import mask as coco_mask

from capflow.coco.documents import Record
from capflow.errors import DataError

MAX_PIXELS = 2**30
MAX_COORDINATE = 10**6


def polygons_of(annotation: Record) -> list[NDArray[np.float64]]:
    """The polygons that enclose anything, each as rows of x and y."""
    try:
        flat = [np.array(part, np.float64).ravel() for part in annotation["segmentation"] if len(part)]
    except (TypeError, ValueError):
        raise _fault(annotation, "is not a list of polygons, each a list of numbers") from None
    if not all((np.abs(part) <= MAX_COORDINATE).all() for part in flat):
        raise _fault(annotation, f"has a coordinate that is not a number, or is beyond {MAX_COORDINATE:,}")
    return [part[: len(part) // 2 * 2].reshape(-1, 2) for part in flat if len(part) >= 6]


def to_rle(annotation: Record, image_size: Callable[[], tuple[Any, Any]]) -> Record:
    """`image_size` gives height and width, and is asked only for polygons: an RLE states its own."""
    segmentation = annotation["segmentation"]
    rle: Record
    if isinstance(segmentation, dict):
        counts, size = segmentation.get("counts"), _checked_size(annotation, segmentation.get("size"))
        if isinstance(counts, str | bytes):
            return segmentation
        is_valid = isinstance(counts, list) and all(isinstance(count, int | float) and count >= 0 for count in counts)
        if not is_valid or sum(segmentation["counts"]) > size[0] * size[1]:
            raise _fault(annotation, "has counts that are not run lengths within its size")
        rle = coco_mask.frPyObjects({"counts": counts, "size": size}, *size)
        return rle
    height, width = _checked_size(annotation, image_size())
    polygons = [polygon.ravel().tolist() for polygon in polygons_of(annotation)] if segmentation else []
    if polygons:
        rle = coco_mask.merge(coco_mask.frPyObjects(polygons, height, width))
    else:
        rle = coco_mask.frPyObjects({"counts": [height * width], "size": [height, width]}, height, width)
    return rle


def to_mask(annotation: Record, rle: Record) -> NDArray[np.uint8]:
    try:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # pycocotools' own, under NumPy 2
            mask: NDArray[np.uint8] = coco_mask.decode(rle)
    except ValueError:
        raise _fault(annotation, "has counts that do not fit its size") from None
    area = coco_mask.area(rle)
    if np.count_nonzero(mask) > area:
        # Counts that stop short of the last pixel leave the rest as stray memory.
        mask.T.flat[np.flatnonzero(mask.T)[area:]] = 0
    return mask


def _checked_size(annotation: Record, size: Any) -> list[int]:
    try:
        height, width = map(int, size)
    except (TypeError, ValueError, OverflowError):
        raise _fault(annotation, "has no size (an RLE's own, or the image's height and width)") from None
    if min(height, width) < 1 or height * width > MAX_PIXELS:
        raise _fault(annotation, f"is for a picture of {width} x {height}; the limit is 1 to {MAX_PIXELS:,} pixels")
    return [height, width]


def _fault(annotation: Record, reason: str) -> DataError:
    return DataError(f"the segmentation of annotation {annotation.get('id')!r:.80} {reason}; mend or remove it")
