"""Parts of a run whose size does not grow with the run."""

from sqlalchemy import func, select

from observer.journal.records import Namespace
from observer.limits import MAX_STEP, MIN_STEP
from observer_server.store import catalog, schema
from observer_server.store.catalog import Entry
from observer_server.store.reader import EVERYTHING, RunReader, Window
from observer_server.store.samples import SELECT_INFOS, SampleInfo, visible_samples

_STRETCHES = 5
_STRETCH_POINTS = 20_000

_c, _j, _s, _series = schema.chunks.c, schema.journals.c, schema.samples.c, schema.series.c


def lowest_entries(reader: RunReader, namespace: Namespace) -> list[Entry]:
    """Entries among which is each name's at its lowest rank. Where one rank has every name, no other is read."""
    db, run = reader.db, reader.run
    if run.digest.world_size > 1:
        counted = select(func.min(_series.rank), func.count(_series.name.distinct()))
        rank, names = db.execute(counted.where(_series.run_id == run.id, _series.namespace == namespace)).one()
        if len(found := catalog.entries(db, run.id, namespace, rank)) == names:
            return found
    return catalog.entries(db, run.id, namespace)


def stretches(reader: RunReader, entry: Entry) -> list[Window]:
    """The whole of a short series. Of a long one: its start, its end, and even stretches between."""
    count, last = entry.summary.count, entry.summary.last_step
    if count <= 2 * _STRETCHES * _STRETCH_POINTS:
        return [EVERYTHING]
    of_rank = select(_j.journal).where(_j.run_id == reader.run.id, _j.rank == entry.rank)
    sealed = (_c.run_id == reader.run.id, _c.journal.in_(of_rank), _c.series == entry.series)
    first = reader.db.scalar(select(func.min(_c.min_step)).where(*sealed))
    width = 0 if first is None else (last - first) * _STRETCH_POINTS // count
    if first is None or width < 1:
        return [EVERYTHING]
    starts = [first + (last - width - first) * index // (_STRETCHES - 1) for index in range(_STRETCHES)]
    between = [Window(start, start + width) for start in starts[1:-1]]
    return [Window(MIN_STEP, first + width), *between, Window(starts[-1], MAX_STEP)]


def outer_samples(
    reader: RunReader, kind: str, rank: int, limit: int, window: Window = EVERYTHING, *, earliest: bool = False
) -> list[SampleInfo]:
    """The visible ones of the latest (or earliest) `limit` samples that a rank recorded in the window, by step."""
    of_rank = select(_j.journal).where(_j.run_id == reader.run.id, _j.rank == rank)
    found: list[SampleInfo] = []
    for journal in reader.db.scalars(of_rank.order_by(_j.started if earliest else _j.started.desc())).all():
        statement = (
            SELECT_INFOS.where(_s.run_id == reader.run.id, _s.kind == kind, _s.journal == journal)
            # Adding 0 keeps SQLite on the key, which is in this order and holds no other rank's rows.
            .where((_s.step + 0).between(window.first, window.last))
            .order_by(_s.position if earliest else _s.position.desc())
            .limit(limit - len(found))
        )
        found += visible_samples(reader, reader.db.execute(statement).all(), window)
        if len(found) >= limit:
            break
    return sorted(found)
