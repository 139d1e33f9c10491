"""An id that belongs to another project is refused, and neither job loses a record."""

import pytest

import observer
from tests.support.jobs import journals_in, use_small_segments


def record(open_run, project, loss, step_count=3):
    with open_run(project, id="r", config={"loss": loss}, quiet=True) as run:
        for _ in run.steps(range(step_count)):
            run.log({"loss": loss})
    return run


def read_run(client, run_id):
    run = client.run(run_id)
    return run.project, run.config, run.status, client.series(run_id, "loss").value.tolist()


@pytest.mark.parametrize("has_url", [False, True])
def test_refused_job_is_stored_under_another_id(server, command, data_dir, caplog, monkeypatch, has_url):
    use_small_segments(monkeypatch)
    monkeypatch.setenv("OBSERVER_TOKEN", server.token)
    open_run = server.run if has_url else observer.Run
    record(open_run, "vision", 1.0)
    record(open_run, "speech", 2.0, 300)
    journal = journals_in(data_dir)[-1]
    messages = [entry.getMessage() for entry in caplog.records if entry.name == "observer"]
    assert any("'vision'" in message and "'speech'" in message for message in messages)
    assert f"--id NEW_ID {journal}" in messages[-1]
    assert read_run(server.client, "r") == ("vision", {"loss": 1}, "finished", [1] * 3)

    assert command("sync", "--id", "other", journal).code == 0
    assert read_run(server.client, "other") == ("speech", {"loss": 2}, "finished", [2] * 300)
    assert server.client.run("other").dropped == {}
    assert read_run(server.client, "r") == ("vision", {"loss": 1}, "finished", [1] * 3)
    assert not journal.exists()


def test_sync_refuses_one_journal_and_sends_the_others(sqlite_server, command, tmp_path, monkeypatch):
    monkeypatch.setenv("OBSERVER_TOKEN", sqlite_server.token)
    monkeypatch.setenv("OBSERVER_DIR", str(tmp_path / "host"))
    record(observer.Run, "vision", 1.0)
    record(observer.Run, "speech", 2.0)
    observer.Run("speech", id="later", quiet=True).close()
    outcome = command("sync", "--url", sqlite_server.url, "--delete")
    assert outcome.code == 1
    assert all(text in outcome.out for text in ("'vision'", "'speech'", "--id NEW_ID"))
    assert {run.id: run.project for run in sqlite_server.client.runs()} == {"r": "vision", "later": "speech"}
    assert len(journals_in(tmp_path / "host")) == 1


def test_deleting_the_first_run_keeps_the_refused_job(command):
    record(observer.Run, "vision", 1.0)
    record(observer.Run, "speech", 2.0)
    assert command("delete", "r", "--yes").code == 0
    with observer.Client() as client:
        assert read_run(client, "r") == ("speech", {"loss": 2}, "finished", [2] * 3)


def test_json_request_is_refused(sqlite_server):
    record(sqlite_server.run, "vision", 1.0)
    response = sqlite_server.http.post("/runs", json={"id": "r", "project": "speech", "config": {"loss": 2}})
    assert (response.status_code, response.json()["field"]) == (409, "project")
    assert all(text in response.json()["error"] for text in ("'vision'", "'speech'", "another id"))
    assert sqlite_server.http.post("/runs", json={"id": "r", "name": "renamed"}).status_code == 200
    assert read_run(sqlite_server.client, "r") == ("vision", {"loss": 1}, "finished", [1] * 3)


def test_finished_run_of_default_project_does_not_move(sqlite_server):
    record(sqlite_server.run, "default", 1.0)
    record(sqlite_server.run, "speech", 2.0)
    assert read_run(sqlite_server.client, "r") == ("default", {"loss": 1}, "finished", [1] * 3)


def test_evaluation_without_project_may_arrive_first(sqlite_server, command, tmp_path, monkeypatch):
    with observer.Run("vision", id="r", dir=tmp_path / "host", quiet=True) as run:
        run.log({"loss": 1.0})
    with sqlite_server.run(id="r") as run:
        run.log({"accuracy": 0.5})
    monkeypatch.setenv("OBSERVER_TOKEN", sqlite_server.token)
    assert command("sync", "--url", sqlite_server.url, tmp_path / "host").code == 0
    assert sqlite_server.client.run("r").project == "vision"
    assert [metric.name for metric in sqlite_server.client.metrics("r")] == ["accuracy", "loss"]


def test_only_ended_journals_of_one_run_get_another_id(command, data_dir):
    record(observer.Run, "vision", 1.0)
    with observer.Run("speech", id="r", quiet=True):
        journals = journals_in(data_dir)
        assert "name the journals" in command("sync", "--id", "other").err
        assert "one run and project" in command("sync", "--id", "other", data_dir).err
        assert "may still be running" in command("sync", "--id", "other", journals[-1]).err
        assert journals_in(data_dir) == journals


def test_id_deleted_over_rest_is_reused_without_a_warning(sqlite_server, caplog):
    record(observer.Run, "vision", 1.0)
    sqlite_server.http.delete("/runs/r").raise_for_status()
    record(observer.Run, "speech", 2.0)
    assert read_run(sqlite_server.client, "r") == ("speech", {"loss": 2.0}, "finished", [2.0] * 3)
    assert not [entry for entry in caplog.records if entry.name == "observer" and entry.levelname == "WARNING"]
