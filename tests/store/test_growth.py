"""The work that the database does, by its own count, so that a query which loses its index fails a test."""

import os
import sqlite3
from unittest import mock

import msgspec
import pytest
from sqlalchemy import event, func, insert, select, update

from observer.journal.records import Config, Heartbeat, Predecessor, Sample
from observer_server.store import catalog, resumes, samples, schema
from observer_server.store.reader import EVERYTHING
from tests.support.scripted import ScriptedJournal

# An index also returns entries of dead rows, until the next vacuum.
LIVE_ROWS_READ = """
    SELECT sum(pg_stat_get_xact_tuples_fetched(oid) + (relkind = 'r')::int * pg_stat_get_xact_tuples_returned(oid))
    FROM pg_class WHERE relnamespace = 'public'::regnamespace
"""


def count_instructions(service, work):
    def count(connection, *_):
        assert isinstance(connection, sqlite3.Connection)
        connection.set_progress_handler(lambda: work.append(100), 100)

    service.database.write(lambda db: count(db.connection.driver_connection))
    event.listen(service.database.engine, "checkout", count)


def count_rows_read(service, work):
    def count(sign):
        return lambda db: work.append(sign * db.connection.driver_connection.execute(LIVE_ROWS_READ).fetchone()[0])

    event.listen(service.database.engine, "begin", count(-1))
    event.listen(service.database.engine, "commit", count(1))


def add_sweep(service):
    """PostgreSQL's statistics then say that every run is tiny, as on a team's server when a large run starts."""

    def copy(db):
        for table in schema.metadata.sorted_tables:
            run_id, *others = table.columns
            copies = select(func.concat(run_id, func.generate_series(1, 3000)), *others)
            db.execute(insert(table).from_select(table.columns.keys(), copies))
        db.execute(update(schema.journals).values(unsealed=False))
        db.exec_driver_sql("ANALYZE")
        # Statistics that changed midway would change the count.
        for name in schema.metadata.tables:
            db.exec_driver_sql(f"ALTER TABLE {name} SET (autovacuum_enabled = false)")

    many_samples(service, "sweep", 0)
    attempt(service, "sweep", 0, ["loss"])
    ScriptedJournal("sweep", 5.0).log(9, 6.0, {"loss": 1}).deliver(service)
    service.database.write(copy)


@pytest.fixture
def work_of(service):
    """Runs a scenario on a run of its own."""
    if "OBSERVER_TEST_DATABASE_URL" in os.environ and not service.database.is_sqlite:
        pytest.skip("the given database may read its rows on other hosts")
    work = []
    if service.database.is_sqlite:
        count_instructions(service, work)
    else:
        add_sweep(service)
        count_rows_read(service, work)

    def measure(scenario, size):
        work.clear()
        scenario(service, f"run-{size}", size)
        return sum(work)

    return measure


def attempt(service, run, number, names, world_size=1):
    """Processes that go back one step, and are sealed twice so that their chunks merge."""
    first, now = 2 * number, 10.0 * number + 1
    journals = [ScriptedJournal(run, now, rank=rank, world_size=world_size) for rank in range(world_size)]
    for journal in journals:
        journal.resume(first, now).log(first, now + 1, dict.fromkeys(names, 0.5)).deliver(service)
    service.sealer.seal_everything()
    for journal in journals:
        for step in (first + 1, first + 2):
            journal.log(step, now + 2, dict.fromkeys(names, 1 / step))
        journal.end(now + 3).deliver(service)
    service.sealer.seal_everything()


def chart(service, run, name, rank=None):
    with service.reading_run(run) as reader:
        return reader.chart(*catalog.find_series(reader.db, run, "metric", name, rank), EVERYTHING, 100)[1]


def many_series(service, run, size):
    names = [f"m{index}" for index in range(100 * size)]
    for number in range(2):
        attempt(service, run, number, names)
    assert {chart(service, run, name) for name in names[::100]} == {5}


def many_ranks(service, run, size):
    for number in range(2):
        attempt(service, run, number, ["loss", *"abcdefg"], world_size=size)
    assert {chart(service, run, "loss", rank) for rank in range(size)} == {5}


