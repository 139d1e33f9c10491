"""A weighted quantile summary whose error bound survives any number of merges, in any order.

Thinning a weighted sample to s points moves its distribution function by at most 1/(2s) of its weight. Level k
holds only weight that has been thinned at most k + 1 times, to the sizes in `_size`, whose errors sum to less than
epsilon over all levels. A merge joins equal levels, which loses nothing, so the shape of a merge tree cannot matter.
"""

import math
from typing import Any, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import ArrayLike, NDArray

from observer.stats.arrays import Floats, as_numbers, pack, unpack
from observer.stats.thinning import SAMPLE_POINTS, middles

MIN_EPSILON = 1e-6
# A level moves up only when it holds this many full samples, so there are about log4(n) levels.
_FAN_IN = 4
_MAX_LEVELS = 64
# Small batches wait unsorted until there are this many values, which saves a sort for each.
_PENDING_VALUES = 4096


class QuantileData(msgspec.Struct, frozen=True, array_like=True):
    """A `QuantileSummary` as plain data."""

    epsilon: float
    count: int
    nan_count: int
    negative_inf_count: int
    positive_inf_count: int
    min: float | None
    max: float | None
    levels: list[tuple[bytes, bytes]]  # packed values, and packed weights: one for each value, or one for all


class _Sample(NamedTuple):
    values: Floats
    weights: Floats


def _join(samples: list[_Sample]) -> _Sample:
    """All of `samples` in order, each distinct value once. Lossless."""
    values = np.concatenate([sample.values for sample in samples])
    weights = np.concatenate([sample.weights for sample in samples])
    order = np.argsort(values)
    values = values[order]
    starts = np.flatnonzero(np.concatenate(([True], values[1:] != values[:-1])))
    return _Sample(values[starts], np.add.reduceat(weights[order], starts))


def _thin(sample: _Sample, size: int) -> _Sample:
    """A joined sample as at most `size` points: the middle of each of `size` equal shares of its weight."""
    if len(sample.values) <= size:
        return sample
    cumulative = np.cumsum(sample.weights)
    chosen = np.searchsorted(cumulative, (np.arange(size) + 0.5) / size * cumulative[-1])
    return _Sample(sample.values[chosen], np.full(size, cumulative[-1] / size))


def _thin_unweighted(values: NDArray[Any], size: int) -> _Sample:
    """`_thin` for unit weights, where a plain sort does the work several times faster."""
    ordered = np.sort(values)
    changes = ordered[1:] != ordered[:-1]
    if np.count_nonzero(changes) < size:
        starts = np.concatenate(([0], np.flatnonzero(changes) + 1))
        return _Sample(ordered[starts].astype(np.float64), np.diff(starts, append=len(ordered)).astype(np.float64))
    chosen = middles(np.arange(size), len(ordered))
    return _Sample(ordered[chosen].astype(np.float64), np.full(size, len(ordered) / size))


