"""A backup is one SQLite file with the store's tables, whichever database it was taken from.

Rows are copied by the tables of the revision that they were written in, and only then migrated.
"""

import contextlib
import os
import sqlite3
import tempfile
from collections.abc import Iterator
from pathlib import Path
from zlib import crc32

import msgspec
from sqlalchemy import Connection, MetaData, NullPool, Table, create_engine, exc, func, select

from observer_server.errors import StartupError
from observer_server.store import schema
from observer_server.store.database import Database
from observer_server.store.migrate import VERSION_TABLE, head_revision, migrate, revision_of, upgrade

# A row may hold megabytes.
_ROWS_AT_ONCE = 32
_APPLICATION_ID = 0x4F425342


def write_backup(url: str, target: Path) -> int:
    """Copy one snapshot of the database into the empty file `target`, and return the number of runs."""
    with _snapshot(url) as source, _new_file(target) as copy:
        revision = _revision_of_store(source, "the database")
        upgrade(copy, revision)
        # The header has room for two numbers of ours.
        copy.exec_driver_sql(f"PRAGMA user_version={_replace_rows(source, copy, revision)}")
        copy.exec_driver_sql(f"PRAGMA application_id={_APPLICATION_ID}")
        return _count_runs(copy)


def runs_in_backup(backup: Path) -> int:
    with _opened_backup(backup) as (source, _):
        return _count_runs(source)


def restore_to_file(backup: Path, target: Path) -> None:
    """`target` is an empty file. It ends in this release's schema."""
    with _opened_backup(backup) as (_, revision), _new_file(target) as copy:
        upgrade(copy, revision)
        _restore_rows(backup, copy)
        upgrade(copy, head_revision())


def restore_to_postgres(backup: Path, url: str) -> None:
    """In one transaction, so that a failure leaves the database as it was."""
    with _upgraded(backup) as current, contextlib.closing(Database(url)) as database:

        def replace(db: Connection) -> None:
            # Every writer starts at its run's row, so this waits for those under way and holds back the rest.
            db.exec_driver_sql("LOCK TABLE runs IN EXCLUSIVE MODE")
            _restore_rows(current, db)

        migrate(database)
        database.write(replace)


def runs_in_postgres(url: str) -> int:
    with _snapshot(url) as db:
        return _count_runs(db) if revision_of(db) else 0


@contextlib.contextmanager
def _upgraded(backup: Path) -> Iterator[Path]:
    """An older backup is migrated in a copy: PostgreSQL's own tables must stay, with their grants and shards."""
    with _opened_backup(backup) as (_, revision):
        is_current = revision == head_revision()
    if is_current:
        yield backup
        return
    with tempfile.TemporaryDirectory(prefix="observer-restore-") as scratch:
        restore_to_file(backup, copy := Path(scratch, backup.name))
        yield copy


def _restore_rows(backup: Path, target: Connection) -> None:
    with _opened_backup(backup) as (source, revision):
        checksum = _replace_rows(source, target, revision)
        # A plain copy of a stopped server's file is a backup too, but it has no checksum.
        is_sealed = source.exec_driver_sql("PRAGMA application_id").scalar() == _APPLICATION_ID
        if is_sealed and checksum != source.exec_driver_sql("PRAGMA user_version").scalar():
            raise StartupError(f"{backup} is damaged: its rows do not match their checksum")


def _replace_rows(source: Connection, target: Connection, revision: str) -> int:
    """Returns a checksum that depends neither on the rows' order nor on the database."""
    total, tables = 0, _tables_of(revision)
    for table in reversed(tables):
        target.execute(table.delete())
    for table in tables:
        names, seed = table.columns.keys(), crc32(table.name.encode())
        for rows in source.execute(select(table).execution_options(yield_per=_ROWS_AT_ONCE)).partitions():
            target.execute(table.insert(), [dict(zip(names, row, strict=True)) for row in rows])
            # SQLite keeps -0.0 as 0.0.
            plain = ([cell + 0.0 if type(cell) is float else cell for cell in row] for row in rows)
            total += sum(crc32(msgspec.msgpack.encode(row), seed) for row in plain)
    return total % 2**31


def _tables_of(revision: str) -> list[Table]:
    """As the migrations make them, each after those that it refers to."""
    found = MetaData()
    with create_engine("sqlite://", poolclass=NullPool).begin() as db:
        upgrade(db, revision)
        found.reflect(db)
    return [table for table in found.sorted_tables if table.name != VERSION_TABLE]


def _count_runs(db: Connection) -> int:
    return db.execute(select(func.count()).select_from(schema.runs)).scalar_one()


def _revision_of_store(db: Connection, what: str) -> str:
    if (found := revision_of(db, what)) is None:
        raise StartupError(f"{what} holds no Observer store")
    return found


@contextlib.contextmanager
def _snapshot(url: str) -> Iterator[Connection]:
    with contextlib.closing(Database(url)) as database, database.read() as db:
        yield db


@contextlib.contextmanager
def _opened_backup(path: Path) -> Iterator[tuple[Connection, str]]:
    if not os.path.isfile(path):
        raise StartupError(
            f"{path} is a directory: name a backup in it" if os.path.isdir(path) else f"there is no file {path}"
        )
    uri = f"{path.absolute().as_uri()}?mode=ro"
    engine = create_engine("sqlite://", creator=lambda: sqlite3.connect(uri, uri=True), poolclass=NullPool)
    try:
        with engine.connect() as db:
            yield db, _revision_of_store(db, str(path))
    # Damage can also give a cell another type, or put bytes that are no text into SQLite's own message.
    except (exc.StatementError, UnicodeDecodeError) as error:
        cause = str(getattr(error, "orig", "database disk image is malformed")).partition("\n")[0]
        raise StartupError(f"cannot restore {path}: {cause}") from None


@contextlib.contextmanager
def _new_file(path: Path) -> Iterator[Connection]:
    engine = create_engine("sqlite://", creator=lambda: sqlite3.connect(path), poolclass=NullPool)
    with engine.begin() as db:
        # A draft is thrown away if anything fails, so it needs no journal and only one sync.
        for pragma in ("auto_vacuum=INCREMENTAL", "journal_mode=OFF", "synchronous=OFF"):
            db.exec_driver_sql(f"PRAGMA {pragma}")
        yield db
    with open(path, "rb+") as file:
        os.fsync(file.fileno())
