"""Finds journals' chunks in a range of steps."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from sqlalchemy import bindparam, func, literal_column, select

from observer_server.store import schema
from observer_server.store.database import Transaction
from observer_server.store.lookups import Lookup

_c = schema.chunks.c


class ChunkRow(NamedTuple):
    journal: int
    series: int
    position: int
    epoch: int
    points: int
    min_step: int
    max_step: int
    min_time_ms: int
    max_time_ms: int
    summary: bytes
    outline_shift: Any
    """None for a chunk that has no outline."""
    data: bytes = b""
    """The points or the outline, where the query asked for them."""


def find_chunks(db: Transaction, query: Lookup, journals: Iterable[int], where: dict[str, Any]) -> list[ChunkRow]:
    """By journal, series and position. `where` has run, series, first and last."""
    return [ChunkRow(*row) for row in sorted(query.rows(db, where, list(zip(journals))))]


_BEGUN = select(*(_c[field] for field in ChunkRow._fields[:-1])).where(
    _c.run_id == bindparam("run"), _c.min_step <= bindparam("last")
)
# Hiding the column keeps the database on the key. The index by last step would take it through every series' chunks.
_OF_SERIES = _BEGUN.where(
    _c.series == bindparam("series"), func.coalesce(_c.max_step, literal_column("0")) >= bindparam("first")
)

OF_ALL_SERIES = Lookup(_BEGUN.where(_c.max_step >= bindparam("first")), _c.journal)
OF_SERIES = Lookup(_OF_SERIES, _c.journal)
WITH_DATA = Lookup(_OF_SERIES.add_columns(_c.data), _c.journal)
# A chunk too small for an outline comes whole, which saves a query for each journal.
WITH_BRIEF = Lookup(_OF_SERIES.add_columns(func.coalesce(_c.outline, _c.data)), _c.journal)
