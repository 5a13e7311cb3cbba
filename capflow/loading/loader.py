"""Batches for training, as NumPy arrays: shuffled, shared between ranks, and resumable at any step."""

from collections.abc import Iterator, Mapping
from typing import Any

from capflow.loading.arguments import whole_number
from capflow.loading.batches import Batch, RankBatches
from capflow.loading.contents import Contents
from capflow.loading.loader_state import state_of, step_of
from capflow.loading.progress import Progress
from capflow.loading.sampler import Step
from capflow.loading.torch_adapter import TorchLoader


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
        self._contents, self._split = contents, contents.split_name(split)
        self._batches = RankBatches(contents, split, batch_size, captions_per_image, rank)
        first = Step(whole_number("seed", seed, least=None), bool(shuffle), epoch=0, position=0)
        self._progress = Progress(len(contents.split(split)), batch_size * world_size, first)

    def __len__(self) -> int:
        """Steps in a whole epoch; the same on every rank."""
        return len(self._progress)

    def __iter__(self) -> Iterator[Batch]:
        return self._progress.counting(map(self._batches.__getitem__, self._progress.steps_left()))

    @property
    def epoch(self) -> int:
        """The epoch of the next batch, counted from 0."""
        return self._progress.next.epoch

    def torch(self, **options: Any) -> TorchLoader:
        """The same batches as tensors, through a `torch.utils.data.DataLoader` with these options."""
        return TorchLoader(self._batches, self._progress, **options)

    def state_dict(self) -> dict[str, Any]:
        """Where the loader stands after the batches it has given: small, JSON, and the same on every rank."""
        return state_of(self._contents, self._split, self._progress.next)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over the saved seed, shuffling, epoch and position. Batch size and ranks may differ from then."""
        self._progress.move_to(step_of(self._contents, self._split, state))
