import math
import pickle
import threading

import pytest

pytest.importorskip("optuna")

import optuna

from observer import identity
from observer.integrations.optuna import observed, run_of
from tests.integrations.tables import table

pytestmark = pytest.mark.frameworks


def descend(trial):
    rate, x = trial.suggest_float("rate", 0.01, 0.9), 1.0
    for step in range(4):
        x -= rate * x
        trial.report(-x, step)
        if trial.should_prune():
            raise optuna.TrialPruned
    return -x


def new_study(**settings):
    pruner, sampler = optuna.pruners.MedianPruner(n_startup_trials=2), optuna.samplers.TPESampler(seed=0)
    return optuna.create_study(study_name="rates", pruner=pruner, sampler=sampler, **settings)


def check_runs_equal_trials(stored, study):
    assert len(stored.client.runs("p", group="rates")) == len(study.trials)
    for trial in study.trials:
        run = stored.client.run(trial.user_attrs["observer_run"])
        assert (run.name, run.config) == (f"trial-{trial.number}", trial.params)
        assert run.status == {"COMPLETE": "finished", "PRUNED": "pruned"}[trial.state.name]
        assert stored.curve(run.id, "intermediate_value") == list(trial.intermediate_values.items())
    leader = stored.client.leaderboard("p", group="rates")[0]
    assert (leader.id, leader.value) == (study.best_trial.user_attrs["observer_run"], study.best_value)


def test_each_trial_is_a_run_and_the_search_is_unchanged(stored):
    study, bare = new_study(direction="maximize"), new_study(direction="maximize")
    study.optimize(observed(descend, "p"), n_trials=8)
    bare.optimize(descend, n_trials=8)

    assert [(t.params, t.state, t.value) for t in study.trials] == [(t.params, t.state, t.value) for t in bare.trials]
    assert {trial.state.name for trial in study.trials} == {"COMPLETE", "PRUNED"}
    check_runs_equal_trials(stored, study)


def test_trials_that_run_side_by_side_keep_apart(stored):
    together = threading.Barrier(3)

    def objective(trial):
        together.wait(60)
        run_of(trial).log({"number": trial.number}, step=0)
        return descend(trial)

    study = new_study(direction="maximize")
    study.optimize(observed(objective, "p"), n_trials=6, n_jobs=3)
    check_runs_equal_trials(stored, study)
    for trial in study.trials:
        assert stored.curve(trial.user_attrs["observer_run"], "number") == [(0, trial.number)]


@pytest.mark.parametrize("result", [lambda: 1 / 0, lambda: math.nan, lambda: None, lambda: (1, 2)])
def test_a_trial_that_optuna_fails_is_a_failed_run(stored, result):
    study = new_study()
    study.optimize(observed(lambda trial: trial.suggest_int("n", 3, 3) and result()), 1, catch=ZeroDivisionError)
    run = stored.only_run()
    assert (study.trials[0].state.name, run.status, run.config) == ("FAIL", "failed", {"n": 3})


def test_several_objectives_each_have_a_series(stored):
    new_study(directions=["maximize", "minimize"]).optimize(observed(lambda trial: (3, 4)), n_trials=1)
    run = stored.only_run()
    assert (stored.curves(run.id), run.objective.mode) == ({"value_0": [(0, 3)], "value_1": [(0, 4)]}, "max")


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="run of its own"):
        observed(descend, id="one")
    with pytest.raises(ValueError, match=r"observed\(objective\)"):
        run_of(new_study().ask())


def test_a_trial_can_still_be_sent_to_a_worker(stored):
    def objective(trial):
        copy = pickle.loads(pickle.dumps(trial))
        copy.report(1.0, 0)
        assert copy.storage.get_trial(copy._trial_id).intermediate_values == {0: 1.0}
        return 0.0

    new_study().optimize(observed(objective), n_trials=1)


def test_the_best_trial_can_be_run_again_outside_its_study(stored):
    objective, study = observed(lambda trial: run_of(trial) and descend(trial), "p"), new_study(direction="maximize")
    study.optimize(objective, n_trials=1)
    assert objective(study.best_trial) == objective(optuna.trial.FixedTrial(study.best_params)) == study.best_value
    check_runs_equal_trials(stored, study)
    assert [run.config for run in stored.client.runs()] == [study.best_params] * 3


def test_parameters_replace_defaults_but_no_value_set_in_the_trial(stored):
    def objective(trial):
        rate, _ = trial.suggest_float("rate", 0.5, 0.5), trial.suggest_int("depth", 3, 3)
        run_of(trial).config["rate"] = rate / 2
        trial.report(1.0, 0)
        return 1.0

    new_study().optimize(observed(objective, config={"depth": 1}), n_trials=1)
    assert stored.only_run().config == {"rate": 0.25, "depth": 3}


def test_resumed_study_and_retried_trial_leave_earlier_runs_unchanged(stored, monkeypatch):
    study = new_study(direction="maximize")
    for _ in range(2):
        # As each process of a requeued job finds it.
        monkeypatch.setenv("OBSERVER_RUN_ID", "job-7")
        monkeypatch.setattr("observer.identity._process", identity._Process())
        study.optimize(observed(descend, "p"), n_trials=1)
    study.enqueue_trial(study.trials[0].params, user_attrs=study.trials[0].user_attrs)
    study.optimize(observed(descend, "p"), n_trials=1)
    check_runs_equal_trials(stored, study)


def test_trainer_in_a_trial_adds_settings_and_leaves_the_best_to_the_study(stored):
    xgboost = pytest.importorskip("xgboost")
    from observer.integrations.xgboost import ObserverCallback

    def objective(trial):
        params, data = {"eta": trial.suggest_float("eta", 0.1, 0.9), "nthread": 1}, xgboost.DMatrix(*table(0))
        callbacks, history = [ObserverCallback(run_of(trial))], {}
        xgboost.train(params, data, 3, evals=[(data, "all")], evals_result=history, callbacks=callbacks)
        return history["all"]["rmse"][-1]

    study = new_study()
    study.optimize(observed(objective), n_trials=2)
    for trial in study.trials:
        run = stored.client.run(trial.user_attrs["observer_run"])
        assert (run.status, run.best.value) == ("finished", trial.value)
        assert (run.config["eta"], run.config["max_depth"]) == (trial.params["eta"], 6)
