"""Reads a run's points: sealed chunks and unsealed batches together, less what resumes hide."""

import copy
from collections.abc import Container, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from sqlalchemy import bindparam, select

from observer.limits import MAX_STEP, MIN_STEP
from observer_server.store import chunks, schema, summary
from observer_server.store.chunk_rows import OF_ALL_SERIES, OF_SERIES, WITH_BRIEF, WITH_DATA, ChunkRow, find_chunks
from observer_server.store.database import Transaction
from observer_server.store.downsample import bucket_width, extremes
from observer_server.store.lookups import Lookup
from observer_server.store.points import Batch, Points, highest, join
from observer_server.store.prepared import Prepared
from observer_server.store.resumes import ResumeReader
from observer_server.store.runs import StoredRun
from observer_server.store.summary import Summaries
from observer_server.store.visibility import NO_CUTS, Cuts, Visibility

_b, _j = schema.batches.c, schema.journals.c
_OF_RANK = (_j.run_id == bindparam("run")) & (_j.rank == bindparam("rank"))
_BY_START = select(_j.journal, _j.unsealed).where(_OF_RANK).order_by(_j.started, _j.journal_id)
_ALL_JOURNALS, _JOURNALS_REACHING = Prepared(_BY_START), Prepared(_BY_START.where(_j.reach >= bindparam("step")))
_TAIL = Lookup(select(_b.journal, _b.position, _b.epoch, _b.data).where(_b.run_id == bindparam("run")), _b.journal)
_POINTS_IN_A_SPAN = 1 << 18


class Window(NamedTuple):
    """Which points a read wants. Both ends are included."""

    first: int = MIN_STEP
    last: int = MAX_STEP
    superseded: bool = False
    """Also those that a resume hid."""


EVERYTHING = Window()


