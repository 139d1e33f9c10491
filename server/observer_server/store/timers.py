"""The latest timer totals of each journal."""

import msgspec
from sqlalchemy import func, select

from observer.journal.records import TimerTotal
from observer_server.store import schema
from observer_server.store.database import Transaction, upsert
from observer_server.store.journals import StoredJournal
from observer_server.store.resumes import get_latest_rerun_time

_j, _t = schema.journals.c, schema.timers.c


def save_timers(db: Transaction, run_id: str, journal: StoredJournal, totals: list[TimerTotal]) -> None:
    row = {"run_id": run_id, "journal": journal.number, "rank": journal.rank, "data": msgspec.msgpack.encode(totals)}
    upsert(db, schema.timers, row)


def load_timers(db: Transaction, run_id: str, rank: int | None) -> list[TimerTotal]:
    """The totals of every process that `rank` has had since a rerun; by default the lowest rank with timers."""
    if rank is None:
        rank = db.scalar(select(func.min(_t.rank)).where(_t.run_id == run_id))
    start_time = max(0.0, get_latest_rerun_time(db, run_id, rank or 0))
    current = select(_j.journal).where(_j.run_id == run_id, _j.rank == rank, _j.started >= start_time)
    stored = db.scalars(select(_t.data).where(_t.run_id == run_id, _t.journal.in_(current)))
    return [total for data in stored for total in msgspec.msgpack.decode(data, type=list[TimerTotal])]
