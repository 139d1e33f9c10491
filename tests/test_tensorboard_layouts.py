"""Imports of what real writers leave: runs over several directories, histograms, and objectives."""

import itertools
import math
import os
from hashlib import blake2b
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from observer_server.errors import InvalidError
from tests.support.event_files import START, curves, run_import, write

pytest.importorskip("tensorboard")
needs_trainers = pytest.mark.frameworks


@pytest.fixture
def logdir(tmp_path):
    return tmp_path / "logs"


@pytest.fixture(params=["torch.utils.tensorboard", pytest.param("tensorboardX", marks=needs_trainers)])
def open_writer(request):
    writers, suffixes = pytest.importorskip(request.param), itertools.count()
    return lambda directory, **options: writers.SummaryWriter(
        str(directory), filename_suffix=f".{next(suffixes)}", **options
    )


def get_runs(server):
    """Return each run's config and curves, by its name."""
    runs = server.client.runs()
    assert len({run.name for run in runs}) == len(runs)
    return {run.name: (run.config, curves(server.client, run.id)) for run in runs}


def make_event(summary, step=0, seconds=0):
    from tensorboard.compat.proto.event_pb2 import Event

    return Event(wall_time=START + seconds, step=step, summary=summary)


def write_keras_logs(directory, losses):
    """Write what Keras's callback does under TensorFlow, where scalars are tensors."""
    from tensorboard.plugins.scalar.summary_v2 import scalar_pb

    for seconds, split in enumerate(("train", "validation")):
        events = [
            make_event(scalar_pb("epoch_loss", loss + seconds), epoch, 10 * epoch + seconds) for epoch, loss in losses
        ]
        write(directory / split / "events.out.tfevents.1.v2", *events)


def write_hparams(directory, config, seconds):
    from tensorboard.plugins.hparams.summary_v2 import hparams_pb

    write(directory / "events.out.tfevents.0.v2", make_event(hparams_pb(config), seconds=seconds))


def test_add_hparams_and_add_scalars_join_their_writers_run(logdir, sqlite_server, open_writer):
    with open_writer(logdir / "sgd") as writer:
        for step in range(2):
            writer.add_scalar("loss", 4 - step, step)
            writer.add_scalars("metric/accuracy", {"train": step, "val": step / 2}, step)
        writer.flush()
        writer.add_scalar("loss", 2, 2)
    run_import(logdir, server=sqlite_server)
    with open_writer(logdir / "sgd") as writer:
        writer.add_hparams({"lr": 0.5, "layers": 3}, {"loss": 0.25, "hparam/f1": 0.75})
        writer.add_hparams({"optimizer": "sgd"}, {})
    for new_count in (2, 0):
        assert run_import(logdir, server=sqlite_server).stdout.endswith(f"sgd: 9 points, {new_count} new\n")

    expected_curves = {
        "loss": [(0, 4), (1, 3), (2, 2)],
        "metric/accuracy/train": [(0, 0), (1, 1)],
        "metric/accuracy/val": [(0, 0), (1, 0.5)],
        "hparam/loss": [(0, 0.25)],
        "hparam/f1": [(0, 0.75)],
    }
    assert get_runs(sqlite_server) == {"sgd": ({"lr": 0.5, "layers": 3, "optimizer": "sgd"}, expected_curves)}
    assert sqlite_server.client.runs()[0].best.value == 2


def test_one_writer_with_many_configs_gives_a_run_for_each(logdir, sqlite_server, open_writer):
    for layers, epoch in itertools.product((1, 2), (0, 1)):
        with open_writer(logdir) as writer:
            writer.add_hparams({"layers": layers}, {"accuracy": layers + epoch}, global_step=epoch)
        run_import(logdir, server=sqlite_server)

    assert sorted(get_runs(sqlite_server).values(), key=str) == [
        ({"layers": 1}, {"accuracy": [(0, 1), (1, 2)]}),
        ({"layers": 2}, {"accuracy": [(0, 2), (1, 3)]}),
    ]
    assert [leader.value for leader in sqlite_server.client.leaderboard("logs")] == [3, 2]


