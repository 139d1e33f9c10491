"""Which series a run has, and their summaries.

A series' summary is its row here plus the `recent` summaries of its rank's journals. Ingest touches only the latter,
so a batch costs no statement per series; sealing moves them here.
"""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

import msgspec
from sqlalchemy import ColumnElement, bindparam, func, select, true, update

from observer.journal.records import Namespace
from observer.limits import MAX_STEP
from observer_server.store import schema, summary
from observer_server.store.database import Transaction
from observer_server.store.lookups import Lookup
from observer_server.store.prepared import Prepared
from observer_server.store.summary import Summaries, Summary

_s, _j, _r = schema.series.c, schema.journals.c, schema.runs.c
_IN_NAMESPACE = (_s.run_id == bindparam("run")) & (_s.namespace == bindparam("namespace"))
_ENTRIES = select(_s.series, _s.name, _s.rank, _s.summary).where(_IN_NAMESPACE)
_NAMED_FROM = Prepared(
    select(_s.series, _s.rank, _s.summary.is_not(None))
    .where(_IN_NAMESPACE, _s.name == bindparam("name"), _s.rank >= bindparam("rank"))
    .order_by(_s.rank)
    .suffix_with("LIMIT 2")
)
_NUMBERS = Lookup(select(_s.name, _s.series).where(_IN_NAMESPACE, _s.rank == bindparam("rank")), _s.name)
_OF_RANK = (_s.rank == bindparam("rank")) & schema.ANY_NAME
_NAMES = select(_s.name).where(_IN_NAMESPACE, _OF_RANK)
_COUNT = select(func.count()).where(_IN_NAMESPACE, _OF_RANK)
_SUMMARIES = select(_s.series, _s.summary, _s.settled).where(_s.run_id == bindparam("run"))
_STORED = Lookup(_SUMMARIES, _s.series)
_SUMMARIZED = _SUMMARIES.where(_OF_RANK, _s.summary.is_not(None))
_UPDATE = Prepared(update(schema.series).where(_s.run_id == bindparam("run"), _s.series == bindparam("number")))
_INSERT = Prepared(schema.series.insert())
_RECENT = select(_j.recent).where(_j.run_id == bindparam("run"), _j.recent.is_not(None)).order_by(_j.started)
# Only unsealed journals have recent summaries, and the index of a rank's journals knows those by their reach.
_UNSEALED = _j.reach == MAX_STEP
_RECENT_OF_RANK = _RECENT.where(_j.rank == bindparam("rank"), _UNSEALED)
_decode_lazily = msgspec.msgpack.Decoder(dict[int, msgspec.Raw]).decode


class Entry(NamedTuple):
    series: int
    name: str
    rank: int
    summary: Summary


def find_numbers(db: Transaction, run_id: str, namespace: Namespace, rank: int, names: Sequence[str]) -> dict[str, int]:
    where = {"run": run_id, "namespace": namespace, "rank": rank}
    return dict(_NUMBERS.rows(db, where, list(zip(names))))


def count_series(db: Transaction, run_id: str, namespace: Namespace, rank: int) -> int:
    return db.scalar(_COUNT, {"run": run_id, "namespace": namespace, "rank": rank}) or 0


def list_names(db: Transaction, run_id: str, namespace: Namespace, rank: int) -> list[str]:
    """Unlike `entries`, these include the series whose points are all superseded."""
    return sorted(db.scalars(_NAMES, {"run": run_id, "namespace": namespace, "rank": rank}))


def add_series(db: Transaction, run_id: str, namespace: Namespace, rank: int, numbers: dict[str, int]) -> None:
    shared = {"run_id": run_id, "namespace": namespace, "rank": rank}
    _INSERT.run_many(db, [{**shared, "name": name, "series": number} for name, number in numbers.items()])


def find_series(
    db: Transaction, run_id: str, namespace: Namespace, name: str, rank: int | None, *, superseded: bool = False
) -> tuple[int, int] | None:
    """The series' number and rank. With no `rank` it is the lowest that has points to show."""
    found = _NAMED_FROM.run(db, {"run": run_id, "namespace": namespace, "name": name, "rank": rank or 0})
    if not found or (rank is not None and found[0][1] != rank):
        return None
    lowest: tuple[int, int] = found[0][:2]
    if rank is not None or superseded or found[0][2] or len(found) == 1:
        return lowest
    return first_with_points(db, run_id, namespace, name, lowest[1]) or lowest


def first_with_points(
    db: Transaction, run_id: str, namespace: Namespace, name: str, rank: int
) -> tuple[int, int] | None:
    """The series' number and rank, at the first rank from this one on where it has visible points."""
    while found := _NAMED_FROM.run(db, {"run": run_id, "namespace": namespace, "name": name, "rank": rank}):
        series, rank, summarized = found[0]
        if summarized or any(series in _decode_lazily(recent) for recent in _recents(db, run_id, rank)):
            return series, rank
        rank += 1
    return None


def _recents(db: Transaction, run_id: str, rank: int) -> Sequence[bytes]:
    return db.scalars(_RECENT_OF_RANK, {"run": run_id, "rank": rank}).all()


