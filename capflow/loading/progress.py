"""How far a `Loader` has come."""

import warnings
from collections.abc import Iterable, Iterator

from capflow.loading.batches import Batch
from capflow.loading.sampler import Step


class Progress:
    """A place in the epochs of `images` images, of which all ranks together take `stride` at each step."""

    def __init__(self, images: int, stride: int, first: Step) -> None:
        self._images, self._stride = images, stride
        self.next = first
        self._broken_off = self._warned = False

    def __len__(self) -> int:
        return -(-self._images // self._stride)

    def move_to(self, step: Step) -> None:
        self.next, self._broken_off = step, False

    def steps_left(self) -> Iterator[Step]:
        first = self.next
        for position in range(first.position, self._images, self._stride):
            yield first._replace(position=position)

    def counting(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Move on as each batch is handed over, not as it is read: workers read ahead."""
        self._warn_of_a_partial_pass()
        next_epoch = self.next.next_epoch()
        if not self._images:
            self.next = next_epoch
        for batch in batches:
            position = self.next.position + self._stride
            self._broken_off = position < self._images
            self.next = expected = self.next._replace(position=position) if self._broken_off else next_epoch
            yield batch
            if self.next != expected and expected != next_epoch:
                raise RuntimeError("the loader was moved while it was being iterated; start a new loop over it")

    def _warn_of_a_partial_pass(self) -> None:
        """An unshuffled loop is most often a validation, which should see every image."""
        if self._broken_off and not self.next.shuffle and not self._warned:
            self._warned = True
            warnings.warn(
                f"this loop goes on where the last one broke off, so it misses the first {self.next.position:,} of "
                f"{self._images:,} images; to see them all, use ds.dataloader(), or a new ds.loader() for each loop",
                stacklevel=3,
            )
