"""Detailed measurements of single steps: operators, distributions and the like. Their bodies are opaque here."""

import zlib
from collections.abc import Iterator, Sequence
from functools import cache
from typing import Any, NamedTuple

import msgspec
from sqlalchemy import ColumnElement, bindparam, func, select

from observer.journal.records import Sample
from observer.limits import MAX_STEP, MIN_STEP
from observer_server.store import schema
from observer_server.store.database import Transaction, in_lists
from observer_server.store.journals import StoredJournal
from observer_server.store.lookups import Lookup
from observer_server.store.reader import EVERYTHING, RunReader, Window

_s, _j = schema.samples.c, schema.journals.c


class SampleInfo(NamedTuple):
    step: int
    time_ms: int
    journal: int
    position: int
    rank: int
    name: str
    marker: int
    odds: float


SELECT_INFOS = select(*(_s[field] for field in SampleInfo._fields), _s.epoch)
_OF_KIND = (_s.run_id == bindparam("run")) & (_s.kind == bindparam("kind"))
_BODIES = Lookup(select(_s.journal, _s.position, _s.body).where(_OF_KIND), _s.journal, _s.position)


class Loaded[T](NamedTuple):
    info: SampleInfo
    body: T


def add_samples(db: Transaction, run_id: str, journal: StoredJournal, samples: Sequence[Sample]) -> None:
    digest = journal.digest
    shared = {"run_id": run_id, "journal": journal.number, "rank": journal.rank, "epoch": digest.epoch}
    rows = [
        {
            **shared,
            "kind": sample.kind,
            "position": digest.rows + index,
            "name": sample.name,
            "step": sample.step,
            "time_ms": int(sample.time * 1000),
            "marker": sample.marker,
            "odds": sample.odds,
            "body": zlib.compress(sample.body, 3),
        }
        for index, sample in enumerate(samples, 1)
    ]
    digest.rows += len(rows)
    db.execute(schema.samples.insert(), rows)


def list_samples(
    reader: RunReader,
    kind: str,
    window: Window = EVERYTHING,
    *,
    rank: int | None = None,
    marker: int | None = None,
    name: str | None = None,
) -> list[SampleInfo]:
    """The visible samples, of all ranks unless one is named, by step and then time."""
    statement = SELECT_INFOS.where(*_matching(reader, kind, window, rank, marker))
    statement = statement if name is None else statement.where(_s.name == name)
    return sorted(visible_samples(reader, reader.db.execute(statement).all(), window))


def latest_samples(
    reader: RunReader, kind: str, window: Window, count: int, *, rank: int | None, marker: int | None
) -> list[SampleInfo]:
    """The last `count` of what `list_samples` finds, mostly without listing the others."""
    steps = select(_s.step).where(*_matching(reader, kind, window, rank, marker)).order_by(_s.step.desc())
    first = reader.db.scalar(steps.offset(count - 1).limit(1))
    found = [] if first is None else list_samples(reader, kind, window._replace(first=first), rank=rank, marker=marker)
    # There are few samples, or a resume hid some of the last.
    return (found if len(found) >= count else list_samples(reader, kind, window, rank=rank, marker=marker))[-count:]


def sampled_steps(reader: RunReader, kind: str, window: Window, *, rank: int | None, marker: int | None) -> list[int]:
    """The steps of what `list_samples` finds, each once."""
    if _hides_some(reader, window):
        return sorted({info.step for info in list_samples(reader, kind, window, rank=rank, marker=marker)})
    steps = select(_s.step).where(*_matching(reader, kind, window, rank, marker)).distinct()
    return sorted(reader.db.scalars(steps).all())


def visible_samples(reader: RunReader, rows: Sequence[Any], window: Window) -> list[SampleInfo]:
    """Of rows of `SELECT_INFOS`."""
    infos = [SampleInfo._make(row[:-1]) for row in rows]
    if not _hides_some(reader, window):
        return infos
    cuts = cache(reader.visibility.cuts)
    each = zip(infos, rows, strict=True)
    return [info for info, row in each if info.step < cuts(info.journal, info.rank, row[-1]).limit(info.time_ms)]


def list_samples_of_one_rank(
    reader: RunReader, kind: str, window: Window, rank: int | None, marker: int | None
) -> list[SampleInfo]:
    """Without `rank`, those of the lowest that has any. The ranks above it are not listed."""
    if rank is not None:
        return list_samples(reader, kind, window, rank=rank, marker=marker)
    lowest = select(func.min(_s.rank)).where(
        *_matching(reader, kind, window, None, marker), _s.rank > bindparam("above")
    )
    rank = 0
    while rank is not None:
        if found := list_samples(reader, kind, window, rank=rank, marker=marker):
            return found
        rank = reader.db.scalar(lowest, {"above": rank})
    return []


def load_samples[T](
    reader: RunReader, kind: str, infos: Sequence[SampleInfo], body_type: type[T]
) -> Iterator[Loaded[T]]:
    """Decode these samples in order, a few at a time. One whose body is not a `body_type` is left out."""
    decoder = msgspec.msgpack.Decoder(body_type)
    for info, body in _compressed_bodies(reader, kind, infos):
        try:
            yield Loaded(info, decoder.decode(zlib.decompress(body)))
        except (msgspec.DecodeError, ValueError, RecursionError):
            continue


def load_openings(reader: RunReader, kind: str, infos: Sequence[SampleInfo], size: int) -> Iterator[Loaded[bytes]]:
    """The first `size` bytes of each body. The rest is not unpacked."""
    for info, body in _compressed_bodies(reader, kind, infos):
        yield Loaded(info, zlib.decompressobj().decompress(body, size))


def _compressed_bodies(reader: RunReader, kind: str, infos: Sequence[SampleInfo]) -> Iterator[tuple[SampleInfo, bytes]]:
    for some in in_lists(infos):
        keys = [(info.journal, info.position) for info in some]
        rows = _BODIES.rows(reader.db, {"run": reader.run.id, "kind": kind}, keys)
        bodies = {(journal, position): body for journal, position, body in rows}
        yield from ((info, bodies[info.journal, info.position]) for info in some)


def _hides_some(reader: RunReader, window: Window) -> bool:
    return reader.run.digest.resumes > 0 and not window.superseded


def _matching(
    reader: RunReader, kind: str, window: Window, rank: int | None, marker: int | None
) -> Iterator[ColumnElement[bool]]:
    yield from (_s.run_id == reader.run.id, _s.kind == kind)
    if (window.first, window.last) != (MIN_STEP, MAX_STEP):
        # The index by step holds every rank. Where one rank's journals have fewer rows, adding 0 keeps SQLite on those.
        is_wide = rank is not None and (window.last - window.first) * reader.run.digest.world_size > reader.run.steps
        yield (_s.step + 0 if is_wide else _s.step).between(window.first, window.last)
    if rank is not None:
        # By journal, which is in the key, so that the other ranks' rows are not visited.
        yield _s.journal.in_(select(_j.journal).where(_j.run_id == reader.run.id, _j.rank == rank))
    if marker is not None:
        yield _s.marker == marker
