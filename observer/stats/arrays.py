"""Checking the arrays that come in, and packing the ones that go out."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from observer.values import is_missing

Floats = NDArray[np.float64]

_MAX_DIMENSIONS = 64


def as_numbers(name: str, values: ArrayLike) -> NDArray[Any]:
    """`values` as an array of booleans, integers or floats, without a copy where it already is one.

    Masked entries, None and pandas' `NA` become NaN.
    """
    try:
        array = np.asarray(_fill_masked(values))
        if array.dtype.kind == "O":
            numbers = [np.nan if is_missing(item) else item for item in array.flat]
            array = np.array(numbers, np.float64).reshape(array.shape)
    except (TypeError, ValueError, OverflowError) as error:
        raise ValueError(f"{name} must be an array of real numbers: {error}") from error
    if array.dtype.kind not in "biuf":
        raise ValueError(f"{name} must hold real numbers, not {array.dtype}")
    return array


def _fill_masked(values: Any, depth: int = 0) -> Any:
    """Replace masked entries with NaN, inside lists too: `np.asarray` would keep the data under the mask."""
    if isinstance(values, np.ndarray):
        is_masked = type(values) is not np.ndarray and np.ma.is_masked(values) and values.dtype.kind in "biufO"
        return np.where(np.ma.getmaskarray(values), np.nan, np.ma.getdata(values)) if is_masked else values
    if isinstance(values, list | tuple) and depth < _MAX_DIMENSIONS and not set(map(type, values)) <= {float, int}:
        return [_fill_masked(item, depth + 1) for item in values]
    return values


def as_column(name: str, values: ArrayLike, length: int | None = None) -> NDArray[Any]:
    """One number per example, from shape (n,) or (n, 1)."""
    array = np.atleast_1d(as_numbers(name, values))
    if array.shape[1:] not in ((), (1,)):
        raise ValueError(f"{name} must have one number per example, not shape {array.shape}")
    if length is not None and len(array) != length:
        raise ValueError(f"{name} has {len(array)} values for {length} examples")
    return array.reshape(-1)


def require_count(name: str, value: int, minimum: int = 1) -> int:
    """`value` as an int of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, not {value!r}")
    return int(value)


def pack(values: Floats) -> bytes:
    """A byte that gives the width, then little-endian floats: 4 bytes each where that loses nothing, else 8."""
    with np.errstate(over="ignore", under="ignore"):
        narrow = values.astype("<f4")
    chosen = narrow if np.array_equal(narrow, values) else values.astype("<f8")
    return bytes([chosen.itemsize]) + chosen.tobytes()


def unpack(packed: bytes) -> Floats:
    """The inverse of `pack`, for finite numbers."""
    if not packed or packed[0] not in (4, 8) or (len(packed) - 1) % packed[0]:
        raise ValueError("a packed array is damaged: its length does not fit its width")
    values = np.frombuffer(packed, f"<f{packed[0]}", offset=1)
    if np.count_nonzero(np.isfinite(values)) < len(values):
        raise ValueError("a packed array is damaged: it holds a number that is not finite")
    return values.astype(np.float64)
