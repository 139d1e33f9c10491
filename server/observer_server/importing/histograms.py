"""Converts TensorBoard's histograms to the quantile summaries that distributions are stored as."""

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from observer.limits import MAX_STEP
from observer.results.distributions import FRACTIONS
from observer.stats.quantile_summary import QuantileData, QuantileSummary
from observer_server.importing.history import Curve

# As many as a summary keeps of one batch.
_POINT_COUNT = 200
_POINT_RANKS = (np.arange(_POINT_COUNT) + 0.5) / _POINT_COUNT

Fingerprint = tuple[float, ...]
"""The counts and quantiles that the server reports for one step of a distribution."""


class Histogram(NamedTuple):
    summary: QuantileData
    non_finite_count: int

    def compute_fingerprint(self) -> Fingerprint:
        quantiles = QuantileSummary.from_data(self.summary).quantiles(FRACTIONS) if self.summary.count else ()
        return make_fingerprint(self.summary.count, self.non_finite_count, quantiles)


def convert_histogram_proto(proto: Any) -> Histogram:
    """Convert a `HistogramProto`, which has only the right edge of each bucket. Raises `ValueError` if invalid."""
    counts, right_edges = np.array(proto.bucket), np.array(proto.bucket_limit)
    left_edges = np.concatenate(([proto.min], right_edges[:-1]))[: len(right_edges)]
    # The edges are the writer's choice, and the extremes are the data's. `fmax` and `fmin` ignore a NaN extreme.
    buckets = np.column_stack((np.fmin(np.fmax([left_edges, right_edges], proto.min), proto.max).T, counts))
    # A NaN or an infinity is in `num` and the extremes, and in no bucket.
    is_finite = math.isfinite(proto.min) and math.isfinite(proto.max)
    return convert_buckets(buckets, 0 if is_finite else proto.num - counts.sum())


def convert_buckets(buckets: np.ndarray, non_finite_count: float = 0) -> Histogram:
    """Convert rows of left edge, right edge and count, spreading each count evenly. Raises `ValueError` if invalid."""
    if buckets.ndim != 2 or buckets.shape[1] != 3:
        raise ValueError(f"buckets must have shape (n, 3), got {buckets.shape}")
    left_edges, right_edges, counts = buckets[buckets[:, 2] != 0].astype(np.float64).T
    total = counts.sum()
    has_valid_edges = np.isfinite([left_edges, right_edges]).all() and (left_edges <= right_edges).all()
    if not (has_valid_edges and (counts > 0).all() and total < MAX_STEP and 0 <= non_finite_count < MAX_STEP):
        raise ValueError("buckets must have finite, ascending edges and counts that are not negative")
    summary = QuantileSummary()
    if total:
        cumulative, ranks = np.cumsum(counts), _POINT_RANKS * total
        index = cumulative.searchsorted(ranks)
        left, right, share = left_edges[index], right_edges[index], (cumulative[index] - ranks) / counts[index]
        points = np.clip(left * share + right * (1 - share), left, right)
        summary.add_sample(points, max(1, round(total)), float(left_edges.min()), float(right_edges.max()))
    return Histogram(summary.to_data(), round(non_finite_count))


def merge_equal_steps(curve: Curve) -> Curve:
    """Return a curve of histograms, which is sorted by step, with one for each step, as the server reports them."""
    steps, starts = np.unique(curve.step, return_index=True)
    if len(steps) == len(curve.step):
        return curve
    merged = np.fromiter(map(_merge_histograms, np.split(curve.value, starts[1:])), object)
    return Curve(steps, merged, np.maximum.reduceat(curve.time, starts))


def _merge_histograms(histograms: np.ndarray) -> Histogram:
    summary = QuantileSummary()
    for histogram in histograms:
        summary.merge(QuantileSummary.from_data(histogram.summary))
    summary.compact()
    return Histogram(summary.to_data(), sum(histogram.non_finite_count for histogram in histograms))


def make_fingerprint(count: int, non_finite_count: int, quantiles: ArrayLike) -> Fingerprint:
    return int(count), int(non_finite_count), *np.asarray(quantiles).tolist()
