"""Ids for images and captions that came without one. They depend on content alone, and must never change."""

from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
from numpy.typing import NDArray

# JavaScript and Lua hold integers exactly only up to 2**53.
_SPARE_BITS = np.uint64(11)


def derived_ids(keys: Sequence[str]) -> NDArray[np.int64]:
    """The top 53 bits of each key's 8-byte BLAKE2b digest."""
    digests = b"".join([blake2b(key.encode(), digest_size=8).digest() for key in keys])
    return np.array(np.frombuffer(digests, ">u8") >> _SPARE_BITS, np.int64)


def derived_caption_ids(image_keys: Sequence[str], texts: Sequence[str]) -> NDArray[np.int64]:
    """From the image and the text; an image's repeats of one text are numbered apart."""
    uses: dict[str, int] = {}
    keys = []
    for image_key, text in zip(image_keys, texts, strict=True):
        key = f"{image_key}\0{text}"
        uses[key] = use = uses.get(key, 0) + 1
        keys.append(f"{key}\0{use}")
    return derived_ids(keys)
