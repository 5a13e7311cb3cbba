"""Read-only stand-ins for pycocotools' lists and dicts. Each look-up decodes new records; a copy is a plain one."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from capflow.coco.documents import Record
from capflow.coco.ids import Id
from capflow.coco.index import Reference, Section


class RecordList(Sequence[Record]):
    def __init__(self, section: Section) -> None:
        self._section = section

    def __len__(self) -> int:
        return len(self._section)

    def __iter__(self) -> Iterator[Record]:
        return iter(self._section)

    def __getitem__(self, position: Any) -> Any:
        rows = range(len(self))[position]
        return self._section.records(rows) if isinstance(rows, range) else self._section.records([rows])[0]

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, list | RecordList):
            return NotImplemented
        return len(self) == len(other) and all(ours == theirs for ours, theirs in zip(self, other, strict=True))

    def __add__(self, other: Sequence[Record]) -> list[Record]:
        return [*self, *other]

    def __radd__(self, other: Sequence[Record]) -> list[Record]:
        return [*other, *self]

    def copy(self) -> list[Record]:
        return list(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return list, (), None, iter(self)

    def __repr__(self) -> str:
        return f"<{len(self):,} {self._section.name}>"


class TopLevel(dict[str, Any]):
    """`COCO.dataset`. Only `items`, through which `json.dump`, `copy` and `pickle` read, turns views into lists."""

    def items(self) -> Any:
        return {key: value.copy() if isinstance(value, RecordList) else value for key, value in super().items()}.items()

    def copy(self) -> "TopLevel":
        return TopLevel(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())


class _LazyMapping(Mapping[Id, Any]):
    def copy(self) -> dict[Id, Any]:
        return dict(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (), None, None, iter(self.items())

    def __repr__(self) -> str:
        return f"<mapping of {len(self):,} ids>"


class RecordsById(_LazyMapping):
    def __init__(self, section: Section) -> None:
        self._section = section

    def __len__(self) -> int:
        return len(self._section.by_id.keys)

    def __iter__(self) -> Iterator[Id]:
        return self._section.distinct_ids()

    def __contains__(self, key: object) -> bool:
        return key in self._section

    def __getitem__(self, key: Id) -> Record:
        return self._section.load([key])[0]


class ListsById(_LazyMapping):
    """Like a `defaultdict(list)`: an id without annotations is no key, yet gives an empty list."""

    def __init__(self, reference: Reference, list_for: Callable[[Id], list[Any]]) -> None:
        self._reference, self._list_for = reference, list_for

    def __len__(self) -> int:
        return len(self._reference.groups.keys)

    def __iter__(self) -> Iterator[Id]:
        return self._reference.ids.each(self._reference.groups.keys_as_first_seen())

    def __contains__(self, key: object) -> bool:
        return len(self._reference.rows_of(key)) > 0

    def __getitem__(self, key: Id) -> list[Any]:
        return self._list_for(key)

    def get(self, key: Id, default: Any = None) -> Any:
        return self[key] or default
