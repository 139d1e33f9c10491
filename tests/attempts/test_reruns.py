"""An id that is used again with no resume: a rerun supersedes the earlier attempt, and other processes add to it."""

import contextlib
import gzip
import itertools
from pathlib import Path

import pytest

import observer
from tests.support.servers import serving

CONFIG = {"lr": 0.001, "momentum": 0.9}


def train_with_steps(run, loss):
    for _ in run.steps(range(5)):
        run.log({"loss": loss})


def train_with_log_only(run, loss):
    for _ in range(5):
        run.log({"loss": loss})


def train_with_interval(run, loss):
    for step in range(100, 600, 100):
        run.log({"loss": loss}, step)


def train_with_token_steps(run, loss):
    for index in run.steps(range(5)):
        run.log({"loss": loss}, 100 * (index + 1))


def train_with_rollback(run, loss):
    train_with_steps(run, loss)
    run.resume(4)
    with run.step():
        run.log({"loss": loss})


def record(open_run, train, loss, config, **options):
    with open_run(id="r", config=config, quiet=True, **options) as run:
        train(run, loss)


@pytest.mark.parametrize("train", [train_with_steps, train_with_log_only, train_with_interval])
def test_other_config_supersedes_earlier_attempt(server, train):
    with server.run(id="r", config=CONFIG) as run:
        train(run, 0.15)
        run.log({"test_accuracy": 0.9}, 1000)
    record(server.run, train, 5.05, {"lr": 10})
    run = server.client.run("r")
    assert (run.config, run.best.value, run.status) == ({"lr": 10}, 5.05, "finished")
    assert run.steps == (501 if train is train_with_interval else 5)
    assert [(metric.name, metric.count) for metric in server.client.metrics("r")] == [("loss", 5)]
    assert server.client.series("r", "loss").value.tolist() == [5.05] * 5
    assert sorted(server.client.series("r", "loss", superseded=True).value) == [0.15] * 5 + [5.05] * 5


@pytest.mark.parametrize(
    ("train", "config", "expected"),
    [
        (train_with_steps, CONFIG, [2] * 5),
        (train_with_steps, None, [2] * 5),
        (train_with_token_steps, CONFIG, [2] * 5),
        (train_with_log_only, CONFIG, [1, 2] * 5),
    ],
)
def test_same_config(sqlite_server, train, config, expected):
    for loss in (1, 2):
        record(sqlite_server.run, train, loss, config)
    assert sqlite_server.client.series("r", "loss").value.tolist() == expected


def test_rerun_that_rolls_back_its_own_training_replaces_config(sqlite_server):
    record(sqlite_server.run, train_with_steps, 1.0, CONFIG)
    record(sqlite_server.run, train_with_rollback, 2.0, {"lr": 10})
    assert sqlite_server.client.run("r").config == {"lr": 10}
    assert sqlite_server.client.series("r", "loss").value.tolist() == [2] * 5


def test_timers_of_superseded_attempt_are_left_out(server):
    for learning_rate in (1, 2):
        with server.run(id="r", config={"lr": learning_rate}) as run, run.timer("training"):
            train_with_steps(run, 1.0)
    assert [timer["count"] for timer in server.http.get("/runs/r/timers").json()["items"]] == [1]


def test_single_value_supersedes_single_value(sqlite_server):
    for learning_rate, loss in (0.001, 0.15), (10, 5.05):
        record(sqlite_server.run, lambda run, loss: run.log({"loss": loss}), loss, {"lr": learning_rate})
    assert sqlite_server.client.run("r").best.value == 5.05


def evaluate_once(run):
    run.log({"loss": 3.0, "test_accuracy": 0.9})


def evaluate_in_steps(run):
    for _ in run.steps(range(5)):
        run.log({"batch_accuracy": 0.9})


def continue_from_own_counter(run):
    run.log({"parameter_count": 10}, 0)
    for index in run.steps(range(10)):
        run.log({"loss": 3.0}, 5 + index)


def evaluate_and_resume(run):
    run.log({"loss": 3.0})
    run.flush()
    run.resume(5)
    train_with_steps(run, 3.0)


def evaluate_checkpoint_and_resume(run):
    run.log({"loss": 3.0}, 4)
    run.resume(5)
    train_with_steps(run, 3.0)


@pytest.mark.parametrize("config", [None, CONFIG, {"lr": 10}, {"split": "test"}])
@pytest.mark.parametrize(
    "add",
    [evaluate_once, evaluate_in_steps, continue_from_own_counter, evaluate_and_resume, evaluate_checkpoint_and_resume],
)
def test_process_that_only_adds_values_hides_nothing(sqlite_server, add, config):
    with sqlite_server.run("p", id="r", config=CONFIG) as run:
        train_with_steps(run, 1.0)
        run.log({"test_accuracy": 0.8})
    for _ in range(2):
        with sqlite_server.run(id="r", config=config) as run:
            add(run)
    assert sqlite_server.client.series("r", "loss").value.tolist().count(1.0) == 5
    run = sqlite_server.client.run("r")
    assert (run.project, run.config, run.best.value) == ("p", CONFIG | (config or {}), 1.0)