class RunReader:
    """Lives within one transaction. Series are given by number and rank, as `catalog.find_series` returns them."""

    def __init__(self, db: Transaction, run: StoredRun) -> None:
        self.db, self.run = db, run
        self._journals: dict[tuple[int, int | None], dict[int, bool]] = {}
        self._tails: dict[int, list[tuple[int, int, Batch]]] = {}

    @cached_property
    def visibility(self) -> Visibility:
        count = self.run.digest.resumes
        return Visibility(ResumeReader(self.db, self.run.id, count) if count else None)

    def seeing(self, visibility: Visibility) -> "RunReader":
        """A reader of the same points under other resumes. The two share what they have read."""
        other = copy.copy(self)
        other.visibility = visibility
        return other

    def points(self, series: int, rank: int, window: Window = EVERYTHING) -> Points:
        """Sorted by step, then arrival."""
        return self.arrivals(series, rank, window).by_step()

    def estimate_point_count(self, series: int, rank: int, window: Window) -> int:
        """At least the size of `points`, without decoding a chunk."""
        sealed_count = sum(row.points for row in self._chunks(OF_SERIES, series, rank, window))
        return sealed_count + sum(points.size for _, points in self._tail_points(series, rank, window))

    def arrivals(self, series: int, rank: int, window: Window = EVERYTHING) -> Points:
        """In the order in which they were recorded."""
        parts: dict[int, list[Points]] = {journal: [] for journal in self._journals_of(rank, window)}
        for row in self._chunks(WITH_DATA, series, rank, window):
            points = chunks.decode(row.data)
            parts[row.journal].append(
                points if self._is_whole(row, rank, window) else self._trim(row, rank, window, points)
            )
        for journal, points in self._tail_points(series, rank, window):
            parts[journal].append(points)
        return _interleave(parts)

    def arrivals_in_parts(
        self, series: int, rank: int, window: Window = EVERYTHING, excluded_journals: Container[int] = ()
    ) -> Iterator[tuple[int, Points]]:
        """`arrivals` a chunk at a time, each with its journal. Journals that overlap in time come as one, with -1."""
        pieces: dict[int, list[ChunkRow | Points]] = {journal: [] for journal in self._journals_of(rank, window)}
        for row in self._chunks(WITH_BRIEF, series, rank, window):
            pieces[row.journal].append(row)
        for journal, points in self._tail_points(series, rank, window):
            pieces[journal] += [points] if points.size else []

        def decoded(journal: int) -> Iterator[Points]:
            for piece in pieces[journal]:
                yield piece if isinstance(piece, Points) else self._decode([piece], rank, window)[_key(piece)]

        for together in _overlapping(
            {journal: some for journal, some in pieces.items() if some and journal not in excluded_journals}
        ):
            if len(together) == 1:
                yield from ((together[0], points) for points in decoded(together[0]) if points.size)
            elif (points := _interleave({journal: list(decoded(journal)) for journal in together})).size:
                yield -1, points

    def spans(self, series: int, rank: int, window: Window) -> Iterator[Window]:
        """The window in consecutive parts, each with few enough of the series' points to hold in memory."""
        count = 0
        for row in sorted(self._chunks(OF_SERIES, series, rank, window), key=lambda row: row.min_step):
            if count >= _POINTS_IN_A_SPAN and row.min_step > window.first:
                yield window._replace(last=row.min_step - 1)
                window, count = window._replace(first=row.min_step), 0
            count += row.points
        yield window

    def chart(self, series: int, rank: int, window: Window, max_points: int) -> tuple[Points, int]:
        """What `downsample.thin` makes of the points, and their number, mostly without decoding them."""
        rows = self._chunks(WITH_BRIEF, series, rank, window)
        outlined: list[ChunkRow] = []
        others: list[ChunkRow] = []
        for row in rows:
            (outlined if row.outline_shift is not None and self._is_whole(row, rank, window) else others).append(row)
        decoded = self._decode(others, rank, window)
        tail = list(self._tail_points(series, rank, window))
        loose = join([*decoded.values(), *(points for _, points in tail)])
        total = loose.size + sum(row.points for row in outlined)
        width = None
        if total > max_points:
            ends = [step for row in outlined for step in (row.min_step, row.max_step)]
            ends += [int(loose.step.min()), int(loose.step.max())] if loose.size else []
            non_finite = not np.isfinite(loose.value).all() or any(
                summary.decode_summary(row.summary).non_finite for row in outlined
            )
            width = bucket_width(min(ends), max(ends), max_points, non_finite=non_finite)
        too_coarse = [row for row in outlined if total <= max_points or (width and width % (1 << row.outline_shift))]
        for key, points in self._decode(too_coarse, rank, window).items():
            # An outline made on the spot, which saves joining whole chunks.
            decoded[key] = extremes(points.by_step(), width) if width else points
        parts: dict[int, list[Points]] = {journal: [] for journal in self._journals_of(rank, window)}
        for row in rows:
            key = _key(row)
            parts[row.journal].append(
                decoded[key] if key in decoded else chunks.decode_outline(row.data, row.outline_shift, width)
            )
        for journal, points in tail:
            parts[journal].append(points)
        points = _interleave(parts).by_step()
        return (points if total <= max_points else extremes(points, width, max_points)), total

    def exact_summaries(self, wanted: set[int], rank: int, window: Window = EVERYTHING) -> Summaries:
        """Summaries of these series' visible points, from the chunks' own where a resume leaves them whole."""
        shown = [row for row in self._chunks(OF_ALL_SERIES, None, rank, window) if row.series in wanted]
        cut = {_key(row): row for row in shown if not self._is_whole(row, rank, window)}
        of_cut = {}
        for key, data in chunks.load(self.db, self.run.id, list(cut)):
            if (points := self._trim(cut[key], rank, window, chunks.decode(data))).size:
                of_cut[key] = summary.summarize(points, key[0])
        summaries: Summaries = {}
        for row in shown:
            key = _key(row)
            if part := of_cut.get(key) if key in cut else summary.decode_summary(row.summary):
                summary.add_all(summaries, {row.series: part})
        for journal, epoch, batch in self._tail(rank, window):
            if highest(batch.step) < window.first:
                continue
            kept = _kept(batch.step, batch.time_ms, window, self._cuts(journal, rank, epoch, window))
            if kept is None or kept.any():
                summary.add_all(summaries, summary.summarize_batch(batch.keep_rows(kept), journal))
        return {series: total for series, total in summaries.items() if series in wanted}

    def _journals_of(self, rank: int, window: Window) -> dict[int, bool]:
        """Those that may have points in the window, in the order in which they started. True for the unsealed."""
        step = None if window.superseded else window.first
        if (rank, step) not in self._journals:
            query = _ALL_JOURNALS if step is None else _JOURNALS_REACHING
            rows = query.run(self.db, {"run": self.run.id, "rank": rank, "step": step})
            self._journals[rank, step] = {journal: bool(unsealed) for journal, unsealed in rows}
        return self._journals[rank, step]

    def _chunks(self, query: Lookup, series: int | None, rank: int, window: Window) -> list[ChunkRow]:
        where = {"run": self.run.id, "series": series, "first": window.first, "last": window.last}
        rows = find_chunks(self.db, query, self._journals_of(rank, window), where)
        return [row for row in rows if not self._is_hidden(row, rank, window)] if self.run.digest.resumes else rows

    def _decode(self, rows: list[ChunkRow], rank: int, window: Window) -> dict[chunks.ChunkKey, Points]:
        by_key = {_key(row): row for row in rows}
        data = {key: row.data for key, row in by_key.items() if row.outline_shift is None}
        data.update(chunks.load(self.db, self.run.id, [key for key in by_key if key not in data]))
        return {key: self._trim(row, rank, window, chunks.decode(data[key])) for key, row in by_key.items()}

    def _tail(self, rank: int, window: Window) -> list[tuple[int, int, Batch]]:
        if rank not in self._tails:
            unsealed = [(journal,) for journal, has_tail in self._journals_of(rank, window).items() if has_tail]
            rows = sorted(_TAIL.rows(self.db, {"run": self.run.id}, unsealed))
            self._tails[rank] = [(journal, epoch, Batch.decode(data)) for journal, _, epoch, data in rows]
        return self._tails[rank]

    def _tail_points(self, series: int, rank: int, window: Window) -> Iterator[tuple[int, Points]]:
        by_epoch: dict[tuple[int, int], list[Points]] = {}
        for journal, epoch, batch in self._tail(rank, window):
            if window.first == MIN_STEP or highest(batch.step) >= window.first:
                by_epoch.setdefault((journal, epoch), []).append(batch.points(series))
        for (journal, epoch), parts in by_epoch.items():
            yield journal, _within(join(parts), window, self._cuts(journal, rank, epoch, window))

    def _cuts(self, journal: int, rank: int, epoch: int, window: Window) -> Cuts:
        return NO_CUTS if window.superseded else self.visibility.cuts(journal, rank, epoch)

    def _is_whole(self, row: ChunkRow, rank: int, window: Window) -> bool:
        inside = window.first <= row.min_step and row.max_step <= window.last
        if not inside or not self.run.digest.resumes:
            return inside
        return row.max_step < self._cuts(row.journal, rank, row.epoch, window).limit(row.min_time_ms)

    def _is_hidden(self, row: ChunkRow, rank: int, window: Window) -> bool:
        return bool(row.min_step >= self._cuts(row.journal, rank, row.epoch, window).limit(row.max_time_ms))

    def _trim(self, row: ChunkRow, rank: int, window: Window, points: Points) -> Points:
        cuts = self._cuts(row.journal, rank, row.epoch, window)
        limit = cuts.limit(row.min_time_ms)
        if limit != cuts.limit(row.max_time_ms):
            return _within(points, window, cuts)
        # One limit holds for the whole chunk, as it mostly does, so the points' times need no look.
        last = min(window.last, limit - 1)
        if row.min_step < window.first:
            return points.take((points.step >= window.first) & (points.step <= last))
        return points if row.max_step <= last else points.take(points.step <= last)


