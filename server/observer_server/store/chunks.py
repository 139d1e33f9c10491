"""Sealed points: one series' compressed columns, in arrival order, with what reads need to skip them."""

from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
import numpy as np
from pcodec import ChunkConfig, standalone
from sqlalchemy import bindparam, select

from observer_server.store import schema, summary
from observer_server.store.database import Transaction, in_lists
from observer_server.store.downsample import extremes
from observer_server.store.lookups import Lookup
from observer_server.store.points import Points, join

FULL_CHUNK_POINTS = 1 << 16
_POINTS_TOGETHER = 1 << 14
_MIN_OUTLINED_POINTS = 2048
_POINTS_PER_OUTLINE_BUCKET = 192
_COARSER_BITS = 4
# Higher levels take twice as long and save under 1% on training curves.
_CONFIG = ChunkConfig(compression_level=4)
_COLUMNS = msgspec.msgpack.Decoder(tuple[bytes, bytes, bytes])
_OUTLINE = msgspec.msgpack.Decoder(tuple[bytes, bytes])

ChunkKey = tuple[int, int, int]
"""Journal, series, position."""

_c = schema.chunks.c
_KEY = _c.journal, _c.series, _c.position
_DATA = Lookup(select(*_KEY, _c.data).where(_c.run_id == bindparam("run")), *_KEY)


def decode(data: bytes) -> Points:
    step, time_ms, value = _COLUMNS.decode(data)
    decompress = standalone.simple_decompress
    return Points(decompress(step), decompress(time_ms), decompress(value))


def decode_outline(data: bytes, shift: int, width: int | None) -> Points:
    """The fewest stored points that hold the extremes of buckets this wide."""
    fine, coarse = _OUTLINE.decode(data)
    if width is not None and width % (1 << (shift + _COARSER_BITS)):
        return decode(fine)
    step, time_ms, bits = np.frombuffer(coarse, "<i8").reshape(3, -1)
    return Points(step, time_ms, bits.view("<f8"))


def load(db: Transaction, run_id: str, keys: Sequence[ChunkKey]) -> Iterator[tuple[ChunkKey, bytes]]:
    """The encoded points of these chunks, in no particular order."""
    for some in in_lists(keys):
        for journal, series, position, data in _DATA.rows(db, {"run": run_id}, some):
            yield (journal, series, position), data


class ChunkEncoder:
    """Makes the rows of one journal's chunks. Small ones are worked out together, as a wide run has thousands."""

    def __init__(self, run_id: str, journal: int) -> None:
        self._run_id, self._journal = run_id, journal
        self._compressed: dict[bytes, bytes] = {}
        self._rows: list[dict[str, Any]] = []
        self._waiting: list[tuple[int, int, int, Points]] = []
        self._waiting_points = 0

    def add(self, series: int, position: int, epoch: int, points: Points) -> None:
        for index, start in enumerate(range(0, points.size, FULL_CHUNK_POINTS)):
            part = points.take(slice(start, start + FULL_CHUNK_POINTS))
            self._waiting.append((series, position + index, epoch, part))
            self._waiting_points += part.size
            if self._waiting_points >= _POINTS_TOGETHER:
                self._encode_waiting()

    def rows(self) -> list[dict[str, Any]]:
        if self._waiting:
            self._encode_waiting()
        return self._rows

    def _encode_waiting(self) -> None:
        waiting, self._waiting, self._waiting_points = self._waiting, [], 0
        points, bounds = join([part for *_, part in waiting]), np.cumsum([0, *(part.size for *_, part in waiting)])
        ends = [end.reduceat(column, bounds[:-1]).tolist() for column in points[:2] for end in (np.minimum, np.maximum)]
        each = zip(waiting, summary.summarize_groups(points, bounds, self._journal), *ends, strict=True)
        for (series, position, epoch, part), total, min_step, max_step, min_time_ms, max_time_ms in each:
            shift = outline = None
            if part.size >= _MIN_OUTLINED_POINTS:
                shift = min(
                    62 - _COARSER_BITS, ((max_step - min_step) * _POINTS_PER_OUTLINE_BUCKET // part.size).bit_length()
                )
                outline = _encode_outline(part, shift)
            columns = [self._shared(part.step), self._shared(part.time_ms), _compress(part.value)]
            row = {
                "run_id": self._run_id,
                "journal": self._journal,
                "series": series,
                "position": position,
                "epoch": epoch,
                "points": part.size,
                "growing": part.size < FULL_CHUNK_POINTS,
                "min_step": min_step,
                "max_step": max_step,
                "min_time_ms": min_time_ms,
                "max_time_ms": max_time_ms,
                "summary": summary.encode(total),
                "outline_shift": shift,
                "outline": outline,
                "data": msgspec.msgpack.encode(columns),
            }
            self._rows.append(row)

    def _shared(self, column: np.ndarray) -> bytes:
        """Series that are logged together have the same steps and times, which are compressed once."""
        key = column.tobytes()
        if key not in self._compressed:
            if len(self._compressed) >= 16:
                self._compressed.clear()
            self._compressed[key] = _compress(column)
        return self._compressed[key]


def _compress(column: np.ndarray) -> bytes:
    data: bytes = standalone.simple_compress(np.ascontiguousarray(column), _CONFIG)
    return data


def _encode_outline(points: Points, shift: int) -> bytes:
    """Two levels. The coarse one is a few dozen points, which are quicker left uncompressed."""
    fine = extremes(points.by_step(), 1 << shift)
    step, time_ms, value = extremes(fine, 1 << (shift + _COARSER_BITS))
    coarse = step.astype("<i8").tobytes() + time_ms.astype("<i8").tobytes() + value.astype("<f8").tobytes()
    return msgspec.msgpack.encode([msgspec.msgpack.encode([_compress(column) for column in fine]), coarse])
