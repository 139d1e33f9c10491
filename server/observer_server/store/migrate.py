"""Brings a database to this release's schema. Alembic is slow to import, so it loads only when there is work."""

from pathlib import Path

from sqlalchemy import Connection, column, func, inspect, select, table, text

from observer_server.errors import StartupError
from observer_server.store.database import Database

_PACKAGE = Path(__file__).parents[1]
# A wheel carries the migrations inside the package; a checkout has them at its top level.
MIGRATIONS = _PACKAGE / "migrations" if (_PACKAGE / "migrations").is_dir() else _PACKAGE.parents[1] / "migrations"
VERSION_TABLE = "alembic_version"

_MIGRATION_LOCK = 0x4F42534A


def head_revision() -> str:
    return max(_revisions())


def _revisions() -> set[str]:
    """A migration's file is named for its revision, and revisions count up from 0001."""
    return {path.name.partition("_")[0] for path in MIGRATIONS.glob("versions/[0-9]*.py")}


def revision_of(db: Connection, what: str = "the database") -> str | None:
    """None where there is no store yet. One from a later release is refused."""
    if not inspect(db).has_table(VERSION_TABLE):
        return None
    found: str | None = db.scalar(select(table(VERSION_TABLE, column("version_num"))))
    if found is not None and found not in _revisions():
        raise StartupError(f"{what} has schema {found!r}, which is newer than this Observer knows: upgrade Observer")
    return found


def upgrade(db: Connection, revision: str) -> None:
    """In the caller's transaction. On SQLite, foreign keys must be off."""
    if revision_of(db) == revision:
        return
    from alembic import command
    from alembic.config import Config

    config = Config(attributes={"connection": db})
    config.set_main_option("script_location", str(MIGRATIONS).replace("%", "%%"))
    command.upgrade(config, revision)


def migrate(database: Database) -> None:
    if not database.is_sqlite:
        database.write(_upgrade_in_turn)
        return
    with database.engine.connect() as db:
        db.detach()
        # SQLite alters a table by copying and dropping it, and dropping `runs` would cascade to every other table.
        db.exec_driver_sql("PRAGMA foreign_keys=OFF")
        db.exec_driver_sql("BEGIN")
        upgrade(db, head_revision())
        db.commit()
    database.watch_file_size()


def _upgrade_in_turn(db: Connection) -> None:
    encoding = db.scalar(text("SHOW server_encoding"))
    if encoding != "UTF8":
        raise StartupError(
            f"the database has the encoding {encoding}, and names need UTF8: create one with `createdb "
            "--encoding=UTF8 --template=template0`, and move any runs with `observer backup` and `observer restore`"
        )
    # Replicas that start together take turns.
    db.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
    upgrade(db, head_revision())
