"""Journals written record by record, with chosen times, and a service without HTTP to take them."""

import struct
import uuid

import pytest

from observer.journal import records
from observer.journal.courier import Piece
from observer.journal.framing import frame


class ScriptedJournal:
    def __init__(self, run, started, clock_offset=None, **header):
        """`clock_offset` is what its sender has measured."""
        self.clock_offset = clock_offset
        self.run, self.id = run, uuid.uuid4().hex
        self.pending = [
            records.encode(records.Header(run=run, journal=self.id, started=started, **{"project": "p", **header}))
        ]
        self.offset = 0
        self._key_sets = {}
        self._epoch = 0

    def add(self, record):
        self.pending.append(records.encode(record))
        return self

    def log(self, step, time, values, namespace="metric"):
        key = (namespace, *values)
        if key not in self._key_sets:
            self._key_sets[key] = len(self._key_sets)
            self.add(records.Keys(self._key_sets[key], namespace, list(values)))
        numbers = struct.pack(f"<{len(values)}d", *values.values())
        self.pending.append(
            frame(records.VALUES_KIND, records.VALUES_PREFIX.pack(self._key_sets[key], step, time) + numbers)
        )
        return self

    def net(self, step, time, seconds, odds=1, marker=0, **more):
        given = {"seconds": seconds, "odds": odds, "marker": marker, **more}
        return self.log(step, time, {name: given.get(name, float("nan")) for name in records.NET_COLUMNS}, "net")

    def resume(self, step, time):
        self._epoch += 1
        return self.add(records.Resume(self._epoch, step, time))

    def end(self, time, status="finished", error=None):
        return self.add(records.End(time, status, error))

    def deliver(self, service, count=None, clock=None):
        """Send the next `count` records, or all."""
        count = len(self.pending) if count is None else count
        data, self.pending = b"".join(self.pending[:count]), self.pending[count:]
        if data:
            position = {"run": self.run, "journal": self.id, "segment": 0, "offset": self.offset}
            piece = Piece(**position, data=data, complete=True, clock=clock, clock_offset=self.clock_offset)
            self.offset += len(data)
            assert service.ingestor.ingest(piece).offset == self.offset


@pytest.fixture
def service(database_url):
    """No thread of it runs, so the test says when to seal. SQLite gets the variable limit of a stock build."""
    import sqlite3

    from sqlalchemy import event
    from sqlalchemy.pool import Pool

    from observer_server.service import open_service
    from observer_server.settings import Settings

    def limit(connection, _):
        if isinstance(connection, sqlite3.Connection):
            connection.setlimit(sqlite3.SQLITE_LIMIT_VARIABLE_NUMBER, 32766)

    event.listen(Pool, "connect", limit)
    with open_service(Settings(database_url=database_url)) as opened:
        yield opened
    event.remove(Pool, "connect", limit)
