"""Logged values: summaries, curves and best-loss events."""

from collections.abc import Callable

import numpy as np

from observer.journal.records import Namespace
from observer.results.series import BestEvents, MetricSummary, Series
from observer_server.errors import NotFoundError
from observer_server.store import catalog, judging
from observer_server.store.downsample import thin
from observer_server.store.excerpts import lowest_entries
from observer_server.store.points import join
from observer_server.store.reader import RunReader, Window

# Three columns, and the copies that joining and converting them make.
_BYTES_PER_POINT = 56
_MAX_UNCOUNTED_POINTS = 10_000


def metric_summaries(reader: RunReader, rank: int | None, namespace: Namespace = "metric") -> list[MetricSummary]:
    """One for each name, from the lowest rank that has it unless `rank` is given."""
    found: dict[str, MetricSummary] = {}
    db, run_id = reader.db, reader.run.id
    entries = lowest_entries(reader, namespace) if rank is None else catalog.entries(db, run_id, namespace, rank)
    for _, name, its_rank, summary in entries:
        if name not in found:
            finite = summary.has_finite
            found[name] = MetricSummary(
                name=name,
                rank=its_rank,
                count=summary.count,
                last=summary.last,
                last_step=summary.last_step,
                min=summary.min if finite else None,
                min_step=summary.min_step if finite else None,
                max=summary.max if finite else None,
                max_step=summary.max_step if finite else None,
                non_finite=summary.non_finite,
            )
    return list(found.values())


def read_series(
    reader: RunReader,
    name: str,
    rank: int | None,
    window: Window,
    max_points: int | None,
    *,
    x: str | None = None,
    namespace: Namespace = "metric",
    reserve_bytes: Callable[[int], None] | None = None,
) -> Series:
    """`reserve_bytes` is told the memory that a long series will take before it is decoded, and may raise."""
    found = _find(reader, namespace, name, rank, window, "name")
    if reserve_bytes is not None and (max_points is None or max_points > _MAX_UNCOUNTED_POINTS):
        point_count = reader.estimate_point_count(*found, window)
        reserve_bytes(_BYTES_PER_POINT * min(point_count, max_points or point_count))
    if max_points is None:
        points = reader.points(*found, window)
        total = points.size
    else:
        points, total = reader.chart(*found, window, max_points)
    series = Series(points.step, points.value, points.time_ms / 1000, total)
    if x is not None:
        axis = reader.points(
            *_find(reader, "metric", x, rank, window, "x"), Window(last=window.last, superseded=window.superseded)
        )
        series.x = np.concatenate(([np.nan], axis.value))[axis.step.searchsorted(points.step, side="right")]
    return series


def best_events(reader: RunReader, max_points: int | None = None) -> BestEvents:
    objective = reader.run.objective
    events = join(list(judging.all_best_events(reader)))
    if max_points is not None and events.size > max_points:
        # Events only ever improve, so thinning them by their order keeps the first and the best.
        events = events.take(thin(events._replace(step=np.arange(events.size)), max_points).step)
    return BestEvents(objective.metric, events.step, events.value)


def _find(
    reader: RunReader, namespace: Namespace, name: str, rank: int | None, window: Window, field: str
) -> tuple[int, int]:
    found = catalog.find_series(reader.db, reader.run.id, namespace, name, rank, superseded=window.superseded)
    if found is None:
        at_rank = "" if rank is None else f" at rank {rank}"
        raise NotFoundError(f"run {reader.run.id!r} has no metric {name!r}{at_rank}", field)
    return found