def test_a_second_trial_removes_the_first_trials_config_from_the_writers_run(logdir, sqlite_server, open_writer):
    with open_writer(logdir) as writer:
        writer.add_scalar("loss", 1, 0)
    for layers in (1, 2):
        with open_writer(logdir) as writer:
            writer.add_hparams({"layers": layers}, {"accuracy": layers})
        run_id = run_import(logdir, server=sqlite_server).stdout.splitlines()[-1].split()[0]
        sqlite_server.http.post("/runs", json={"id": run_id, "config": {"owner": "lab"}}).raise_for_status()

    configs = {name: config for name, (config, _) in get_runs(sqlite_server).items()}
    assert configs.pop("logs") == {"owner": "lab"}
    assert sorted(configs.values(), key=str) == [{"layers": 1}, {"layers": 2}]


@pytest.mark.parametrize("hparams_seconds", [-1, 100])
def test_keras_splits_and_parent_hparams_are_one_run_while_they_grow(logdir, sqlite_server, hparams_seconds):
    if hparams_seconds < 0:
        write_hparams(logdir / "a", {"units": 16}, hparams_seconds)
    write_keras_logs(logdir / "a", [(0, 4)])
    write_keras_logs(logdir / "b", [(0, 8)])
    run_import(logdir, server=sqlite_server)
    write_keras_logs(logdir / "a", [(1, 2)])
    if hparams_seconds > 0:
        write_hparams(logdir / "a", {"units": 16}, hparams_seconds)
    run_import(logdir / "a", server=sqlite_server)

    assert get_runs(sqlite_server) == {
        "a": ({"units": 16}, {"train/epoch_loss": [(0, 4), (1, 2)], "validation/epoch_loss": [(0, 5), (1, 3)]}),
        "b": ({}, {"train/epoch_loss": [(0, 8)], "validation/epoch_loss": [(0, 9)]}),
    }
    assert [leader.value for leader in sqlite_server.client.leaderboard("logs")] == [3, 9]


@needs_trainers
def test_the_keras_callback_gives_one_run_equal_to_its_history(logdir, sqlite_server, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    keras = pytest.importorskip("keras")
    inputs = np.random.default_rng(0).normal(size=(32, 4))
    model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, name="dense")], name="model")
    model.compile("sgd", "mse")
    callback = keras.callbacks.TensorBoard(logdir / "fit", histogram_freq=1)
    fit = model.fit(inputs, inputs.sum(1), epochs=3, validation_split=0.5, callbacks=[callback], verbose=0)
    run_import(logdir, server=sqlite_server)

    (run,) = sqlite_server.client.runs()
    assert (run.name, run.best.metric) == ("fit", "validation/epoch_loss")
    assert run.best.value == pytest.approx(min(fit.history["val_loss"]))
    assert sqlite_server.client.series(run.id, "train/epoch_loss").value == pytest.approx(fit.history["loss"])
    assert sorted(item.count for item in sqlite_server.client.distributions(run.id).items) == [3, 12]


def test_independent_runs_below_another_stay_apart(logdir, sqlite_server):
    for directory in ("outer", "outer/inner", "session/fold", "session/other", "test", "x/train", "x/validation"):
        write(logdir / directory / "events.out.tfevents.1", ("loss", 0, 2, 1), ("loss", 1, 1, 2))
    for directory, seed in {"outer": 0, "session": 1, "session/other": 2, "x/train": 3, "x/validation": 4}.items():
        write_hparams(logdir / directory, {"seed": seed}, 0)
    run_import(logdir, server=sqlite_server)

    assert {name: (config.get("seed"), *series) for name, (config, series) in get_runs(sqlite_server).items()} == {
        "outer": (0, "loss"),
        "outer/inner": (None, "loss"),
        "session": (1, "loss"),
        "session/other": (2, "loss"),
        "test": (None, "loss"),
        "x": (3, "train/loss"),
        "x/validation": (4, "loss"),
    }