def many_ranks_that_start_over(service, run, size):
    """Each in turn is the lowest that has a loss to show."""
    journals = [ScriptedJournal(run, 1.0, rank=rank, world_size=3 * size) for rank in range(3 * size)]
    for journal in journals:
        journal.log(0, 2.0, {"loss": 1}).deliver(service)
    for journal in journals:
        journal.resume(0, 3.0).deliver(service)
    for journal in reversed(journals):
        journal.log(0, 4.0, {"loss": 1}).deliver(service)
    assert chart(service, run, "loss") == 1


def many_restarts_of_a_wide_run(service, run, size):
    for number in range(size):
        attempt(service, run, number, ["loss", *(f"m{index}" for index in range(50))])
    assert chart(service, run, "loss") == 2 * size + 1


def many_samples(service, run, size):
    journal, body = ScriptedJournal(run, 1.0), msgspec.Raw(msgspec.msgpack.encode(1))
    for step in range(100 * size + 1):
        journal.add(Sample("kind", step, 2.0, body))
    journal.deliver(service)
    with service.reading_run(run) as reader:
        infos = samples.list_samples(reader, "kind", rank=0)
        assert sum(loaded.body for loaded in samples.load_samples(reader, "kind", infos, int)) == 100 * size + 1


def restarts(service, run, size, first_step_of, world_size=1):
    """Each process takes a system reading while it loads its checkpoint, which every other one sends at once."""
    for number in range(5 * size):
        first, now = first_step_of(number), 10.0 * number + 1
        for rank in range(world_size):
            journal = ScriptedJournal(run, now, rank=rank, world_size=world_size).log(0, now, {"cpu": 1}, "system")
            journal.deliver(service, 3 * (number % 2))
            journal.resume(first, now + 1).log(first, now + 2, {"loss": 1}).log(first + 2, now + 2, {"loss": 1})
            journal.log(first + 2, now + 2, {"accuracy": 1})
            journal.log(first + 2, now + 2, {"cpu": 1}, "system").end(now + 3, "failed").deliver(service)
        service.sealer.seal_everything()
    assert chart(service, run, "loss") == len({*map(first_step_of, range(5 * size))}) + 1


def many_restarts_of_two_ranks(service, run, size):
    restarts(service, run, size, lambda number: 2 * number + 1, world_size=2)


def many_failures_from_one_checkpoint(service, run, size):
    restarts(service, run, size, lambda number: 3 if number else 1)


def many_failures_before_the_first_checkpoint(service, run, size):
    restarts(service, run, size, lambda number: 0)


def rerun(service, run, count, world_size):
    """Launches with another config each, whose journals name their predecessors."""
    marks = [[] for _ in range(world_size)]
    for number in range(count):
        now = 10.0 * number + 1
        for rank, mark in enumerate(marks):
            journal = ScriptedJournal(run, now, 0.0, rank=rank, world_size=world_size, predecessors=mark[-4:])
            journal.add(Config(now, {"lr": number})).log(0, now + 1, {"loss": 1}).log(1, now + 1, {"loss": 1})
            journal.add(Heartbeat(time=now + 2, next_step=2, logs_own_steps=True)).end(now + 3).deliver(service)
            mark.append(Predecessor(journal.id, now + 3))
        service.sealer.seal_everything()
    assert {chart(service, run, "loss", rank) for rank in range(world_size)} == {2}


def many_reruns(service, run, size):
    # Until a run has more resumes than this, reading all of them is cheaper, which would look like growth.
    with mock.patch.object(resumes, "_LATEST", 2):
        rerun(service, run, 3 * size, 1)


def rerun_of_many_ranks(service, run, size):
    rerun(service, run, 2, size)


SCENARIOS = [
    many_reruns,
    rerun_of_many_ranks,
    many_series,
    many_ranks,
    many_ranks_that_start_over,
    many_samples,
    many_restarts_of_a_wide_run,
    many_restarts_of_two_ranks,
    many_failures_from_one_checkpoint,
    many_failures_before_the_first_checkpoint,
]


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_four_times_the_job_is_about_four_times_the_work(work_of, scenario):
    small, large = work_of(scenario, 10), work_of(scenario, 40)
    assert 3 < large / small < 4.6
