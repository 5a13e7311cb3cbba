"""Checking the numbers that callers pass to the loaders."""

from numbers import Integral

import numpy as np
from numpy.typing import ArrayLike, NDArray

from capflow.errors import UsageError


def whole_number(name: str, value: object, least: int | None = 0, below: int | None = None) -> int:
    """`value` as a plain int, which NumPy's integers are not."""
    if not isinstance(value, Integral):
        raise UsageError(f"{name} is {value!r}; use a whole number")
    number = int(value)
    if least is not None and number < least:
        raise UsageError(f"{name} is {number}; use {least} or more")
    if below is not None and number >= below:
        raise UsageError(f"{name} is {number}; use a number below {below}")
    return number


def image_positions(given: ArrayLike, images: int) -> NDArray[np.int64]:
    """Checked to be rows of `Dataset.images`, as callers may pass image ids by mistake."""
    positions = np.asarray(given)
    if positions.ndim != 1 or (positions.size and positions.dtype.kind not in "iu"):
        raise UsageError("positions must be a list of whole numbers, such as ds.splits['val'] or batch['positions']")
    if (outside := positions[(positions < 0) | (positions >= images)]).size:
        raise UsageError(f"there is no position {outside[0]}; positions are rows of ds.images, 0 to {images - 1:,}")
    return positions.astype(np.int64)
