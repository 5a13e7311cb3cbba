"""Which images and captions a step gets, as pure functions of seed, epoch and position.

The randomness is a hash written out here, because NumPy may change its generators' streams between releases and a
saved position must mean the same batch for ever.
"""

import hashlib
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray


class Step(NamedTuple):
    """All that a batch depends on besides the data. `position` counts the images that all ranks have had this epoch."""

    seed: int
    shuffle: bool
    epoch: int
    position: int


def scrambled(numbers: NDArray[np.int64], *keys: object) -> NDArray[np.uint64]:
    """SplitMix64's output for each number. It is one-to-one, so sorting by it has no ties."""
    salt = int.from_bytes(hashlib.sha256("/".join(map(str, keys)).encode()).digest()[:8], "little")
    bits: NDArray[np.uint64] = numbers.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(salt)
    bits = (bits ^ (bits >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    bits ^= bits >> np.uint64(31)
    return bits


def shuffled(images: NDArray[np.int64], seed: int, epoch: int) -> NDArray[np.int64]:
    return images[np.argsort(scrambled(images, "order", seed, epoch))]


def rank_places(total: int, position: int, batch_size: int, rank: int) -> NDArray[np.int64]:
    """The places in the epoch that a rank reads at one step; those from `total` on are padding.

    Ranks take consecutive whole batches, so the epoch is cut into the same batches for any number of ranks.
    """
    return position + rank * batch_size + np.arange(min(batch_size, total - position))


def caption_choice(
    images: NDArray[np.int64], counts: NDArray[np.int64], wanted: int, seed: int, epoch: int
) -> NDArray[np.int64]:
    """For each image, `wanted` of its captions, taken round and round from a random one.

    None repeats before all have come. Where all come equally often there is nothing to choose, and they stay in order.
    """
    first = (scrambled(images, "captions", seed, epoch) % counts.astype(np.uint64)).astype(np.int64)
    first[wanted % counts == 0] = 0
    return (first[:, None] + np.arange(wanted)) % counts[:, None]


def neuraltalk2_choice(counts: NDArray[np.int64], wanted: int, random: np.random.Generator) -> NDArray[np.int64]:
    """Independent draws for an image with too few captions, else a consecutive run from a random start."""
    draws = random.integers(counts[:, None], size=(len(counts), wanted))
    runs = random.integers(np.maximum(counts - wanted, 0) + 1)[:, None] + np.arange(wanted)
    return np.where((counts < wanted)[:, None], draws, runs)
