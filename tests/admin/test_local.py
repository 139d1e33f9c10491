import socket
import subprocess
import sys

import pytest

import observer
from observer import home
from observer.journal import writer
from observer_server.connecting import connect
from observer_server.ownership import is_owned
from tests.support.servers import serving


def test_with_no_server_every_journal_is_taken_in_first(train, data_dir, monkeypatch):
    monkeypatch.setattr(writer, "SEGMENT_BYTES", 1)
    monkeypatch.setattr(writer, "_NOTIFY_BYTES", 1000)
    for number in range(20):
        train(f"r{number}", range(200))
    with connect() as client:
        assert [run.steps for run in client.runs()] == [200] * 20
    assert not is_owned(data_dir)


def test_a_url_comes_first_then_the_environment_then_the_directorys_server(train, tmp_path, data_dir, monkeypatch):
    train("local")
    with serving(dir=tmp_path / "team") as team, serving(token=None) as own:
        team.http.post("/runs", json={"id": "remote"})
        monkeypatch.setenv("OBSERVER_TOKEN", team.token)

        def ids(*arguments):
            with connect(*arguments) as client:
                return [run.id for run in client.runs()]

        assert (ids(), ids(team.url)) == (["local"], ["remote"])
        assert home.local_server(str(data_dir)).url == own.url
        monkeypatch.setenv("OBSERVER_URL", team.url)
        assert ids() == ["remote"]


def test_a_client_outlives_each_owner_of_the_directory(train):
    train("a")
    with connect() as client:
        assert len(client.runs()) == 1
        with serving() as server:
            server.http.post("/runs", json={"id": "b"})
            assert len(client.runs()) == 2
        assert len(client.runs()) == 2


def test_a_private_server_stays_closed_whatever_is_set_for_serve(data_dir, monkeypatch, command):
    monkeypatch.setenv("OBSERVER_NO_AUTH", "1")
    with connect() as client:
        client.runs()
        server = home.local_server(str(data_dir))
        with pytest.raises(observer.ObserverError, match="401"), observer.Client(server.url, "other") as stranger:
            stranger.runs()
        assert command("token").out == (data_dir / "token").read_text()


def test_the_directory_is_not_read_through_a_proxy(monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{closed.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        with connect() as client:
            assert client.runs() == []


def test_a_client_that_is_never_closed_gives_the_store_up_at_exit(data_dir):
    script = "from observer_server.connecting import connect; held = connect(); held.__enter__().runs()"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stderr == b""
    assert {"server.json", "server.host", "observer.db-wal"}.isdisjoint(path.name for path in data_dir.iterdir())


def test_commands_at_once_all_work(train):
    train("a")
    script = """
import sys
from observer_server.connecting import connect
with connect() as client:
    print(sum(client.series("a", "loss").total for _ in range(int(sys.argv[1]))))
"""
    counts = (1, 40, 120)
    started = [subprocess.Popen([sys.executable, "-c", script, str(n)], stdout=subprocess.PIPE) for n in counts]
    assert [int(process.communicate()[0]) for process in started] == [3 * n for n in counts]


def test_sync_does_not_report_a_mistyped_directory_as_delivered(command, tmp_path):
    assert command("sync", "--dir", tmp_path / "typo").code == 2
