"""The check behind /readyz."""

import asyncio

from observer_server.errors import DatabaseUnavailableError
from observer_server.store.database import Database

TIMEOUT_S = 3.0


class ReadinessProbe:
    """Concurrent checks share one ping, which runs outside the request threads: a frozen database blocks those."""

    def __init__(self, database: Database) -> None:
        self._database = database
        self._ping: asyncio.Task[DatabaseUnavailableError | None] | None = None

    async def check(self) -> None:
        if self._ping is None or self._ping.done():
            self._ping = asyncio.create_task(asyncio.to_thread(self._get_ping_error))
        done, _ = await asyncio.wait([self._ping], timeout=TIMEOUT_S)
        if not done:
            raise DatabaseUnavailableError(f"it did not answer within {TIMEOUT_S:g} s")
        if error := done.pop().result():
            raise error

    def _get_ping_error(self) -> DatabaseUnavailableError | None:
        """Returned and not raised, because every caller may have timed out by then."""
        try:
            self._database.ping()
        except DatabaseUnavailableError as error:
            return error
        return None
