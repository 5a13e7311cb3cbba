"""A published dataset's images and captions, seen as a COCO captions file."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING

import msgspec

from capflow.coco.api import COCO, coco_over
from capflow.coco.container import Container
from capflow.coco.documents import document
from capflow.coco.index_builder import index_in_memory

if TYPE_CHECKING:
    import pyarrow as pa

LoadTables = Callable[[], tuple["pa.Table", "pa.Table"]]

_BATCH = 4096


def caption_index(load: LoadTables) -> COCO:
    """`load` gives a table of images and one of annotations. A pickle holds only `load`, and calls it again."""
    return coco_over(_index(load), partial(_index, load))


def _index(load: LoadTables) -> Container:
    images, annotations = load()
    values = {
        "info": {},
        "licenses": [],
        "type": "captions",
        "images": _runs(images),
        "annotations": _runs(annotations),
    }
    return index_in_memory(document(values))


def _runs(table: "pa.Table") -> Iterator[str]:
    """The rows as JSON records, without their null fields. Structs encode much faster than dicts."""
    names = {f"column_{place}": name for place, name in enumerate(table.column_names)}
    record = msgspec.defstruct("Record", [(key, object, None) for key in names], rename=names, omit_defaults=True)
    for start in range(0, len(table), _BATCH):
        columns = [column.to_pylist() for column in table.slice(start, _BATCH).columns]
        yield msgspec.json.encode(list(map(record, *columns)))[1:-1].decode()
