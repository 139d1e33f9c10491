"""What holds for XGBoost and LightGBM alike."""

import contextlib
import pickle

import pytest

pytest.importorskip("lightgbm")
pytest.importorskip("xgboost")

import lightgbm
import numpy as np
import xgboost
from sklearn.model_selection import GridSearchCV

import observer
from observer.integrations import lightgbm as observer_lightgbm
from observer.integrations import xgboost as observer_xgboost
from tests.integrations.tables import table

pytestmark = [pytest.mark.frameworks, pytest.mark.filterwarnings("ignore:(?s).*is deprecated")]

TRAIN, VALID = table(0, rows=300), table(1, rows=300)


class LightGBM:
    callback_class = observer_lightgbm.ObserverCallback
    metric = "valid/l2"

    @staticmethod
    def train(callback, round_count, model=None, after_round=lambda: None, **params):
        """Return the model and its validation scores."""
        history = {}
        model = lightgbm.train(
            {"learning_rate": 0.5, "num_threads": 1, "verbosity": -1, **params},
            lightgbm.Dataset(*TRAIN),
            round_count,
            [lightgbm.Dataset(*VALID)],
            ["valid"],
            init_model=model,
            callbacks=[lambda env: after_round(), lightgbm.record_evaluation(history), *filter(None, [callback])],
        )
        return model, history["valid"]["l2"]


class XGBoost:
    callback_class = observer_xgboost.ObserverCallback
    metric = "valid/rmse"

    @staticmethod
    def train(callback, round_count, model=None, after_round=lambda: None, **params):
        class AfterRound(xgboost.callback.TrainingCallback):
            def after_iteration(self, *_):
                return after_round()

        history = {}
        model = xgboost.train(
            {"learning_rate": 0.5, "nthread": 1, **params},
            xgboost.DMatrix(*TRAIN),
            round_count,
            evals=[(xgboost.DMatrix(*VALID), "valid")],
            evals_result=history,
            verbose_eval=False,
            xgb_model=model,
            callbacks=[AfterRound(), *filter(None, [callback])],
        )
        return model, history["valid"]["rmse"]


@pytest.fixture(params=[LightGBM, XGBoost])
def library(request):
    return request.param


def raise_in_round(index, error):
    rounds = iter(range(index + 1))

    def after_round():
        if next(rounds) == index:
            raise error

    return after_round


def get_squared_error(predictions):
    return np.mean((predictions - VALID[1]) ** 2)


@pytest.mark.parametrize(
    "params",
    [{"boosting": "dart"}, {"boosting_type": "dart"}, {"boost": "dart"}, {"boosting": "DART"}, {"boosting": ["dart"]}],
)
def test_lightgbm_dart_model_is_unchanged_by_patience(stored, caplog, params):
    callback = LightGBM.callback_class(objective=observer.Objective("valid/l2", patience=2))
    model, scores = LightGBM.train(callback, 30, drop_rate=0.5, **params)
    expected, _ = LightGBM.train(None, 30, drop_rate=0.5, **params)
    assert (model.model_to_string(), model.best_iteration) == (expected.model_to_string(), 0)
    assert get_squared_error(model.predict(VALID[0])) == pytest.approx(scores[-1])
    assert (stored.only_run().status, stored.only_run().steps) == ("finished", 30)
    assert "patience is ignored" in caplog.text


def test_lightgbm_dart_is_not_truncated_in_an_estimator_or_cv(stored):
    def create_callbacks():
        return [LightGBM.callback_class(objective=observer.Objective("valid/l2", patience=1))]

    # The estimator's own `boosting_type` stays "gbdt", and is overridden.
    estimator = lightgbm.LGBMRegressor(boosting="dart", learning_rate=0.5, n_estimators=20, n_jobs=1, verbosity=-1)
    estimator.fit(*TRAIN, eval_set=[VALID], eval_names=["valid"], callbacks=create_callbacks())
    assert estimator.booster_.num_trees() == 20
    config = stored.only_run().config
    assert (config["boosting"], "boosting_type" in config) == ("dart", False)

    params = {"boost": "dart", "learning_rate": 0.5, "num_threads": 1, "verbosity": -1, "metric": "l2"}
    result = lightgbm.cv(params, lightgbm.Dataset(*TRAIN), 20, nfold=2, stratified=False, callbacks=create_callbacks())
    assert len(result["valid l2-mean"]) == 20


def test_lightgbm_truncates_where_dart_is_an_overridden_alias(stored):
    callback = LightGBM.callback_class(objective=observer.Objective("valid/l2", patience=2))
    model, scores = LightGBM.train(callback, 99, boosting="gbdt", boosting_type="dart")
    assert get_squared_error(model.predict(VALID[0])) == pytest.approx(min(scores))


@pytest.mark.parametrize("params", [{"booster": "dart", "rate_drop": 0.5}, {"rate_drop": 0.5}, {"one_drop": 1}])
def test_xgboost_model_with_dropout_stops_and_predicts_with_all_trees(stored, params):
    callback = XGBoost.callback_class(objective=observer.Objective("validation_0/rmse", patience=2))
    estimator = xgboost.XGBRegressor(learning_rate=0.9, n_estimators=99, n_jobs=1, callbacks=[callback], **params)
    scores = estimator.fit(*TRAIN, eval_set=[VALID], verbose=False).evals_result()["validation_0"]["rmse"]
    assert len(scores) < 99
    assert get_squared_error(estimator.predict(VALID[0])) ** 0.5 == pytest.approx(scores[-1], rel=1e-5)


