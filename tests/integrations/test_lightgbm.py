import contextlib

import pytest

pytest.importorskip("lightgbm")

import lightgbm
import numpy as np
from sklearn.metrics import log_loss

import observer
from observer.integrations.lightgbm import ObserverCallback
from tests.integrations.tables import by_round, table, worst_slice

pytestmark = pytest.mark.frameworks

PARAMS = {"learning_rate": 0.4, "bagging_fraction": 0.8, "bagging_freq": 1, "num_threads": 1, "verbosity": -1}


def train(*callbacks, rounds=8, **settings):
    sets, history = [lightgbm.Dataset(*table(seed)) for seed in (0, 1)], {}
    more = {"valid_sets": sets, "valid_names": ["train", "valid"], **settings}
    return lightgbm.train(
        PARAMS, sets[0], rounds, callbacks=[*callbacks, lightgbm.record_evaluation(history)], **more
    ), history


def test_values_equal_its_history_and_the_model_is_identical(stored):
    callback = ObserverCallback("p", sampling=observer.Sampling(1))
    model, history = train(callback)
    bare, _ = train()
    assert (model.model_to_string(), model.best_iteration) == (bare.model_to_string(), bare.best_iteration)

    run = stored.only_run()
    assert stored.curves(run.id) == by_round(history)
    assert (run.status, run.steps, run.config["learning_rate"]) == ("finished", 8, 0.4)
    assert (run.best.metric, run.best.value) == ("valid/l2", min(history["valid"]["l2"]))
    assert stored.client.net(run.id).step.tolist() == list(range(1, 8))


@pytest.mark.parametrize("rounds", [7, 99])
def test_patience_stops_where_its_own_early_stopping_does(stored, rounds):
    ours, history = train(ObserverCallback(objective=observer.Objective("valid/l2", patience=3)), rounds=rounds)
    theirs, their_history = train(lightgbm.early_stopping(3), rounds=rounds)
    assert history == their_history
    assert (ours.model_to_string(), ours.best_score) == (theirs.model_to_string(), theirs.best_score)
    assert stored.only_run().best.step + 1 == ours.best_iteration == theirs.best_iteration


def test_the_run_ends_when_its_own_early_stopping_stops(stored):
    held = ObserverCallback(slices=table(1))
    _, history = train(lightgbm.early_stopping(2), held, rounds=99)
    run = stored.only_run()
    assert (stored.curves(run.id), run.status) == (by_round(history), "finished")
    assert run.steps == len(history["valid"]["l2"]) < 99
    assert worst_slice(stored, run.id).feature == "age"


def test_an_error_that_is_caught_ends_the_run(stored):
    held = ObserverCallback()
    with contextlib.suppress(ZeroDivisionError):
        train(held, lambda env: 1 / (env.iteration - 3))
    assert stored.only_run().status == "failed"


def test_slices_are_the_best_models_when_the_rounds_run_out_before_its_patience(recorded, monkeypatch):
    run, errors = recorded()[0], []
    monkeypatch.setattr(run, "log_slices", lambda _, each, step: errors.append(each.mean()))
    _, history = train(lightgbm.early_stopping(50), ObserverCallback(run, slices=table(1)), rounds=20)
    assert errors == [pytest.approx(min(history["valid"]["l2"]))] != history["valid"]["l2"][-1:]


@pytest.mark.parametrize("names", [[1, 2], [-1, 1], ["stays", "leaves"], [1, 2, 3]])
def test_slices_take_the_labels_that_the_classifier_takes(recorded, monkeypatch, names):
    run, errors = recorded()[0], []
    monkeypatch.setattr(run, "log_slices", lambda _, each, step: errors.append(each.mean()))
    features, classes = table(0, len(names))
    examples = features, np.array(names)[np.asarray(classes, int)]
    estimator = lightgbm.LGBMClassifier(n_estimators=3, n_jobs=1, verbosity=-1)
    estimator.fit(*examples, callbacks=[ObserverCallback(run, slices=examples)])
    assert errors == [pytest.approx(log_loss(examples[1], estimator.predict_proba(features)))]


def test_a_metric_that_is_better_when_higher_is_not_minimised_unnoticed(stored, caplog):
    data, params = lightgbm.Dataset(*table(0, 2)), {**PARAMS, "objective": "binary", "metric": ["binary_error", "auc"]}
    for objective, mode in (("training/auc", "max"), (observer.Objective("training/auc", patience=5), "min")):
        callback = ObserverCallback(objective=objective)
        lightgbm.train(params, data, 2, valid_sets=[data], callbacks=[callback])
        assert (callback.run.objective.mode, "mode='max'" in caplog.text) == (mode, mode == "min")


def test_training_on_from_a_model_goes_on_at_its_round(stored):
    callback = ObserverCallback()
    model, first = train(callback)
    _, second = train(callback, init_model=model, rounds=4)
    assert stored.curve(stored.only_run().id, "valid/l2") == list(
        enumerate(first["valid"]["l2"] + second["valid"]["l2"])
    )


def test_cross_validation_gives_means_and_spreads(stored):
    params = {**PARAMS, "objective": "binary", "metric": "auc"}
    result = lightgbm.cv(params, lightgbm.Dataset(*table(0, 2)), 3, callbacks=[ObserverCallback()])
    run = stored.only_run()
    assert stored.curve(run.id, "valid/auc/std") == list(enumerate(result["valid auc-stdv"]))
    assert run.best.value == max(result["valid auc-mean"])


@pytest.mark.parametrize("classes", [0, 2, 3])
def test_estimators_find_the_slice_that_is_noise(stored, classes):
    kind = lightgbm.LGBMClassifier if classes else lightgbm.LGBMRegressor
    features, labels = table(1, classes)
    estimator = kind(n_estimators=30, n_jobs=1, verbosity=-1)
    estimator.fit(*table(0, classes), callbacks=[ObserverCallback(slices=(features.to_numpy(), labels))])

    worst = worst_slice(stored, stored.only_run().id)
    assert (worst.feature, worst.threshold) == ("age", pytest.approx(0.7, abs=0.05))
