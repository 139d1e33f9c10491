"""Connections and transactions, and all that differs between SQLite and PostgreSQL."""

import contextlib
import functools
import os
import queue
import shutil
import sqlite3
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import AbstractContextManager
from typing import Any

from sqlalchemy import Connection, Engine, Insert, Table, create_engine, event, exc, make_url, select
from sqlalchemy.dialects import postgresql, sqlite

from observer_server.errors import BusyError, DatabaseUnavailableError, DiskFullError, StartupError
from observer_server.store import schema
from observer_server.store.sqlite_files import SqliteFiles

Transaction = Connection
"""What the layers above pass back into the store's functions, without using it themselves."""
_Work = Callable[[Transaction], Any]

# More only take the interpreter from each other: eight store a quarter less than four.
_POSTGRES_WRITERS = 4
_GROUP_SIZE = 256
_CROWD = 4
_GATHER_SLICE_S = 0.004
_GATHER_SLICES = 6
_IN_LIST_SIZE = 500
_READ_ONLY = "25006"
# An exceeded quota is reported as a failed write.
_NO_SPACE_CODES = (sqlite3.SQLITE_FULL, sqlite3.SQLITE_IOERR_WRITE, sqlite3.SQLITE_IOERR_SHMSIZE)
# The database file may lag its log by this share of the free space, which is less than the disk reserve takes.
_MAX_DEFERRED_GROWTH_SHARE = 1 / 16
_VACUUM_SLICE_PAGES = 4096
# A moved page also rewrites the pages that refer to it.
_LOG_BYTES_PER_MOVED_PAGE = 4 * 4096


def in_lists[T](values: Sequence[T]) -> Iterator[Sequence[T]]:
    """Slices that are short enough for an IN clause in any SQLite build."""
    return (values[start : start + _IN_LIST_SIZE] for start in range(0, len(values), _IN_LIST_SIZE))


def insert_if_absent(db: Transaction, table: Table, values: dict[str, Any]) -> bool:
    return db.execute(_build_insert(db.dialect.name, table, None), values).rowcount == 1


def upsert(db: Transaction, table: Table, values: dict[str, Any]) -> None:
    db.execute(_build_insert(db.dialect.name, table, tuple(values)), values)


@functools.cache
def _build_insert(dialect: str, table: Table, updated_columns: tuple[str, ...] | None) -> Insert:
    """On a conflict it sets `updated_columns`, or with None does nothing. Building it costs more than running it."""
    statement = (sqlite.insert if dialect == "sqlite" else postgresql.insert)(table)
    if updated_columns is None:
        return statement.on_conflict_do_nothing().execution_options(preserve_rowcount=True)
    changed = {name: statement.excluded[name] for name in updated_columns if name not in table.primary_key.columns}
    return statement.on_conflict_do_update(index_elements=list(table.primary_key), set_=changed)


class Database:
    """Reads see one snapshot. A write is a function of a transaction; its result comes once it is durable."""

    def __init__(self, url: str) -> None:
        self.engine = make_engine(url)
        self.is_sqlite = self.engine.dialect.name == "sqlite"
        self._writer = _SqliteWriter(self.engine) if self.is_sqlite else _PostgresWriters(self.engine)
        self._snapshots = self.engine
        if not self.is_sqlite:
            self._snapshots = self.engine.execution_options(isolation_level="REPEATABLE READ")

    @contextlib.contextmanager
    def read(self) -> Iterator[Transaction]:
        if isinstance(self._writer, _SqliteWriter):
            # A new connection would create an empty database at the path of a deleted one.
            self._writer.files.check()
        with _outages_as_busy(), self._snapshots.connect() as db, db.begin():
            if self.is_sqlite:
                _driver(db).execute("BEGIN")
            yield db

    def submit[T](self, work: Callable[[Transaction], T]) -> Future[T]:
        return self._writer.submit(work)

    def write[T](self, work: Callable[[Transaction], T]) -> T:
        return self.submit(work).result()

    def write_exclusively(self, work: _Work | None, space: AbstractContextManager[None]) -> None:
        """Commit any `work` and shrink the SQLite file within `space`. No other write can use up what that frees."""
        assert isinstance(self._writer, _SqliteWriter)
        self._writer.write_exclusively(work, space)

    def watch_file_size(self) -> None:
        """From now on, as after a write, it is an error if anything but SQLite resizes the SQLite file."""
        assert isinstance(self._writer, _SqliteWriter)
        with self._writer.files.changing():
            pass

    def ping(self) -> None:
        try:
            with self.read() as db:
                db.execute(select(schema.runs.c.run_id).limit(1))
        except exc.DBAPIError as error:
            raise DatabaseUnavailableError(_describe_cause(error)) from error

    def release_space(self) -> None:
        """Give freed pages back to the file system. PostgreSQL's autovacuum needs no such nudge."""
        if isinstance(self._writer, _SqliteWriter):
            self._writer.vacuum()

    def close(self) -> None:
        self._writer.close()
        self.engine.dispose()


