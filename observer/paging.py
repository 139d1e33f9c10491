"""Reads what may not fit in memory, a range of steps at a time."""

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import TYPE_CHECKING, NamedTuple
from urllib.parse import urlencode

import msgspec

from observer.results.series import Series
from observer.results.wire import Integers, Items
from observer.transport import ObserverError

if TYPE_CHECKING:
    from observer.client import Client

PAGE_POINTS = 1 << 17
BATCH_NAMES = 200
# Proxies commonly refuse a request line of 8 KiB.
_QUERY_CHARS = 6000
# So few that the server answers from its chunks' outlines.
_PROBE_POINTS = 64


class Page(NamedTuple):
    name: str
    rank: int
    points: Series


class LoggedSeries(NamedTuple):
    name: str
    rank: int
    visible_count: int


class PackedTrace(msgspec.Struct):
    """A `Trace` whose steps are not decoded yet.

    All at once, their many small lists would outlive young collections and set off full ones in the reader's process.
    """

    items: list[msgspec.Raw]
    later_steps: Integers


def _list_series(client: "Client", id: str, rank: int, superseded: bool) -> list[LoggedSeries]:
    counts = {summary.name: summary.count for summary in client.metrics(id, rank=rank)}
    if superseded:
        counts = dict.fromkeys(client.series_names(id, rank=rank), 0) | counts
    return [LoggedSeries(name, rank, count) for name, count in counts.items()]


def logged_series(
    client: "Client", id: str, names: list[str] | None, rank: int | None, superseded: bool
) -> list[LoggedSeries]:
    """By rank and name: those of all ranks and names unless some are given. A name that is not there is an error."""
    ranks = (client.holdings(id).ranks or [0]) if rank is None else [rank]
    found = [summary for one in ranks for summary in _list_series(client, id, one, superseded)]
    at_rank = "" if rank is None else f" at rank {rank}"
    if names is not None:
        wanted = set(names)
        found = [summary for summary in found if summary.name in wanted]
        if missing := wanted - {summary.name for summary in found}:
            raise ObserverError(f"run {id!r} has no metric {min(missing)!r}{at_rank}", 404)
    elif at_rank and not found:
        raise ObserverError(f"run {id!r} has no metrics{at_rank}", 404)
    return sorted(found, key=lambda summary: (summary.rank, summary.name))


def series_pages(
    client: "Client", id: str, found: list[LoggedSeries], from_step: int | None, to_step: int | None, superseded: bool
) -> Iterator[Page]:
    """Every point once, in order. Only a step that has more than `PAGE_POINTS` by itself makes a larger page."""
    # A summary does not count hidden points, so it cannot tell how many series would fit.
    for batch in ([summary] for summary in found) if superseded else _batches(found):
        if len(batch) == 1:
            yield from _pages_of_one(client, id, batch[0], from_step, to_step, superseded)
            continue
        rank, names = batch[0].rank, [summary.name for summary in batch]
        where = {"rank": rank, "from_step": from_step, "to_step": to_step}
        answer = client.get(f"/runs/{id}/series/batch", Items[Series], names=names, **where)
        yield from (Page(name, rank, points) for name, points in zip(names, answer.items, strict=True) if points.total)


def _batches(found: list[LoggedSeries]) -> Iterator[list[LoggedSeries]]:
    """Neighbours of one rank that fit in a page, and whose names fit in a URL."""
    batch: list[LoggedSeries] = []
    points = chars = 0
    for summary in found:
        its_chars = len(urlencode({"names": summary.name})) + 1
        full = (
            points + summary.visible_count > PAGE_POINTS
            or chars + its_chars > _QUERY_CHARS
            or len(batch) == BATCH_NAMES
        )
        if batch and (full or summary.rank != batch[0].rank):
            yield batch
            batch, points, chars = [], 0, 0
        batch.append(summary)
        points, chars = points + summary.visible_count, chars + its_chars
    if batch:
        yield batch


def _pages_of_one(
    client: "Client", id: str, summary: LoggedSeries, from_step: int | None, to_step: int | None, superseded: bool
) -> Iterator[Page]:
    def read(first: int | None, last: int | None, max_points: int | None) -> Series:
        where = {"rank": summary.rank, "from_step": first, "to_step": last, "max_points": max_points}
        return client.series(id, summary.name, superseded=superseded, x=None, **where)

    def pages(first: int | None, last: int | None, max_points: int) -> Iterator[Series]:
        found = read(first, last, max_points)
        if len(found.step) == found.total:
            yield found
            return
        # Thinning keeps the first and the last point.
        low, high = int(found.step[0]), int(found.step[-1])
        if found.total <= PAGE_POINTS or low == high:
            yield read(low, high, None)
            return
        parts = min(found.total * 5 // 4 // PAGE_POINTS + 1, high - low + 1)
        for start, stop in pairwise(low + (high - low + 1) * part // parts for part in range(parts + 1)):
            yield from pages(start, stop - 1, PAGE_POINTS if max_points == _PROBE_POINTS else _PROBE_POINTS)

    for points in pages(from_step, to_step, PAGE_POINTS if summary.visible_count <= PAGE_POINTS else _PROBE_POINTS):
        if points.total:
            yield Page(summary.name, summary.rank, points)


def trace_steps(
    read: Callable[[int | None, int | None], PackedTrace], from_step: int | None, to_step: int | None, page_steps: int
) -> Iterator[msgspec.Raw]:
    """`read` answers with the first `page_steps` steps of a range."""
    page = read(from_step, to_step)
    yield from page.items
    for start in range(0, len(page.later_steps), page_steps):
        steps = page.later_steps[start : start + page_steps]
        yield from trace_steps(read, int(steps[0]), int(steps[-1]), page_steps)
