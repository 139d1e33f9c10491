"""Reads the numbers that users log: Python, NumPy, PyTorch or JAX, on the host or on a device."""

import math
import sys
from collections.abc import Callable
from typing import Any, NamedTuple

PLAIN_TYPES: set[type] = {float, int, bool}
"""Types that `struct` packs as they are. NumPy's scalar types join as they are met, since NumPy is not imported."""


class DeviceRead(NamedTuple):
    """Values on their way from a device, as they were when the read started."""

    ready: Callable[[], bool]
    wait: Callable[[], None]
    numbers: Callable[[], list[float]]


class DeviceReader(NamedTuple):
    """Starts reading some one-element values together. It returns None if they cannot be read at this time."""

    start: Callable[[list[Any]], DeviceRead | None]


Reader = Callable[[Any], float | DeviceReader]

_MAX_KNOWN_TYPES = 256
_readers: dict[type, Reader] = {}


def read_number(value: Any) -> float | DeviceReader:
    """The value as a float, or the reader for its device. Raises `TypeError` with the cause if it is no number."""
    return (_readers.get(type(value)) or _choose_reader(value))(value)


def _choose_reader(value: Any) -> Reader:
    kind = type(value)
    reader: Reader = read_now
    # A framework that has not been imported cannot have made the value.
    torch, jax = sys.modules.get("torch"), sys.modules.get("jax")
    if isinstance(value, getattr(torch, "Tensor", ())):
        from observer.pytorch.tensors import read_tensor, read_tensor_subclass

        reader = read_tensor if kind is getattr(torch, "Tensor", None) else read_tensor_subclass
    elif kind.__module__.startswith("jax") and isinstance(value, getattr(jax, "Array", ())):
        from observer.jax_arrays import read_array

        reader = read_array
    elif kind.__module__ == "numpy" and kind.__name__.startswith(("float", "int", "uint", "bool")):
        PLAIN_TYPES.add(kind)
    if len(_readers) < _MAX_KNOWN_TYPES:
        _readers[kind] = reader
    return reader


def check_single(array: Any) -> None:
    if math.prod(array.shape) != 1:
        raise TypeError(f"has shape {tuple(array.shape)}, and only single numbers can be logged")


def is_missing(value: object) -> bool:
    """Return whether `value` is pandas' `NA`, or a NumPy masked array with nothing but masked elements."""
    # A library that has not been imported cannot have made the value.
    if isinstance(value, getattr(sys.modules.get("numpy.ma"), "MaskedArray", ())):
        masked: Any = value
        return masked.size > 0 and not masked.count()
    return value is not None and value is getattr(sys.modules.get("pandas"), "NA", None)


def read_now(value: Any) -> float:
    """Return the value as a float, and a missing value as NaN. Raises `TypeError` with the cause if it is no number."""
    if hasattr(value, "shape") and hasattr(value, "item"):
        try:
            check_single(value)
            # For a masked element, `item` returns the data under the mask.
            value = math.nan if is_missing(value) else value.item()
        except (RuntimeError, ValueError) as error:
            raise TypeError(f"cannot be read: {error}") from error
    if is_missing(value):
        return math.nan
    if isinstance(value, str | bytes | complex) or not hasattr(value, "__float__"):
        raise TypeError(f"is {'None' if value is None else f'a {type(value).__name__}'}, not a number")
    try:
        return float(value)
    except (OverflowError, ValueError) as error:
        raise TypeError(f"does not fit a float: {error}") from error
