"""The reading side of error slices: from windows' sums to where the model is most wrong."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from observer.stats.arrays import Floats, unpack
from observer.stats.slice_windows import COUNT, FIRST_SCORE, HESSIAN, MAX_CATEGORIES, ROWS, SliceWindow

SliceSide = Literal["<=", ">", "==", "missing"]
# Ranks can differ where means do not, so a slice's mean must also stand this many standard errors out.
_MIN_MEAN_Z = 3.0
# With enough examples any difference is significant. A slice's must reach this share of the mean absolute deviation.
_MIN_EFFECT = 0.1


class Slice(msgspec.Struct, frozen=True):
    """Examples on which the model is more wrong than on the rest."""

    feature: str
    side: SliceSide
    threshold: float | None  # None when the side is "missing"
    measure: Literal["mean", "mean absolute"]  # the second where signed errors are larger without leaning one way
    count: int
    share: float
    mean_inside: float
    mean_outside: float
    gain: float
    p_value: float  # an upper bound, corrected for every slice that was tried
    sentence: str


class _Buckets(NamedTuple):
    """One feature in one window."""

    window: SliceWindow
    lows: Floats
    highs: Floats
    sums: Floats  # [row][bucket]

    def inside(self, thresholds: Floats, categories: Floats) -> Floats:
        """Sums by [row][slice]: at most each threshold, above each, equal to each category, and missing."""
        padded = np.concatenate((self.sums, np.zeros((ROWS, 1))), axis=1)
        lows, highs = np.append(self.lows, np.inf), np.append(self.highs, np.inf)
        before = np.concatenate((np.zeros((ROWS, 1)), np.cumsum(self.sums, axis=1)), axis=1)
        # A threshold from another window can fall within a bucket, which is then shared out in proportion.
        cut = np.searchsorted(self.highs, thresholds, side="right")
        within = np.flatnonzero(lows[cut] < thresholds)
        low, high = lows[cut[within]], highs[cut[within]]
        part = np.zeros(len(thresholds))
        part[within] = (thresholds[within] - low) / (high - low)
        below, present = before[:, cut] + part * padded[:, cut], before[:, -1:]
        match = np.searchsorted(self.highs, categories)
        equal = padded[:, match] * (highs[match] == categories)
        whole = np.array([[self.window.count, self.window.hessian, 0, 0, 0, 0]]).T
        return np.concatenate((below, present - below, equal, whole - present), axis=1)


def find_slices(windows: Iterable[SliceWindow], *, significance: float = 0.001) -> list[Slice]:
    """Each feature's clearest slice over `windows`, largest gain first.

    When errors are independent of the features, the chance of any result at all is at most `significance`, whatever
    their distribution. Of windows that hold the very same examples, only the last is used.
    """
    if not 0 < significance < 1:
        raise ValueError(f"significance must be between 0 and 1, not {significance!r}")
    by_feature = defaultdict(list)
    for window in {window.fingerprint: window for window in windows}.values():
        for name, buckets in _read(window).items():
            by_feature[name].append(buckets)
    found = (_best_slice(name, parts, significance, len(by_feature)) for name, parts in by_feature.items())
    return sorted(filter(None, found), key=lambda item: (-item.gain, item.feature))


def is_intact(window: SliceWindow) -> bool:
    """Whether `find_slices` accepts it."""
    try:
        _read(window)
    except ValueError:
        return False
    return True


def _read(window: SliceWindow) -> dict[str, _Buckets]:
    sizes = (window.hessian, *window.deviations, *window.variances, *window.extremes)
    if window.count < 1 or window.hessian <= 0 or min(sizes) < 0 or not all(map(math.isfinite, sizes + window.totals)):
        raise ValueError("a slice window is damaged: a total is negative or not finite")
    read = {}
    for name, feature in window.features.items():
        lows, highs, *sums = map(unpack, (feature.lows, feature.highs, *feature.sums))
        if len(sums) != ROWS or any(len(row) != len(lows) for row in (highs, *sums)):
            raise ValueError(f"a slice window is damaged: the sums of feature {name!r} do not fit its buckets")
        read[name] = _Buckets(window, lows, highs, np.array(sums))
    return read


def _cut_points(parts: list[_Buckets]) -> tuple[Floats, Floats]:
    """The thresholds and the categories to try. They depend on the feature alone, never on the errors."""
    highs = np.sort(np.concatenate([part.highs for part in parts]))
    thresholds = np.unique(highs)
    if len(thresholds) > MAX_CATEGORIES:
        return np.unique(highs[np.linspace(0, len(highs) - 1, MAX_CATEGORIES).astype(np.intp)]), highs[:0]
    discrete = all(np.array_equal(part.lows, part.highs) for part in parts)
    return thresholds, thresholds if discrete else highs[:0]


def _surprise(sums: Floats, variance: Floats, extreme: Floats) -> Floats:
    """Bennett's inequality: under shuffled errors, a sum this far from zero has a chance of at most 2 exp(-result)."""
    ratio = np.abs(sums) * extreme / variance
    return np.asarray(np.nan_to_num(variance / extreme**2 * ((1 + ratio) * np.log1p(ratio) - ratio), posinf=0))