def make_engine(url: str) -> Engine:
    try:
        parsed = make_url(url)
    except (exc.ArgumentError, ValueError):
        raise StartupError("the database URL must look like postgresql://user:password@host/name") from None
    if parsed.drivername in ("postgres", "postgresql", "postgresql+psycopg"):
        try:
            from observer_server.store.postgres import create_postgres_engine

            return create_postgres_engine(parsed)
        except ImportError as error:
            raise StartupError("PostgreSQL needs its driver: pip install 'training-observer[postgres]'") from error
    if parsed.drivername != "sqlite" or parsed.database in (None, "", ":memory:"):
        raise StartupError(f"the database must be PostgreSQL or a SQLite file, not {parsed.render_as_string()}")
    engine = create_engine(parsed, pool_size=8, max_overflow=40)
    event.listen(engine, "connect", _configure_sqlite)
    return engine


def _driver(db: Connection) -> sqlite3.Connection:
    connection: Any = db.connection.driver_connection
    assert isinstance(connection, sqlite3.Connection)
    return connection


def _configure_sqlite(connection: sqlite3.Connection, _record: object) -> None:
    # The driver's own transaction handling gives reads no snapshot, so BEGIN is ours to send.
    connection.isolation_level = None
    # Setting either of these takes the write lock, so only a new file is asked to.
    if connection.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
        connection.execute("PRAGMA auto_vacuum=INCREMENTAL")
        connection.execute("PRAGMA journal_mode=WAL")
    # FULL is what makes an acknowledgement survive a power cut.
    for pragma in ("synchronous=FULL", "foreign_keys=ON", "journal_size_limit=16777216", "secure_delete=OFF"):
        connection.execute(f"PRAGMA {pragma}")


@contextlib.contextmanager
def _outages_as_busy() -> Iterator[None]:
    try:
        yield
    except (exc.OperationalError, exc.TimeoutError, sqlite3.OperationalError) as error:
        is_full = getattr(getattr(error, "orig", error), "sqlite_errorcode", None) in _NO_SPACE_CODES
        raise (DiskFullError if is_full else DatabaseUnavailableError)(_describe_cause(error)) from error


def _describe_cause(error: Exception) -> str:
    return str(getattr(error, "orig", error)).partition("\n")[0]


