"""Points as columns, alone or grouped by series."""

from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np


class Points(NamedTuple):
    step: np.ndarray
    time_ms: np.ndarray
    value: np.ndarray

    @property
    def size(self) -> int:
        return len(self.step)

    def take(self, index: Any) -> "Points":
        return Points(self.step[index], self.time_ms[index], self.value[index])

    def by_step(self) -> "Points":
        """Sorted by step; points at one step keep their order."""
        if np.all(self.step[1:] >= self.step[:-1]):
            return self
        return self.take(np.argsort(self.step, kind="stable"))


_MANY_POINTS = 1024
# From this length, copying a slice is quicker than numbering its elements.
_LONG_RANGE = 128

NO_POINTS = Points(np.empty(0, np.int64), np.empty(0, np.int64), np.empty(0, np.float64))


def join(parts: Sequence[Points]) -> Points:
    if len(parts) <= 1:
        return parts[0] if parts else NO_POINTS
    return Points(*(np.concatenate(columns) for columns in zip(*parts, strict=True)))


def highest(column: np.ndarray) -> int:
    """`max`, at a third of its cost on the few values of a small request."""
    return int(column[column.argmax()])


def run_starts(keys: np.ndarray) -> np.ndarray:
    """Where each run of equal keys starts, and then the length."""
    edges = np.empty(len(keys) + 1, bool)
    edges[0] = edges[-1] = True
    np.not_equal(keys[1:], keys[:-1], out=edges[1:-1])
    return edges.nonzero()[0]


def ranges(starts: np.ndarray, counts: np.ndarray, stride: int = 1) -> np.ndarray:
    """For each start, so many numbers counting up from it, all in one array."""
    numbers: np.ndarray = (starts - stride * (counts.cumsum() - counts)).repeat(counts)
    numbers += np.arange(0, stride * len(numbers), stride)
    return numbers


def _take_ranges(column: np.ndarray, starts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    if len(column) < _LONG_RANGE * len(starts):
        return np.asarray(column.take(ranges(starts, counts)))
    return np.concatenate([column[start:end] for start, end in zip(starts, starts + counts, strict=True)])


class Batch(NamedTuple):
    """Points of many series, grouped by series and in arrival order within each. Stored as one row until sealed."""

    series: np.ndarray
    """Ascending. Series `series[i]` has the points `bounds[i]:bounds[i + 1]`."""
    bounds: np.ndarray
    row: np.ndarray
    """For each point, its index into `step` and `time_ms`, which the values of one call share."""
    value: np.ndarray
    """float32 in a decoded batch whose values all are."""
    step: np.ndarray
    time_ms: np.ndarray

    @classmethod
    def group(
        cls, series: np.ndarray, row: np.ndarray, value: np.ndarray, step: np.ndarray, time_ms: np.ndarray
    ) -> Self:
        """Build from per-point `series`, `row` and `value` in arrival order."""
        # NumPy sorts 16-bit keys by radix, several times faster.
        keys = series.astype(np.uint16) if len(series) > _MANY_POINTS and series.max() < 2**16 else series
        order = keys.argsort(kind="stable")
        ordered = series.take(order)
        bounds = run_starts(ordered)
        return cls(ordered[bounds[:-1]], bounds, row.take(order), value.take(order), step, time_ms)

    @classmethod
    def merge(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        series, bounds, row, value, step, time_ms = zip(*parts, strict=True)
        groups, rows = np.array([list(map(len, series)), list(map(len, step))])
        counts = np.delete(np.diff(np.concatenate(bounds)), (groups + 1).cumsum()[:-1] - 1)
        # Whole groups are sorted, and their points follow them.
        order = (joined := np.concatenate(series)).argsort(kind="stable")
        ordered, first_rows = joined[order], (rows.cumsum() - rows).astype(np.int32).repeat(groups)[order]
        starts, counts = (counts.cumsum() - counts)[order], counts[order]
        merged_row = first_rows.repeat(counts)
        merged_row += _take_ranges(np.concatenate(row), starts, counts)
        edges = run_starts(ordered)
        return cls(
            ordered[edges[:-1]],
            np.concatenate(([0], counts.cumsum()))[edges],
            merged_row,
            _take_ranges(np.concatenate(value), starts, counts),
            np.concatenate(step),
            np.concatenate(time_ms),
        )

    @classmethod
    def decode(cls, data: bytes) -> Self:
        kinds, *columns = _COLUMNS.decode(data)
        return cls(*map(np.frombuffer, columns, _types(kinds)))

    def encode(self) -> bytes:
        """Writing a large batch and reading it back are much of its cost, so its two long columns are kept narrow."""
        row = "H" if len(self.step) <= 2**16 else "i"
        value = "f" if len(self.value) > _MANY_POINTS and _fits_float32(self.value) else "d"
        columns = map(np.ndarray.astype, self, _types(row + value))
        return msgspec.msgpack.encode([row + value, *(column.data for column in columns)])

    def series_of_points(self) -> np.ndarray:
        return self.series.repeat(self.bounds[1:] - self.bounds[:-1])

    def keep_rows(self, wanted: np.ndarray | None) -> Self:
        """None keeps all."""
        if wanted is None:
            return self
        kept = wanted[self.row]
        return self.group(self.series_of_points()[kept], self.row[kept], self.value[kept], self.step, self.time_ms)

    def points(self, series: int) -> Points:
        index = int(self.series.searchsorted(series))
        if index == len(self.series) or self.series[index] != series:
            return NO_POINTS
        return self._slice(self.bounds[index], self.bounds[index + 1])

    def columns(self, first_series: int, count: int) -> tuple[np.ndarray, np.ndarray] | None:
        """The steps, and one row of values each, of `count` consecutive series that are always written together."""
        index = int(self.series.searchsorted(first_series))
        if index == len(self.series) or self.series[index] != first_series:
            return None
        start, first_end, end = self.bounds[index], self.bounds[index + 1], self.bounds[index + count]
        return self.step[self.row[start:first_end]], self.value[start:end].reshape(count, -1)

    def each_series(self) -> Iterator[tuple[int, Points]]:
        bounds = self.bounds.tolist()
        for series, start, end in zip(self.series.tolist(), bounds, bounds[1:], strict=False):
            yield series, self._slice(start, end)

    def _slice(self, start: int, end: int) -> Points:
        rows = self.row[start:end]
        return Points(self.step.take(rows), self.time_ms.take(rows), self.value[start:end].astype(np.float64))


_COLUMNS = msgspec.msgpack.Decoder(tuple[str, memoryview, memoryview, memoryview, memoryview, memoryview, memoryview])


@cache
def _types(kinds: str) -> list[np.dtype[Any]]:
    """Of a stored batch's columns. `kinds` are the type codes of `row` and `value`."""
    return [np.dtype(f"<{kind}") for kind in ("i4", "i4", *kinds, "i8", "i8")]


def _fits_float32(value: np.ndarray) -> bool:
    with np.errstate(all="ignore"):
        return np.array_equal(value.astype(np.float32).astype(value.dtype).view(np.uint8), value.view(np.uint8))
