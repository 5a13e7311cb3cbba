"""torchnet's SplitDataset."""

import operator
from collections.abc import Iterator, Mapping
from fractions import Fraction
from typing import Generic, Protocol, SupportsIndex, TypeVar
from warnings import warn

from capflow.errors import UsageError

Item_co = TypeVar("Item_co", covariant=True)


class _Indexable(Protocol[Item_co]):
    def __len__(self) -> int: ...
    def __getitem__(self, position: int, /) -> Item_co: ...


class SplitDataset(Generic[Item_co]):
    """Consecutive runs of `dataset`, in the order of their sorted names, one of them selected at a time.

    Sizes that add up to 1 or less are fractions, each rounded down; otherwise they are counts.
    Items that belong to no partition are counted in `leftover`, with a warning.

    >>> parts = SplitDataset(range(100), {"train": 0.71, "test": 0.29}, initial="test")
    >>> len(parts), parts.select("train")[0]
    (29, 29)
    """

    def __init__(
        self, dataset: _Indexable[Item_co], partitions: Mapping[str, float | Fraction], initial: str | None = None
    ) -> None:
        self._dataset = dataset
        self._runs: dict[str, range] = {}
        start = 0
        for name, size in sorted(_sizes(partitions, len(dataset)).items()):
            self._runs[name] = range(start, start + size)
            start += size
        self.leftover = len(dataset) - start
        if self.leftover:
            warn(f"the last {self.leftover:,} of {len(dataset):,} items belong to no partition", stacklevel=2)
        self._selected: str | None = None
        if initial is not None:
            self.select(initial)

    @property
    def sizes(self) -> dict[str, int]:
        return {name: len(run) for name, run in self._runs.items()}

    def select(self, partition: str) -> "SplitDataset[Item_co]":
        if partition not in self._runs:
            raise UsageError(f"there is no partition {partition!r}; choose from {', '.join(self._runs)}")
        self._selected = partition
        return self

    def __len__(self) -> int:
        return len(self._run())

    def __getitem__(self, position: SupportsIndex) -> Item_co:
        run, index = self._run(), operator.index(position)
        if not 0 <= index < len(run):
            raise IndexError(f"position {index} is outside partition {self._selected!r}, which has {len(run)} items")
        return self._dataset[run[index]]

    def __iter__(self) -> Iterator[Item_co]:
        return (self._dataset[position] for position in self._run())

    def _run(self) -> range:
        if self._selected is None:
            raise UsageError(f"no partition is selected; call select() with one of {', '.join(self._runs)}")
        return self._runs[self._selected]


def _sizes(partitions: Mapping[str, float | Fraction], total: int) -> dict[str, int]:
    if len(partitions) < 2:
        raise UsageError(f"at least two partitions are needed, not {len(partitions)}")
    exact = {name: _exact(name, size) for name, size in partitions.items()}
    asked = sum(exact.values())
    if not asked:
        raise UsageError("at least one partition needs a size above zero")
    if asked <= 1:
        return {name: int(share * total) for name, share in exact.items()}
    if any(size.denominator != 1 for size in exact.values()):
        raise UsageError(f"the sizes add up to {float(asked):g}; give fractions of at most 1 in all, or whole counts")
    if asked > total:
        raise UsageError(f"the partitions ask for {asked} items, and the dataset has {total}")
    return {name: int(size) for name, size in exact.items()}


def _exact(name: str, size: float | Fraction) -> Fraction:
    """The number that was meant: 29/100 for 0.29, and a third for 1 / 3."""
    if isinstance(size, str) or not 0 <= size < float("inf"):
        raise UsageError(f"partition {name!r} has size {size!r}; a size is a number, zero or more")
    return size if isinstance(size, Fraction) else Fraction(str(size)).limit_denominator(10**9)
