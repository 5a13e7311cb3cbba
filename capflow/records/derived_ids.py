"""Ids for images and captions that came without one. They depend on content alone, and must never change."""

from collections.abc import Iterable, Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

# JavaScript and Lua hold integers exactly only up to 2**53.
_SPARE_BITS = np.uint64(11)


def key_hashes(keys: Iterable[bytes]) -> NDArray[np.uint64]:
    """The 8-byte BLAKE2b digest of each key's UTF-8, as a big-endian number."""
    # Copying a prepared hash takes half the time of making one with keyword arguments.
    start, digests = blake2b(digest_size=8).copy, []
    for key in keys:
        digest = start()
        digest.update(key)
        digests.append(digest.digest())
    return np.frombuffer(b"".join(digests), ">u8").astype(np.uint64)


def ids_of_hashes(hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
    return (hashes >> _SPARE_BITS).astype(np.int64)


def derived_ids(keys: Sequence[str]) -> NDArray[np.int64]:
    """The top 53 bits of each key's hash."""
    return ids_of_hashes(key_hashes(map(str.encode, keys)))


def derived_caption_ids(image_keys: Sequence[str], texts: Sequence[str]) -> NDArray[np.int64]:
    """From the image and the text; an image's repeats of one text are numbered apart."""
    uses: dict[str, int] = {}
    keys = []
    for image_key, text in zip(image_keys, texts, strict=True):
        key = f"{image_key}\0{text}"
        uses[key] = use = uses.get(key, 0) + 1
        keys.append(f"{key}\0{use}")
    return derived_ids(keys)
