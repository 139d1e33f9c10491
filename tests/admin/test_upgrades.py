"""A later release, played by a copy of the migrations with one more."""

import contextlib
import os
import shutil

import pytest
from alembic.script import ScriptDirectory
from sqlalchemy import text

from observer_server.store import backups, migrate
from observer_server.store.database import Database
from tests.support.servers import serving

# It renames a column, which on SQLite rebuilds the table that all others refer to, and derives a table from the rows.
SECOND_MIGRATION = """
import sqlalchemy as sa
from alembic import op

revision = "9999"
down_revision = "{head}"


def upgrade():
    with op.batch_alter_table("runs", recreate="always" if op.get_bind().dialect.name == "sqlite" else "auto") as runs:
        runs.alter_column("group_name", new_column_name="team")
    op.create_table("labels", sa.Column("run_id", sa.Text(), primary_key=True), sa.Column("label", sa.Text()))
    op.execute("INSERT INTO labels SELECT run_id, upper(team) FROM runs")
"""
UPGRADED = [("a", "teal", "TEAL", "loss")]


@pytest.fixture
def options(database_url):
    return ["--database-url", database_url] if database_url else []


@pytest.fixture
def store(database_url, data_dir):
    """It holds one run, in today's schema."""
    if database_url and os.environ.get("OBSERVER_TEST_DATABASE_URL"):
        pytest.skip("a database that other tests share must keep its schema")
    with serving(database_url=database_url) as server:
        server.http.post("/runs", json={"id": "a", "group": "teal"})
        server.http.post("/runs/a/points", json={"points": [{"values": {"loss": 2}}]}).raise_for_status()
    return database_url or f"sqlite:///{data_dir}/observer.db"


@pytest.fixture
def later_release(tmp_path, monkeypatch):
    scripts = shutil.copytree(migrate.MIGRATIONS, tmp_path / "migrations")
    (scripts / "versions" / "9999_later.py").write_text(SECOND_MIGRATION.format(head=migrate.head_revision()))

    @contextlib.contextmanager
    def installed():
        with monkeypatch.context() as patch:
            patch.setattr(migrate, "MIGRATIONS", scripts)
            yield

    return installed


def upgraded_rows(url):
    query = "SELECT run_id, team, label, series.name FROM runs JOIN labels USING (run_id) JOIN series USING (run_id)"
    with contextlib.closing(Database(url)) as database, database.read() as db:
        return db.execute(text(query)).all()


def test_migrations_are_named_for_their_revisions_in_order():
    revisions = [script.revision for script in ScriptDirectory(migrate.MIGRATIONS).walk_revisions()]
    assert revisions == sorted(migrate._revisions(), reverse=True)


def test_a_migration_that_rebuilds_the_runs_table_keeps_their_data(store, later_release):
    with later_release(), contextlib.closing(Database(store)) as database:
        migrate.migrate(database)
    assert upgraded_rows(store) == UPGRADED


def test_an_older_backup_is_restored_and_upgraded(command, store, options, later_release, tmp_path):
    file = tmp_path / "file"
    assert command("backup", file, *options).code == 0
    written = file.read_bytes()
    with later_release():
        assert "Restored 1 run" in command("restore", file, "--yes", *options).out
        assert (upgraded_rows(store), file.read_bytes()) == (UPGRADED, written)
        file.write_bytes(written.replace(b"teal", b"tail"))
        assert "checksum" in command("restore", file, "--yes", *options).err
    assert upgraded_rows(store) == UPGRADED


def test_a_store_that_awaits_its_upgrade_is_backed_up_as_it_is(command, store, later_release, tmp_path):
    with later_release():
        backups.write_backup(store, tmp_path / "file")
    assert command("restore", tmp_path / "file", "--dir", tmp_path / "back").code == 0
    with serving(dir=tmp_path / "back") as server:
        assert server.client.series("a", "loss").value.tolist() == [2]


def test_a_newer_backup_is_refused_and_changes_nothing(command, store, options, later_release, tmp_path):
    assert command("backup", tmp_path / "old", *options).code == 0
    with later_release():
        assert command("restore", tmp_path / "old", "--dir", tmp_path / "later").code == 0
        backups.write_backup(f"sqlite:///{tmp_path}/later/observer.db", tmp_path / "new")
    refused = command("restore", tmp_path / "new", "--yes", *options)
    assert (refused.code, "newer than this Observer" in refused.err) == (1, True)
    with serving(database_url=store if options else None) as server:
        assert server.client.run("a").group == "teal"
