import math

import pytest

import observer
from observer import Objective, Pruning
from observer.journal import shipper
from observer_server.store.commands import commands_after
from tests.support.servers import serving, wait_for

SWEEP = {"group": "sweep", "pruning": Pruning(10), "quiet": True}


def train(run, losses, first=0):
    for step, loss in enumerate(losses, first):
        run.log({"loss": loss}, step)


def finished(server, losses, **options):
    with server.run(**{**SWEEP, **options}) as run:
        train(run, losses)


def is_pruned(server, losses, **options):
    with server.run(**{**SWEEP, **options}) as run:
        train(run, losses)
        assert run.flush()
        return run.should_stop


def test_a_run_behind_its_group_is_pruned_and_a_leader_goes_on(server):
    assert not is_pruned(server, [1.0] * 12)
    assert not is_pruned(server, [0.5] * 12, id="leader")
    assert not is_pruned(server, [2.0] * 9), "it has not reached the rung"
    assert is_pruned(server, [2.0] * 10, id="behind")
    assert is_pruned(server, [math.nan] * 10)
    assert [server.client.run(name).status for name in ("leader", "behind")] == ["finished", "pruned"]
    with server.service.reading_run("behind") as reader:
        [command] = commands_after(reader.db, reader.run, 0)
    assert command.reason == "its best loss after 10 steps was 2, too far down among 3 runs"


def test_runs_are_compared_at_the_rung_however_late_their_values_arrive(sqlite_server):
    finished(sqlite_server, [1.0] * 10 + [0.1] * 50)
    assert not is_pruned(sqlite_server, [0.9] * 10)
    assert is_pruned(sqlite_server, [0.8] * 30)
    assert not is_pruned(sqlite_server, [5.0] * 10 + [0.01] * 20), "it leads at the highest rung that it has passed"


def test_an_objective_that_is_logged_seldom_is_judged_by_its_first_value_past_the_rung(sqlite_server):
    def pruned_with(accuracy):
        with sqlite_server.run(objective=Objective("accuracy", "max"), **SWEEP) as run:
            for step in run.steps(range(25)):
                run.log({"loss": 1.0} | ({"accuracy": accuracy} if step == 24 else {}))
                if step == 15:
                    run.flush()
            return run.flush() and run.should_stop

    assert [pruned_with(accuracy) for accuracy in (0.5, 0.9, 0.6)] == [False, False, True]


@pytest.mark.parametrize(
    "other",
    [{"group": "other"}, {"project": "other"}, {"pruning": None}, {"objective": Objective(decay=0.5, mode="max")}],
)
def test_only_runs_of_the_same_sweep_that_opted_in_take_part(sqlite_server, other):
    finished(sqlite_server, [0.1] * 10, **other)
    assert not is_pruned(sqlite_server, [1.0] * 10)
    if "pruning" in other:
        assert not is_pruned(sqlite_server, [9.0] * 10, **other)


def test_a_resume_takes_back_the_rungs_above_it(sqlite_server):
    with sqlite_server.run(**SWEEP) as run:
        train(run, [0.1] * 12)
        run.flush()
        run.resume(0)
        run.flush()
        train(run, [3.0] * 12)
    assert not is_pruned(sqlite_server, [1.0] * 10)


@pytest.mark.parametrize("local", [False, True])
def test_reaching_a_rung_is_delivered_at_once(monkeypatch, local):
    # Nothing is delivered on a timer, so only reaching the rung can bring the verdict.
    monkeypatch.setattr(shipper, "_INTERVAL_S", 3600)
    monkeypatch.setattr("observer_server.service._FOLLOW_INTERVAL_S", 3600)
    monkeypatch.setattr("observer.rungs._ANSWER_WITHIN_S", 60)
    with serving() as server:
        finished(server, [0.1] * 10)
        with observer.Run(id="r", **SWEEP) if local else server.run(id="r", **SWEEP) as run:
            train(run, [1.0] * 9)
            run.flush()
            train(run, [1.0], first=9)
            wait_for(lambda: run.should_stop)
        assert server.client.run("r").status == "pruned"


def test_with_no_server_nothing_is_pruned(data_dir):
    for loss in (0.1, 1.0):
        with observer.Run(id=str(loss), **SWEEP) as run:
            train(run, [loss] * 100)
            assert run.flush()
            assert not run.should_stop
    with serving() as server:
        assert server.client.run("1.0").status == "finished"


def test_the_leaderboard_reads_no_chunk_and_no_batch(server, statements):
    for index in range(5):
        with server.run(id=f"r{index}", group="sweep") as run:
            for step in range(20):
                run.log({"loss": index + 1 / (step + 1), "accuracy": index * step})
    # The sealer reads batches as it should, and must not be taken for the leaderboard.
    server.service.sealing.stop()
    statements.clear()
    by_objective = server.client.leaderboard(group="sweep", k=2)
    by_other = server.client.leaderboard(group="sweep", metric="accuracy", mode="max", k=1)
    assert [leader.id for leader in by_objective + by_other] == ["r0", "r1", "r4"]
    assert statements
    assert not [each for each in statements if "chunks" in each or "batches" in each]
    server.client.series("r0", "loss")
    assert any("chunks" in each for each in statements), "a read of points would have been seen"
