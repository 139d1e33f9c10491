"""The store's files are deleted, moved or replaced under a running server."""

import contextlib
import shutil
import sqlite3
import time

import pytest

import observer
from observer import home
from observer_server.store import runs
from tests.support.jobs import journals_in, leave_journal, stored_steps
from tests.support.servers import server_process, serving


def replace_database(store):
    shutil.copy(store / "observer.db", store / "copy")
    (store / "copy").replace(store / "observer.db")


FAULTS = {
    "directory deleted": shutil.rmtree,
    "directory moved": lambda store: store.rename(store.with_name("moved")),
    "database deleted": lambda store: (store / "observer.db").unlink(),
    "database moved": lambda store: (store / "observer.db").rename(store / "moved"),
    "database replaced": replace_database,
    "database truncated": lambda store: (store / "observer.db").write_bytes(b""),
    "database overwritten": lambda store: (store / "observer.db").write_bytes(bytes(1 << 20)),
    "log deleted": lambda store: (store / "observer.db-wal").unlink(),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_nothing_is_acknowledged_and_the_journal_stays(tmp_path, data_dir, fault):
    store = tmp_path / "store"
    with serving(dir=store) as server:
        run = server.run(id="r")
        assert run.flush(60)
        FAULTS[fault](store)
        run.log({"x": 1.0})
        responses = [server.http.post("/runs", json={}), *map(server.http.get, ("/runs", f"{server.url}/readyz"))]
        assert [response.status_code for response in responses] == [503] * 3
        assert "observer.db" in responses[0].json()["error"]
        assert not run.close(0.3)
    assert len(journals_in(data_dir)) == 1


def test_a_deletion_during_a_transaction_fails_it(sqlite_server, data_dir):
    write = sqlite_server.service.database.submit(lambda db: (data_dir / "observer.db").unlink())
    assert "No such file" in str(write.exception())


@pytest.mark.parametrize("fault", ["log deleted", "database moved"])
def test_acknowledged_writes_reach_the_database_file(tmp_path, fault):
    store, copy = tmp_path / "store", tmp_path / "copy"
    with serving(dir=store) as server:
        server.http.post("/runs", json={"id": "acknowledged"}).raise_for_status()
        FAULTS[fault](store)
        assert server.http.post("/runs", json={"id": "refused"}).status_code == 503
        copy.mkdir()
        shutil.copy(store / ("moved" if fault == "database moved" else "observer.db"), copy / "observer.db")
    with observer.Client(dir=copy) as client:
        assert [run.id for run in client.runs()] == ["acknowledged"]


def test_a_local_run_is_neither_reported_as_stored_nor_lost(data_dir):
    with serving() as server:
        (data_dir / "observer.db").unlink()
        leave_journal(data_dir, "r")
        assert server.http.get("/runs/r/holdings").status_code == 503
        assert not (data_dir / "observer.db").exists()
    with serving() as server:
        assert stored_steps(server, "r") == list(range(100))


def test_a_stale_server_leaves_its_successor_alone(data_dir):
    with server_process() as stale, contextlib.ExitStack() as stack:
        shutil.rmtree(data_dir)
        server = stack.enter_context(serving())
        stale.process.terminate()
        assert stale.process.wait(60) == 0
        assert home.local_server(str(data_dir)).url == server.url
        assert server.http.post("/runs", json={}).status_code == 201


@pytest.mark.parametrize(
    "script",
    [
        "PRAGMA wal_checkpoint",
        "PRAGMA wal_checkpoint(TRUNCATE)",
        "VACUUM; PRAGMA wal_checkpoint",
        "CREATE TABLE notes AS SELECT zeroblob(1000000); PRAGMA wal_checkpoint",
    ],
)
def test_another_sqlite_connection_may_resize_the_database(sqlite_server, data_dir, script):
    path = data_dir / "observer.db"
    sqlite_server.http.post("/runs", json={"id": "before", "config": {"text": "a b " * 20_000}}).raise_for_status()
    size_bytes = path.stat().st_size
    with contextlib.closing(sqlite3.connect(path)) as connection:
        connection.executescript(script)
    assert path.stat().st_size != size_bytes
    assert sqlite_server.http.get(f"{sqlite_server.url}/readyz").status_code == 200
    sqlite_server.http.post("/runs", json={"id": "after"}).raise_for_status()
    assert {run.id for run in sqlite_server.client.runs()} == {"before", "after"}


def test_a_write_waits_for_the_lock_of_another_sqlite_connection(sqlite_server, data_dir):
    with contextlib.closing(sqlite3.connect(data_dir / "observer.db", isolation_level=None)) as connection:
        connection.execute("BEGIN IMMEDIATE")
        write = sqlite_server.service.database.submit(
            lambda db: runs.find_run(db, "r") or runs.create_run(db, "r", "p", 1.0)
        )
        # Time for the write to meet the lock. It passes with any delay below the busy timeout of 5 s.
        time.sleep(0.1)
    assert write.result().id == "r"