def _key(row: ChunkRow) -> chunks.ChunkKey:
    return row[0], row[1], row[2]


def _kept(step: np.ndarray, time_ms: np.ndarray, window: Window, cuts: Cuts) -> np.ndarray | None:
    """A mask, or None for all."""
    visible = cuts.visible(step, time_ms)
    if (window.first, window.last) == (MIN_STEP, MAX_STEP):
        return visible
    inside = (step >= window.first) & (step <= window.last)
    return inside if visible is None else inside & visible


def _within(points: Points, window: Window, cuts: Cuts) -> Points:
    kept = _kept(points.step, points.time_ms, window, cuts)
    return points if kept is None else points.take(kept)


def _overlapping(pieces: dict[int, list[ChunkRow | Points]]) -> list[list[int]]:
    """The journals in groups that follow one another in time. Within a group they keep their given order."""
    spans = []
    for order, (journal, some) in enumerate(pieces.items()):
        ends = [
            (int(one.time_ms.min()), int(one.time_ms.max()))
            if isinstance(one, Points)
            else (one.min_time_ms, one.max_time_ms)
            for one in some
        ]
        spans.append((min(first for first, _ in ends), max(last for _, last in ends), order, journal))
    groups: list[list[tuple[int, int]]] = []
    reached = -1
    for first, last, order, journal in sorted(spans):
        if first > reached:
            groups.append([])
        groups[-1].append((order, journal))
        reached = max(reached, last)
    return [[journal for _, journal in sorted(group)] for group in groups]


def _interleave(parts: dict[int, list[Points]]) -> Points:
    """Each journal's points stay in its order, and journals take turns by time."""
    by_journal = [points for some in parts.values() if (points := join(some)).size]
    joined = join(by_journal)
    if len(by_journal) <= 1:
        return joined
    # The running maximum keeps a journal in order even if its clock was set back.
    times = np.concatenate([np.maximum.accumulate(points.time_ms) for points in by_journal])
    return joined if np.all(times[1:] >= times[:-1]) else joined.take(times.argsort(kind="stable"))