def write_training(directory, process, start_seconds, tag="loss"):
    events = [(tag, step, 2 - step, start_seconds + 10 * step) for step in range(2)]
    write(directory / f"events.out.tfevents.{START + start_seconds}.{process}.0", *events)


def test_runs_that_are_named_like_add_scalars_directories_stay_apart(logdir, sqlite_server, open_writer):
    open_writer(logdir).close()
    for name in ("loss_mse", "loss_l1", "loss/huber"):
        with open_writer(logdir / name) as writer:
            writer.add_scalar("loss", 1, 0)
    # Another process, whose explicit wall time precedes its file as that of `add_scalars` does.
    write(logdir / "loss_l2" / "events.out.tfevents.1.other-host.1.0", make_event(None, seconds=1), ("loss", 0, 1, 0))
    write(logdir / "events.out.tfevents.1.host.1.0", make_event(None))
    run_import(logdir, server=sqlite_server)

    names = ("loss_mse", "loss_l1", "loss/huber", "loss_l2")
    assert get_runs(sqlite_server) == dict.fromkeys(names, ({}, {"loss": [(0, 1)]}))


@pytest.mark.parametrize(
    ("name", "process", "start_seconds", "is_joined"),
    [
        ("test", "node.example.org.7", 5, True),
        ("test", "node.example.org.7", 60, False),
        ("test", "node.example.org.7", -60, False),
        ("test", "node.example.org.8", 5, False),
        ("test", "other.example.org.7", 5, False),
        ("train", "node.example.org.8", 60, False),
    ],
)
def test_a_split_below_a_training_needs_its_process_and_time(
    logdir, sqlite_server, name, process, start_seconds, is_joined
):
    write_training(logdir, "node.example.org.7", 0)
    write_training(logdir / name, process, start_seconds)
    run_import(logdir, server=sqlite_server)

    expected = {"logs": {"loss", f"{name}/loss"}} if is_joined else {"logs": {"loss"}, name: {"loss"}}
    assert {run_name: set(series) for run_name, (_, series) in get_runs(sqlite_server).items()} == expected


@pytest.mark.parametrize("hparams_seconds", [-1, 100])
@pytest.mark.parametrize("first_import_seed", [0, 1, 2])
@pytest.mark.parametrize("is_keras", [False, True])
def test_each_seed_is_a_run_with_its_parents_config(
    logdir, sqlite_server, hparams_seconds, first_import_seed, is_keras
):
    write_hparams(logdir / "sgd", {"units": 16}, hparams_seconds)
    for seed in range(3):
        for split in ("train", "validation") if is_keras else ("",):
            write(logdir / "sgd" / f"seed{seed}" / split / "tfevents.1", ("loss", 0, 3 - seed, seed))
        if seed >= first_import_seed:
            run_import(logdir, server=sqlite_server)
    assert run_import(logdir, server=sqlite_server).stderr == ""

    # The only subdirectory is the parent's run, and a stored run keeps its name.
    names = ["sgd/seed0" if first_import_seed else "sgd", "sgd/seed1", "sgd/seed2"]
    configs = {name: config for name, (config, _) in get_runs(sqlite_server).items()}
    assert configs == {name: {"units": 16} for name in names}
    assert [leader.value for leader in sqlite_server.client.leaderboard("logs")] == [1, 2, 3]


def test_subdirectories_with_distinct_tags_join_their_parents_hparams(logdir, sqlite_server):
    write_hparams(logdir, {"units": 16}, -1)
    write(logdir / "tfevents.1", ("loss", 0, 1, 100))
    write_training(logdir / "actor", "node.7", 0)
    write_training(logdir / "critic", "node.8", 0, tag="value_error")
    run_import(logdir, server=sqlite_server)

    curve = [(0, 2), (1, 1)]
    expected_curves = {"loss": [(0, 1)], "actor/loss": curve, "value_error": curve}
    assert get_runs(sqlite_server) == {"logs": ({"units": 16}, expected_curves)}


