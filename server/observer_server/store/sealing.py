"""Turns a journal's batches into per-series chunks.

The work is done outside any write transaction and then swapped in at once, so ingest hardly waits, a crash leaves
the batches as they were, and of two replicas that seal the same batches one simply loses.
"""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple
from zlib import crc32

from sqlalchemy import bindparam, delete, select, true

from observer_server.errors import BusyError
from observer_server.store import catalog, chunks, schema, summary
from observer_server.store.chunks import FULL_CHUNK_POINTS, ChunkEncoder
from observer_server.store.database import Database, Transaction
from observer_server.store.journals import StoredJournal, find_journal, save_journal
from observer_server.store.points import Batch, join
from observer_server.store.prepared import Prepared
from observer_server.store.runs import LOST_AFTER_S, find_run

# Reads go through every unsealed batch, and sealing costs a chunk for every series: these balance the two.
_SEAL_AT_BATCHES = 128
_SEAL_AT_POINTS = 1 << 20
_MAX_POINTS_AT_ONCE = 2 << 20
_MAX_TAIL_POINTS = 4 << 20
_MERGE_FAN_IN = 8
_MAX_POINTS_REWRITTEN = 8 << 20
# A chunk's position is its first batch's, shifted to leave room for the chunks that one seal splits into.
_POSITION_SHIFT = 16

_b, _c, _j = schema.batches.c, schema.chunks.c, schema.journals.c
_BATCHES_OF = (_b.run_id == bindparam("run")) & (_b.journal == bindparam("number"))
_SIZES = Prepared(select(_b.position, _b.points).where(_BATCHES_OF).order_by(_b.position))
_UP_TO = _BATCHES_OF & (_b.position <= bindparam("last"))
_BATCHES = Prepared(select(_b.epoch, _b.position, _b.data).where(_UP_TO).order_by(_b.position))
_DELETE_BATCHES = Prepared(delete(schema.batches).where(_UP_TO))
_CHUNKS_OF = (_c.run_id == bindparam("run")) & (_c.journal == bindparam("number"))
_GROWING = Prepared(
    select(_c.series, _c.position, _c.points).where(_CHUNKS_OF, _c.growing == true(), _c.epoch == bindparam("epoch"))
)
_DELETE_CHUNKS = Prepared(
    delete(schema.chunks).where(_CHUNKS_OF, _c.series == bindparam("of"), _c.position >= bindparam("first"))
)
_DUE = (
    select(_j.run_id, _j.journal_id).where(_j.unsealed == true(), _j.seal_due <= bindparam("now")).order_by(_j.seal_due)
)
_INSERT_BATCH, _INSERT_CHUNKS = Prepared(schema.batches.insert()), Prepared(schema.chunks.insert())


def add_batch(db: Transaction, run_id: str, journal: StoredJournal, batch: Batch) -> None:
    digest = journal.digest
    digest.rows += 1
    digest.tail_batches += 1
    digest.tail_points += len(batch.value)
    row = {"journal": journal.number, "position": digest.rows, "epoch": digest.epoch, "points": len(batch.value)}
    _INSERT_BATCH.run(db, {"run_id": run_id, **row, "data": batch.encode()})


def check_room(journal: StoredJournal) -> None:
    if journal.digest.tail_points > _MAX_TAIL_POINTS:
        raise BusyError("this run's earlier points are still being compressed")


def schedule(journal: StoredJournal, now: float, *, just_ended: bool) -> bool:
    """Set when the journal is sealed: at once if it just ended or its tail is long, else when it falls silent."""
    digest = journal.digest
    # Writers that started together would all be sealed in the same second, so each has a length of its own.
    its_length = _SEAL_AT_BATCHES * (0.75 + crc32(journal.id.encode()) / 2**33)
    long = digest.tail_batches >= its_length or digest.tail_points >= _SEAL_AT_POINTS
    at_once = long or just_ended
    journal.seal_due = min(now, journal.seal_due or now) if at_once else now + LOST_AFTER_S
    return journal.unsealed and at_once


def journals_due(db: Transaction, now: float) -> list[tuple[str, str]]:
    return [(run_id, journal_id) for run_id, journal_id in db.execute(_DUE, {"now": now})]


class _Sealed(NamedTuple):
    incarnation: int
    last_position: int
    batches: int
    points: int
    replaced: list[dict[str, int]]
    rows: list[dict[str, Any]]