def _best_slice(name: str, parts: list[_Buckets], significance: float, num_features: int) -> Slice | None:
    thresholds, categories = _cut_points(parts)
    slices: list[tuple[SliceSide, float | None]] = []
    for side, points in (("<=", thresholds), (">", thresholds), ("==", categories)):
        slices += [(side, point) for point in points.tolist()]  # type: ignore[misc]
    slices.append(("missing", None))

    inside = np.zeros((ROWS, len(slices)))
    variance, bound = np.zeros((2, ROWS - FIRST_SCORE, len(slices)))
    for part in parts:
        sums = part.inside(thresholds, categories)
        inside += sums
        count_in, count_out = sums[COUNT], part.window.count - sums[COUNT]
        variance += np.outer(part.window.variances, count_in * count_out / part.window.count)
        bound += np.outer(part.window.variances, np.minimum(count_in, count_out))
    windows = [part.window for part in parts]
    count, hessian = sum(window.count for window in windows), sum(window.hessian for window in windows)
    means = np.sum([window.totals for window in windows], axis=0)[:, None] / hessian
    deviations = np.sum([window.deviations for window in windows], axis=0)[:, None] / hessian
    extreme = np.max([window.extremes for window in windows], axis=0)[:, None]
    scores, weight_in, weight_out = inside[FIRST_SCORE:], inside[HESSIAN], hessian - inside[HESSIAN]

    with np.errstate(all="ignore"):  # an empty side gives NaN, which fails every comparison below
        z = scores / np.sqrt(variance)
        log_p = math.log(2 * scores.size * num_features) - _surprise(scores, bound, extreme)
        mean_in, mean_out = means + scores[::2] / weight_in, means - scores[::2] / weight_out
        worse = np.stack((np.abs(mean_in[0]) > np.abs(mean_out[0]), mean_in[1] > mean_out[1]))
        worse &= (np.abs(z[::2]) >= _MIN_MEAN_Z) & (np.abs(mean_in - mean_out) >= _MIN_EFFECT * deviations)
        worse &= np.minimum(weight_in, weight_out) > 1e-12 * hessian
        # Where errors have one sign, the absolute error says nothing new.
        worse[1] &= abs(means[0, 0]) < means[1, 0] * (1 - 1e-9)
        passed = worse.repeat(2, axis=0) & (log_p <= math.log(significance)) & (z * z[::2].repeat(2, axis=0) > 0)
    if not passed.any():
        return None
    # Rounding makes equal slices tie, and then the first wording wins.
    clarity = np.where(passed, np.abs(z), 0)
    score, at = divmod(int((clarity / clarity.max()).round(9).argmax()), len(slices))
    if score >= 2 and passed[:2, at].any():  # a lean one way explains the larger size, and says more
        score = int(clarity[:2, at].argmax())
    measure = score // 2
    found = Slice(
        name,
        *slices[at],
        measure="mean absolute" if measure else "mean",
        count=round(float(inside[COUNT, at])),
        share=float(inside[COUNT, at] / count),
        mean_inside=float(mean_in[measure, at]),
        mean_outside=float(mean_out[measure, at]),
        gain=float(scores[2 * measure, at] ** 2 * (1 / weight_in[at] + 1 / weight_out[at])),
        p_value=math.exp(log_p[score, at]),
        sentence="",
    )
    boolean = all(window.features[name].boolean for window in windows)
    return msgspec.structs.replace(found, sentence=_sentence(found, boolean, thresholds))


def _sentence(found: Slice, boolean: bool, thresholds: Floats) -> str:
    if found.threshold is None:
        condition = "is missing"
    elif boolean:
        condition = "is true" if found.side == ">" or (found.side == "==" and found.threshold) else "is false"
    else:
        neighbours = thresholds[thresholds != found.threshold]
        nearest = min(neighbours.tolist(), key=lambda other: abs(other - found.threshold), default=math.inf)
        condition = f"{found.side.replace('==', '=')} {_told_apart(found.threshold, nearest, 4)}"
    percent = 100 * found.share
    share = _told_apart(percent, 100, 1 if percent < 9.5 else 2)
    inside, outside = found.mean_inside, found.mean_outside
    means = f"{_told_apart(inside, outside, 2)} against {_told_apart(outside, inside, 2)}"
    return f"{found.feature} {condition}: {share}% of examples, {found.measure} {means}"


def _told_apart(value: float, other: float, digits: int) -> str:
    """`value` to at least `digits` significant digits, and as many more as tell it from `other`."""
    while digits < 17 and f"{value:.{digits}g}" == f"{other:.{digits}g}":
        digits += 1
    return f"{value:,.0f}" if 10 ** (digits - 1) <= abs(value) < 1e15 else f"{float(f'{value:.{digits}g}'):,.15g}"
