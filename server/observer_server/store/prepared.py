"""Statements that run very often, compiled once and handed straight to the driver.

SQLAlchemy spends about 60 microseconds on each execution, which for a small batch is more than all the rest.
"""

from collections.abc import Callable, Sequence
from operator import itemgetter
from typing import Any

from sqlalchemy import ClauseElement, Select, exc

from observer_server.store.database import Transaction

Bound = dict[str, Any]

_BINARY = {"postgresql": {"binary": True}}


class Prepared:
    """For statements with plain bound values. An INSERT or UPDATE sets the columns that its values name."""

    def __init__(self, statement: ClauseElement) -> None:
        self._statement = statement
        self._selects = isinstance(statement, Select)
        self._compiled: dict[tuple[str, ...], tuple[str, Callable[[Bound], Any]]] = {}

    def run(self, db: Transaction, values: Bound) -> list[tuple[Any, ...]]:
        sql, arrange = self._compiled.get((db.dialect.name, *values)) or self._compile(db, values)
        driver: Any = db.connection.dbapi_connection
        try:
            # As text, PostgreSQL would send a binary column in hexadecimal.
            cursor = driver.execute(sql, arrange(values), **_BINARY.get(db.dialect.name, {}))
            rows: list[tuple[Any, ...]] = cursor.fetchall() if self._selects else []
        except db.dialect.loaded_dbapi.Error as error:
            raise _translated(db, driver, sql, error) from error
        return rows

    def run_many(self, db: Transaction, rows: Sequence[Bound]) -> None:
        """Once for each of the rows, which all name the same values."""
        if not rows:
            return
        sql, arrange = self._compiled.get((db.dialect.name, *rows[0])) or self._compile(db, rows[0])
        driver: Any = db.connection.dbapi_connection
        try:
            driver.cursor().executemany(sql, map(arrange, rows))
        except db.dialect.loaded_dbapi.Error as error:
            raise _translated(db, driver, sql, error) from error

    def _compile(self, db: Transaction, values: Bound) -> tuple[str, Callable[[Bound], Any]]:
        compiled: Any = self._statement.compile(dialect=db.dialect, column_keys=list(values))
        order = compiled.positiontup if compiled.positional else None
        arrange: Callable[[Bound], Any] = dict
        if order is not None:
            arrange = itemgetter(*order) if len(order) > 1 else lambda given: [given[name] for name in order]
        ready = self._compiled[db.dialect.name, *values] = str(compiled), arrange
        return ready


def _translated(db: Transaction, driver: Any, sql: str, error: Any) -> Exception:
    """The error that SQLAlchemy would have raised."""
    dialect = db.dialect
    if dialect.is_disconnect(error, driver, None):
        db.invalidate(error)
    translated: Exception = exc.DBAPIError.instance(sql, None, error, dialect.loaded_dbapi.Error, dialect=dialect)
    return translated
