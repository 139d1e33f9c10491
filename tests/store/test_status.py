"""A run's status and step count, over ranks and over processes."""

import random
import time
import uuid
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from observer.journal.records import Heartbeat
from observer_server.analysis.runs import describe_run
from observer_server.ingest import plain, progress
from observer_server.store import journals
from tests.support.scripted import ScriptedJournal


def info(service, at=None):
    with service.reading_run("run") as reader:
        return describe_run(reader.db, reader.run, at or time.time())


def process(age_s=0.0, **header):
    return ScriptedJournal("run", time.time() - age_s, **header)


def test_a_silent_run_is_lost_and_recovers_with_fresh_data(service):
    journal = process(age_s=100)
    journal.deliver(service)
    assert info(service).status == "lost"
    journal.add(Heartbeat(time=time.time())).deliver(service)
    assert info(service).status == "running"
    assert info(service, at=time.time() + 61).status == "lost"


@pytest.mark.parametrize("skew_s", [-3600, 3600])
def test_a_wrong_clock_makes_no_run_lost_and_no_old_journal_fresh(service, skew_s):
    their_now = time.time() + skew_s
    journal = ScriptedJournal("run", their_now - 100)
    journal.deliver(service, clock=their_now)
    assert info(service).status == "lost"
    journal.add(Heartbeat(time=their_now)).deliver(service, clock=their_now)
    assert info(service).status == "running"


@pytest.mark.parametrize(
    ("endings", "expected"),
    [
        (["finished", None], "running"),
        (["finished", "finished"], "finished"),
        ([None, "failed"], "failed"),
        (["interrupted", "failed"], "failed"),
        (["finished", "interrupted"], "interrupted"),
    ],
)
def test_status_over_ranks(service, endings, expected):
    for rank, ending in enumerate(endings):
        journal = process(rank=rank, world_size=2)
        (journal.end(time.time(), ending) if ending else journal).deliver(service)
    assert (info(service).status, info(service).world_size) == (expected, 2)


@pytest.mark.parametrize("late", [False, True])
def test_a_restart_on_fewer_ranks_supersedes_the_failure_in_either_order_of_arrival(service, late):
    now = time.time()
    first = [process(50, rank=rank, world_size=2).log(899, now - 45, {"loss": 1}) for rank in range(2)]
    first[1].end(now - 40, "failed", "OSError: gone")
    second = process(30).resume(800, now - 30).log(849, now - 25, {"loss": 2}).end(now - 20)
    for journal in [second, *first] if late else [*first, second]:
        journal.deliver(service)
    run = info(service)
    assert (run.status, run.error, run.steps, run.best.value) == ("finished", None, 850, 2)


def test_the_error_is_that_of_the_first_rank_to_fail_though_it_is_heard_last(service):
    for rank, (failed_at, error) in enumerate([(9.0, "timeout"), (8.0, "timeout"), (2.0, "out of memory")]):
        ScriptedJournal("run", 1.0, rank=rank, world_size=3).end(failed_at, "failed", error).deliver(service)
    assert info(service).error == "out of memory"


def test_an_evaluator_that_joins_and_leaves_does_not_end_the_run(service):
    now = time.time()
    trainer = process(20, name="kept").add(Heartbeat(time=now - 15, next_step=500))
    trainer.deliver(service)
    process(10, project="default").log(20, now - 9, {"accuracy": 1}).end(now - 8).deliver(service)
    trainer.add(Heartbeat(time=now, next_step=600)).deliver(service)
    run = info(service)
    assert (run.status, run.steps, run.name, run.project) == ("running", 600, "kept", "p")


def test_steps_given_to_log_do_not_count_once_the_loop_opens_its_own(service):
    journal = process().log(10**9, time.time(), {"loss": 1})
    journal.deliver(service)
    journal.add(Heartbeat(time=time.time(), next_step=7)).log(10**10, time.time(), {"loss": 1}).deliver(service)
    assert info(service).steps == 7


