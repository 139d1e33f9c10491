"""Encodes a result in pieces, with its long arrays apart.

In one buffer, tens of megabytes come as fresh pages from the system, and each of those costs more than filling it.
"""

import os
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import msgspec
import numpy as np

LONG_ARRAY = 1 << 17

Piece = bytes | memoryview

# Random, and never sent, so no text in a result can hold it.
_GAP = os.urandom(16)


def spliced(
    result: object,
    encode: Callable[..., bytes],
    enc_hook: Callable[[Any], Any],
    encode_array: Callable[[np.ndarray], Iterable[Piece]],
) -> Iterator[Piece]:
    """Joined, they are `encode(result, enc_hook=enc_hook)`. A result with no long array is one piece."""
    arrays: list[np.ndarray] = []

    def leave_gap(value: Any) -> Any:
        if isinstance(value, np.ndarray) and value.size > LONG_ARRAY:
            arrays.append(value)
            return msgspec.Raw(_GAP)
        return enc_hook(value)

    first, *others = encode(result, enc_hook=leave_gap).split(_GAP, len(arrays))
    yield first
    for array, following in zip(arrays, others, strict=True):
        yield from encode_array(array)
        yield following
