"""How records lie in a segment, and how the intact ones are found among damaged bytes."""

import struct
from collections.abc import Iterator
from zlib import crc32

from observer.limits import MAX_RECORD_BYTES

# No UTF-8 text contains this byte, so a user's string can never pass for a record.
MARKER = 0xFB
HEAD = struct.Struct("<BBI")
"""Marker, kind, payload length."""
CHECKSUM = struct.Struct("<I")
OVERHEAD = HEAD.size + CHECKSUM.size
# The CRC-32 of any bytes followed by their own CRC-32.
RESIDUE = 0x2144DF1C
# Bytes full of false markers would otherwise cost a checksum over megabytes each.
_FALSE_STARTS_ALLOWED_BYTES = 8 * MAX_RECORD_BYTES
_FALSE_START_COST_BYTES = 256


class RecordTooLargeError(ValueError):
    pass


def frame(kind: int, payload: bytes) -> bytes:
    if len(payload) > MAX_RECORD_BYTES:
        raise RecordTooLargeError(f"a record of {len(payload):,} bytes is over the limit of {MAX_RECORD_BYTES:,}")
    body = HEAD.pack(MARKER, kind, len(payload)) + payload
    return body + CHECKSUM.pack(crc32(body))


class Scan:
    """Iterates over the intact records in `data` as `(kind, payload)`.

    With `complete`, the bytes are known to be all there is, so what does not check out is damage: it is skipped and
    counted. Otherwise it may be a record still being written, and the scan stops in front of it.
    """

    def __init__(self, data: bytes, *, complete: bool) -> None:
        self._data = data
        self._complete = complete
        self.consumed = 0
        self.damaged_bytes = 0

    def __iter__(self) -> Iterator[tuple[int, bytes]]:
        data, size, position = self._data, len(self._data), 0
        head, head_size, checksum_size = HEAD.unpack_from, HEAD.size, CHECKSUM.size
        allowance = _FALSE_STARTS_ALLOWED_BYTES
        while position < size:
            if position + OVERHEAD <= size:
                marker, kind, length = head(data, position)
                end = position + length + OVERHEAD
                if marker == MARKER and end <= size and length <= MAX_RECORD_BYTES:
                    if crc32(data[position:end]) == RESIDUE:
                        self.consumed = end
                        yield kind, data[position + head_size : end - checksum_size]
                        position = end
                        continue
                    allowance -= length
            if not self._complete:
                return
            allowance -= _FALSE_START_COST_BYTES
            following = data.find(MARKER, position + 1) if allowance > 0 else -1
            following = size if following < 0 else following
            self.damaged_bytes += following - position
            self.consumed = position = following