class QuantileSummary:
    """Quantiles of weighted values, each within `epsilon` of the total weight from its true rank.

    NaN and infinite values are counted and take no part in the ranks. `count`, `min` and `max` are exact, and
    describe the finite values of positive weight.
    """

    def __init__(self, epsilon: float = 0.01) -> None:
        if not MIN_EPSILON <= epsilon < 1:
            raise ValueError(f"epsilon must be at least {MIN_EPSILON} and below 1, not {epsilon!r}")
        self.epsilon = float(epsilon)
        self.count = self.nan_count = self.negative_inf_count = self.positive_inf_count = 0
        self.total_weight = 0.0
        self.min: float | None = None
        self.max: float | None = None
        self._levels: list[list[_Sample]] = []  # samples are never changed, so summaries can share them
        self._pending: list[_Sample] = []
        self._pending_values = 0

    @property
    def stored_points(self) -> int:
        """How many (value, weight) pairs are held, at 16 bytes each."""
        return sum(len(sample.values) for sample in self._samples())

    def add(self, values: ArrayLike, weights: ArrayLike | None = None) -> None:
        """Take `values` of any shape. Bad input raises `ValueError` and leaves the summary as it was."""
        given = as_numbers("values", values)
        flat = given.reshape(-1)
        kept = np.isfinite(flat)
        non_finite = flat[:0] if kept.all() else flat[~kept]
        masses = None
        if weights is not None:
            masses = _checked_weights(weights, given.shape)
            kept &= masses > 0
            masses = masses[kept]
        if not kept.all():
            flat = flat[kept]
        if len(flat):
            with np.errstate(over="ignore"):
                weight = len(flat) if masses is None else float(masses.sum())
            self._count(len(flat), weight, float(flat.min()), float(flat.max()))
            self._store(flat, masses)
        if len(non_finite):
            self.nan_count += int(np.isnan(non_finite).sum())
            self.negative_inf_count += int((non_finite < 0).sum())
            self.positive_inf_count += int((non_finite > 0).sum())

    def add_sample(self, sample: NDArray[Any], count: int, low: float, high: float) -> None:
        """Take `count` finite values from `low` to `high`, known only through an even sample. Its error adds on."""
        if count:
            finite = sample[np.isfinite(sample)]
            ordered = np.sort(finite) if len(finite) else np.array([low, high])
            if len(ordered) > SAMPLE_POINTS:
                ordered = ordered[middles(np.arange(SAMPLE_POINTS), len(ordered))]
            self._count(count, count, low, high)
            self._store(ordered, np.full(len(ordered), count / len(ordered)))

    def compact(self) -> None:
        """Become one sample on the next level, if that is smaller. The bound holds as before."""
        self._settle()
        level, samples = len(self._levels), self._samples()
        if self.stored_points > self._size(level):
            self._levels = []
            self._insert(level, [_thin(_join(samples), self._size(level))])

    def merge(self, other: "QuantileSummary") -> None:
        """Take in all that `other` holds, leaving it unchanged. The larger epsilon of the two then applies."""
        levels, pending = [list(level) for level in other._levels], list(other._pending)
        if other.min is not None and other.max is not None:
            self._count(other.count, other.total_weight, other.min, other.max)
            self.epsilon = max(self.epsilon, other.epsilon)
        self.nan_count += other.nan_count
        self.negative_inf_count += other.negative_inf_count
        self.positive_inf_count += other.positive_inf_count
        for level, samples in enumerate(levels):
            self._insert(level, samples)
        for sample in pending:
            self._store(*sample)

    def quantiles(self, fractions: ArrayLike) -> Floats:
        """A value that was added, for each fraction from 0 (the minimum) to 1 (the maximum); NaN when empty."""
        wanted = as_numbers("fractions", fractions).astype(np.float64)
        if not ((wanted >= 0) & (wanted <= 1)).all():
            raise ValueError("fractions must be between 0 and 1")
        if self.min is None or self.max is None:
            return np.full(wanted.shape, np.nan)
        values, weights = _join(self._samples())
        cumulative = np.cumsum(weights)
        found = values[np.searchsorted(cumulative, wanted * cumulative[-1])]
        return np.where(wanted == 0, self.min, np.where(wanted == 1, self.max, found))

    def ranks(self, points: ArrayLike) -> Floats:
        """The share of the weight at or below each point; NaN when empty. Its differences make a histogram."""
        wanted = as_numbers("points", points)
        if not self.count:
            return np.full(wanted.shape, np.nan)
        values, weights = _join(self._samples())
        cumulative = np.concatenate(([0.0], np.cumsum(weights)))
        shares = cumulative[np.searchsorted(values, wanted, side="right")] / cumulative[-1]
        return np.asarray(np.where(np.isnan(wanted), np.nan, shares))

    def to_data(self) -> QuantileData:
        """Plain data for msgspec. A summary read back from it keeps the same bound through further merges."""
        self._settle()
        levels = []
        for samples in self._levels:
            if len(samples) > 1:
                samples = [_join(samples)]
            values, weights = samples[0] if samples else (np.empty(0), np.empty(0))
            levels.append((pack(values), pack(weights[:1] if (weights == weights[:1]).all() else weights)))
        counts = self.count, self.nan_count, self.negative_inf_count, self.positive_inf_count
        return QuantileData(self.epsilon, *counts, self.min, self.max, levels)

    @classmethod
    def from_data(cls, data: QuantileData) -> Self:
        """The inverse of `to_data`. Data that it cannot have made raises `ValueError`."""
        summary = cls(data.epsilon)
        counts = data.count, data.nan_count, data.negative_inf_count, data.positive_inf_count
        if min(counts) < 0 or len(data.levels) > _MAX_LEVELS:
            raise ValueError("a quantile summary is damaged: it has a negative count or too many levels")
        summary.nan_count, summary.negative_inf_count, summary.positive_inf_count = counts[1:]
        for level, packed in enumerate(data.levels):
            values, weights = map(unpack, packed)
            if not len(values):
                continue
            # A server reads thousands of these for one answer, and on so few values `argmin` is far quicker than `min`.
            if len(weights) not in (1, len(values)) or weights[weights.argmin()] < 0:
                raise ValueError("a quantile summary is damaged: its weights do not fit its values")
            low, high, least, most = data.min, data.max, values[values.argmin()], values[values.argmax()]
            if low is None or high is None or not -math.inf < low <= least <= most <= high < math.inf:
                raise ValueError("a quantile summary is damaged: its values lie outside its minimum and maximum")
            weights = weights.repeat(len(values) // len(weights))
            with np.errstate(over="ignore"):
                summary._count(0, float(weights.sum()), low, high)
            summary._insert(level, [_Sample(values, weights)])
        if bool(data.count) != bool(summary._levels):
            raise ValueError("a quantile summary is damaged: its count does not fit its values")
        summary.count = data.count
        return summary

    def _size(self, level: int) -> int:
        # Errors of 1/(2 size) sum to at most epsilon (level + 1) / (level + 4) up to this level.
        return math.ceil((level + 3) * (level + 4) / (6 * self.epsilon))

    def _samples(self) -> list[_Sample]:
        return [sample for level in (self._pending, *self._levels) for sample in level]

    def _count(self, count: int, weight: float, low: float, high: float) -> None:
        if not math.isfinite(self.total_weight + weight):
            raise ValueError("the total weight overflows float64: scale the weights down")
        self.count += count
        self.total_weight += weight
        self.min = low if self.min is None else min(self.min, low)
        self.max = high if self.max is None else max(self.max, high)

    def _store(self, values: NDArray[Any], weights: Floats | None) -> None:
        if weights is None and len(values) >= _PENDING_VALUES:
            self._insert(0, [_thin_unweighted(values, self._size(0))])
            return
        self._pending.append(_Sample(values.astype(np.float64), np.ones(len(values)) if weights is None else weights))
        self._pending_values += len(values)
        if self._pending_values >= _PENDING_VALUES:
            self._settle()

    def _settle(self) -> None:
        if self._pending:
            self._insert(0, [_thin(_join(self._pending), self._size(0))])
            self._pending, self._pending_values = [], 0

    def _insert(self, level: int, samples: list[_Sample]) -> None:
        while len(self._levels) <= level:
            self._levels.append([])
        held = self._levels[level]
        held.extend(samples)
        next_size = self._size(level + 1)
        if sum(len(sample.values) for sample in held) > _FAN_IN * next_size:
            self._levels[level] = []
            self._insert(level + 1, [_thin(_join(held), next_size)])
        elif len(held) > 32:  # keeps the sum above cheap when tiny summaries are merged
            self._levels[level] = [_join(held)]


def _checked_weights(weights: ArrayLike, shape: tuple[int, ...]) -> Floats:
    masses = as_numbers("weights", weights).astype(np.float64, copy=False)
    if masses.ndim and masses.shape != shape:
        raise ValueError(f"weights have shape {masses.shape}, but values have shape {shape}")
    masses = np.broadcast_to(masses, shape).reshape(-1)
    valid = (masses >= 0) & (masses < np.inf)
    if not valid.all():
        at = int(valid.argmin())
        raise ValueError(f"weights must be finite and not negative, but weight {at} is {masses[at]}")
    return masses
