import math
import stat
import threading
import zlib

import numpy as np
import pytest

import observer
from observer_server.connecting import connect
from observer_server.store import backups
from tests.support.servers import serving, wait_for


def store_option(database_url):
    return ["--database-url", database_url] if database_url else []


def everything(server):
    paths = ["", "/metrics", "/series?name=loss&superseded=true", "/series?name=loss", "/best", "/timers"]
    return {
        (run.id, path): server.http.get(f"/runs/{run.id}{path}").text for run in server.client.runs() for path in paths
    }


def test_a_backup_moves_everything_to_postgresql_and_back(command, tmp_path, postgres_url):
    with serving() as server:
        with server.run(id="a", config={"lr": 0.1}, objective=observer.Objective(mode="max")) as run:
            for value in (0.0, math.nan, -math.inf, -5e-324):
                with run.step(), run.timer("all"):
                    run.log({"loss": value})
            run.resume(3)
            assert run.flush(60)
        server.service.sealer.seal_everything()
        server.http.post("/runs", json={"id": "unsealed"})
        server.http.post("/runs/unsealed/points", json={"points": [{"values": {"loss": 2}}], "status": "finished"})
        original = everything(server)
        assert "Backed up 2 runs" in command("backup", tmp_path / "one").out
    assert stat.S_IMODE((tmp_path / "one").stat().st_mode) == 0o600

    assert command("restore", tmp_path / "one", "--database-url", postgres_url).code == 0
    with serving(database_url=postgres_url) as server:
        assert everything(server) == original
        assert command("backup", tmp_path / "two", "--database-url", postgres_url).code == 0
    assert command("restore", tmp_path / "two", "--dir", tmp_path / "new").code == 0
    with serving(dir=tmp_path / "new") as server:
        assert everything(server) == original


def test_a_job_that_sends_through_backup_and_restore_loses_and_doubles_nothing(command, tmp_path, database_url):
    stop, logged = threading.Event(), []

    def keep_training():
        while not stop.is_set():
            logged.append(len(logged))
            run.log({"loss": logged[-1]})
            run.flush(0.01)

    with serving(database_url=database_url) as server:
        run = server.run(id="a")
        job = threading.Thread(target=keep_training, daemon=True)
        job.start()
        wait_for(lambda: any(found.steps for found in server.client.runs()))
        assert command("backup", tmp_path / "file", *store_option(database_url)).code == 0
        later = len(logged) + 5
        wait_for(lambda: server.client.run("a").steps > later)
        server.http.post("/runs", json={"id": "later"})
    assert command("restore", tmp_path / "file", "--dir", tmp_path / "look").code == 0
    with connect(dir=tmp_path / "look") as client:
        snapshot = client.series("a", "loss").value.tolist()
        assert snapshot == logged[: client.run("a").steps]
        assert 0 < len(snapshot) < later

    assert command("restore", tmp_path / "file", "--yes", *store_option(database_url)).code == 0
    with serving(database_url=database_url, port=int(server.url.rsplit(":", 1)[1])) as server:
        stop.set()
        job.join()
        assert run.close(60)
        assert server.client.series("a", "loss").value.tolist() == logged
        assert [(found.id, found.status, found.dropped) for found in server.client.runs()] == [("a", "finished", {})]


def test_a_backup_is_one_snapshot_though_writes_land_between_its_tables(
    server, command, tmp_path, database_url, monkeypatch
):
    def write(*arguments):
        assert server.http.post("/runs/a/points", json={"points": [{"values": {"loss": 1}}]}).status_code == 200
        return zlib.crc32(*arguments)

    server.http.post("/runs", json={"id": "a"})
    write(b"")
    with monkeypatch.context() as patch:
        patch.setattr(backups, "crc32", write)
        assert command("backup", tmp_path / "file", *store_option(database_url)).code == 0
    assert server.client.series("a", "loss").total > 10
    assert command("restore", tmp_path / "file", "--dir", tmp_path / "look").code == 0
    with connect(dir=tmp_path / "look") as client:
        assert (client.run("a").steps, client.series("a", "loss").total) == (1, 1)


def test_restore_asks_first_and_a_bad_backup_changes_nothing(command, train, tmp_path, database_url):
    options, file = store_option(database_url), tmp_path / "file"
    with serving(database_url=database_url) as server:
        server.http.post("/runs", json={"id": "a", "config": {"note": "original"}})
        command("backup", file, *options)
        server.http.post("/runs", json={"id": "b"})
    assert "pass --yes" in command("restore", file, *options).err
    assert command("restore", file, *options, typed="n\n").code == 1
    data = file.read_bytes()
    for bad, cause in [
        (data.replace(b"original", b"0riginal"), "checksum"),
        (data[: len(data) // 2], "malformed"),
        (b"", "no Observer store"),
        (b"some text" * 100, "not a database"),
    ]:
        file.write_bytes(bad)
        assert cause in command("restore", file, "--yes", *options).err
    with serving(database_url=database_url) as server:
        assert len(server.client.runs()) == 2


def test_restore_mends_a_damaged_store_and_local_runs_catch_up(command, train, tmp_path, data_dir):
    train("before", np.arange(5.0))
    assert "1 run " in command("backup", tmp_path).out
    (file,) = tmp_path.glob("observer-*.backup")
    train("after")
    (data_dir / "observer.db").write_bytes(b"damaged")
    (data_dir / "observer.db-wal").write_bytes(b"its log")
    assert command("restore", file, typed="y\n").code == 0
    assert {path.read_bytes() for path in data_dir.glob("observer.db.replaced*")} == {b"damaged", b"its log"}
    with connect() as client:
        assert {run.id: run.steps for run in client.runs()} == {"before": 5, "after": 3}


def test_restoring_into_a_directory_never_replaces_the_environments_database(
    command, tmp_path, postgres_url, monkeypatch
):
    with serving(database_url=postgres_url) as server:
        assert command("backup", tmp_path / "file", "--database-url", postgres_url).code == 0
        server.http.post("/runs", json={"id": "since"})
        monkeypatch.setenv("OBSERVER_DATABASE_URL", postgres_url)
        assert "two different stores" in command("restore", tmp_path / "file", "--dir", tmp_path / "look", "-y").err
        assert "Delete 1 run of PostgreSQL database" in command("delete", "since").out
        assert [run.id for run in server.client.runs()] == ["since"]


@pytest.mark.usefixtures("sqlite_server")
def test_mistakes_are_refused_and_leave_nothing_behind(command, tmp_path):
    file = tmp_path / "file"
    assert "holds no Observer store" in command("backup", file, "--dir", tmp_path / "typo").err
    assert "cannot write" in command("backup", tmp_path / "typo" / "file").err
    assert "there is no directory" in command("backup", f"{tmp_path}/nightly/").err
    assert "name a backup in it" in command("restore", tmp_path).err
    assert "there is no file" in command("restore", file).err
    assert command("backup", file).code == 0
    assert "replaces nothing" in command("backup", file).err
    assert "another Observer process" in command("restore", file, "--yes").err
    assert {path.name for path in tmp_path.iterdir()} == {"file", "observer"}