def entries(db: Transaction, run_id: str, namespace: Namespace, rank: int | None = None) -> list[Entry]:
    """Every series that has visible points, by name and then rank."""
    where = {"run": run_id, "namespace": namespace, "rank": rank}
    rows = db.execute(_ENTRIES if rank is None else _ENTRIES.where(_OF_RANK), where).all()
    summaries = {series: summary.decode_summary(data) for series, _, _, data in rows if data is not None}
    for recent in db.scalars(_RECENT if rank is None else _RECENT_OF_RANK, where):
        summary.add_all(summaries, summary.decode_summaries(recent))
    found = [
        Entry(series, name, its_rank, summaries[series]) for series, name, its_rank, _ in rows if series in summaries
    ]
    return sorted(found, key=lambda entry: (entry.name, entry.rank))


def find_non_finite(db: Transaction, run_id: str, name_part: str, other_name: str) -> list[Entry]:
    """Return the metrics of all ranks that have a non-finite point, and `name_part` in their name or `other_name`."""
    named = _ENTRIES.where(_s.name.is_not(None), _s.name.icontains(name_part) | (_s.name == other_name))
    rows = db.execute(named, {"run": run_id, "namespace": "metric"}).all()
    summaries = {series: data and summary.decode_summary(data) for series, _, _, data in rows}
    for recent in map(_decode_lazily, db.scalars(_RECENT, {"run": run_id})):
        for series in recent.keys() & summaries.keys():
            summaries[series] = summary.joined(summaries[series], summary.decode_summary(recent[series]))
    entries = (Entry(series, name, rank, summaries[series]) for series, name, rank, _ in rows)
    return [entry for entry in entries if entry.summary and entry.summary.non_finite]


def across_runs(db: Transaction, names: Sequence[str], runs: ColumnElement[bool]) -> dict[tuple[str, str], Summary]:
    """By run id and name: the summary at the lowest rank that has one, in the runs that match a condition."""
    named = select(_s.run_id, _s.name, _s.series, _s.summary).join(schema.runs)
    named = named.where(_s.name.in_(names), _s.namespace == "metric", runs).order_by(_s.rank)
    live = select(_j.run_id, _j.recent).join(schema.runs).where(_j.unsealed == true(), _j.recent.is_not(None), runs)
    recents: dict[str, list[dict[int, msgspec.Raw]]] = {}
    for run_id, recent in db.execute(live.order_by(_j.started)):
        recents.setdefault(run_id, []).append(_decode_lazily(recent))
    found: dict[tuple[str, str], Summary] = {}
    for run_id, name, series, data in db.execute(named).all():
        if (run_id, name) in found:
            continue
        total = None if data is None else summary.decode_summary(data)
        for recent in recents.get(run_id, ()):
            if series in recent:
                total = summary.joined(total, summary.decode_summary(recent[series]))
        if total is not None:
            found[run_id, name] = total
    return found


class Settled(NamedTuple):
    """A series' visible points below a step, unless others have since arrived there together with later ones."""

    below: int
    summary: Summary | None

    @classmethod
    def by_resume(cls, step: int, total: Summary | None) -> "Settled":
        return cls(step if total is None else max(step, total.last_step + 1), total)


_decode_settled = msgspec.msgpack.Decoder(Settled).decode


def stored_summary(db: Transaction, run_id: str, series: int) -> Summary | None:
    rows = _STORED.rows(db, {"run": run_id}, [(series,)])
    return summary.decode_summary(rows[0][1]) if rows and rows[0][1] else None


def absorb(db: Transaction, run_id: str, later: Summaries) -> None:
    """Move one journal's recent summaries into the series rows. The caller clears them on the journal."""
    totals, resettled = dict(later), []
    for series, data, packed in _STORED.rows(db, {"run": run_id}, list(zip(later))):
        totals[series] = summary.joined(data and summary.decode_summary(data), later[series])
        # Such as the system readings that a process takes at step 0, before it resumes.
        if packed is not None and later[series].last_step < (settled := _decode_settled(packed)).below:
            settled = Settled(settled.below, summary.joined(settled.summary, later[series]))
            resettled.append({"run": run_id, "number": series, "settled": summary.encode(settled)})
    rows = [{"run": run_id, "number": number, "summary": summary.encode(total)} for number, total in totals.items()]
    _UPDATE.run_many(db, rows)
    _UPDATE.run_many(db, resettled)


def series_reaching(db: Transaction, run_id: str, rank: int, step: int) -> dict[int, tuple[Summary, Settled | None]]:
    """Move the rank's recent summaries here, and return its series that have visible points at `step` or later."""
    if recents := _recents(db, run_id, rank):
        for recent in recents:
            absorb(db, run_id, summary.decode_summaries(recent))
        of_rank = update(schema.journals).where(_j.run_id == run_id, _j.rank == rank, _UNSEALED)
        db.execute(of_rank.values(recent=None))
    return {
        series: (total, None if settled is None else _decode_settled(settled))
        for series, data, settled in db.execute(_SUMMARIZED, {"run": run_id, "rank": rank})
        if (total := summary.decode_summary(data)).last_step >= step
    }


def store_settled(db: Transaction, run_id: str, step: int, summaries: Iterable[tuple[int, Summary | None]]) -> None:
    """Store the summaries that a resume at `step` leaves."""
    rows = [
        {
            "run": run_id,
            "number": number,
            "summary": total and summary.encode(total),
            "settled": summary.encode(Settled.by_resume(step, total)),
        }
        for number, total in summaries
    ]
    _UPDATE.run_many(db, rows)
