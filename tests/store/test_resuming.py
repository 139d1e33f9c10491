"""What a resume costs. test_against_model.py checks what it hides."""

import pytest

from observer.best import Objective
from observer_server.analysis.series import metric_summaries, read_series
from observer_server.store import chunks, judging, reader
from observer_server.store.reader import Window
from tests.support.scripted import ScriptedJournal


def restart(service, index, **header):
    """Ten steps of a falling loss, from two steps before where the last process stopped."""
    time = 100.0 * (index + 1)
    journal = ScriptedJournal("run", time, **header).resume(8 * index, time)
    for step in range(8 * index, 8 * index + 10):
        journal.log(step, time + 1, {"loss": -step})
    journal.deliver(service)
    return journal


def calls_of(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(name) or function(*arguments))
    return calls


@pytest.mark.parametrize("decay", [0.0, 0.5])
def test_a_restart_decodes_only_what_came_since_the_one_before(service, monkeypatch, decay):
    decoded, costs = calls_of(monkeypatch, chunks, "decode"), []
    for index in range(8):
        decoded.clear()
        restart(service, index, objective=Objective(decay=decay))
        costs.append(len(decoded))
        service.sealer.seal_everything()
    assert costs[-1] == costs[3] > 0
    with service.reading_run("run") as run:
        assert [(one.count, one.min) for one in metric_summaries(run, None)] == [(66, -65)]


@pytest.mark.parametrize("database_url", ["postgresql"], indirect=True)
def test_more_journals_cost_a_chart_no_more_round_trips(service, statements):
    costs = []
    for index in range(8):
        restart(service, index)
        if index < 4:
            service.sealer.seal_everything()
        statements.clear()
        with service.reading_run("run") as run:
            assert read_series(run, "loss", None, Window(), 20).total == 8 * index + 10
        costs.append(len(statements))
    assert (costs[3], costs[7]) == (costs[1], costs[4])


def test_batches_after_the_latest_resume_do_not_read_the_resumes(service, monkeypatch):
    journal = restart(service, 1)
    loads = calls_of(monkeypatch, reader, "ResumeReader")
    journal.log(18, 300.0, {"loss": 0}).deliver(service)
    assert not loads


def test_a_writer_faster_than_its_clock_is_not_judged_afresh_at_every_batch(service, monkeypatch):
    journal = ScriptedJournal("run", 1.0, objective=Objective(decay=0.5))
    journal.log(0, 2.0, {"loss": 1}).log(1, 2.0, {"loss": 1}).deliver(service)
    journal.resume(1, 2.0).deliver(service)
    judged = calls_of(monkeypatch, judging, "judge_afresh")
    journal.log(1, 2.0, {"loss": 1}).deliver(service)
    assert not judged


def test_points_in_the_millisecond_of_two_resumes_are_counted(service):
    journal = ScriptedJournal("run", 1.0).resume(0, 2.0001)
    journal.deliver(service)
    journal.log(-1, 2.0002, {"a": 1}).resume(5, 2.0003).log(5, 2.0004, {"loss": 3}).deliver(service)
    with service.reading_run("run") as run:
        assert {one.name: one.count for one in metric_summaries(run, None)} == {"a": 1, "loss": 1}


def steps_from(service, first):
    with service.reading_run("run") as run:
        return read_series(run, "loss", None, Window(first), None).step.tolist()


def test_a_sealed_process_shows_its_last_visible_step_and_none_after(service):
    for index in range(2):
        restart(service, index)
        service.sealer.seal_everything()
    assert [steps_from(service, first) for first in (7, 8)] == [list(range(7, 18)), list(range(8, 18))]


def test_a_resume_after_the_clock_was_set_back_hides_neither_what_follows_it_nor_the_next_process(service):
    journal = ScriptedJournal("run", 99.0).resume(9, 100.0).log(9, 101.0, {"loss": 2})
    journal.resume(5, 70.0).log(10, 71.0, {"loss": 3}).deliver(service)
    ScriptedJournal("run", 80.0).log(6, 81.0, {"loss": 1}).deliver(service)
    assert steps_from(service, 0) == [6, 10]