def test_xgboost_linear_model_gets_no_best_iteration(stored):
    callback = XGBoost.callback_class(objective=observer.Objective("valid/rmse", patience=2))
    model, _ = XGBoost.train(callback, 3, booster="gblinear")
    assert (model.attr("best_iteration"), stored.only_run().status) == (None, "finished")


def test_xgboost_best_is_that_of_its_own_early_stopping(stored):
    def get_score(labels, predictions):
        return -np.abs(labels - predictions).mean()

    stopping = xgboost.callback.EarlyStopping(rounds=2, data_name="validation_0", maximize=True)
    callbacks = [XGBoost.callback_class(), stopping]
    estimator = xgboost.XGBRegressor(eval_metric=get_score, n_jobs=1, callbacks=callbacks)
    estimator.fit(*TRAIN, eval_set=[VALID, TRAIN], verbose=False)
    best = stored.only_run().best
    assert (best.value, best.step) == (estimator.best_score, estimator.best_iteration)


def test_continuing_a_saved_model_updates_its_run_and_keeps_the_users_config(stored, library):
    callback = library.callback_class(config={"note": "option"})
    model, first = library.train(callback, 4)
    callback.run.config.update(note="changed", max_depth="set by the user")
    _, second = library.train(callback, 3, pickle.loads(pickle.dumps(model)), learning_rate=0.25, max_depth=2)

    run = stored.only_run()
    assert stored.curve(run.id, library.metric) == list(enumerate(first + second))
    assert (run.status, run.best.value) == ("finished", min(first + second))
    assert [run.config[key] for key in ("learning_rate", "note", "max_depth")] == [0.25, "changed", "set by the user"]


@pytest.mark.parametrize(("base_round_count", "base_rate"), [(3, 0.5), (7, 0.1)])
def test_training_from_another_model_leaves_the_finished_run_unchanged(stored, library, base_round_count, base_rate):
    callback = library.callback_class()
    library.train(callback, 4, library.train(None, 3)[0])
    run_id, expected = callback.run.id, stored.get_snapshot(callback.run.id)

    base, _ = library.train(None, base_round_count, learning_rate=base_rate)
    _, scores = library.train(callback, 4, base, learning_rate=0.25)
    assert stored.get_snapshot(run_id) == expected
    assert stored.curve(callback.run.id, library.metric) == list(enumerate(scores, base_round_count))


def test_next_trial_from_the_same_model_leaves_a_failed_run_unchanged(stored, library):
    callback, (base, _) = library.callback_class(), library.train(None, 3)
    with contextlib.suppress(OSError):
        library.train(callback, 9, base, raise_in_round(2, OSError))
    run_id, expected = callback.run.id, stored.get_snapshot(callback.run.id)
    library.train(callback, 4, base, learning_rate=0.25)
    assert stored.get_snapshot(run_id) == expected


def test_continuing_after_early_stopping_has_patience_of_its_own(stored, library):
    callback = library.callback_class(objective=observer.Objective(library.metric, patience=3))
    model, _ = library.train(callback, 99)
    first_round = model.current_iteration() if library is LightGBM else model.num_boosted_rounds()
    model, scores = library.train(callback, 99, model)
    assert len(scores) == np.argmin(scores) + 4
    assert model.best_iteration == first_round + np.argmin(scores) + (library is LightGBM)
    assert stored.only_run().status == "finished"


def test_retry_from_a_checkpoint_finishes_the_failed_run(stored, library):
    callback = library.callback_class()
    with contextlib.suppress(OSError):
        library.train(callback, 9, after_round=raise_in_round(5, OSError("disk full")))
    assert (stored.only_run().status, stored.only_run().error) == ("failed", "OSError: disk full")

    checkpoint, first = library.train(None, 4)
    _, second = library.train(callback, 5, checkpoint)
    run = stored.only_run()
    assert (run.status, stored.curve(run.id, library.metric)) == ("finished", list(enumerate(first + second)))


@pytest.mark.parametrize(
    ("error", "status"), [(KeyboardInterrupt, "interrupted"), (type("TrialPruned", (Exception,), {}), "pruned")]
)
def test_caught_exception_gives_its_own_status(stored, library, error, status):
    with pytest.raises(error):
        library.train(library.callback_class(), 9, after_round=raise_in_round(2, error))
    assert stored.only_run().status == status


def test_folds_in_one_given_run_each_stop_as_they_would_alone(stored, library):
    objective = observer.Objective(library.metric, patience=3)
    with observer.Run(objective=objective) as run:
        models = [library.train(library.callback_class(run), 99, learning_rate=rate)[0] for rate in (0.5, 0.25)]
    alone, _ = library.train(library.callback_class(objective=objective), 99, learning_rate=0.25)
    assert models[1].best_iteration == alone.best_iteration > 0
    assert stored.client.run(run.id).config["learning_rate"] == 0.25


def test_grid_search_has_a_run_for_each_fit(stored, library):
    callbacks = [library.callback_class()]
    if library is LightGBM:
        estimator, key = lightgbm.LGBMRegressor(n_jobs=1, verbosity=-1), "num_iterations"
        arguments = {"callbacks": callbacks}
    else:
        estimator, key = xgboost.XGBRegressor(n_jobs=1, callbacks=callbacks), "num_boost_round"
        arguments = {"verbose": False}
    search = GridSearchCV(estimator, {"n_estimators": [2, 5]}, cv=2).fit(*TRAIN, eval_set=[VALID], **arguments)

    runs = stored.client.runs()
    assert sorted((run.config[key], run.steps, run.status) for run in runs) == [
        (count, count, "finished") for count in (2, 2, 5, 5, 5)
    ]
    (metrics,) = search.best_estimator_.evals_result_.values()
    assert min(*metrics.values()) in [run.best.value for run in runs]