def seal(database: Database, run_id: str, journal_id: str, now: float) -> None:
    """Seal the journal's oldest batches, up to a bounded number of points."""
    with database.read() as db:
        sealed = _prepare(db, run_id, journal_id)
    if sealed is not None:
        database.write(lambda db: _swap_in(db, run_id, journal_id, sealed, now))


def _prepare(db: Transaction, run_id: str, journal_id: str) -> _Sealed | None:
    run, found = find_run(db, run_id), find_journal(db, run_id, journal_id)
    if run is None or found is None:
        return None
    journal = found[0]
    where = {"run": run_id, "number": journal.number}
    last = count = points = 0
    for position, size in _SIZES.run(db, where):
        if count and points + size > _MAX_POINTS_AT_ONCE:
            break
        last, count, points = position, count + 1, points + size
    if not count:
        return None
    final = journal.has_ended and count == journal.digest.tail_batches
    encoder, replaced = ChunkEncoder(run_id, journal.number), []
    for epoch, group in groupby(_BATCHES.run(db, {**where, "last": last}), key=itemgetter(0)):
        rows = list(group)
        batch = Batch.merge([Batch.decode(data) for _, _, data in rows])
        growing = _GROWING.run(db, {**where, "epoch": epoch})
        merges = dict(_choose_merges(batch, growing, final=final, turn=last))
        keys = [(journal.number, series, position) for series, positions in merges.items() for position in positions]
        earlier = dict(chunks.load(db, run_id, keys))
        for series, new in batch.each_series():
            positions = merges.get(series, [])
            parts = [chunks.decode(earlier.pop((journal.number, series, position))) for position in positions]
            first = positions[0] if positions else rows[0][1] << _POSITION_SHIFT
            encoder.add(series, first, epoch, join([*parts, new]))
            if positions:
                replaced.append({"of": series, "first": first})
    return _Sealed(run.incarnation, last, count, points, replaced, encoder.rows())


def _choose_merges(batch: Batch, growing: Any, *, final: bool, turn: int) -> Iterator[tuple[int, list[int]]]:
    """For each series, the positions of its latest small chunks that the new points should join.

    Chunks of like size merge in eights, so a point is rewritten only a few times on its way into a full chunk.
    """
    small: dict[int, list[tuple[int, int]]] = {}
    for series, position, size in sorted(growing, reverse=True):
        small.setdefault(series, []).append((position, size))
    sizes = list(zip(batch.series.tolist(), (batch.bounds[1:] - batch.bounds[:-1]).tolist(), strict=True))
    # A wide run cannot merge every series in one seal, so they take turns at being first.
    start = turn * 7919 % len(sizes)
    allowance = _MAX_POINTS_REWRITTEN
    for series, new in sizes[start:] + sizes[:start]:
        positions, total = [], new
        for position, size in small.get(series, ()):
            if size > 2 * total and not final:
                break
            positions.append(position)
            total += size
        worthwhile = final or len(positions) + 1 >= _MERGE_FAN_IN or total >= FULL_CHUNK_POINTS
        # Small chunks must stay the newest of their series, so they are never left behind a full one.
        if positions and (new >= FULL_CHUNK_POINTS or (worthwhile and allowance > 0)):
            allowance -= total
            yield series, positions[::-1]


def _swap_in(db: Transaction, run_id: str, journal_id: str, sealed: _Sealed, now: float) -> None:
    run, found = find_run(db, run_id, lock=True), find_journal(db, run_id, journal_id)
    if run is None or found is None or run.incarnation != sealed.incarnation:
        return
    journal, recent = found
    where = {"run": run_id, "number": journal.number}
    if sum(position <= sealed.last_position for position, _ in _SIZES.run(db, where)) != sealed.batches:
        return
    _DELETE_BATCHES.run(db, {**where, "last": sealed.last_position})
    _DELETE_CHUNKS.run_many(db, [{**where, **replaced} for replaced in sealed.replaced])
    _INSERT_CHUNKS.run_many(db, sealed.rows)
    if recent is not None:
        catalog.absorb(db, run_id, summary.decode_summaries(recent))
    journal.digest.tail_batches -= sealed.batches
    journal.digest.tail_points -= sealed.points
    steps = [
        *(journal.digest.sealed_steps or ()),
        *(row[end] for row in sealed.rows for end in ("min_step", "max_step")),
    ]
    journal.digest.sealed_steps = min(steps), max(steps)
    journal.seal_due = 0.0
    schedule(journal, now, just_ended=journal.has_ended)
    save_journal(db, run_id, journal, None)
