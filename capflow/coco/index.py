"""Reads an index file: records by position or id, and annotations by image or category."""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np

from capflow.coco.container import Container
from capflow.coco.documents import Record, decode_records
from capflow.coco.ids import Id, IdSpace, Integers, RowsByCode
from capflow.coco.plain_records import are_equal, passes, size_in

# Records are decoded this many at a time. A short run is freed before the garbage collector has to visit it.
_RUN = 64
_REMEMBERED = 1000


class _RepeatedId:
    """An id that several annotations have. It remembers which of them a query found."""

    row: int


class _RepeatedInteger(_RepeatedId, int):
    pass


class _RepeatedText(_RepeatedId, str):
    pass


class Section:
    """The images, the annotations or the categories."""

    def __init__(self, container: Container, name: str) -> None:
        self.name = name
        self._content = container.content
        self._offsets = container[f"{name}.text_offsets"].data
        self.codes: Integers = container[f"{name}.id"]
        self.by_id = _groups(container, f"{name}.id")
        self.repeated: Integers = container[f"{name}.repeated"]
        self.without_id: Integers = container[f"{name}.without_id"]
        self._last_answer: tuple[list[Id], list[int]] = [], []
        # The records that were read through a view, by row. The caller may have edited them.
        self.kept: dict[int, Record] = {}
        # Whether `load` was used. Edits to its copies are lost, and `createIndex` warns of that.
        self.gave_copies = False
        distinct = f"{name}.distinct_ids"
        self.ids = IdSpace(json.loads(container[distinct].tobytes()) if distinct in container else None)

    def __len__(self) -> int:
        return len(self.codes)

    def __iter__(self) -> Iterator[Record]:
        for text in self._texts():
            yield from decode_records(text)

    def __contains__(self, value: Id) -> bool:
        """Whether a record has this id."""
        return not isinstance(value, list | dict) and self.row_of(value) is not None

    def distinct_ids(self) -> Iterator[Id]:
        """In file order."""
        return self.ids.each(self.codes if len(self.by_id.keys) == len(self) else self.by_id.keys_as_first_seen())

    def runs(self) -> Iterator[str]:
        """All records as text, for `document`."""
        return (text.rstrip()[:-1].decode() for text in self._texts())

    def _texts(self) -> Iterator[bytes]:
        """Runs of records, each record followed by a comma."""
        for row in range(0, len(self), _RUN):
            yield self._content[self._offsets[row] : self._offsets[min(row + _RUN, len(self))]]

    def records(self, rows: Iterable[int]) -> list[Record]:
        content, offsets = self._content, self._offsets
        return decode_records(b"".join([content[offsets[row] : offsets[row + 1]] for row in rows]))

    def keep(self, rows: Sequence[int]) -> list[Record]:
        """The same dicts on every call, so that edits to them last."""
        kept = self.kept
        if new := [row for row in rows if row not in kept]:
            for row, record in zip(new, self.records(new), strict=True):
                kept.setdefault(row, record)
        return [kept[row] for row in rows]

    def edits(self) -> dict[int, Record]:
        """The kept records that differ from the file's."""
        return {row: record for row, record in self.kept.items() if not are_equal([record], self.records([row]))}

    def is_stale(self, copy: Record) -> bool:
        """Whether `copy` is still as the file has it, while the kept record with its id was edited."""
        row = self.row_of(copy.get("id"))
        if row is None or row not in self.kept or are_equal(self.kept[row], copy):
            return False
        return are_equal([copy], self.records([row]))

    def row_of(self, value: Id) -> int | None:
        """The last row with this id, as in pycocotools. A repeated id that came from `ids_at` gives its own row."""
        code = self.ids.code(value)
        if isinstance(value, _RepeatedId) and value.row < len(self) and self.codes[value.row] == code:
            return value.row
        return self.by_id.last_row_of(code)

    def load(self, ids: list[Id]) -> list[Record]:
        """New copies, so that memory does not grow. A kept record that was edited is given itself."""
        answered_ids, rows = self._last_answer
        if ids != answered_ids:
            rows = []
            for value in ids:
                row = self.row_of(value)
                if row is None:
                    raise KeyError(value)
                rows.append(row)
        self.gave_copies = True
        copies = self.records(rows)
        if not self.kept:
            return copies
        current = map(self.kept.get, rows, copies)
        return [copy if are_equal(copy, record) else record for copy, record in zip(copies, current, strict=True)]

    def ids_at(self, rows: Integers) -> list[Id]:
        """Ids that `load` turns into exactly these rows, even where other rows have the same ids."""
        ids = self.ids.values(self.codes[rows])
        if len(self.repeated):
            for place in np.flatnonzero(self._last_with_same_id[rows] != rows):
                shared = (_RepeatedText if isinstance(ids[place], str) else _RepeatedInteger)(ids[place])
                shared.row = int(rows[place])
                ids[place] = shared
        elif len(ids) <= _REMEMBERED:
            # `loadAnns(getAnnIds(...))` is the usual way in, and then no id needs looking up.
            self._last_answer = ids.copy(), rows.tolist()
        return ids

    @cached_property
    def _last_with_same_id(self) -> Integers:
        return self.by_id.last_rows_of(self.codes)


