"""Completes a model's predictions into annotations, as evaluation expects them."""

import json
import os
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

import numpy as np
from pycocotools import mask as coco_mask

from capflow.coco.documents import Record
from capflow.coco.plain_records import plain_id
from capflow.errors import DataError
from capflow.files import read_text
from capflow.findings import error

ToRle = Callable[[Record], Record]

_SCALARS = {int, float, str}


def from_array(rows: Any) -> list[Record]:
    if np.ndim(rows) != 2 or rows.shape[1] != 7:
        raise DataError(f"results have shape {np.shape(rows)}; give rows of image id, x, y, w, h, score, category id")
    return [
        {"image_id": int(image), "bbox": box, "score": score, "category_id": int(category)}
        for image, *box, score, category in rows.tolist()
    ]


def read_results(given: Any, image_ids: Container[Any], to_rle: ToRle) -> list[Record]:
    """New records with ids from 1. The first result says whether all are captions, boxes, masks or keypoints."""
    file = Path(given) if isinstance(given, str | os.PathLike) else None
    results = _read(file) if file else from_array(given) if isinstance(given, np.ndarray) else given
    if not isinstance(results, list | tuple) or not all(isinstance(result, dict) for result in results):
        remedy = "give one record for each prediction, with its image_id"
        raise DataError(error("not-results", "the results are not a list of records", remedy, file=file))
    field = next((name for name in _COMPLETIONS if results and _has(results[0], name)), None)
    completed = []
    for position, result in enumerate(results):
        where = f"results[{position}]"
        try:
            if plain_id(result["image_id"]) not in image_ids:
                cause = f"{where} is for image {result['image_id']!r:.80}, which is not among the annotations' images"
                raise DataError(error("unlisted-image", cause, "open the matching file", file=file, where=where))
            added = _COMPLETIONS[field or "caption"](result, to_rle)
            completed.append(_plain_copy({**result, **added, "id": position + 1}))
        except DataError:
            raise
        except (KeyError, TypeError, ValueError):
            cause = f"{where} needs an image_id and a valid {field or 'bbox, segmentation, keypoints or caption'}"
            raise DataError(error("bad-result", cause, "mend or remove it", file=file, where=where)) from None
    return completed


def _read(file: Path) -> Any:
    try:
        return json.loads(read_text(file))
    except json.JSONDecodeError as fault:
        cause = f"at column {fault.colno}, this is not valid JSON ({fault.msg})"
        raise DataError(error("bad-json", cause, "write the results again", file=file, line=fault.lineno)) from None
    except RecursionError:
        raise DataError(error("too-large", "a value is nested too deeply", "remove it", file=file)) from None


def _plain_copy(value: Any) -> Any:
    """A deep copy in which arrays, tensors and an RLE's bytes are ordinary Python values."""
    if isinstance(value, dict):
        return {key: item if type(item) in _SCALARS else _plain_copy(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [item if type(item) in _SCALARS else _plain_copy(item) for item in value]
    if isinstance(value, bytes):
        return value.decode("ascii")
    return value.tolist() if hasattr(value, "tolist") else value


def _has(result: Record, field: str) -> bool:
    value = result.get(field)
    return value is not None and not (isinstance(value, list) and not value)


def _for_caption(result: Record, to_rle: ToRle) -> Record:
    return {"caption": result["caption"]}


def _for_box(result: Record, to_rle: ToRle) -> Record:
    x, y, width, height = result["bbox"][:4]
    right, bottom = x + width, y + height
    outline = result.get("segmentation", [[x, y, x, bottom, right, bottom, right, y]])
    return {"segmentation": outline, "area": width * height, "iscrowd": 0}


def _for_mask(result: Record, to_rle: ToRle) -> Record:
    rle = to_rle(result)
    box = result["bbox"] if _has(result, "bbox") else coco_mask.toBbox(rle)
    return {"area": coco_mask.area(rle), "bbox": box, "iscrowd": 0}


def _for_keypoints(result: Record, to_rle: ToRle) -> Record:
    xs, ys = result["keypoints"][0::3], result["keypoints"][1::3]
    width, height = max(xs) - min(xs), max(ys) - min(ys)
    return {"area": width * height, "bbox": [min(xs), min(ys), width, height]}


_COMPLETIONS = {"caption": _for_caption, "bbox": _for_box, "segmentation": _for_mask, "keypoints": _for_keypoints}
