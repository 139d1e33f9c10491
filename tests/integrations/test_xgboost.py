import contextlib
import pickle

import pytest

pytest.importorskip("xgboost")

import sklearn.base
import xgboost

import observer
from observer.integrations.xgboost import ObserverCallback
from tests.integrations.tables import by_round, table, worst_slice

pytestmark = pytest.mark.frameworks

PARAMS = {"eta": 0.4, "max_depth": 5, "subsample": 0.8, "nthread": 1}


def train(*callbacks, rounds=8, params=PARAMS, **settings):
    sets, history = [(xgboost.DMatrix(*table(seed)), name) for seed, name in enumerate(["train", "valid"])], {}
    more = {"evals": sets, "evals_result": history, "verbose_eval": False, **settings}
    return xgboost.train(params, sets[0][0], rounds, callbacks=callbacks, **more), history


def test_values_equal_its_history_and_the_model_is_identical(stored):
    model, history = train(ObserverCallback("p", sampling=observer.Sampling(1)))
    assert model.save_raw() == train()[0].save_raw()

    run = stored.only_run()
    assert stored.curves(run.id) == by_round(history)
    assert (run.status, run.steps) == ("finished", 8)
    assert (run.best.metric, run.best.value) == ("valid/rmse", min(history["valid"]["rmse"]))
    assert (run.config["eta"], run.config["max_depth"], run.config["objective"]) == (0.4, 5, "reg:squarederror")
    assert stored.client.net(run.id).step.tolist() == list(range(1, 8))


def test_patience_stops_where_its_own_early_stopping_does(stored):
    ours, history = train(ObserverCallback(objective=observer.Objective("valid/rmse", patience=3)), rounds=99)
    theirs, their_history = train(rounds=99, early_stopping_rounds=3)
    assert history == their_history
    assert (ours.best_iteration, ours.best_score) == (theirs.best_iteration, theirs.best_score)
    assert stored.only_run().best.step == theirs.best_iteration < 90


def test_the_last_round_is_kept_when_an_earlier_callback_stops(stored):
    _, history = train(xgboost.callback.EarlyStopping(rounds=2), ObserverCallback(), rounds=99)
    assert stored.curves(stored.only_run().id) == by_round(history)


def test_training_on_from_a_model_resumes_at_its_round(stored):
    model, first = train(ObserverCallback(id="long"))
    _, second = train(ObserverCallback(id="long"), xgb_model=model[:5], rounds=4)
    assert stored.curve("long", "valid/rmse") == list(enumerate(first["valid"]["rmse"][:5] + second["valid"]["rmse"]))


def test_cross_validation_gives_means_and_spreads(stored):
    params = {**PARAMS, "objective": "binary:logistic", "eval_metric": "auc"}
    result = xgboost.cv(params, xgboost.DMatrix(*table(0, 2)), 3, callbacks=[ObserverCallback()])
    run = stored.only_run()
    assert stored.curve(run.id, "test/auc/std") == list(enumerate(result["test-auc-std"]))
    assert run.best.value == result["test-auc-mean"].max()


@pytest.mark.parametrize(("classes", "goal"), [(0, "reg:squarederror"), (2, "binary:logistic"), (3, "multi:softmax")])
def test_estimators_clone_pickle_and_find_the_slice_that_is_noise(stored, classes, goal):
    kind, valid = xgboost.XGBClassifier if classes else xgboost.XGBRegressor, table(1, classes)
    estimator = kind(objective=goal, n_estimators=15, n_jobs=1, callbacks=[ObserverCallback(slices=valid)])
    fitted = sklearn.base.clone(estimator).fit(*table(0, classes), eval_set=[valid], verbose=False)
    assert (pickle.loads(pickle.dumps(fitted)).predict(valid[0]) == fitted.predict(valid[0])).all()

    worst = worst_slice(stored, stored.only_run().id)
    assert (worst.feature, worst.threshold) == ("age", pytest.approx(0.7, abs=0.05))


def test_an_error_that_is_caught_ends_the_run(stored):
    callback = ObserverCallback()
    with contextlib.suppress(ZeroDivisionError):
        train(callback, xgboost.callback.LearningRateScheduler(lambda epoch: 0.1 / (3 - epoch)))
    assert (stored.only_run().status, stored.only_run().steps) == ("failed", 4)


def test_a_metric_given_by_name_has_its_own_direction_and_the_config_has_the_objectives_settings(stored):
    data, history = xgboost.DMatrix(*table(0, 2)), {}
    params = {**PARAMS, "objective": "binary:logistic", "eval_metric": ["auc", "logloss"], "scale_pos_weight": 2}
    callbacks = [ObserverCallback(objective="all/auc")]
    xgboost.train(params, data, 3, evals=[(data, "all")], evals_result=history, callbacks=callbacks)
    run = stored.only_run()
    assert (run.best.value, run.config["scale_pos_weight"]) == (max(history["all"]["auc"]), 2)