class Reference:
    """The `image_id`, or the `category_id`, of every annotation."""

    def __init__(self, container: Container, target: Section) -> None:
        self.ids = target.ids
        self.codes: Integers = container[f"{target.name}.reference"]
        self.groups = _groups(container, f"{target.name}.reference")
        self.unlisted: Integers = container[f"{target.name}.unlisted"]

    def rows_of(self, value: Id) -> Integers:
        return self.groups.rows_of(self.ids.code(value))


class Index:
    def __init__(self, container: Container) -> None:
        self.container = container
        self.images = Section(container, "images")
        self.annotations = Section(container, "annotations")
        self.categories = Section(container, "categories")
        self.sections = {section.name: section for section in (self.images, self.annotations, self.categories)}
        self.image_of = Reference(container, self.images)
        self.category_of = Reference(container, self.categories)
        self.areas = container["annotations.area"]
        self.iscrowd = container["annotations.iscrowd"]
        self.boxes = container["annotations.bbox"]
        self.widths = container["images.width"]
        self.heights = container["images.height"]

    @property
    def annotations_have_ids(self) -> bool:
        """Panoptic annotations have no ids; the index numbers them by position."""
        return len(self.annotations.without_id) > 0 or "id" in next(iter(self.annotations), {})

    def members(self) -> dict[str, Any]:
        """The file's top-level values, with a Section in the place of each list of records."""
        texts = json.loads(self.container["members"].tobytes())
        return {key: self.sections[key] if text is None else json.loads(text) for key, text in texts.items()}

    def select(self, image_ids: list[Id], category_ids: list[Id], area_range: Any, iscrowd: Any) -> Integers:
        """Rows of annotations: image by image where images are named, else in file order."""
        rows = self._select_stored(image_ids, category_ids, area_range, iscrowd)
        kept, filters = self.annotations.kept, (category_ids, area_range, iscrowd)
        if not kept or not (category_ids or len(area_range) or iscrowd is not None):
            return rows
        # Kept records may have been edited, so they are judged by their own fields.
        if image_ids:
            stored, candidates = set(rows.tolist()), self._select_stored(image_ids, [], (), None)
            verdicts = [passes(kept[row], *filters) if row in kept else row in stored for row in candidates.tolist()]
            return candidates.compress(verdicts)
        chosen = np.zeros(len(self.annotations), bool)
        chosen[rows] = True
        chosen[list(kept)] = [passes(record, *filters) for record in kept.values()]
        return np.flatnonzero(chosen)

    def _select_stored(self, image_ids: list[Id], category_ids: list[Id], area_range: Any, iscrowd: Any) -> Integers:
        if len(image_ids) == 1:
            rows = self.image_of.rows_of(image_ids[0])
        elif image_ids:
            rows = np.concatenate([self.image_of.rows_of(value) for value in image_ids])
        elif len(category_ids) == 1:
            rows, category_ids = self.category_of.rows_of(category_ids[0]), []
        else:
            rows = np.arange(len(self.annotations))
        if category_ids:
            wanted, found = self.categories.ids.codes(category_ids), self.category_of.codes[rows]
            rows = rows[found == wanted[0] if len(wanted) == 1 else np.isin(found, np.array(wanted, np.int64))]
        if len(area_range):
            areas = self.areas[rows]
            rows = rows[(areas > area_range[0]) & (areas < area_range[1])]
        if iscrowd is not None:
            rows = rows[self.iscrowd[rows] == iscrowd]
        return rows

    def annotations_of(self, image_id: Id) -> list[Record]:
        return self.annotations.keep(self.image_of.rows_of(image_id).tolist())

    def size_of(self, image_id: Id) -> tuple[float, float]:
        """Height and width; NaN where the file does not say."""
        row = self.images.row_of(image_id)
        if row in self.images.kept:
            return size_in(self.images.kept[row])
        return (math.nan, math.nan) if row is None else (self.heights[row], self.widths[row])

    def images_with(self, category_id: Id) -> list[Id]:
        """An image id for each annotation of the category."""
        codes = self.image_of.codes[self.category_of.rows_of(category_id)]
        ids: list[Id] = self.images.ids.column(codes).tolist()
        return ids


def _groups(container: Container, name: str) -> RowsByCode:
    return RowsByCode(container[f"{name}.keys"], container[f"{name}.offsets"], container[f"{name}.rows"])