def test_seeds_that_were_imported_alone_keep_their_ids_and_gain_the_config(logdir, sqlite_server):
    write_hparams(logdir, {"units": 16}, -1)
    write_hparams(logdir / "seed2", {"seed": 2}, 2)
    expected = {}
    for seed in range(3):
        write_training(logdir / f"seed{seed}", "node.7", seed)
        run_id = run_import(logdir / f"seed{seed}", server=sqlite_server).stdout.split()[0]
        expected[run_id] = {"units": 16, "seed": 2} if seed == 2 else {"units": 16}

    assert run_import(logdir, server=sqlite_server).stdout.count(", 0 new") == 3
    assert {run.id: run.config for run in sqlite_server.client.runs()} == expected


def test_directories_that_are_runs_already_stay_so_until_they_are_deleted(logdir, sqlite_server):
    write_hparams(logdir / "a", {"units": 16}, -1)
    write_keras_logs(logdir / "a", [(0, 4)])
    run_ids = []
    for seconds, split in enumerate(("train", "validation")):
        # As release 0.1.0 imported each directory, and with its id.
        identity = os.fsencode(logdir.resolve() / "a" / split / "events.out.tfevents.1.v2") + b"%r" % (
            START + seconds + 0.0
        )
        run_ids.append(run_import(logdir / "a" / split, server=sqlite_server).stdout.split()[0])
        assert run_ids[-1] == f"tb-{blake2b(identity, digest_size=6).hexdigest()}"
    sqlite_server.client.delete(run_ids[0])
    run_ids[0] = run_import(logdir / "a" / "train", server=sqlite_server).stdout.split()[0]
    write_keras_logs(logdir / "a", [(1, 2)])

    assert f"Delete {run_ids[0]} and import again" in run_import(logdir, server=sqlite_server).stderr
    assert get_runs(sqlite_server) == {
        "train": ({"units": 16}, {"epoch_loss": [(0, 4), (1, 2)]}),
        "validation": ({"units": 16}, {"epoch_loss": [(0, 5), (1, 3)]}),
    }
    for run_id in run_ids:
        sqlite_server.client.delete(run_id)
    run_import(logdir, server=sqlite_server)
    assert get_runs(sqlite_server) == {
        "a": ({"units": 16}, {"train/epoch_loss": [(0, 4), (1, 2)], "validation/epoch_loss": [(0, 5), (1, 3)]})
    }


def test_a_joined_run_is_not_imported_again_when_an_ancestor_gains_hparams(logdir, sqlite_server):
    write_keras_logs(logdir / "fit", [(0, 4)])
    run_import(logdir, server=sqlite_server)
    _, expected_curves = get_runs(sqlite_server)["fit"]
    write_hparams(logdir, {"units": 16}, 100)
    run_import(logdir, server=sqlite_server)
    assert get_runs(sqlite_server) == {"fit": ({"units": 16}, expected_curves)}


