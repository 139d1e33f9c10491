"""A process that declares a new training or an evaluation is taken as that, whatever its values look like."""

import itertools

import pytest

import observer
from observer.integrations.training import Ranks, Training

OPTIONS = {"id": "r", "quiet": True}


@pytest.fixture
def client(sqlite_server, monkeypatch):
    monkeypatch.setenv("OBSERVER_URL", sqlite_server.url)
    monkeypatch.setenv("OBSERVER_TOKEN", sqlite_server.token)
    return sqlite_server.client


def train(training, losses, error=None, **arguments):
    loop = training.begin(**arguments)
    for loss in losses:
        training.log({"loss": loss}, loop.begin_batch().number)
        loop.end_step()
    training.end(error)


def evaluate(training, *losses):
    training.for_evaluation()
    for loss in losses:
        training.log_evaluation({"loss": loss}, 0)
    training.run.close()


def create_training(**options):
    return Training("default", OPTIONS | options)


def read_losses(client, **filters):
    return client.series("r", "loss", **filters).value.tolist()


def test_new_training_supersedes_before_its_first_step(client):
    train(create_training(config={"lr": 1, "decay": 1}), [2, 1])
    training = create_training(config={"lr": 10})
    training.begin()
    training.run.flush()
    run = client.run("r")
    assert (run.status, run.steps, run.best, run.config) == ("running", 0, None, {"lr": 10})
    training.end()


def test_new_training_replaces_config_of_one_that_recorded_nothing(client):
    train(create_training(config={"decay": 1}), [], ValueError())
    train(create_training(config={"lr": 10}), [])
    assert client.run("r").config == {"lr": 10}


def test_first_training_keeps_what_a_launcher_recorded(client):
    with observer.Run(config={"commit": "abc"}, **OPTIONS) as run:
        run.log({"example_count": 10})
    train(create_training(config={"lr": 1}), [2, 1])
    assert client.run("r").config == {"commit": "abc", "lr": 1}
    assert {metric.name for metric in client.metrics("r")} == {"example_count", "loss"}


def test_training_at_an_unknown_step_is_not_new(client):
    train(create_training(), [2, 1])
    train(create_training(), [], is_step_known=False)
    assert read_losses(client) == [2, 1]


def test_trainings_that_share_a_run_supersede_only_earlier_attempts(client):
    train(create_training(config={"decay": 1}), [2, 1])
    with observer.Run(config={"lr": 10}, **OPTIONS) as run:
        run.log({"loss": 9}, 0)
        for losses in [8, 7], [6, 5]:
            train(Training(run, {}), losses)
    assert (read_losses(client), client.run("r").config) == ([9, 8, 7, 6, 5], {"lr": 10})


def test_new_training_in_a_resumed_run_hides_nothing(client):
    first = create_training()
    train(first, [2, 1])
    with observer.Run(state=first.run.state_dict(), quiet=True) as run:
        train(Training(run, {}), [4, 3])
    assert read_losses(client) == [2, 1, 4, 3]


@pytest.mark.parametrize("ranks", [(0, 1), (1, 0)])
def test_new_training_supersedes_on_every_rank(client, ranks):
    for rank in range(3):
        train(create_training(config={"decay": 1}), [2, 1], ranks=Ranks(rank, 3, str))
    for rank in ranks:
        train(create_training(config={"lr": 10}), [], ValueError(), ranks=Ranks(rank, 2, str))
    assert [read_losses(client, rank=rank) for rank in range(3)] == [[], [], []]
    assert client.run("r").config == {"lr": 10}


def test_resume_at_step_zero_replaces_config(client):
    for config in {"lr": 1, "decay": 1}, {"lr": 10}:
        with observer.Run(config=config, **OPTIONS) as run:
            run.resume(0)
            run.log({"loss": config["lr"]})
    assert (read_losses(client), client.run("r").config) == ([10], {"lr": 10})


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_journals_arrive_in_any_order(sqlite_server, command, tmp_path, monkeypatch, order):
    train(create_training(config={"decay": 1}, dir=tmp_path / "0"), [0.5, 0.25])
    train(create_training(config={"lr": 10}, dir=tmp_path / "1"), [3], ValueError("diverged"))
    evaluate(create_training(dir=tmp_path / "2"), 2, 1)
    monkeypatch.setenv("OBSERVER_TOKEN", sqlite_server.token)
    for index in order:
        assert command("sync", "--url", sqlite_server.url, tmp_path / str(index)).code == 0
    run = sqlite_server.client.run("r")
    assert (run.status, run.best.value, run.config) == ("failed", 3, {"lr": 10})
    assert sqlite_server.http.get("/runs/r/best").json()["value"] == [3]
    assert read_losses(sqlite_server.client) == [3, 2, 1]


def test_evaluations_give_the_best_until_a_training_logs_the_objective(client):
    first = create_training()
    train(first, [], ValueError())
    for loss in (2, 1):
        evaluate(create_training(), loss)
        assert (client.run("r").best.value, client.run("r").status) == (loss, "failed")
    train(create_training(), [5, 4, 3], step=1)
    assert client.run("r").best.value == 3
    train(create_training(), [6], step=3)
    assert client.run("r").best.value == 4


def test_evaluation_before_its_own_training_counts_for_the_best(client):
    training = create_training()
    training.for_evaluation()
    training.log_evaluation({"loss": 1}, 0)
    training.run.flush()
    train(training, [3, 2])
    assert client.run("r").best.value == 1
