"""The index as arrays and as pandas frames."""

from collections.abc import Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from capflow.coco.index import Index, Section
from capflow.errors import UsageError
from capflow.records.tokens import offsets_of, run_positions

if TYPE_CHECKING:
    import pandas as pd

_INDEXED = ("id", "image_id", "category_id", "area", "iscrowd", "bbox")


class Columns:
    """Arrays in file order. Ids are int64, or objects where some are text, larger or absent; absent numbers are NaN."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self.boxes: NDArray[np.float64] = index.boxes
        self.areas: NDArray[np.float64] = index.areas
        self.iscrowd: NDArray[np.uint8] = index.iscrowd
        self.widths: NDArray[np.float64] = index.widths
        self.heights: NDArray[np.float64] = index.heights

    @cached_property
    def image_ids(self) -> NDArray[Any]:
        return self._index.images.ids.column(self._index.images.codes)

    @cached_property
    def category_ids(self) -> NDArray[Any]:
        return self._index.categories.ids.column(self._index.categories.codes)

    @cached_property
    def ann_ids(self) -> NDArray[Any]:
        return self._index.annotations.ids.column(self._index.annotations.codes)

    @cached_property
    def ann_image_ids(self) -> NDArray[Any]:
        return self._index.images.ids.column(self._index.image_of.codes)

    @cached_property
    def ann_category_ids(self) -> NDArray[Any]:
        return self._index.categories.ids.column(self._index.category_of.codes)

    @cached_property
    def ann_image_positions(self) -> NDArray[np.int64]:
        """Where each annotation's image is among the images; -1 if it is not listed."""
        return self._index.images.by_id.last_rows_of(self._index.image_of.codes)

    @cached_property
    def ann_category_positions(self) -> NDArray[np.int64]:
        return self._index.categories.by_id.last_rows_of(self._index.category_of.codes)

    @cached_property
    def image_offsets(self) -> NDArray[np.int64]:
        """Image `i` has the annotations at the positions `by_image[image_offsets[i]:image_offsets[i + 1]]`."""
        return offsets_of(self._runs[1])

    @cached_property
    def by_image(self) -> NDArray[np.int64]:
        return self._index.image_of.groups.rows[run_positions(*self._runs)]

    @cached_property
    def _runs(self) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
        groups = self._index.image_of.groups
        places = groups.places(self._index.images.codes)
        return groups.offsets[places], np.append(np.diff(groups.offsets), 0)[places]


def frame(index: Index, section: str, fields: Sequence[str] | None) -> "pd.DataFrame":
    import pandas as pd

    if section not in index.sections:
        raise UsageError(f"there is no frame {section!r}; use annotations, images or categories")
    data: dict[str, Any] = {}
    left_out: tuple[str, ...] = ()
    if section == "annotations":
        columns, left_out = Columns(index), (*_INDEXED, "segmentation")
        data = {"id": columns.ann_ids, "image_id": columns.ann_image_ids, "category_id": columns.ann_category_ids}
        data |= {"area": columns.areas, "iscrowd": columns.iscrowd}
        data |= dict(zip(("bbox_x", "bbox_y", "bbox_width", "bbox_height"), columns.boxes.T, strict=True))
    for name, values in _field_values(index.sections[section], fields, left_out).items():
        # Floats would round the large integers of a column with gaps.
        fits = set(map(type, values)) == {int, type(None)} and all(abs(value or 0) < 2**63 for value in values)
        data[name] = pd.array(values, "Int64") if fits else pd.Series(values, dtype=object).infer_objects()
    return pd.DataFrame(data, index=pd.RangeIndex(len(index.sections[section])))


def _field_values(section: Section, fields: Sequence[str] | None, left_out: Sequence[str]) -> dict[str, list[Any]]:
    if fields is not None:
        fields = [fields] if isinstance(fields, str) else fields
        records = [{name: record.get(name) for name in fields} for record in section] if fields else []
    else:
        records = [{name: value for name, value in record.items() if name not in left_out} for record in section]
        fields = list({name: None for record in records for name in record})
    return {name: [record.get(name) for record in records] for name in fields}
