"""A series in a few numbers, which merge without the points."""

import math
from collections.abc import Callable

import msgspec
import numpy as np

from observer_server.store.points import Batch, Points


class Summary(msgspec.Struct, array_like=True, gc=False):
    """Without a finite value, `min` is infinity and `max` its negative. Ties go to the lowest step."""

    count: int
    non_finite: int
    min: float
    min_step: int
    max: float
    max_step: int
    last: float
    last_step: int
    last_time_ms: int
    last_journal: int

    @property
    def has_finite(self) -> bool:
        return self.count > self.non_finite

    def add(self, later: "Summary") -> None:
        """Take in more points. Within one journal, they must be the later ones."""
        self.count += later.count
        self.non_finite += later.non_finite
        if later.min < self.min or (later.min == self.min and later.min_step < self.min_step):
            self.min, self.min_step = later.min, later.min_step
        if later.max > self.max or (later.max == self.max and later.max_step < self.max_step):
            self.max, self.max_step = later.max, later.max_step
        if later.last_step > self.last_step or (
            later.last_step == self.last_step
            and (later.last_journal == self.last_journal or later.last_time_ms >= self.last_time_ms)
        ):
            self.last, self.last_step = later.last, later.last_step
            self.last_time_ms, self.last_journal = later.last_time_ms, later.last_journal


Summaries = dict[int, Summary]
"""By series number."""

encode = msgspec.msgpack.encode
decode_summary = msgspec.msgpack.Decoder(Summary).decode
decode_summaries = msgspec.msgpack.Decoder(Summaries).decode


def joined(total: Summary | None, later: Summary) -> Summary:
    """`total` takes in the later points, if there is one."""
    if total is None:
        return later
    total.add(later)
    return total


def add_all(summaries: Summaries, later: Summaries) -> None:
    for series, summary in later.items():
        if (total := summaries.setdefault(series, summary)) is not summary:
            total.add(summary)


def summarize_batch(batch: Batch, journal: int) -> Summaries:
    if not len(batch.value):
        return {}
    step = batch.step.take(batch.row)
    if len(step) == len(batch.series):
        # One step a request is what slow jobs send, and NumPy's set-up would take several times the work.
        columns = (batch.series, step, batch.time_ms.take(batch.row), batch.value)
        return {
            series: Summary(1, 0, value, step, value, step, value, step, time_ms, journal)
            if math.isfinite(value)
            else Summary(1, 1, math.inf, step, -math.inf, step, value, step, time_ms, journal)
            for series, step, time_ms, value in zip(*map(np.ndarray.tolist, columns), strict=True)
        }
    summaries = _summarize(step, lambda index: batch.time_ms[batch.row[index]], batch.value, batch.bounds, journal)
    return dict(zip(batch.series.tolist(), summaries, strict=True))


def summarize(points: Points, journal: int) -> Summary:
    return summarize_groups(points, np.array([0, points.size]), journal)[0]


def summarize_groups(points: Points, bounds: np.ndarray, journal: int) -> list[Summary]:
    """Of the points between each bound and the next."""
    return _summarize(points.step, points.time_ms.take, points.value, bounds, journal)


def _summarize(
    step: np.ndarray, time_at: Callable[[np.ndarray], np.ndarray], value: np.ndarray, bounds: np.ndarray, journal: int
) -> list[Summary]:
    starts, counts = bounds[:-1], bounds[1:] - bounds[:-1]
    finite = np.isfinite(value)
    odd = (~finite).nonzero()[0]
    odd_before = odd.searchsorted(bounds)
    columns = [counts, odd_before[1:] - odd_before[:-1]]
    for reduce, nothing in ((np.minimum, math.inf), (np.maximum, -math.inf)):
        candidates = np.where(finite, value, nothing) if len(odd) else value
        extreme = reduce.reduceat(candidates, starts)
        reaching = (candidates == extreme.repeat(counts)).nonzero()[0]
        columns += [extreme, np.minimum.reduceat(step[reaching], reaching.searchsorted(starts))]
    at_last_step = (step == np.maximum.reduceat(step, starts).repeat(counts)).nonzero()[0]
    last = at_last_step[at_last_step.searchsorted(bounds[1:]) - 1]
    columns += [value[last], step[last], time_at(last)]
    return list(map(Summary, *map(np.ndarray.tolist, columns), [journal] * len(starts)))
