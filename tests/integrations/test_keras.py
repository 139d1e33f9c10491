import json
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.integrations.reading import Reader, script
from tests.support.servers import serving

pytestmark = pytest.mark.frameworks


@pytest.fixture(scope="module", params=["torch", "jax"])
def fitted(request, tmp_path_factory):
    """What the server holds, and what Keras saw."""
    for module in ("keras", request.param):
        if find_spec(module) is None:
            pytest.skip(f"needs {module}")
    directory = tmp_path_factory.mktemp("keras")
    with serving(dir=directory / "server") as server:
        env = {"OBSERVER_URL": server.url, "OBSERVER_TOKEN": server.token, "OBSERVER_DIR": str(directory / "job")}
        env |= {"KERAS_BACKEND": request.param, "KERAS_HOME": str(directory)}
        done = script(Path(__file__).with_name("keras_job.py"), directory, **env)
        assert done.returncode == 0, done.stderr
        assert all(run.dropped == {} for run in server.client.runs()), done.stderr
        yield Reader(server.client), json.loads(done.stdout.splitlines()[-1])


def test_values_equal_the_history_with_a_step_for_each_batch(fitted):
    stored, seen = fitted
    for name, values in seen["history"].items():
        assert stored.curve("plain", name) == list(zip([4, 9, 14], values, strict=True))
    assert stored.curve("plain", "batch/loss") == list(enumerate(seen["batches"]))
    run = stored.client.run("plain")
    assert (run.status, run.steps, run.best.value) == ("finished", 15, min(seen["history"]["val_loss"]))
    assert run.config["optimizer"]["name"] == "SGD"
    assert stored.client.net("plain").step.tolist() == list(range(15))
    assert stored.timer_counts("plain")["validation"] == 3


def test_results_are_identical_and_keras_need_not_wait_for_the_device(fitted):
    _, seen = fitted
    assert seen["history"] == seen["bare_history"]
    assert seen["same_weights"]
    assert seen["keeps_async_dispatch"]


def test_patience_stops_the_fit(fitted):
    stored, seen = fitted
    assert len(seen["stopped"]["val_loss"]) == len(stored.curve("stopped", "val_loss")) == 3


def test_a_later_epoch_or_a_backup_goes_on_with_one_curve(fitted):
    stored, seen = fitted
    assert seen["after_crash"] == "failed"
    assert stored.curve("continued", "epoch") == [(4, 0), (9, 1)]
    assert stored.curve("restored", "epoch") == [(4, 0), (9, 1), (14, 2)]
    assert [value for _, value in stored.curve("restored", "loss")[1:]] == seen["restored"]["loss"]
    assert [step for step, _ in stored.curve("restored", "batch/loss")] == list(range(15))


def test_fused_batches_and_data_of_unknown_length(fitted):
    stored, _ = fitted
    assert stored.curve("fused", "epoch") == [(2, 0), (5, 1)]
    assert [step for step, _ in stored.curve("stream", "batch/loss")] == list(range(6))
    assert stored.client.run("stream").status == "finished"


def test_the_objective_is_the_validation_loss_or_has_its_metrics_direction(fitted):
    objectives = [fitted[0].client.run(name).objective for name in ("continued", "stream", "fused")]
    expected = [("val_loss", "min"), ("loss", "min"), ("val_binary_accuracy", "max")]
    assert [(each.metric, each.mode) for each in objectives] == expected


def test_best_is_the_checkpoints_and_an_evaluation_adds_to_its_run(fitted):
    stored, seen = fitted
    run = stored.client.run(seen["run_ids"]["first"])
    assert (run.status, run.steps, run.best.metric) == ("finished", 10, "val_mae")
    assert run.best.value == seen["checkpoint_best"]
    assert stored.curve(run.id, "test_loss") == [(9, seen["test_loss"])]
    assert (run.config["epochs"], run.config["batch_size"]) == ("set by the user", 8)


def test_reused_callback_continues_a_run_only_with_its_model(fitted):
    stored, seen = fitted
    run_ids = seen["run_ids"]
    assert run_ids["first"] != run_ids["other_model"] == run_ids["reloaded"]
    assert stored.curve(run_ids["reloaded"], "epoch") == [(14, 2), (18, 3)]
    config = stored.client.run(run_ids["reloaded"]).config
    assert (config["epochs"], config["batch_size"], config["optimizer"]["learning_rate"]) == (4, 10, 0.5**7)


def test_caught_exception_gives_its_own_status(fitted):
    stored, seen = fitted
    assert stored.client.run(seen["run_ids"]["interrupted"]).status == "interrupted"


def test_later_epoch_at_an_unknown_step_and_an_evaluation_keep_the_training(fitted):
    stored, _ = fitted
    run, curves = stored.client.run("recompiled"), stored.curves("recompiled")
    assert (run.status, run.best.value) == ("failed", curves["loss"][0][1])
    assert (len(curves["batch/loss"]), len(curves["test_loss"])) == (3, 1)
