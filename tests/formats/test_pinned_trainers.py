"""Callbacks that a release pickled with a model or a checkpoint still load, and record with their options."""

import pickle

import pytest

import observer
from tests.formats import pin

pytestmark = pytest.mark.frameworks


def train_huggingface(callback, directory):
    from tests.integrations import huggingface_job

    huggingface_job.build(directory, [callback], max_steps=2).train()


def train_keras(callback, directory):
    from tests.integrations import keras_job

    keras_job.fit(keras_job.build(), callback, epochs=1, batch_size=20)


def train_lightgbm(callback, directory):
    import lightgbm

    from tests.integrations.tables import table

    lightgbm.train({"verbosity": -1}, lightgbm.Dataset(*table(0)), 2, callbacks=[callback])


def train_lightning(logger, directory):
    from tests.integrations import lightning_job

    lightning_job.fit(directory, logger, batches=2, max_epochs=1)


def train_xgboost(callback, directory):
    import xgboost

    from tests.integrations.tables import table

    xgboost.train({}, xgboost.DMatrix(*table(0)), 2, callbacks=[callback])


@pytest.mark.parametrize("release", sorted(pin.PINNED_DIRECTORY.iterdir()), ids=lambda path: path.name)
@pytest.mark.parametrize(
    ("trainer", "library", "train"),
    [
        ("huggingface", "transformers", train_huggingface),
        ("keras", "keras", train_keras),
        ("lightgbm", "lightgbm", train_lightgbm),
        ("lightning", "lightning", train_lightning),
        ("xgboost", "xgboost", train_xgboost),
    ],
)
def test_pickled_callback_records_with_its_options(release, trainer, library, train, tmp_path, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "torch")
    monkeypatch.setenv("KERAS_HOME", str(tmp_path))
    pytest.importorskip(library)
    callback = pickle.loads((release / f"{trainer}.pickle").read_bytes())
    train(callback, tmp_path)
    with observer.Client() as client:
        run = client.run(callback.run.id)
    assert (run.project, run.group, run.status) == ("pinned", "sweep", "finished")
    assert (callback.run.objective, callback.run.sampling) == (pin.OBJECTIVE, pin.SAMPLING)
    assert run.steps >= 2
