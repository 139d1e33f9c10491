"""The service without HTTP: the store, ingest, and the threads that tend them."""

import contextlib
import os
import time
from collections.abc import Callable, Iterator

from observer.attempts import remove_marks
from observer.journal.segments import journals_root
from observer_server.background import Worker
from observer_server.disk_reserve import DiskReserve
from observer_server.errors import BusyError, DiskFullError, InsufficientStorageError, ServiceError, StartupError
from observer_server.ingest.follower import Follower
from observer_server.ingest.ingestor import Ingestor
from observer_server.ingest.pacing import Pacer
from observer_server.ingest.sealer import Sealer
from observer_server.ownership import owning
from observer_server.settings import Settings
from observer_server.store import runs
from observer_server.store.database import Database, Transaction
from observer_server.store.journals import ranks_from
from observer_server.store.migrate import migrate
from observer_server.store.reader import RunReader

_FOLLOW_INTERVAL_S = 0.25
_SEAL_INTERVAL_S = 1.0
_CATCH_UP_S = 2.0
_RESERVE_INTERVAL_S = 1.0


class Service:
    def __init__(self, settings: Settings, database: Database, clock: Callable[[], float] = time.time) -> None:
        self.settings, self.database, self.clock = settings, database, clock
        self.sealer = Sealer(database, clock)
        self.sealing = Worker("sealer", self.sealer.seal_due, _SEAL_INTERVAL_S)
        self.pacer = Pacer(time.monotonic())
        self.ingestor = Ingestor(database, self.sealing.wake, clock)
        # Either a data directory or its `journals` folder may be named.
        extra = [str(path) if path.name == "journals" else journals_root(str(path)) for path in settings.journals]
        roots = [journals_root(str(settings.dir)), *map(os.path.abspath, extra)]
        self._data_dirs = [os.path.dirname(root) for root in roots]
        self.follower = Follower(roots, database, self.ingestor)
        self.workers = [self.sealing, Worker("follower", self._follow, _FOLLOW_INTERVAL_S)]
        """Add to these before `tending` starts them."""
        self._reserve = DiskReserve(settings.dir)
        if settings.uses_sqlite:
            self.workers.append(Worker("reserve", self._reserve.replenish, _RESERVE_INTERVAL_S))

    @contextlib.contextmanager
    def tending(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            for worker in self.workers:
                worker.start()
                stack.callback(worker.stop)
            yield

    def catch_up(self, run_id: str | None) -> list[str]:
        """Returns why any local journals could not be ingested. One that is known to be of `run_id` raises instead."""
        try:
            return self.follower.catch_up(run_id, _CATCH_UP_S)
        except DiskFullError as error:
            raise InsufficientStorageError(f"local journals cannot be ingested: {error}") from error

    @contextlib.contextmanager
    def reading(self, run_id: str | None = None) -> Iterator[Transaction]:
        """A snapshot that includes all that local runs have journalled. Raises `BacklogError` until there is one."""
        self.catch_up(run_id)
        with self.database.read() as db:
            yield db

    @contextlib.contextmanager
    def reading_run(self, run_id: str) -> Iterator[RunReader]:
        with self.reading(run_id) as db:
            yield RunReader(db, runs.get_run(db, run_id))

    def delete_run(self, run_id: str) -> None:
        # The deletion also covers journals that are not ingested yet, so it only needs the run to exist.
        with self.database.read() as db:
            is_stored = runs.find_run(db, run_id) is not None
        with contextlib.suppress(ServiceError) if is_stored else contextlib.nullcontext():
            self.catch_up(run_id)

        ranks: set[int] = set()

        def delete(db: Transaction) -> None:
            ranks.update(ranks_from(db, run_id, 0))
            runs.delete_run(db, run_id, self.clock())

        is_deleted = False
        try:
            self.database.write(delete)
            is_deleted = True
            self.database.release_space()
        except DiskFullError:
            # Deleting, and shrinking the file, both write to the log before they free anything.
            try:
                self.database.write_exclusively(None if is_deleted else delete, self._reserve.lending())
            except DiskFullError as error:
                raise InsufficientStorageError(f"cannot delete run {run_id!r}: the store's disk is full") from error
        for data_dir in self._data_dirs:
            remove_marks(data_dir, run_id, ranks)

    def _follow(self) -> bool:
        # A live writer always has a little more. Going straight back for it would commit once for every record.
        before = self.ingestor.bytes_committed
        return self.follower.poll() and self.ingestor.bytes_committed - before > 1 << 20


@contextlib.contextmanager
def open_service(settings: Settings, clock: Callable[[], float] = time.time) -> Iterator[Service]:
    """Take the store and migrate it. Raises `StartupError` if that cannot be done."""
    with contextlib.ExitStack() as stack:
        if settings.uses_sqlite:
            stack.enter_context(owning(settings.dir))
        try:
            database = Database(settings.database)
            stack.callback(database.close)
            migrate(database)
        except BusyError as error:
            raise StartupError(str(error)) from error
        yield Service(settings, database, clock)