def test_histograms_become_distributions_and_the_rest_is_counted(logdir, sqlite_server, open_writer):
    weights = np.random.default_rng(0).normal(size=(2, 20_000)) * [[1], [3]] + 1
    with open_writer(logdir / "a") as writer:
        for step, values in enumerate(weights):
            writer.add_histogram("weights", values, step)
            writer.add_text("notes", "text", step)
        writer.add_histogram("coarse", weights[0], 0, bins=np.linspace(-4, 6, 41))
        writer.add_histogram("constant", np.zeros(5), 0)
        writer.add_histogram("overflow", np.array([1.0, 2.0, math.nan, math.inf]), 0)
        writer.add_pr_curve("pr", np.array([0, 1]), np.array([0.2, 0.7]), 0)
    with open_writer(logdir / "b") as writer:
        writer.add_text("notes", "text", 0)
    for new_count in (5, 0):
        result = run_import(logdir, server=sqlite_server)
        assert result.stdout.endswith(f"0 points, 0 new; 5 histograms, {new_count} new; skipped 1 PR curve, 2 texts\n")
        assert "b: no scalars or histograms; skipped 1 text" in result.stderr

    client, run_id = sqlite_server.client, result.stdout.split()[0]
    for name, step in (("weights", 0), ("weights", 1), ("coarse", 0)):
        found = client.distributions(run_id, name, from_step=step, to_step=step)
        (item,) = found.items
        assert (item.count, item.min, item.max) == (20_000, weights[step].min(), weights[step].max())
        assert [(weights[step] <= value).mean() for value in item.quantiles] == pytest.approx(found.fractions, abs=0.01)
    assert client.distributions(run_id, "constant").items[0].quantiles.tolist() == [0] * 9
    (overflow,) = client.distributions(run_id, "overflow").items
    assert (overflow.count, overflow.non_finite) == (2, 2)


def test_importing_histograms_as_they_grow_equals_a_simple_replay(logdir, sqlite_server):
    from tensorboard.plugins.histogram.summary_v2 import histogram_pb

    examples = itertools.count()
    event = st.tuples(st.sampled_from(["loss", "weights", "weights"]), st.integers(0, 3))

    @settings(max_examples=25)
    @given(st.lists(event | st.sampled_from(["new file", "import"]), min_size=8, max_size=16))
    def check(actions):
        directory, file, expected, in_file = logdir / str(next(examples)), 0, {"loss": [], "weights": []}, set()
        for seconds, action in enumerate([("loss", 0), ("weights", 0), *actions, "import"]):
            if action == "new file":
                file, in_file = file + 1, set()
            elif action == "import":
                run_id = run_import(directory, server=sqlite_server).stdout.split()[0]
                assert curves(sqlite_server.client, run_id) == {"loss": sorted(expected["loss"])}
                history = sqlite_server.client.distribution_history(run_id, "weights")
                maxima = [quantiles[-1] for quantiles in history.quantiles]
                assert list(zip(history.step, maxima, strict=True)) == sorted(dict(expected["weights"]).items())
                assert history.count.sum() == 2 * len(expected["weights"])
                assert run_import(directory, server=sqlite_server).stdout.count(", 0 new") == 2
            else:
                tag, step = action
                histogram = make_event(histogram_pb(tag, np.array([0, seconds])), step, seconds)
                write(directory / f"tfevents.{file}", (tag, step, seconds, seconds) if tag == "loss" else histogram)
                expected[tag] = [*(each for each in expected[tag] if tag in in_file or each[0] < step), (step, seconds)]
                in_file.add(tag)

    check()


def test_invalid_histograms_are_reported_and_cost_only_themselves(logdir, sqlite_server):
    valid = {"min": 0, "max": 1, "num": 1, "bucket_limit": [1], "bucket": [1]}
    changes = [{}, {"bucket": [1, 2]}, {"bucket": [-1]}, {"bucket": [math.inf]}, {"min": -math.inf}]
    events = [make_event({"value": [{"tag": "x", "histo": valid | change}]}) for change in changes]
    write(logdir / "tfevents.1", *events)
    result = run_import(logdir, server=sqlite_server, code=3)
    assert "4 values are left out" in result.stderr
    assert sqlite_server.client.distributions(result.stdout.split()[0]).items[0].count == 1


