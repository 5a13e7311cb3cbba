"""capflow's data under `torch.utils.data.DataLoader`. Workers, forked or spawned, share the memory-mapped files."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from capflow.errors import UsageError
from capflow.loading.arguments import whole_number
from capflow.loading.contents import Contents
from capflow.loading.loader import Batch, Loader, read_batch
from capflow.loading.sampler import Step

# The loader settles what goes into each batch, and in which order they come.
RESERVED_OPTIONS = {"batch_size", "batch_sampler", "sampler", "shuffle", "drop_last", "in_order"}


@dataclass
class _StepSampler:
    """Runs in the training process, so that persistent workers need not know the epoch."""

    steps: Callable[[], Iterator[Step]]

    def __iter__(self) -> Iterator[Step]:
        return self.steps()


class TorchLoader:
    """A loader's batches as tensors. The loader's state stays exact however far workers read ahead."""

    def __init__(self, loader: Loader, **options: Any) -> None:
        try:
            import torch
        except ImportError as fault:
            raise ImportError("this needs PyTorch: pip install torch") from fault

        if reserved := sorted(RESERVED_OPTIONS & options.keys()):
            raise UsageError(f"{', '.join(reserved)}: batches are formed by Dataset.loader(); set them up there")
        # Without its own generator torch draws from the global one at each loop, and a resumed run would differ.
        options.setdefault("generator", torch.Generator())
        self._loader = loader
        self._workers = torch.utils.data.DataLoader(
            loader._batches, batch_size=None, sampler=_StepSampler(loader._steps_left), **options
        )

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Batch]:
        return self._loader._counting(self._workers)


class TorchDataset:
    """One split, an image at a time, for a `DataLoader` with a sampler of your own."""

    def __init__(self, contents: Contents, split: str, captions_per_image: int, seed: int) -> None:
        self._contents = contents
        self._images = contents.split(split)
        self._captions_per_image = whole_number("captions_per_image", captions_per_image, least=1)
        self._seed = whole_number("seed", seed, least=None)
        self._epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Choose that epoch's captions. Persistent workers keep the epoch that they started with."""
        self._epoch = whole_number("epoch", epoch)

    def __len__(self) -> int:
        return len(self._images)

    def __getitem__(self, index: int) -> dict[str, Any]:
        positions = self._images[[index]]
        valid = np.ones(1, np.bool_)
        batch = read_batch(self._contents, positions, valid, self._captions_per_image, self._seed, self._epoch)
        item = {"tokens": batch.tokens[0], "lengths": batch.lengths[0], "id": batch.ids.item()}
        return item if batch.images is None else {"image": batch.images[0], **item}
