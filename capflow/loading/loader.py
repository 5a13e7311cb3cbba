"""Batches for training: shuffled, shared between ranks, and resumable at any step."""

from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec
import numpy as np
from numpy.typing import NDArray

from capflow.errors import DataError
from capflow.loading.arguments import whole_number
from capflow.loading.contents import Contents
from capflow.loading.sampler import Step, caption_choice, rank_places, shuffled

if TYPE_CHECKING:
    from capflow.loading.torch_adapter import TorchLoader

STATE_FORMAT = 1


class Batch(NamedTuple):
    """B images with K captions of L tokens each."""

    images: NDArray[np.uint8] | None
    """(B, 3, S, S) RGB; None where the dataset stores no pixels."""
    tokens: NDArray[np.int64]
    """(B, K, L), padded on the right with 0."""
    lengths: NDArray[np.int64]
    """(B, K)"""
    ids: NDArray[Any]
    """(B,) image ids."""
    valid: NDArray[np.bool_]
    """(B,) False where the image only pads this rank's last step."""
    positions: NDArray[np.int64]
    """(B,) rows of `Dataset.images`."""
    caption_rows: NDArray[np.int64]
    """(B, K) rows of `Dataset.captions`."""


def read_batch(
    contents: Contents, positions: NDArray[np.int64], valid: NDArray[np.bool_], captions: int, seed: int, epoch: int
) -> Batch:
    starts, counts = contents.caption_ranges(positions)
    rows = starts[:, None] + caption_choice(positions, counts, captions, seed, epoch)
    tokens, lengths = contents.labels.rows[rows].astype(np.int64), contents.labels.lengths[rows].astype(np.int64)
    return Batch(contents.pictures(positions), tokens, lengths, contents.ids[positions], valid, positions, rows)


class RankBatches:
    """One rank's batch for any step. It keeps no position, so any process can read any step."""

    def __init__(self, contents: Contents, split: str, batch_size: int, captions_per_image: int, rank: int) -> None:
        self.contents = contents
        self.images = contents.split(split)
        self._batch_size, self._captions_per_image, self._rank = batch_size, captions_per_image, rank
        self._last_order: tuple[tuple[int, int], NDArray[np.int64]] | None = None

    def __getitem__(self, step: Step) -> Batch:
        order = self._order(step.seed, step.epoch) if step.shuffle else self.images
        places = rank_places(len(order), step.position, self._batch_size, self._rank)
        positions, valid = order[places % len(order)], places < len(order)
        return read_batch(self.contents, positions, valid, self._captions_per_image, step.seed, step.epoch)

    def _order(self, seed: int, epoch: int) -> NDArray[np.int64]:
        if self._last_order is None or self._last_order[0] != (seed, epoch):
            self._last_order = (seed, epoch), shuffled(self.images, seed, epoch)
        return self._last_order[1]


class _State(msgspec.Struct):
    format: int
    version: int | None
    split: str
    data: str
    vocab_fingerprint: str
    seed: int
    shuffle: bool
    epoch: int
    position: int


class Loader:
    """Iterating gives the rest of the current epoch; iterating again gives the next. Made by `Dataset.loader`."""

    def __init__(
        self,
        contents: Contents,
        split: str,
        *,
        batch_size: int,
        captions_per_image: int,
        shuffle: bool,
        seed: int,
        rank: int,
        world_size: int,
    ) -> None:
        batch_size = whole_number("batch_size", batch_size, least=1)
        world_size = whole_number("world_size", world_size, least=1)
        rank = whole_number("rank", rank, below=world_size)
        captions_per_image = whole_number("captions_per_image", captions_per_image, least=1)
        self._split = contents.split_name(split)
        self._batches = RankBatches(contents, split, batch_size, captions_per_image, rank)
        self._stride = batch_size * world_size
        self._next = Step(whole_number("seed", seed, least=None), bool(shuffle), epoch=0, position=0)

    def __len__(self) -> int:
        """Steps in a whole epoch; the same on every rank."""
        return -(-len(self._batches.images) // self._stride)

    def __iter__(self) -> Iterator[Batch]:
        return self._counting(map(self._batches.__getitem__, self._steps_left()))

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, counted from 0."""
        return self._next.epoch

    def torch(self, **options: Any) -> "TorchLoader":
        """The same batches as tensors, through a `torch.utils.data.DataLoader` with these options."""
        from capflow.loading.torch_adapter import TorchLoader

        return TorchLoader(self, **options)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands after the batches it has given: small, JSON, and the same on every rank."""
        contents = self._batches.contents
        identity = contents.version, self._split, contents.fingerprint(self._split), contents.vocab.fingerprint
        return msgspec.structs.asdict(_State(STATE_FORMAT, *identity, *self._next))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the saved seed, shuffling, epoch and position. Batch size and ranks may differ from then."""
        saved, own = _parse_state(state), _State(**self.state_dict())
        remedy = f"open the data it was saved from (version={saved.version})" if saved.version else "open its files"
        if saved.vocab_fingerprint != own.vocab_fingerprint:
            raise DataError(
                f"the loader state is from another vocabulary (fingerprint {saved.vocab_fingerprint[:12]}, "
                f"here {own.vocab_fingerprint[:12]}); {remedy}, or start a new loader"
            )
        if saved.split != own.split:
            raise DataError(f"the loader state is from split {saved.split!r}, but this loader reads {own.split!r}")
        if saved.data != own.data:
            raise DataError(f"the loader state is from other data; {remedy}, or start a new loader")
        if saved.epoch < 0 or not 0 <= saved.position < max(len(self._batches.images), 1):
            raise DataError(f"the loader state is damaged: epoch {saved.epoch}, position {saved.position}")
        self._next = Step(saved.seed, saved.shuffle, saved.epoch, saved.position)

    def _steps_left(self) -> Iterator[Step]:
        first = self._next
        for position in range(first.position, len(self._batches.images), self._stride):
            yield first._replace(position=position)

    def _counting(self, batches: Iterable[Batch]) -> Iterator[Batch]:
        """Move on as each batch is handed over, not as it is read: workers read ahead."""
        next_epoch = self._next._replace(epoch=self.epoch + 1, position=0)
        if not len(self):
            self._next = next_epoch
        for batch in batches:
            position = self._next.position + self._stride
            self._next = self._next._replace(position=position) if position < len(self._batches.images) else next_epoch
            expected = self._next
            yield batch
            if self._next != expected and expected != next_epoch:
                raise RuntimeError("the loader was moved while it was being iterated; start a new loop over it")


def _parse_state(state: Mapping[str, Any]) -> _State:
    try:
        saved = msgspec.convert(state, _State)
    except msgspec.ValidationError as fault:
        raise DataError(f"this is not a loader state ({fault}); pass what state_dict() returned") from None
    if saved.format != STATE_FORMAT:
        raise DataError(f"the loader state has format {saved.format}, from another capflow; upgrade to read it")
    return saved
