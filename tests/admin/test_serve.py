import contextlib
import signal
import socket
import sqlite3
from types import SimpleNamespace

import httpx
import psutil
import pytest

import observer
from observer import home
from observer_server import ownership
from observer_server.connecting import connect
from observer_server.errors import StartupError
from observer_server.settings import load_settings
from tests.support.servers import server_process, serving


@pytest.fixture
def refusal(command, monkeypatch):
    """The one line with which `observer serve` gives up."""
    monkeypatch.setattr(signal, "signal", lambda *_: None)

    def serve(*arguments):
        code, out, err = command("serve", "--port", 0, *arguments)
        assert (code, out, err.count("\n")) == (1, "", 1), err
        return err

    return serve


def test_a_port_in_use_and_a_directory_in_use_are_named(refusal, sqlite_server, tmp_path):
    port = sqlite_server.url.rsplit(":", 1)[1]
    assert f"it serves at {sqlite_server.url}" in refusal("--port", port)
    assert "already in use; choose another with --port" in refusal("--port", port, "--dir", tmp_path / "other")
    (tmp_path / "file").touch()
    assert "as the data directory" in refusal("--dir", tmp_path / "file")


@pytest.mark.parametrize("damage", [lambda data: b"no database" * 500, lambda data: data[:5000]], ids=["other", "cut"])
def test_a_damaged_store_is_named_with_the_way_out_and_left_as_it_is(refusal, data_dir, damage):
    with serving():
        store = data_dir / "observer.db"
    store.write_bytes(damaged := damage(store.read_bytes()))
    line = refusal()
    assert str(store) in line
    assert "observer restore" in line
    assert store.read_bytes() == damaged


def test_a_newer_schema_is_refused(refusal, data_dir):
    with serving():
        pass
    with contextlib.closing(sqlite3.connect(data_dir / "observer.db")) as db, db:
        db.execute("UPDATE alembic_version SET version_num = '9999'")
    assert "newer than this Observer" in refusal()


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        ("postgresql://me:hunter2@127.0.0.1:{port}/runs", "Connection refused"),
        ("postgresql://127.0.0.1:{port}/runs?password=hunter2", "Connection refused"),
        ("postgresql://me:hunter2@127.0.0.1:{port}/runs?no_such_option=1", "no_such_option"),
        ("postgresql://me:x@hunter2@127.0.0.1:{port}/runs", "%40"),
        ("postgresql://me:hunter2/runs", "must look like"),
        ("mysql://127.0.0.1:{port}/runs?password=hunter2", "must look like"),
    ],
)
def test_an_unusable_postgresql_is_one_line_without_the_password(refusal, monkeypatch, url, cause):
    monkeypatch.setenv("OBSERVER_TOKEN", "some-token")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        line = refusal("--database-url", url.format(port=closed.getsockname()[1]))
    assert cause in line
    assert "hunter2" not in line


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_cleanly(data_dir, stop, capfd):
    with server_process() as server:
        assert server.http.post("/runs", json={}).status_code == 201
        server.process.send_signal(stop)
        assert (server.process.wait(60), server.process.stdout.read()) == (0, "")
    assert capfd.readouterr().err == ""
    assert {"server.json", "server.host", "observer.db-wal"}.isdisjoint(path.name for path in data_dir.iterdir())


def test_token_prints_what_the_server_takes(command):
    before = command("token").out.strip()
    with serving(token=None) as server, httpx.Client(trust_env=False, verify=False) as browser:
        assert command("token").out.strip() == server.token == before
        link = command("token", "--link").out.strip()
        assert server.token not in link
        address, key = link.split("#key=")
        assert browser.get(f"{address}api/v1/runs", headers={"Observer-Key": key}).status_code == 200


def test_token_neither_invents_a_token_nor_links_to_the_wrong_server(command, monkeypatch):
    assert "needs --link" in command("token", "--url", "http://127.0.0.1:1").err
    assert "url must look like" in command("token", "--link", "--url", "localhost").err
    monkeypatch.setenv("OBSERVER_DATABASE_URL", "postgresql://127.0.0.1:1/runs")
    assert "keeps no token" in command("token").err
    monkeypatch.setenv("OBSERVER_TOKEN", "the-teams-token")
    monkeypatch.setenv("OBSERVER_URL", "https://127.0.0.1:1/observer/")
    assert command("token", "--link").out.startswith("https://127.0.0.1:1/observer/#key=")


def test_settings_are_read_as_a_cluster_sets_them(command, monkeypatch, tmp_path):
    monkeypatch.setenv("OBSERVER_PORT", "tcp://127.0.0.1:80")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("OBSERVER_JOURNALS", '["~/shared"]')
    assert (load_settings().port, load_settings().journals) == (8470, [tmp_path / "shared"])
    monkeypatch.setenv("OBSERVER_WORKERS", "4")
    assert command("runs").code == 0


def test_a_local_runs_summary_says_how_to_see_it(capsys):
    observer.Run().close()
    assert "observer serve" in capsys.readouterr().err


@pytest.fixture
def mount(monkeypatch, tmp_path):
    """Makes the mount table say that the data directory is on this file system."""

    def mounted(kind, options, device="server:/home"):
        table = [("/", "ext4", "rw"), (tmp_path, "autofs", "rw"), (tmp_path, kind, options)]
        rows = [SimpleNamespace(mountpoint=str(at), fstype=name, opts=opts, device=device) for at, name, opts in table]
        monkeypatch.setattr(psutil, "disk_partitions", lambda all: rows)

    return mounted


@pytest.mark.parametrize(("kind", "device"), [("cifs", "//nas/x"), ("fuse.sshfs", "me@x:"), ("fuse", "mountpoint-s3")])
def test_a_file_system_that_cannot_hold_the_store_is_refused_with_the_way_out(refusal, mount, data_dir, kind, device):
    mount(kind, "rw", device)
    assert f"--dir LOCAL_DIR --journals {data_dir}" in refusal()
    assert not (data_dir / "observer.db").exists()


@pytest.mark.parametrize(
    ("kind", "options", "lock_is_proof"),
    [
        ("nfs4", "rw,hard,local_lock=none", True),
        ("lustre", "rw,flock", True),
        ("overlay", "rw", True),
        ("nfs", "rw,nolock,local_lock=all", False),
        ("lustre", "rw,localflock", False),
        ("gpfs", "rw", False),
        ("fuse.unheard-of", "rw", False),
    ],
)
def test_another_hosts_claim_is_broken_only_where_a_free_lock_proves_it_dead(
    mount, data_dir, kind, options, lock_is_proof
):
    mount(kind, options)
    claim = data_dir / "server.host"
    with ownership.owning(data_dir):
        assert claim.read_text() == home.host_name()
    claim.write_text(home.host_name())
    with ownership.owning(data_dir):
        pass
    claim.write_text("login2")
    refused = pytest.raises(StartupError, match=f"on host login2 .* delete {claim}")
    with contextlib.nullcontext() if lock_is_proof else refused, ownership.owning(data_dir):
        pass
    assert claim.exists() != lock_is_proof


def test_a_command_on_another_host_is_told_where_the_server_is(sqlite_server, monkeypatch):
    here = home.host_name()
    monkeypatch.setattr(home, "host_name", lambda: "login2")
    with pytest.raises(observer.ObserverError, match=f"on host {here}; run this there, or pass --url"):
        connect().runs()
