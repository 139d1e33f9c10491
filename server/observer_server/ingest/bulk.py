"""Checks and splits a long run of intact records at once, where `Scan` would take them one by one."""

import struct
from collections.abc import Iterator
from zlib import crc32

import numpy as np

from observer.journal.framing import CHECKSUM, HEAD, MARKER, OVERHEAD, RESIDUE
from observer.journal.records import HEADER_KIND, RESUME_KIND, VALUE, VALUES_KIND, VALUES_PREFIX
from observer.limits import MAX_RECORD_BYTES
from observer_server.ingest.values import Values, holds_values
from observer_server.store.points import ranges

_LENGTH = struct.Struct("<2xI")
_MAY_RESUME = (HEADER_KIND, RESUME_KIND)


def intact_bounds(data: bytes) -> np.ndarray | None:
    """Where the leading whole records start, and where the last ends. None if there are none, or one is damaged."""
    found, position, last, length_at = [0], 0, len(data) - OVERHEAD, _LENGTH.unpack_from
    while position <= last:
        position += length_at(data, position)[0] + OVERHEAD
        found.append(position)
    bounds = np.fromiter(found, np.int64, len(found) - (position > len(data)))
    if len(bounds) < 2 or np.diff(bounds).max() > MAX_RECORD_BYTES + OVERHEAD:
        return None
    if (_at_every_byte(data, "u1")[bounds[:-1]] != MARKER).any():
        return None
    # An intact record leaves the checksum at RESIDUE, and mixing that into the next four bytes starts it afresh.
    chained = bytearray(memoryview(data)[: bounds[-1]])
    _at_every_byte(chained, "<u4")[bounds[1:-1]] ^= RESIDUE
    return bounds if crc32(chained) == RESIDUE else None


def split(data: bytes, bounds: np.ndarray) -> Iterator[Values | tuple[int, bytes]]:
    """The other records as `(kind, payload)`, and the values records together, ahead of the resume that ends them."""
    starts, lengths = bounds[:-1] + HEAD.size, np.diff(bounds) - OVERHEAD
    kinds = _at_every_byte(data, "u1")[bounds[:-1] + 1]
    is_values = (kinds == VALUES_KIND) & holds_values(lengths)
    values = _gather(data, starts[is_values], (lengths[is_values] - VALUES_PREFIX.size) // VALUE.size)
    parts = values.cut_at([*is_values.cumsum()[np.isin(kinds, _MAY_RESUME)].tolist(), len(values.widths)])
    for kind, start, end in zip(*(column[~is_values].tolist() for column in (kinds, starts, bounds[1:])), strict=True):
        if kind in _MAY_RESUME:
            yield next(parts)
        yield kind, data[start : end - CHECKSUM.size]
    yield next(parts)


def _gather(data: bytes, starts: np.ndarray, widths: np.ndarray) -> Values:
    if not len(starts):
        return Values()
    prefixes = _at_every_byte(data, f"V{VALUES_PREFIX.size}")[starts]
    numbers = _at_every_byte(data, f"V{VALUE.size}")[ranges(starts + VALUES_PREFIX.size, widths, VALUE.size)]
    return Values(bytearray(prefixes), bytearray(numbers), widths.tolist())


def _at_every_byte(data: bytes | bytearray, kind: str) -> np.ndarray:
    """A view whose element n starts at byte n."""
    return np.ndarray(len(data) - np.dtype(kind).itemsize + 1, kind, data, strides=(1,))