class _PostgresWriters:
    """Writes run side by side. Each locks its run's row first, so they cannot deadlock."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._threads = ThreadPoolExecutor(_POSTGRES_WRITERS, "observer-writer")

    def submit[T](self, work: Callable[[Transaction], T]) -> Future[T]:
        return self._threads.submit(self._run, work)

    def close(self) -> None:
        self._threads.shutdown()

    def _run[T](self, work: Callable[[Transaction], T]) -> T:
        with _outages_as_busy(), self._engine.begin() as db:
            try:
                return work(db)
            except exc.InternalError as error:
                if getattr(error.orig, "sqlstate", None) != _READ_ONLY:
                    raise
                # After a failover this connection may lead to a standby for good, and a new one to the primary.
                db.invalidate(error)
                raise DatabaseUnavailableError("it is read-only") from error


_Job = tuple[_Work, Future[Any]]


class _SqliteWriter:
    """The one writing connection. Writes that queue up behind a commit share the next one, and so its fsync."""

    def __init__(self, engine: Engine) -> None:
        self._db, self._path = engine.connect(), engine.url.database or ""
        # The first read opens the write-ahead log, which then stays for as long as this connection.
        _driver(self._db).execute("PRAGMA schema_version").fetchall()
        self.files = SqliteFiles(self._path, _driver(self._db))
        self._in_use = threading.RLock()
        self._jobs: queue.SimpleQueue[_Job | None] = queue.SimpleQueue()
        self._closed = False
        self._thread = threading.Thread(target=self._loop, name="observer-writer", daemon=True)
        self._thread.start()

    def submit[T](self, work: Callable[[Transaction], T]) -> Future[T]:
        if self._closed:
            raise BusyError("the server is shutting down")
        future: Future[T] = Future()
        self._jobs.put((work, future))
        return future

    def write_exclusively(self, work: _Work | None, space: AbstractContextManager[None]) -> None:
        with self._in_use, space:
            # Emptying the log frees its space too, if the database file has room for its pages.
            with contextlib.suppress(DiskFullError), self._writing():
                self._checkpoint()
            if work is not None:
                future: Future[None] = Future()
                self._commit([(work, future)], frees_space=True)
                future.result()
            with contextlib.suppress(DiskFullError):
                self.vacuum()

    def vacuum(self) -> None:
        driver = _driver(self._db)
        free_pages = 1
        # In slices, so that writes get their turn during a large delete.
        while free_pages:
            with self._writing():
                # Pages move through the log, so on a nearly full disk few are moved before it is emptied.
                affordable_pages = shutil.disk_usage(self._path).free // _LOG_BYTES_PER_MOVED_PAGE
                slice_pages = max(1, min(affordable_pages, _VACUUM_SLICE_PAGES))
                driver.executescript(f"PRAGMA incremental_vacuum({slice_pages})")
                if slice_pages < _VACUUM_SLICE_PAGES:
                    with contextlib.suppress(sqlite3.OperationalError):
                        self._checkpoint()
                before, (free_pages,) = free_pages, driver.execute("PRAGMA freelist_count").fetchone()
                if free_pages == before:
                    break
        with self._writing():
            self._checkpoint()

    def close(self) -> None:
        self._closed = True
        self._jobs.put(None)
        self._thread.join()
        with contextlib.suppress(DatabaseUnavailableError):
            self._check_files()
        self._db.close()

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        """Exclusive use of the connection. It raises unless what was written is in the files that a restart opens."""
        with self._in_use, _outages_as_busy():
            try:
                with self.files.changing():
                    yield
            except DatabaseUnavailableError:
                self._check_files()
                raise

    def _check_files(self) -> None:
        try:
            self.files.check()
        except DatabaseUnavailableError:
            # SQLite writes through open descriptors. This saves the commits in a deleted log, completes a moved
            # database, and leaves no log to corrupt a replacement.
            with contextlib.suppress(sqlite3.Error):
                if not self.files.is_overwritten:
                    self._checkpoint()
            raise

    def _checkpoint(self) -> None:
        driver = _driver(self._db)
        try:
            # A long read must not hold up writes; the log is then cut at a later call.
            driver.executescript("PRAGMA busy_timeout=50; PRAGMA wal_checkpoint(TRUNCATE)")
        finally:
            driver.execute("PRAGMA busy_timeout=5000")

    def _loop(self) -> None:
        jobs: list[_Job | None] = []
        while True:
            crowded, jobs = len(jobs) >= _CROWD, [self._jobs.get()]
            if crowded:
                self._let_writes_gather()
            while len(jobs) < _GROUP_SIZE and not self._jobs.empty():
                jobs.append(self._jobs.get())
            self._commit([job for job in jobs if job is not None and job[1].set_running_or_notify_cancel()])
            if None in jobs:
                return

    def _let_writes_gather(self) -> None:
        """Wait while more keep coming: fewer and larger commits take less of the disk and the interpreter."""
        for _ in range(_GATHER_SLICES):
            queued = self._jobs.qsize()
            time.sleep(_GATHER_SLICE_S)
            if not queued < self._jobs.qsize() < _GROUP_SIZE:
                return

    def _limit_deferred_growth(self) -> None:
        """On a nearly full disk, checkpoint early, and raise if that fails.

        Otherwise the log takes the space that its own checkpoint needs, and then not even a deletion fits.
        """
        with contextlib.suppress(OSError):
            max_bytes = shutil.disk_usage(self._path).free * _MAX_DEFERRED_GROWTH_SHARE
            # The log's size bounds the growth, and needs no query.
            is_possible = self.files.log_bytes > max_bytes
            if is_possible and self.files.read_logical_size() - os.stat(self._path).st_size > max_bytes:
                self._checkpoint()

    def _commit(self, jobs: list[_Job], *, frees_space: bool = False) -> None:
        try:
            with self._writing(), self._db.begin():
                if not frees_space:
                    self._limit_deferred_growth()
                # A deferred transaction would fail at once, without waiting, if another program held the lock.
                _driver(self._db).execute("BEGIN IMMEDIATE")
                results = [self._run(work, future) for work, future in jobs]
        except Exception as error:  # noqa: BLE001 - handed to every caller whose write was in this commit.
            for _, future in jobs:
                if not future.done():
                    future.set_exception(error)
            return
        for (_, future), result in zip(jobs, results, strict=True):
            if not future.done():
                future.set_result(result)

    def _run(self, work: _Work, future: Future[Any]) -> Any:
        driver = _driver(self._db)
        driver.execute("SAVEPOINT job")
        result = None
        try:
            with _outages_as_busy():
                result = work(self._db)
        except Exception as error:
            # SQLite gives up the whole transaction on a full disk, and the other jobs' work with it.
            if not driver.in_transaction:
                raise
            driver.execute("ROLLBACK TO job")
            future.set_exception(error)
        driver.execute("RELEASE job")
        return result
