import numpy as np
import pytest
from sqlalchemy import func, select

from observer_server.analysis.series import metric_summaries, read_series
from observer_server.errors import BusyError
from observer_server.store import schema, sealing
from observer_server.store.reader import Window
from tests.support.scripted import ScriptedJournal


def count(service, table):
    with service.database.read() as db:
        return db.scalar(select(func.count()).select_from(table))


def values_of(service, name):
    with service.reading_run("run") as reader:
        return read_series(reader, name, None, Window(), None).value


def test_every_float64_comes_back_bit_for_bit(service):
    bits = np.random.default_rng(1).integers(0, 2**64, 3000, np.uint64)
    values = np.concatenate([bits.view(np.float64), [0.0, -0.0, np.inf, -np.inf, np.nan, 5e-324]])
    journal = ScriptedJournal("run", 1.0)
    for step, value in enumerate(values.tolist()):
        journal.log(step, 2.0, {"x": value})
    journal.deliver(service)
    assert values_of(service, "x").tobytes() == values.tobytes()
    service.sealer.seal_everything()
    assert count(service, schema.batches) == 0
    assert values_of(service, "x").tobytes() == values.tobytes()


def test_a_batch_costs_the_same_statements_however_many_series_it_has(service, statements):
    costs = []
    for width in (2, 40_000):
        journal = ScriptedJournal(f"run{width}", 1.0)
        values = {f"m{index}": 1.0 for index in range(width)}
        for step in range(2):
            journal.log(step, 2.0, values)
            statements.clear()
            journal.deliver(service)
        costs.append(list(statements))
    assert costs[0] == costs[1]
    assert 0 < len(costs[0]) <= 6
    with service.reading_run("run40000") as reader:
        assert {summary.count for summary in metric_summaries(reader, None)} == {2}


def test_many_small_seals_leave_few_chunks(service):
    journal = ScriptedJournal("run", 1.0)
    for step in range(100):
        journal.log(step, 2.0, {"x": step}).deliver(service)
        sealing.seal(service.database, "run", journal.id, 0.0)
    assert count(service, schema.chunks) < 16
    journal.log(100, 2.0, {"x": 100}).end(3.0).deliver(service)
    service.sealer.seal_due()
    assert count(service, schema.chunks) == 1
    assert values_of(service, "x").tolist() == list(range(101))


def test_of_two_replicas_that_seal_the_same_batches_only_one_counts(service):
    journal = ScriptedJournal("run", 1.0).log(0, 2.0, {"x": 0.0})
    journal.deliver(service)
    with service.database.read() as db:
        slower = sealing._prepare(db, "run", journal.id)
    service.sealer.seal_everything()
    journal.log(1, 2.0, {"x": 1.0}).deliver(service)
    service.database.write(lambda db: sealing._swap_in(db, "run", journal.id, slower, 0.0))
    assert values_of(service, "x").tolist() == [0.0, 1.0]


def test_a_writer_that_outruns_sealing_is_told_to_wait_and_loses_nothing(service, monkeypatch):
    monkeypatch.setattr(sealing, "_MAX_TAIL_POINTS", 1)
    journal = ScriptedJournal("run", 1.0).log(0, 2.0, {"x": 0.0}).log(1, 2.0, {"x": 1.0})
    journal.deliver(service)
    journal.log(2, 2.0, {"x": 2.0})
    unsent = journal.offset, journal.pending
    with pytest.raises(BusyError):
        journal.deliver(service)
    service.sealer.seal_everything()
    journal.offset, journal.pending = unsent
    journal.deliver(service)
    assert values_of(service, "x").tolist() == [0.0, 1.0, 2.0]


def test_a_journal_that_cannot_be_sealed_does_not_hold_up_the_others(service, caplog):
    for run_id in ("damaged", "run"):
        ScriptedJournal(run_id, 1.0).log(0, 2.0, {"x": 0.0}).end(3.0).deliver(service)
    damage = schema.batches.update().where(schema.batches.c.run_id == "damaged").values(data=b"rot")
    service.database.write(lambda db: db.execute(damage))
    service.sealer.seal_everything()
    assert (count(service, schema.batches), count(service, schema.chunks)) == (1, 1)
    assert caplog.text.count("of run damaged") == 1
