"""The errors that bad values raise, and the check that every integer argument passes."""

import operator
from collections.abc import Iterable
from typing import Any


class LayoutError(ValueError):
    """A layout cannot be stated, or an operation on layouts has no answer."""


class QuantizationError(ValueError):
    """Values cannot be quantized, or buffers do not form a quantized tensor."""


class CheckpointError(ValueError):
    """A checkpoint cannot be read, or tensors cannot be saved in a convention."""


def integer(value: Any, what: str, *, least: int | None = None) -> int:
    """Return a Python or NumPy integer as an `int`. Floats are refused, never truncated."""
    try:
        number = operator.index(value)
    except TypeError:
        raise LayoutError(f"{what} must be an integer, not {value!r}") from None
    if least is not None and number < least:
        raise LayoutError(f"{what} must be at least {least}, not {number}")
    return number


def integers(values: Any, what: str, *, least: int | None = None) -> tuple[int, ...]:
    """Return a shape as a tuple of `int`. As in NumPy, one integer is a shape of one dim."""
    many = values if isinstance(values, Iterable) else [values]
    return tuple(integer(value, what, least=least) for value in many)