def test_ranks_that_outlive_a_failed_one_do_not_read_all_journals_at_every_batch(service, monkeypatch):
    survivor = process(rank=0, world_size=2)
    survivor.deliver(service)
    process(rank=1, world_size=2).end(time.time(), "failed").deliver(service)
    survivor.log(0, time.time(), {"loss": 1}).deliver(service)
    monkeypatch.delattr(journals, "current_journals")
    survivor.log(1, time.time(), {"loss": 1}).deliver(service)
    assert (info(service).status, info(service).steps) == ("failed", 2)


events = st.tuples(
    st.sampled_from([0, 0, 0, 1, 1, 2]),
    st.sampled_from(["start", "start", "start", "log", "log", "beat", "resume", "finished", "failed", "post"]),
    st.integers(0, 9),
    st.sampled_from([0, 0, 0, 1, 2, 3]),
)
"""A rank, what happens, a step, and how many of the rank's processes have started since the one that it happens to."""


@settings(max_examples=40)
@given(st.lists(events, min_size=25, max_size=60))
def test_status_and_steps_are_always_what_weighing_every_journal_gives(service, script):
    run_id, processes = uuid.uuid4().hex, {0: [], 1: [], 2: []}
    for now, (rank, event, step, age) in enumerate(script, 1000):
        alive = processes[rank]
        if event == "start" or not alive:
            alive.append(ScriptedJournal(run_id, now, rank=rank, world_size=3))
            age = 0
        journal = alive[-1 - min(age, len(alive) - 1)]
        if event == "log":
            journal.log(step, now, {"loss": 1})
        elif event == "beat":
            journal.add(Heartbeat(time=now, next_step=step))
        elif event == "resume":
            journal.resume(step, now)
        elif event in ("finished", "failed"):
            alive.remove(journal.end(now, event))
        journal.deliver(service)
        if event == "post":
            post(service, run_id, now + 0.5, ["failed", None][step % 2], rank, [{"step": step, "values": {"loss": 1}}])
        with service.reading_run(run_id) as reader:
            stored, everyone = (reader.run.state, reader.run.steps), journals.journals_of(reader.db, run_id)
            assert journals.speakers(reader.db, run_id) == progress.settle_status(reader.run, everyone)
            assert stored == (reader.run.state, progress.run_steps(everyone, reader.visibility)[0])


def test_many_ranks_start_fail_restart_and_finish_without_each_reading_all(service, monkeypatch):
    rows_read, current = [], journals.current_journals
    monkeypatch.setattr(journals, "current_journals", lambda *of: rows_read.extend(found := current(*of)) or found)
    ranks, clock = 80, iter(range(1000, 10**6))
    for ending, last_step in (("failed", 900), ("finished", 849)):
        launch = [ScriptedJournal("run", next(clock), rank=rank, world_size=ranks) for rank in range(ranks)]
        for journal in random.Random(ending).sample(launch, ranks):
            journal.resume(800, next(clock)).log(last_step, next(clock), {"loss": 1}).deliver(service)
        for journal in random.Random(last_step).sample(launch, ranks):
            journal.end(next(clock), ending).deliver(service)
    assert (info(service).status, info(service).steps) == ("finished", 850)
    assert 0 < len(rows_read) < ranks * ranks / 2


def post(service, run_id, now, status, rank=0, points=()):
    request = plain.PointsRequest(plain.PlainPoints(points, now), rank, None, None, status, None)
    service.database.write(partial(plain.add_points, run_id=run_id, request=request, now=now))


@pytest.mark.parametrize("posted", [False, True])
def test_the_newest_process_sets_the_world_however_many_older_ones_outlive_it(service, posted):
    """A posted status is newer still, but only until a process takes over from it."""
    older = [ScriptedJournal("run", 1.0 + index, rank=index % 2, world_size=2) for index in range(3)]
    older[1].end(5.0, "failed")
    for journal in [*older, ScriptedJournal("run", 10.0).end(11.0)]:
        journal.deliver(service)
    if posted:
        post(service, "run", 12.0, "pruned")
    for now, journal in enumerate(older[::2] * 2, 20):
        journal.end(now, "finished" if now > 21 else "interrupted").deliver(service)
    if posted:
        post(service, "run", 30.0, None)
    assert info(service).status == "finished"
