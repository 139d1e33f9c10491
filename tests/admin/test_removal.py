import shutil
import socket

import numpy as np
import pytest
import typer

import observer
from observer_server.cli.prune import parse_age_s
from observer_server.connecting import connect
from observer_server.local_journals import local_journals
from tests.support.servers import serving


def stored():
    with connect() as client:
        return {run.id for run in client.runs()}


def journalled(data_dir):
    return {journal.header.run for journal in local_journals(str(data_dir))}


@pytest.fixture
def unreachable():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        yield f"http://127.0.0.1:{closed.getsockname()[1]}"


def undelivered(run_id, url):
    run = observer.Run(id=run_id, url=url, quiet=True)
    run.log({"loss": 1})
    assert not run.close(timeout=0)


def test_delete_asks_first_and_frees_the_space(command, train, data_dir):
    train("big", np.random.default_rng(0).random(100_000).tolist())
    train("small")
    assert command("delete", "big", typed="n\n").code == 1
    assert "pass --yes" in command("delete", "big").err
    assert "no run 'typo'" in command("delete", "big", "typo", "--yes").err
    assert "run id must be" in command("delete", "../journals", "--yes").err
    assert journalled(data_dir) == {"big", "small"}
    before = (data_dir / "observer.db").stat().st_size
    assert "Deleted 1 run and 1 local journal" in command("delete", "big", typed="y\n").out
    assert (data_dir / "observer.db").stat().st_size < before - 500_000
    assert stored() == journalled(data_dir) == {"small"}


@pytest.mark.parametrize("sends", [True, False], ids=["sending", "local"])
def test_a_deleted_run_stays_deleted_and_its_id_is_free(server, command, train, monkeypatch, caplog, sends):
    monkeypatch.setenv("OBSERVER_TOKEN", server.token)
    place = {"url": server.url} if sends else {}
    with observer.Run(id="a", quiet=True, **place) as run:
        run.log({"loss": 9})
        assert run.flush(60)
        assert "a is running" in command("delete", "a", "--yes", "--url", server.url).out
        run.log({"loss": 8})
        assert run.flush(60)
        assert server.client.runs() == []
        caplog.clear()
        train("a", [1.0], **place)
        assert caplog.text == ""
        run.log({"loss": 7})
    assert server.client.series("a", "loss").value.tolist() == [1.0]


def test_a_deleted_runs_journal_brings_nothing_back_and_prune_removes_it(command, train, data_dir, tmp_path):
    train("a")
    shutil.copytree(data_dir / "journals", tmp_path / "copy")
    assert command("delete", "a", "--yes").code == 0
    shutil.copytree(tmp_path / "copy", data_dir / "journals", dirs_exist_ok=True)
    train("a", [0.5])
    assert "Deleted 0 runs and 1 local journal" in command("prune", "--older-than", "30d", "--yes").out
    with connect() as client:
        assert client.series("a", "loss").value.tolist() == [0.5]
    assert journalled(data_dir) == {"a"}


def test_prune_takes_old_runs_only_and_says_what_stays(command, train, data_dir, unreachable):
    undelivered("old", unreachable)
    with serving() as server, observer.Run(id="live", quiet=True), observer.Run(id="suspended", quiet=True):
        train("old")
        train("elsewhere", project="other")
        server.client.runs()
        # To the server both open runs are now lost, but their process is here.
        server.clock.ahead_s = 3600
        server.http.post("/runs", json={"id": "recent"})
        assert "Nothing to delete" in command("prune", "--older-than", "1h").out
        assert command("prune", "--older-than", "0s", typed="n\n").code == 1
        out = command("prune", "--older-than", "0s", "--project", "default", "--yes").out
        assert "live stays: a process still has it open" in out
        assert "another store stay: 1" in out
        assert stored() == {"live", "suspended", "recent", "elsewhere"}
    assert [j.header.destination for j in local_journals(str(data_dir)) if j.header.run == "old"] == [unreachable]


def test_only_the_store_that_was_named_is_pruned(command, train, data_dir, tmp_path, monkeypatch):
    train("local")
    with serving(dir=tmp_path / "team") as team:
        team.http.post("/runs", json={"id": "theirs"})
        team.clock.ahead_s = 3600
        prune = ("prune", "--older-than", "0s", "--yes")
        assert command(*prune, "--url", "").code == 2
        assert "not an Observer data directory" in command(*prune, "--dir", tmp_path / "typo").err
        assert not (tmp_path / "typo").exists()
        monkeypatch.setenv("OBSERVER_URL", team.url)
        monkeypatch.setenv("OBSERVER_TOKEN", team.token)
        assert "local" in command("runs", "--dir", data_dir).out
        assert "Deleted 1 run and 1 local journal" in command(*prune, "--dir", data_dir).out
        assert (stored(), journalled(data_dir)) == ({"theirs"}, set())


def test_prune_can_keep_the_runs(command, train, data_dir):
    train("a")
    assert command("prune", "--older-than", "0s", "--journals-only", "--yes").code == 0
    assert (stored(), journalled(data_dir)) == ({"a"}, set())


def test_records_that_were_never_delivered_survive_prune_and_delete_says_that_they_go(command, data_dir, monkeypatch):
    with serving() as server:
        partly = server.run(id="partly")
        assert partly.flush(60)
    partly.log({"loss": 1})
    partly.close(timeout=0)
    undelivered("never", server.url)
    monkeypatch.setenv("OBSERVER_URL", server.url)
    with serving(port=int(server.url.rsplit(":", 1)[1])) as server:
        server.clock.ahead_s = 3600
        assert command("prune", "--older-than", "0s", "--yes").out.count("not stored yet") == 2
        assert journalled(data_dir) == {"partly", "never"}
        assert command("delete", "partly", "never", "--yes").out.count("never stored, and they go too") == 2
        assert (server.client.runs(), journalled(data_dir)) == ([], set())


def test_a_run_that_comes_to_life_while_the_question_is_open_is_spared(sqlite_server, command, train, monkeypatch):
    train("a")

    def agree_slowly(question):
        train("a")
        return True

    monkeypatch.setattr(typer, "confirm", agree_slowly)
    assert "a stays: it has just been heard from" in command("prune", "--older-than", "0s").out
    assert sqlite_server.client.series("a", "loss").total == 6


def test_an_age_needs_a_unit_that_cannot_be_misread():
    ages = {"30d": 30 * 86400, "2 Weeks": 14 * 86400, "1.5h": 5400, "90min": 5400, "0s": 0, "1 day": 86400}
    assert {text: parse_age_s(text) for text in ages} == ages
    for text in ("30", "6m", "5ms", "-1d", "d", ""):
        with pytest.raises(typer.BadParameter):
            parse_age_s(text)