def test_evaluation_after_rerun_is_compared_with_the_rerun(sqlite_server):
    with sqlite_server.run(id="r", config=CONFIG) as run:
        for _ in range(50):
            run.log({"loss": 1.0})
    for loss in (2.0, 3.0):
        record(sqlite_server.run, train_with_log_only, loss, {"lr": 10})
    assert sqlite_server.client.series("r", "loss").value.tolist() == [2, 3] * 5


@pytest.mark.parametrize("order", list(itertools.permutations(range(4)))[::2])
def test_journals_arrive_in_any_order(sqlite_server, command, tmp_path, monkeypatch, order):
    configs = [CONFIG, {"lr": 1, "decay": 0.5}, {"lr": 10}]
    for index, config in enumerate(configs):
        record(observer.Run, train_with_steps, index, config, dir=tmp_path / f"host{index}")
    with observer.Run(id="r", config={"split": "test"}, dir=tmp_path / "host3", quiet=True) as run:
        run.log({"test_accuracy": 0.9})
    monkeypatch.setenv("OBSERVER_TOKEN", sqlite_server.token)
    for index in order:
        assert command("sync", "--url", sqlite_server.url, tmp_path / f"host{index}").code == 0
    run = sqlite_server.client.run("r")
    assert (run.config, run.best.value) == ({"lr": 10, "split": "test"}, 2)
    assert {metric.name: metric.count for metric in sqlite_server.client.metrics("r")} == {
        "loss": 5,
        "test_accuracy": 1,
    }


@pytest.mark.parametrize("ranks", [(0, 1), (1, 0)])
def test_ranks_follow_rank_zero(server, ranks):
    def launch(world_size, ranks, config, name, value):
        runs = [server.run(id="r", rank=rank, world_size=world_size, config=None if rank else config) for rank in ranks]
        for run in runs:
            for _ in run.steps(range(5)):
                run.log({f"{name}{run.rank}": value})
            run.flush()
        for run in runs:
            run.close()

    def read_values(rank):
        return server.client.series("r", f"loss{rank}", rank=rank).value.tolist()

    launch(3, range(3), CONFIG, "loss", 1.0)
    launch(3, range(3), CONFIG, "accuracy", 0.5)
    assert [read_values(rank) for rank in range(3)] == [[1] * 5] * 3
    launch(2, ranks, {"lr": 10}, "loss", 2.0)
    assert [read_values(rank) for rank in range(3)] == [[2] * 5, [2] * 5, []]
    assert server.client.run("r").config == {"lr": 10}


def test_run_stored_by_first_release_is_superseded(data_dir):
    data_dir.mkdir(0o700)
    stored = Path(__file__).parents[1] / "formats/v1/observer.db.gz"
    (data_dir / "observer.db").write_bytes(gzip.decompress(stored.read_bytes()))
    with serving() as server:
        earlier = server.client.run("sealed")
        config = {next(iter(earlier.config)): "changed"}
        with server.run(id="sealed", config=config) as run:
            evaluate_in_steps(run)
        assert server.client.run("sealed").best == earlier.best
        with server.run(id="sealed", config=config) as run:
            train_with_log_only(run, 5.05)
        run = server.client.run("sealed")
        assert (run.config, run.best.value) == (config, 5.05)


def evaluate_checkpoints(run):
    for step in (0, 2, 4):
        run.log({"val_loss": 3.0}, step)


def record_failure(open_run, train):
    with contextlib.suppress(MemoryError), open_run(id="r", config=CONFIG) as run:
        train(run, 1.0)
        for step in (0, 4):
            run.log({"val_loss": 1.0}, step)
        raise MemoryError("training")


@pytest.mark.parametrize("train", [train_with_steps, train_with_log_only])
@pytest.mark.parametrize("evaluate", [evaluate_once, evaluate_in_steps, evaluate_checkpoints])
def test_evaluations_hide_neither_failure_nor_curves(sqlite_server, train, evaluate):
    record_failure(sqlite_server.run, train)
    # Enough of them to retire a journal.
    for index in range(4):
        with sqlite_server.run(id="r", config={"lr": index}) as run:
            evaluate(run)
        stored = sqlite_server.client.run("r")
        assert (stored.status, stored.error) == ("failed", "MemoryError: training")
    assert sqlite_server.client.series("r", "loss").value.tolist().count(1.0) == 5


def resume_without_logging(run, _loss):
    run.resume(5)


def train_further_with_renamed_metric(run, loss):
    for _ in run.steps(range(10)):
        run.log({"train/loss": loss})


@pytest.mark.parametrize(
    ("first", "second"),
    [
        (train_with_steps, train_with_steps),
        (train_with_log_only, train_with_log_only),
        (train_with_steps, resume_without_logging),
        (train_with_steps, train_further_with_renamed_metric),
    ],
)
def test_later_training_that_finishes_replaces_failure(sqlite_server, first, second):
    record_failure(sqlite_server.run, first)
    record(sqlite_server.run, second, 2.0, CONFIG)
    assert sqlite_server.client.run("r").status == "finished"
    for _ in range(3):
        with sqlite_server.run(id="r") as run:
            evaluate_once(run)
    assert sqlite_server.client.run("r").status == "finished"


def test_evaluation_does_not_end_a_live_training(sqlite_server):
    with sqlite_server.run(id="r") as training:
        train_with_steps(training, 1.0)
        training.flush()
        with sqlite_server.run(id="r") as run:
            evaluate_once(run)
        assert sqlite_server.client.run("r").status == "running"
