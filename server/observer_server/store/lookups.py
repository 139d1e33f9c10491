"""Finds many rows of one run by their keys."""

from collections.abc import Sequence
from typing import Any

from sqlalchemy import (
    ARRAY,
    BigInteger,
    ColumnElement,
    Select,
    Text,
    bindparam,
    cast,
    func,
    literal_column,
    select,
    true,
)

from observer_server.store.database import Transaction
from observer_server.store.prepared import Bound, Prepared


class Lookup:
    """Goes to the index once for each key.

    Given IN lists, PostgreSQL reads all the rows of a run that it takes for small, and SQLite tries every combination.
    """

    def __init__(self, statement: Select[Any], *key: ColumnElement[Any]) -> None:
        self._names = [f"key{index}" for index in range(len(key))]
        named = dict(zip(self._names, key, strict=True))
        self._one = Prepared(statement.where(*(column == bindparam(name) for name, column in named.items())))
        arrays = (cast(bindparam(name), ARRAY(_plain_type(column))) for name, column in named.items())
        keys = func.unnest(*arrays).table_valued(*named).render_derived("wanted")
        # The offset keeps the planner from making this a join, which it could turn round.
        of_key = statement.where(*(column == keys.c[name] for name, column in named.items()))
        found = of_key.offset(literal_column("0")).lateral("found")
        self._all = Prepared(select(found).select_from(keys.join(found, true())))

    def rows(self, db: Transaction, where: Bound, keys: Sequence[Sequence[Any]]) -> list[tuple[Any, ...]]:
        """In no particular order. A key that has no row is left out."""
        if db.dialect.name == "sqlite" or len(keys) <= 1:
            return [row for key in keys for row in self._one.run(db, where | dict(zip(self._names, key, strict=True)))]
        columns = map(list, zip(*keys, strict=True))
        return self._all.run(db, where | dict(zip(self._names, columns, strict=True)))


def _plain_type(column: ColumnElement[Any]) -> Text | BigInteger:
    return Text() if column.type.python_type is str else BigInteger()