@pytest.mark.parametrize(
    ("tags", "expected_metric", "expected_mode"),
    [
        ("train/loss rollout/ep_len_mean rollout/ep_rew_mean train/explained_variance", "rollout/ep_rew_mean", "max"),
        ("train/loss rollout/ep_rew_mean eval/mean_reward eval/mean_ep_length", "eval/mean_reward", "max"),
        ("losses/value_loss charts/episodic_length charts/episodic_return", "charts/episodic_return", "max"),
        ("ray/tune/info/learner/total_loss ray/tune/episode_reward_mean", "ray/tune/episode_reward_mean", "max"),
        ("train/loss train/rewards/chosen eval/rewards/accuracies eval/loss", "eval/loss", "min"),
        ("Loss/train Loss/validation Loss/test Accuracy/validation", "Loss/validation", "min"),
        ("train_loss_step train_loss_epoch val/aux/loss reward_loss", "train_loss_epoch", "min"),
        ("lr hp_metric train_acc val_acc", "val_acc", "max"),
    ],
)
def test_the_default_objective_is_a_reward_else_a_loss_else_a_score(tags, expected_metric, expected_mode):
    from observer_server.importing.history import History
    from observer_server.importing.objectives import choose_objective

    objective = choose_objective(History("id", Path(), 0, {}, dict.fromkeys(tags.split(), ())), None, None)
    assert (objective.metric, objective.mode) == (expected_metric, expected_mode)


def test_rl_logs_are_ranked_by_reward_and_keep_their_text_config(logdir, sqlite_server, open_writer):
    for reward in (100, 300):
        with open_writer(logdir / str(reward)) as writer:
            writer.add_text("hyperparameters", f"|param|value|\n|-|-|\n|seed|{reward}|\n|env_id|Pong-v5|\n|gpus|0,1|")
            writer.add_scalar("train/loss", reward, 2048)
            writer.add_scalar("charts/episodic_return", reward, 2048)
    run_import(logdir, server=sqlite_server)

    assert [leader.value for leader in sqlite_server.client.leaderboard("logs")] == [300, 100]
    assert get_runs(sqlite_server)["300"][0] == {"seed": 300, "env_id": "Pong-v5", "gpus": "0,1"}


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--objective", "accuracy"], ("validation/accuracy", 4)),
        (["--objective", "train/accuracy"], ("train/accuracy", 2)),
        (["--objective", "accuracy", "--minimize"], ("validation/accuracy", 3)),
    ],
)
def test_the_objective_option_takes_a_tag_or_a_joined_name(logdir, sqlite_server, options, expected):
    write(logdir / "train" / "tfevents.1", ("accuracy", 0, 1, 0), ("accuracy", 1, 2, 2))
    write(logdir / "validation" / "tfevents.1", ("accuracy", 0, 3, 1), ("accuracy", 1, 4, 3))
    with pytest.raises(InvalidError, match="'valdation/accuracy' is no tag"):
        run_import(logdir, "--objective", "valdation/accuracy", server=sqlite_server)
    run_import(logdir, *options, server=sqlite_server)
    (run,) = sqlite_server.client.runs()
    assert (run.best.metric, run.best.value) == expected


@needs_trainers
def test_hugging_face_arguments_become_config(logdir, sqlite_server, tmp_path):
    transformers, writers = pytest.importorskip("transformers"), pytest.importorskip("torch.utils.tensorboard")
    arguments = transformers.TrainingArguments(str(tmp_path), learning_rate=0.003, hub_token="hunter2", use_cpu=True)
    state, control = transformers.TrainerState(global_step=1), transformers.TrainerControl()
    callback = transformers.integrations.TensorBoardCallback(writers.SummaryWriter(str(logdir / "bert")))
    callback.on_train_begin(arguments, state, control)
    callback.on_log(arguments, state, control, logs={"loss": 0.5})
    callback.on_train_end(arguments, state, control)
    run_import(logdir, server=sqlite_server)

    config, series = get_runs(sqlite_server)["bert"]
    assert (config["learning_rate"], config["use_cpu"], series) == (0.003, True, {"train/loss": [(1, 0.5)]})
    assert config.keys() == arguments.to_dict().keys()
    assert "hunter2" not in str(config)
