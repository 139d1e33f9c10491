"""PostgreSQL connections that work behind a transaction pooler, and that time out when the server is frozen.

The store keeps no session state: its locks, cursors and settings all end with their transaction.
"""

import time
from collections.abc import Callable
from typing import Any

import psycopg
from psycopg.abc import PQGen
from sqlalchemy import URL, Engine, create_engine, event

RESPONSE_TIMEOUT_S = 5
# After a connection attempt has timed out, queued requests fail at once instead of each waiting in turn.
_FAIL_FAST_S = 1.0
# All are libpq's own, so a pooler has none to reject. The keepalives detect a host that vanished.
_DEFAULT_PARAMETERS = {
    "keepalives_idle": 10,
    "keepalives_interval": 5,
    "keepalives_count": 4,
    "tcp_user_timeout": 30_000,
}


def create_postgres_engine(url: URL) -> Engine:
    engine = create_engine(url.set(drivername="postgresql+psycopg"), pool_size=16, max_overflow=8, pool_pre_ping=True)
    event.listen(engine, "do_connect", _Connector().connect)
    return engine


class _Connection(psycopg.Connection[Any]):
    """A statement may run for any time, as a migration does, provided that the server still answers others."""

    is_server_responsive: Callable[[], bool]

    def wait[T](self, gen: PQGen[T], *arguments: Any, **options: Any) -> T:
        return super().wait(self._abort_when_frozen(gen), *arguments, **options)

    def _abort_when_frozen[T](self, operation: PQGen[T]) -> PQGen[T]:
        """psycopg resumes `operation` whenever the socket is ready, and with a false value at each poll interval."""
        silent_since = None
        try:
            state = next(operation)
            while True:
                if ready := (yield state):
                    silent_since = None
                elif silent_since is None:
                    silent_since = time.monotonic()
                elif time.monotonic() - silent_since > RESPONSE_TIMEOUT_S:
                    # Only pings run in autocommit mode, and those are never slow.
                    if self.autocommit or not self.is_server_responsive():
                        self.pgconn.finish()
                        raise psycopg.errors.ConnectionTimeout(f"it did not answer within {RESPONSE_TIMEOUT_S} s")
                    silent_since = None
                state = operation.send(ready)
        except StopIteration as stop:
            result: T = stop.value
            return result


class _Connector:
    def __init__(self) -> None:
        self._fail_until = 0.0

    def connect(self, _dialect: object, _record: object, arguments: list[Any], given: dict[str, Any]) -> _Connection:
        defaults = _DEFAULT_PARAMETERS | {"connect_timeout": RESPONSE_TIMEOUT_S}
        parameters = defaults | given | {"client_encoding": "UTF8"}
        connection = self._open(arguments, parameters)
        connection.is_server_responsive = lambda: self._probe_server(arguments, parameters)
        return connection

    def _open(self, arguments: list[Any], parameters: dict[str, Any]) -> _Connection:
        if time.monotonic() < self._fail_until:
            raise psycopg.errors.ConnectionTimeout("connection timeout expired")
        try:
            connection = _Connection.connect(*arguments, **parameters)
            try:
                connection.autocommit = True
                row = connection.execute("SELECT pg_backend_pid()").fetchone()
            except BaseException:
                connection.close()
                raise
        except psycopg.errors.ConnectionTimeout:
            self._fail_until = time.monotonic() + _FAIL_FAST_S
            raise
        # A pooler invents the process id of its handshake. Behind one, the next transaction may run in another
        # session, which lacks this one's prepared statements or has others of the same name.
        if row != (connection.info.backend_pid,):
            connection.prepare_threshold = None
        connection.autocommit = False
        return connection

    def _probe_server(self, arguments: list[Any], parameters: dict[str, Any]) -> bool:
        try:
            self._open(arguments, parameters).close()
        except psycopg.OperationalError as error:
            # A rejection, as at `max_connections`, is an answer too.
            return "FATAL:" in str(error)
        return True
