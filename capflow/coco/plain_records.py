"""Look-ups in records that are ordinary dicts in memory. They follow the same rules as look-ups in an index."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from itertools import count
from typing import Any

from capflow.coco.documents import Record
from capflow.coco.field_collector import as_number
from capflow.coco.ids import Id


def by_id(records: Iterable[Record]) -> dict[Id, Record]:
    return {plain_id(record["id"]): record for record in records if record.get("id") is not None}


def annotations_by_id(annotations: Sequence[Record]) -> dict[Id, Record]:
    """Annotations without an id, such as panoptic ones, are numbered after the highest id."""
    ids = [plain_id(annotation.get("id")) for annotation in annotations]
    spare = count(max((value for value in ids if isinstance(value, int)), default=-1) + 1)
    return dict(zip((next(spare) if value is None else value for value in ids), annotations, strict=True))


def grouped(annotations: Iterable[Record], field: str, value_field: str | None = None) -> dict[Id, list[Any]]:
    """For each value of `field`, the annotations that have it, or their `value_field`."""
    groups = defaultdict(list)
    for annotation in annotations:
        if (key := annotation.get(field)) is not None:
            groups[plain_id(key)].append(annotation.get(value_field) if value_field else annotation)
    return groups


def look_up(records: Mapping[Id, Record], ids: Iterable[Id]) -> list[Record]:
    return [records[plain_id(value)] for value in ids]


def passes(annotation: Record, category_ids: list[Id], area_range: Any, iscrowd: Any) -> bool:
    """Whether the annotation passes the filters of `getAnnIds`."""
    if category_ids and annotation.get("category_id") not in category_ids:
        return False
    if len(area_range) and ((area := annotation.get("area")) is None or not area_range[0] < area < area_range[1]):
        return False
    return iscrowd is None or bool((annotation.get("iscrowd") or 0) == iscrowd)


def are_equal(one: object, other: object) -> bool:
    """As `==`, which raises where a caller has put an array or a tensor in the place of a list."""
    try:
        return bool(one == other)
    except (ValueError, RuntimeError):
        return False


def size_in(image: Record) -> tuple[float, float]:
    """Height and width; NaN where the record does not say."""
    return as_number(image.get("height")), as_number(image.get("width"))


def plain_id(value: Id) -> Id:
    """A NumPy number or a one-element tensor as a Python number."""
    return value.item() if hasattr(value, "item") else value
