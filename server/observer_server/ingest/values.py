"""The payloads of values records, gathered so that NumPy can read them all at once."""

from collections.abc import Iterator
from typing import Any, Self

import msgspec
import numpy as np

from observer.journal.records import VALUE, VALUES_PREFIX, VALUES_PREFIX_FIELDS

_PREFIX_BYTES = VALUES_PREFIX.size
_PREFIX_DTYPE = np.dtype([(name, np.dtype(f"<{code}").str) for name, code in VALUES_PREFIX_FIELDS.items()])


def holds_values(length: Any) -> Any:
    """Whether a payload of this length is a prefix and at least one number. It takes arrays too."""
    return (length > _PREFIX_BYTES) & ((length - _PREFIX_BYTES) % VALUE.size == 0)


class Values(msgspec.Struct):
    prefixes: bytearray = bytearray()
    numbers: bytearray = bytearray()
    widths: list[int] = []
    """How many numbers each record has."""

    def add(self, payload: bytes) -> None:
        self.prefixes += payload[:_PREFIX_BYTES]
        self.numbers += payload[_PREFIX_BYTES:]
        self.widths.append((len(payload) - _PREFIX_BYTES) // VALUE.size)

    def extend(self, later: Self) -> None:
        self.prefixes += later.prefixes
        self.numbers += later.numbers
        self.widths += later.widths

    def to_arrays(self) -> tuple[np.ndarray, np.ndarray]:
        """Return views of the prefixes, as a structured array, and of the numbers."""
        return np.frombuffer(self.prefixes, _PREFIX_DTYPE), np.frombuffer(self.numbers, VALUE.format)

    def cut_at(self, ends: list[int]) -> Iterator["Values"]:
        """Consecutive parts, each ending before one of these records."""
        first = first_byte = 0
        for end in ends:
            widths = self.widths[first:end]
            end_byte = first_byte + VALUE.size * sum(widths)
            prefixes = self.prefixes[first * _PREFIX_BYTES : end * _PREFIX_BYTES]
            yield Values(prefixes, self.numbers[first_byte:end_byte], widths)
            first, first_byte = end, end_byte
