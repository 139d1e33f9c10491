"""The events in one of TensorBoard's files, with TensorBoard's own message types.

Its Python reader is not used: it checksums images at a few megabytes a second, stops without a word at the first
damaged record, and loads all of TensorFlow where that is installed.
"""

import os
import struct
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from observer.integrations.libraries import require

_Event = require("tensorboard", "tensorboard.compat.proto.event_pb2").Event
_crc32c = require("tensorboard", "google_crc32c").value
DecodeError = require("tensorboard", "google.protobuf.message").DecodeError

# A record is its length, the length's checksum, an event and the event's checksum.
_HEAD = struct.Struct("<8sI")
_TAIL_BYTES = 4
_PROGRESS_BYTES = 1 << 18


def read_events(path: Path, warn: Callable[[str], None], advance: Callable[[int], None]) -> Iterator[Any]:
    """`advance` is told of bytes as they are read."""
    offset = reported = size = 0
    damaged: list[int] = []
    try:
        size = os.stat(path).st_size
        for record, checksum in _records(path, size) if size else ():
            if (event := _decoded(record, checksum)) is None:
                damaged.append(offset)
            else:
                yield event
            offset += _HEAD.size + len(record) + _TAIL_BYTES
            if offset - reported > _PROGRESS_BYTES:
                advance(offset - reported)
                reported = offset
    except OSError as error:
        warn(f"{path} cannot be read: {error.strerror}")
    else:
        if offset < size:
            warn(f"{path} is cut short or damaged at byte {offset:,} of {size:,}; what lies before that is imported")
    if damaged:
        warn(f"{path}: damaged records are left out: {len(damaged):,}, the first at byte {damaged[0]:,}")
    advance(size - reported)


def _records(path: Path, size: int) -> Iterator[tuple[bytes, int]]:
    """Up to the first whose length is damaged, or reaches past `size`."""
    with open(path, "rb") as file:
        while len(head := file.read(_HEAD.size)) == _HEAD.size:
            packed_length, checksum = _HEAD.unpack(head)
            length = int.from_bytes(packed_length, "little")
            size -= _HEAD.size + length + _TAIL_BYTES
            if size < 0 or checksum != _compute_checksum(packed_length):
                return
            yield file.read(length), int.from_bytes(file.read(_TAIL_BYTES), "little")


def _decoded(record: bytes, checksum: int) -> Any:
    """None if it is damaged."""
    try:
        event = _Event.FromString(record)
    except DecodeError:
        return None
    return event if _compute_checksum(record) == checksum else None


def _compute_checksum(data: bytes) -> int:
    """The format's masked CRC-32C."""
    crc: int = _crc32c(data)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF
