import math
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client.parser import text_string_to_metric_families

from observer import Objective
from observer.journal.records import Heartbeat
from observer_server.errors import StartupError
from observer_server.prometheus import assessor, exposition
from observer_server.store import assessments, runs
from tests.support.scripted import ScriptedJournal
from tests.support.servers import serving, wait_for


class Scrape:
    def __init__(self, server):
        response = server.http.get(f"{server.url}/metrics")
        assert response.status_code == 200
        self.samples = [s for family in text_string_to_metric_families(response.text) for s in family.samples]
        self.of_runs = [sample for sample in self.samples if "run" in sample.labels]

    def by(self, name, label="run", **labels):
        named = (s for s in self.samples if s.name == f"observer_{name}" and labels.items() <= s.labels.items())
        return {sample.labels.get(label): sample.value for sample in named}


def live_run(server, run, values=None, wait_s=0.0, **header):
    now = server.clock()
    journal = ScriptedJournal(run, now, **header)
    for step in range(40):
        journal.net(step, now, 0.02 if step % 4 else 0.2, odds=2, input_seconds=wait_s, items=8)
    journal.log(39, now, values or {"loss": 1.0}).deliver(server.service)
    return journal


def test_a_runs_figures_are_exported(server):
    journal = live_run(server, "r", {"accuracy": 0.9, "loss": 0.3}, 0.001, objective=Objective("accuracy", "max"))
    journal.log(40, server.clock(), {"accuracy": 0.8}).net(41, server.clock(), 50.0, odds=0).deliver(server.service)
    scrape = Scrape(server)
    expected = {
        "steps": 42,
        "objective": 0.8,
        "objective_best": 0.9,
        "metric": 0.3,
        "items_total": 640,
        "input_wait_seconds_total": 0.08,
        "step_duration_seconds_count": 80,
        "step_duration_seconds_sum": 60 * 0.02 + 20 * 0.2,
    }
    assert {name: scrape.by(f"run_{name}")["r"] for name in expected} == pytest.approx(expected)
    buckets = scrape.by("run_step_duration_seconds_bucket", "le")
    assert [buckets[bound] for bound in ("0.01", "0.025", "0.1", "0.25", "+Inf")] == [0, 60, 60, 80, 80]


def test_urgent_findings_need_no_assessment(server):
    next(worker for worker in server.service.workers if worker._name == "assessor").stop()
    live_run(server, "killed")
    server.clock.ahead_s = 70
    now = server.clock()
    live_run(server, "nan", {"loss": math.nan})
    beat = Heartbeat(time=now, next_step=40, iterations=40, advanced=now - 400, dropped={"disk_full": 2})
    live_run(server, "stuck").add(beat).deliver(server.service)
    scrape = Scrape(server)
    found = {(s.labels["run"], s.labels["kind"]) for s in scrape.of_runs if s.name == "observer_run_finding"}
    assert found == {("killed", "lost"), ("nan", "non_finite"), ("stuck", "stalled"), ("stuck", "data_dropped")}
    assert set(scrape.by("run_status", status="running")) == {"nan", "stuck"}


def test_a_scrape_reads_no_points(sqlite_server, statements):
    live_run(sqlite_server, "r")
    for worker in sqlite_server.service.workers:
        worker.stop()
    statements.clear()
    Scrape(sqlite_server)
    for_one_run = len(statements)
    assert not any(table in text for text in statements for table in ("chunks", "batches", "samples"))
    for index in range(5):
        live_run(sqlite_server, f"more-{index}")
    statements.clear()
    Scrape(sqlite_server)
    assert len(statements) == for_one_run > 0


def test_an_ended_runs_series_go_after_the_grace_period(server):
    live_run(server, "done").end(server.clock()).deliver(server.service)
    live_run(server, "killed")
    server.clock.ahead_s = 600
    assert Scrape(server).by("run_status", "status") == {"finished": 1, "lost": 1}
    server.clock.ahead_s = 901
    assert Scrape(server).of_runs == []


def test_the_cap_keeps_what_alerts_need_and_counts_the_rest(monkeypatch):
    with serving() as server:
        live_run(server, "ended").end(server.clock()).deliver(server.service)
        for index in range(5):
            live_run(server, f"r{index}", {"loss": math.nan})
        uncapped = [sample for sample in Scrape(server).of_runs if sample.labels["run"] not in ("ended", "r4")]
    monkeypatch.setenv("OBSERVER_METRICS_MAX_SERIES", "80")
    with serving() as server:
        scrape = Scrape(server)
    assert len(scrape.of_runs) <= 80
    assert list(scrape.by("run_finding")) == ["r0", "r1", "r2", "r3"]
    assert scrape.by("omitted_runs") == {None: 2}
    assert scrape.by("omitted_series") == {None: len(uncapped) - len(scrape.of_runs)}


def test_replicas_give_the_same_runs_and_share_assessments(postgres_url):
    with serving(database_url=postgres_url) as first, serving(database_url=postgres_url) as second:
        live_run(first, "r", {"lm_loss": math.inf}, wait_s=0.5)
        kinds = {"input_bound", "non_finite"}
        wait_for(lambda: set(Scrape(first).by("run_finding", "kind")) == kinds)
        assert Scrape(second).of_runs == Scrape(first).of_runs
        assert {item["kind"] for item in second.http.get("/runs/r/findings").json()["items"]} == kinds


def test_a_nan_on_another_rank_is_exported_as_a_finding(server):
    for rank, loss in enumerate([1.0, math.nan]):
        live_run(server, "r", {"loss": loss}, rank=rank, world_size=2)
    wait_for(lambda: Scrape(server).by("run_finding", "kind", severity="critical") == {"non_finite": 1})


def test_an_assessment_never_replaces_a_later_one_or_outlives_its_run(service):
    def run_anew():
        ScriptedJournal("r", time.time() + 1).deliver(service)
        return service.database.write(lambda db: runs.get_run(db, "r"))

    def save(run, when, data):
        service.database.write(lambda db: assessments.save_assessment(db, run, when, data))
        with service.reading() as db:
            return [data for _, data in assessments.live_runs(db, 0, 10)[0]]

    run = run_anew()
    assert save(run, 2.0, b"later") == save(run, 1.0, b"earlier") == [b"later"]
    service.delete_run("r")
    assert save(run, 3.0, b"deleted") == []
    run_anew()
    assert save(run, 4.0, b"its namesake's") == [None]


def test_a_run_that_cannot_be_assessed_holds_up_no_other(sqlite_server, monkeypatch):
    assess = assessor.assess
    monkeypatch.setattr(assessor, "assess", lambda reader, now: assess(reader if reader.run.id == "ok" else None, now))
    for run in ("broken", "ok"):
        live_run(sqlite_server, run, wait_s=0.5)
    wait_for(lambda: (s := Scrape(sqlite_server)).by("run_finding") and s.by("assessment_failures_total")[None])
    assert list(Scrape(sqlite_server).by("run_finding")) == ["ok"]


@pytest.mark.parametrize(("given", "names"), [(" a b , ndcg@10,", {"a b", "ndcg@10"}), ('["f[1,2]"]', {"f[1,2]"})])
def test_the_user_selects_metrics(monkeypatch, given, names):
    monkeypatch.setenv("OBSERVER_METRICS_NAMES", given)
    with serving() as server:
        live_run(server, "r", dict.fromkeys(["loss", "a b", "ndcg@10", "f[1,2]"], 1.0))
        assert set(Scrape(server).by("run_metric", "metric")) == names


@pytest.mark.parametrize(
    ("variable", "value"),
    [("OBSERVER_METRICS_GRACE_S", "30"), ("OBSERVER_METRICS_NAMES", '["a'), ("OBSERVER_STALL_AFTER_S", "soon")],
)
def test_a_wrong_setting_stops_the_start_and_is_named(monkeypatch, variable, value):
    monkeypatch.setenv(variable, value)
    with pytest.raises(StartupError, match=variable), serving():
        pass


def test_requests_are_counted_by_pattern_and_ingest_by_bytes(sqlite_server):
    journal, http = live_run(sqlite_server, "r"), sqlite_server.http
    for path in ("/runs/r", "/runs/x", "/runs/y", "/no/such/path"):
        http.get(path)
    assert http.get(f"{sqlite_server.url}/metrics", headers={"Authorization": ""}).status_code == 401
    http.get(f"{sqlite_server.url}/runs/r")
    assert http.post("/ingest").json()["field"] == "run"
    scrape = Scrape(sqlite_server)
    assert scrape.by("http_requests_total", "code", route="/api/v1/ingest") == {"422": 1}
    assert scrape.by("http_requests_total", "code", route="/api/v1/runs/{id}") == {"200": 1, "404": 2}
    assert scrape.by("http_requests_total", "code", route="/runs/{id}") == {"200": 1}
    assert not any("such" in route for route in scrape.by("http_requests_total", "route"))
    assert scrape.by("ingested_bytes_total") == {None: journal.offset}


@given(st.text() | st.text('\\"\n{},= n#'), st.floats())
def test_any_label_and_value_read_back_the_same(text, value):
    line = exposition.line(exposition.Family("m", "gauge", "Help."), exposition.label("name", text), value)
    (family,) = text_string_to_metric_families("".join(exposition.render([line])))
    assert [(sample.labels, repr(float(sample.value))) for sample in family.samples] == [({"name": text}, repr(value))]
