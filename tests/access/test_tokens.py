import logging
import re
import stat

import pytest
from fastapi.routing import iter_route_contexts

import observer
from observer import home
from observer_server.api.keys import browser_key
from observer_server.app import create_app
from observer_server.errors import StartupError
from observer_server.private_files import stored_token
from observer_server.serving import listening
from observer_server.settings import Settings, load_settings
from tests.support.servers import TOKEN, serving

RECORDING = {"/api/v1/ingest", "/api/v1/runs", "/api/v1/runs/{id}/points"}


def test_every_route_but_the_health_checks_refuses_a_missing_or_weaker_token(guarded):
    routes = [
        (method, route.path if route.methods else f"{route.path}/file")
        for route in iter_route_contexts(create_app(guarded.service, None).routes)
        for method in route.methods or ["GET"]
    ]
    assert {("GET", "/openapi.json"), ("DELETE", "/api/v1/runs/{id}"), ("POST", "/api/v1/ingest")} <= set(routes)
    callers = guarded.bearer | {
        "nobody": {},
        "wrong": {"Authorization": f"Bearer {TOKEN[:-1]}"},
        "blank": {"Authorization": "Bearer"},
        "browser": {"Observer-Key": browser_key(TOKEN)},
        "link": {"Authorization": f"Bearer {browser_key(TOKEN)}"},
        "token as the key": {"Observer-Key": TOKEN},
        "navigation": {"Accept": "text/html"},
    }
    for method, path in routes:
        if path in ("/healthz", "/readyz") or path.startswith("/static/"):
            expected = set(callers)
        elif method in ("GET", "HEAD"):
            expected = {"full", "read", "browser", "link", "token as the key"}
            expected |= {"navigation"} if path in ("/", "/compare", "/runs/{id}") else set()
        else:
            expected = {"full", "write"} if path in RECORDING else {"full"}
        url = re.sub(r"\{.*?\}", "missing", path)
        statuses = {name: guarded.anyone.request(method, url, headers=own).status_code for name, own in callers.items()}
        assert {name for name, status in statuses.items() if status not in (401, 403)} == expected, (method, path)


@pytest.mark.parametrize("path", ["/healthz/../api/v1/runs", "/healthz/", "//api/v1/runs", "/api/v1/runs?key=" + TOKEN])
def test_no_spelling_of_a_path_gets_round_the_token(sqlite_server, path):
    import http.client

    connection = http.client.HTTPConnection(sqlite_server.url.removeprefix("http://"))
    connection.request("GET", path)
    assert connection.getresponse().status == 401
    connection.close()


def test_a_write_token_learns_nothing_from_its_answers(guarded):
    def create(who, run_id):
        return guarded.anyone.post("/api/v1/runs", json={"id": run_id}, headers=guarded.bearer[who])

    assert "hidden-plan" in create("full", "a").text
    assert create("write", "a").json() == {"id": "a"}
    assert create("write", "b").json() == {"id": "b"}
    with guarded.run(id="c", token=guarded.tokens["write"]) as run:
        run.log({"loss": 1.5})
        assert run.flush(60)
    assert guarded.client.series("c", "loss").value.tolist() == [1.5]


def test_no_token_shows_in_a_log_an_error_a_repr_or_a_journal(data_dir, caplog, capsys):
    caplog.set_level(logging.DEBUG)
    secrets = {"token": "s3cr3t-full", "write_token": "s3cr3t-write", "read_token": "s3cr3t-read"}
    with serving(**secrets) as server:
        with server.run(token="s3cr3t-wrong", quiet=False) as run:
            run.log({"loss": 1})
            run.close(timeout=0.3)
        with pytest.raises(observer.ObserverError, match="401") as refusal:
            observer.Client(server.url, "s3cr3t-wrong").runs()
        shown = [refusal.value, server.service.settings, home.local_server(str(data_dir)), run, server.client]
    with listening(Settings(port=0, **secrets)) as ready:
        assert browser_key(ready.token) not in repr(ready)
        shown.append(ready)
    files = [path.read_bytes() for path in data_dir.rglob("*") if path.is_file()]
    assert list(data_dir.rglob("*.seg"))
    assert "s3cr3t" not in repr([shown, files, caplog.text, capsys.readouterr()])


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        ({"token": " \n"}, "OBSERVER_TOKEN.*blank"),
        ({"read_token": ""}, "OBSERVER_READ_TOKEN.*blank"),
        ({"token": "s3cr3t two"}, "one word"),
        ({"token": "s3cr3té"}, "ASCII"),
        ({"token": "s3cr3t", "write_token": "s3cr3t\n"}, "differ"),
        ({"write_token": "s3cr3t", "read_token": "s3cr3t"}, "differ"),
    ],
)
def test_a_bad_token_is_refused_without_being_quoted(given, cause):
    with pytest.raises(StartupError, match=cause) as refusal:
        load_settings(**given)
    assert "s3cr3t" not in str(refusal.value)


def test_a_weaker_token_may_not_be_the_directorys_own(data_dir):
    with pytest.raises(StartupError, match="differ"), serving(token=None, read_token=stored_token(data_dir)):
        pass


def test_a_token_file_saved_on_windows_is_the_same_token(data_dir):
    data_dir.mkdir()
    (data_dir / "token").write_bytes(b"\xef\xbb\xbfmy-own-token\r\n")
    assert stored_token(data_dir) == "my-own-token"
    (data_dir / "token").write_text("my-own-token", encoding="utf-16")
    with pytest.raises(StartupError, match="not UTF-8"):
        stored_token(data_dir)


def test_the_directory_and_its_files_become_the_owners_alone(data_dir):
    (data_dir / "journals").mkdir(parents=True)
    (data_dir / "token").write_text("my-own-token")
    for path in (data_dir, *data_dir.iterdir()):
        path.chmod(0o755)
    with serving(token=None) as server:
        server.http.post("/runs", json={})
        modes = {path.name: stat.S_IMODE(path.stat().st_mode) for path in (data_dir, *data_dir.iterdir())}
    assert {"observer.db", "observer.db-wal", "server.json"} <= modes.keys()
    assert {name for name, mode in modes.items() if mode & 0o077} == set()


def test_a_directory_with_other_things_in_it_keeps_its_mode(data_dir):
    data_dir.mkdir()
    data_dir.chmod(0o755)
    (data_dir / "train.py").touch()
    stored_token(data_dir)
    assert (stat.S_IMODE(data_dir.stat().st_mode), stat.S_IMODE((data_dir / "token").stat().st_mode)) == (0o755, 0o600)


def test_the_owners_client_sends_the_token_only_to_the_server_that_holds_the_lock(data_dir, tmp_path):
    with serving(token=None) as server, observer.Client(server.url) as client:
        assert client.runs() == []
        address = (data_dir / "server.json").read_bytes()
        port = int(server.url.rsplit(":", 1)[1])
    # As after a crash: the address is left, and another program has the port. It would accept the token.
    (data_dir / "server.json").write_bytes(address)
    with (
        serving(dir=tmp_path / "other", port=port, token=server.token),
        observer.Client(server.url) as client,
        pytest.raises(observer.ObserverError, match="send the token"),
    ):
        client.runs()


def test_no_auth_is_refused_beyond_loopback_before_anything_listens():
    with pytest.raises(StartupError, match="loopback alone"), serving(no_auth=True, host="0.0.0.0"):
        pass
