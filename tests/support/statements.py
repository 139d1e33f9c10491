"""Sees every statement that the store runs, whether through SQLAlchemy or straight on the driver."""

import pytest
from sqlalchemy import Engine, event

from observer_server.store.prepared import Prepared


@pytest.fixture
def statements(monkeypatch):
    """Their texts so far, one for each row of a statement that runs on many."""
    seen, run, run_many = [], Prepared.run, Prepared.run_many

    def note(connection, cursor, statement, parameters, context, many):
        seen.extend([statement] * (len(parameters) if many else 1))

    def note_one(prepared, db, values):
        seen.append(str(prepared._statement))
        return run(prepared, db, values)

    def note_many(prepared, db, rows):
        seen.extend([str(prepared._statement)] * len(rows))
        run_many(prepared, db, rows)

    monkeypatch.setattr(Prepared, "run", note_one)
    monkeypatch.setattr(Prepared, "run_many", note_many)
    event.listen(Engine, "before_cursor_execute", note)
    yield seen
    event.remove(Engine, "before_cursor_execute", note)
