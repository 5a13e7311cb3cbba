"""Checking the numbers that callers pass to the loaders."""

from numbers import Integral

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
