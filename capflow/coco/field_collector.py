"""Collects the indexed fields of a section into flat columns, a block at a time."""

import math
import struct
from array import array
from contextlib import suppress
from itertools import starmap
from typing import Any

import numpy as np
from numpy.typing import NDArray

from capflow.coco.ids import ABSENT, Id, Integers
from capflow.coco.scanner import Block

_NO_BOX = [math.nan] * 4
_pack_box = struct.Struct("4d").pack


class IdCollector:
    """Integers in a flat array, until an id turns up that does not fit one."""

    def __init__(self) -> None:
        self._integers = array("q")
        self._objects: list[Id] | None = None

    @property
    def is_plain(self) -> bool:
        return self._objects is None

    def extend(self, ids: list[Id]) -> None:
        if self._objects is None:
            with suppress(TypeError, OverflowError):
                return self._integers.fromlist(ids)
            with suppress(TypeError, OverflowError):
                return self._integers.fromlist([ABSENT if value is None else value for value in ids])
            self._objects = self.objects()
        # A list or a record cannot be looked up, so it is no id.
        self._objects += [None if isinstance(value, list | dict) else value for value in ids]

    def integers(self) -> Integers:
        return np.frombuffer(self._integers, np.int64)

    def objects(self) -> list[Id]:
        if self._objects is None:
            return [None if value == ABSENT else value for value in self._integers]
        return self._objects

    def number_the_absent(self) -> Integers:
        """Give the rows that have no id the integers after the highest in use, from 0. Returns those rows."""
        if self._objects is None:
            ids = self.integers()
            rows, first = np.flatnonzero(ids == ABSENT), int(ids.max(initial=-1)) + 1
            if first + len(rows) < -ABSENT:
                ids[rows] = np.arange(first, first + len(rows))
                return rows
        objects = self._objects = self.objects()
        rows = np.flatnonzero([value is None for value in objects])
        numbers = (int(value) for value in objects if isinstance(value, int | float) and abs(value) < math.inf)
        for number, row in enumerate(rows, max(numbers, default=-1) + 1):
            objects[row] = number
        return rows


def shared_codes(columns: list[IdCollector]) -> tuple[list[Integers], list[Id] | None]:
    """Codes for columns of one kind of id, such as the images' `id` and the annotations' `image_id`.

    Also returns the list of distinct ids that the codes point into, or None where each id is its own code.
    """
    if all(column.is_plain for column in columns):
        return [column.integers() for column in columns], None
    places: dict[Id, int] = {}
    codes = [
        np.array([ABSENT if value is None else places.setdefault(value, len(places)) for value in ids], np.int64)
        for ids in map(IdCollector.objects, columns)
    ]
    return codes, list(places)


class NumberCollector:
    """NaN stands for whatever is not a number."""

    def __init__(self) -> None:
        self._numbers = array("d")

    def extend(self, values: list[Any]) -> None:
        try:
            self._numbers.fromlist(values)
        except (TypeError, OverflowError):
            self._numbers.fromlist([math.nan if value is None else as_number(value) for value in values])

    def extend_with_boxes(self, boxes: list[Any]) -> None:
        try:
            self._numbers.frombytes(b"".join(starmap(_pack_box, boxes)))
        except (TypeError, OverflowError, struct.error):
            self.extend([side for box in boxes for side in (box if type(box) is list and len(box) == 4 else _NO_BOX)])

    def numbers(self) -> NDArray[np.float64]:
        return np.frombuffer(self._numbers, np.float64)


def as_number(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return math.nan


class SectionColumns:
    """One section's columns. Those that do not belong to the section stay empty."""

    def __init__(self, section: str) -> None:
        self._section = section
        self._starts = array("q")
        self._end = 0
        self.id, self.image_id, self.category_id = IdCollector(), IdCollector(), IdCollector()
        self.area, self.iscrowd, self.bbox = NumberCollector(), NumberCollector(), NumberCollector()
        self.width, self.height = NumberCollector(), NumberCollector()

    def add(self, block: Block, offset: int) -> None:
        """`offset` is where the block's text goes in the index file."""
        self._starts.frombytes((block.starts + offset).tobytes())
        self._end = offset + len(block.text)
        records = block.fields
        self.id.extend([record.id for record in records])
        if self._section == "images":
            self.width.extend([record.width for record in records])
            self.height.extend([record.height for record in records])
        elif self._section == "annotations":
            self.image_id.extend([record.image_id for record in records])
            self.category_id.extend([record.category_id for record in records])
            self.area.extend([record.area for record in records])
            self.iscrowd.extend([record.iscrowd for record in records])
            self.bbox.extend_with_boxes([record.bbox for record in records])

    def text_offsets(self) -> Integers:
        return np.append(np.frombuffer(self._starts, np.int64), self._end)
