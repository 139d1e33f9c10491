"""PostgreSQL as it is deployed: pooled, frozen, or created with another encoding."""

import contextlib
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import psycopg
import pytest
from sqlalchemy import exc, make_url, text

from observer_server.api import readiness
from observer_server.errors import StartupError
from observer_server.service import open_service
from observer_server.settings import Settings
from observer_server.store import postgres as connections
from observer_server.store.database import Database
from tests.support.databases import throwaway_postgres
from tests.support.servers import serving, wait_for


@pytest.fixture
def create_database(postgres):
    """Returns the direct URL of a new database with the given options."""
    name = f"observer_test_{time.monotonic_ns()}"
    with psycopg.connect(postgres, autocommit=True) as admin:

        def create(options=""):
            admin.execute(f"CREATE DATABASE {name} TEMPLATE template0 {options}")
            return make_url(postgres).set(database=name)

        yield create
        admin.execute(f"DROP DATABASE IF EXISTS {name} WITH (FORCE)")


@contextlib.contextmanager
def freeze_postgres(url):
    pid_file = Path(make_url(url).query["host"], "data", "postmaster.pid")
    postmaster = psutil.Process(int(pid_file.read_text().split()[0]))
    postmaster.suspend()
    backends = postmaster.children()
    try:
        for backend in backends:
            backend.suspend()
        yield
    finally:
        for process in (*backends, postmaster):
            process.resume()


def test_reads_and_writes_work_through_pgbouncer(create_database, pgbouncer_directory):
    url = create_database().update_query_dict({"host": pgbouncer_directory})
    with serving(database_url=str(url)) as server:

        def write_and_read(index):
            server.http.post("/runs", json={"id": f"r{index}"}).raise_for_status()
            for step in range(10):
                server.http.post(f"/runs/r{index}/points", json={"points": [{"values": {"x": step}}]})
                assert server.client.series(f"r{index}", "x").value.tolist() == list(range(step + 1))

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(write_and_read, range(4)))


def test_a_direct_connection_still_prepares_statements(create_database):
    with contextlib.closing(Database(str(create_database()))) as database, database.read() as db:
        counts = [db.scalar(text("SELECT count(*) FROM pg_prepared_statements")) for _ in range(10)]
    assert counts[-1] > 0


@pytest.mark.parametrize("encoding", ["LATIN1", "SQL_ASCII"])
def test_another_encoding_is_refused_at_start(create_database, encoding):
    settings = Settings(database_url=str(create_database(f"ENCODING '{encoding}'")))
    with pytest.raises(StartupError, match=f"encoding {encoding}.*UTF8"), open_service(settings):
        pass


def test_the_client_encoding_of_the_environment_is_ignored(create_database, monkeypatch):
    monkeypatch.setenv("PGCLIENTENCODING", "LATIN1")
    with serving(database_url=str(create_database())) as server:
        assert server.http.post("/runs", json={"name": "损失"}).json()["name"] == "损失"


def test_dropped_tables_fail_the_readiness_check(create_database):
    with serving(database_url=str(create_database())) as server:
        server.service.database.write(lambda db: db.execute(text("DROP TABLE runs CASCADE")))
        assert server.http.get(f"{server.url}/readyz").status_code == 503


def test_a_slow_statement_on_a_responsive_server_is_not_aborted(create_database, monkeypatch):
    with contextlib.closing(Database(str(create_database()))) as database, database.read() as db:
        probes = []

        def probe_server(probe=db.connection.driver_connection.is_server_responsive):
            with monkeypatch.context() as patch:
                patch.setattr(connections, "RESPONSE_TIMEOUT_S", 60)
                probes.append(probe())
            return probes[-1]

        db.connection.driver_connection.is_server_responsive = probe_server
        monkeypatch.setattr(connections, "RESPONSE_TIMEOUT_S", 0.01)
        wait_for(lambda: db.execute(text("SELECT pg_sleep(0.5)")).all() and probes)
        assert all(probes)


@pytest.mark.usefixtures("postgres")
def test_a_frozen_server_gives_503_and_loses_nothing(monkeypatch):
    with throwaway_postgres("-c fsync=off") as url, serving(database_url=f"{url}&connect_timeout=2") as server:
        run = server.run(id="r")
        assert run.flush(60)
        with server.service.database.engine.connect() as db, monkeypatch.context() as patch, freeze_postgres(url):
            patch.setattr(connections, "RESPONSE_TIMEOUT_S", 0.2)
            patch.setattr(readiness, "TIMEOUT_S", 0.2)
            run.log({"x": 1.0})
            with ThreadPoolExecutor(3) as pool:
                responses = [
                    pool.submit(server.http.get, f"{server.url}/readyz"),
                    pool.submit(server.http.get, "/runs"),
                    pool.submit(server.http.post, "/runs", json={}),
                ]
                with pytest.raises(exc.OperationalError, match="did not answer"):
                    db.execute(text("SELECT 1"))
            assert [response.result().status_code for response in responses] == [503] * 3
        assert run.close(60)
        wait_for(lambda: server.http.get(f"{server.url}/readyz").status_code == 200)
        assert server.client.series("r", "x").value.tolist() == [1.0]
