"""A read of local runs that are still being ingested is complete, or it is an error."""

import sys

import pytest

import observer
from observer.journal import courier
from observer_server import service
from observer_server.ingest.follower import Follower
from observer_server.store import sealing
from tests.support.jobs import leave_journal, log_steps, open_journal, stored_steps
from tests.support.relay import relaying
from tests.support.servers import serving

STEP_COUNT = 1000


@pytest.fixture(autouse=True)
def slow_ingest(monkeypatch):
    """Each request ingests about one small piece of a journal, and nothing is ingested in the background."""
    monkeypatch.setattr(courier, "PIECE_BYTES", 8 << 10)
    monkeypatch.setattr(service, "_CATCH_UP_S", 0)
    monkeypatch.setattr(Follower, "poll", lambda _: False)


@pytest.mark.parametrize(
    "path",
    ["/runs", "/runs/r", "/runs/r/series?name=x", "/runs/r/holdings", "/leaderboard", "/compare?a=r&b=r", "/projects"],
)
def test_rest_gives_503_until_the_response_is_complete(sqlite_server, data_dir, path):
    leave_journal(data_dir, "r", steps=STEP_COUNT)
    errors = []
    while (response := sqlite_server.http.get(path)).status_code == 503:
        assert response.headers["retry-after"] == "0"
        errors.append(response.json()["error"])
    assert len(set(errors)) == len(errors) > 2
    assert response.status_code == 200
    assert sqlite_server.http.get("/runs/r").json()["steps"] == STEP_COUNT


def test_the_client_waits_and_shows_progress_on_a_terminal(server, data_dir, capsys, monkeypatch):
    leave_journal(data_dir, "piped", steps=STEP_COUNT)
    assert stored_steps(server, "piped") == list(range(STEP_COUNT))
    assert capsys.readouterr().err == ""
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    leave_journal(data_dir, "r", steps=STEP_COUNT)
    assert stored_steps(server, "r") == list(range(STEP_COUNT))
    assert "bytes left" in capsys.readouterr().err


@pytest.mark.usefixtures("sqlite_server")
def test_export_and_backup_are_complete(command, data_dir, tmp_path):
    leave_journal(data_dir, "exported", steps=STEP_COUNT)
    assert command("export", "exported").out.count("\n") == STEP_COUNT + 1
    leave_journal(data_dir, "saved", steps=STEP_COUNT)
    assert command("backup", tmp_path / "backup").code == 0
    assert command("restore", tmp_path / "backup", "--dir", tmp_path / "restored").code == 0
    with observer.Client(dir=tmp_path / "restored") as client:
        assert client.series("saved", "x").total == STEP_COUNT


def test_a_list_includes_every_one_of_many_journals(data_dir, monkeypatch):
    monkeypatch.setattr("observer.backlog_retry._RETRY_INTERVAL_S", 0)
    monkeypatch.setattr(service, "_CATCH_UP_S", 0.01)
    for index in range(40):
        leave_journal(data_dir, f"r{index}")
    with observer.Client() as client:
        assert [run.steps for run in client.runs()] == [100] * 40


def test_a_read_waits_for_the_sealer(data_dir, monkeypatch):
    monkeypatch.setattr(sealing, "_MAX_TAIL_POINTS", 300)
    monkeypatch.setattr(sealing, "_SEAL_AT_POINTS", 300)
    leave_journal(data_dir, "r", steps=STEP_COUNT)
    with observer.Client() as client:
        assert client.series("r", "x").total == STEP_COUNT


def test_other_runs_and_scrapes_are_served_during_a_backlog(sqlite_server, data_dir):
    leave_journal(data_dir, "r", steps=STEP_COUNT)
    sqlite_server.http.get("/runs/r")
    sqlite_server.http.post("/runs", json={"id": "other"}).raise_for_status()
    assert sqlite_server.http.get("/runs/other").status_code == 200
    scrape = sqlite_server.http.get(f"{sqlite_server.url}/metrics").raise_for_status()
    assert float(scrape.text.partition("\nobserver_backlog_bytes ")[2].split()[0]) > 0


def test_a_read_does_not_chase_a_live_writer(data_dir, monkeypatch):
    monkeypatch.setattr(service, "_CATCH_UP_S", 60)
    writer, steps = open_journal(data_dir, "r"), iter(range(10**9))
    log_steps(writer, [next(steps)])
    with serving() as server:
        submit = server.service.ingestor.submit
        monkeypatch.setattr(
            server.service.ingestor, "submit", lambda piece: log_steps(writer, [next(steps)]) or submit(piece)
        )
        assert stored_steps(server, "r") == [0]
    writer.close()


def test_a_journal_that_cannot_be_ingested_fails_its_run_alone(sqlite_server, data_dir, monkeypatch, caplog):
    def fail(*_, **__):
        raise OSError(5, "Input/output error")

    journal = leave_journal(data_dir, "r", steps=STEP_COUNT)
    while not sqlite_server.service.ingestor.bytes_committed:
        sqlite_server.http.get("/runs/r")
    monkeypatch.setattr(courier, "read_segment", fail)
    with pytest.raises(observer.ObserverError, match=f"{journal}.*Input/output error"):
        sqlite_server.client.series("r", "x")
    assert len(sqlite_server.client.runs()) == 1
    assert f"incomplete: cannot ingest the journal {journal}" in caplog.text
    sqlite_server.client.delete("r")


def test_a_list_names_a_journal_whose_header_cannot_be_read(sqlite_server, data_dir):
    journal = data_dir / "journals" / "unreadable"
    (journal / "0000000000000000.seg").mkdir(parents=True)
    (warning,) = sqlite_server.http.get("/runs").json()["warnings"]
    assert str(journal) in warning


def test_a_list_does_not_lag_many_live_writers(sqlite_server, data_dir, monkeypatch):
    writers = [open_journal(data_dir, f"r{index}") for index in range(40)]
    for step, timeout_s in enumerate([60, 0, 0]):
        monkeypatch.setattr(service, "_CATCH_UP_S", timeout_s)
        for writer in writers:
            log_steps(writer, [step])
        runs = sqlite_server.http.get("/runs").raise_for_status().json()["items"]
        assert [run["steps"] for run in runs] == [step + 1] * len(writers)
    for writer in writers:
        writer.close()


def test_the_client_gives_up_without_progress():
    def respond(exchange):
        exchange.answer(503, b"", {"Retry-After": "0"})

    with relaying(behaviour=respond) as relay, observer.Client(relay.url) as client:
        client._timeout_s = 0.1
        with pytest.raises(observer.ObserverError, match="503"):
            client.runs()
