"""XGBoost: `xgboost.train(callbacks=[ObserverCallback("project")])`."""

import json
import re
from collections.abc import Hashable, Mapping
from types import FrameType
from typing import Any, Unpack

import numpy as np

from observer.best import Objective
from observer.integrations import calls
from observer.integrations.boosting import Examples, Rounds, check_examples
from observer.integrations.libraries import require
from observer.integrations.options import RunOptions
from observer.integrations.training import Training
from observer.run import Run

__all__ = ["ObserverCallback"]

xgboost = require("xgboost", "xgboost")

History = Mapping[str, Mapping[str, list[Any]]]

_HIGHER_IS_BETTER = {"auc", "aucpr", "pre", "map", "ndcg", "ams", "interval"}
_PROBABILITY_OBJECTIVES = {"binary:logistic", "reg:logistic"}


class ObserverCallback(xgboost.callback.TrainingCallback):  # type: ignore[misc, name-defined]
    """A step for each round, with its metrics as `<set>/<metric>`. `slices` is a validation set to find errors in."""

    # Defaults on the class, for callbacks that were pickled without these attributes.
    _origins: frozenset[Hashable] = frozenset()
    _sets_best_iteration = False

    def __init__(
        self, project: str | Run = "default", *, slices: Examples | None = None, **options: Unpack[RunOptions]
    ) -> None:
        super().__init__()
        self._training, self._slices = Training(project, options), check_examples(slices)
        self._rounds: Rounds | None = None
        self._first = 0
        self._unfinished: tuple[int, History] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_rounds": None, "_unfinished": None, "_origins": frozenset()}

    @property
    def run(self) -> Run:
        return self._training.run

    def before_training(self, model: Any) -> Any:
        self._rounds, self._unfinished, self._first = None, None, model.num_boosted_rounds()
        self._origins = self._get_fingerprints(model, self._first)
        return model

    def before_iteration(self, model: Any, epoch: int, evals_log: History) -> bool:
        self._unfinished = epoch, evals_log
        if self._rounds is not None:
            self._rounds.begin_round()
        return False

    def after_iteration(self, model: Any, epoch: int, evals_log: History) -> bool:
        self._unfinished = None
        if self._rounds is None:
            self._rounds = self._begin_rounds(model, evals_log)
        rounds = self._rounds
        stop = rounds.end_round(_latest(evals_log))
        if self._sets_best_iteration and rounds.run.improved and (best := rounds.run.best):
            model.set_attr(best_iteration=str(self._first + epoch), best_score=str(best.value))
        return stop

    def after_training(self, model: Any) -> Any:
        # A callback before this one that stops the training keeps the last round from it.
        if self._unfinished is not None:
            epoch, history = self._unfinished
            if any(len(scores) > epoch for metrics in history.values() for scores in metrics.values()):
                self.after_iteration(model, epoch, history)
        if self._rounds is not None and self._slices is not None and isinstance(model, xgboost.Booster):
            goal = _learner(model)["objective"]["name"]
            classifies = goal in _PROBABILITY_OBJECTIVES or goal.startswith("multi:")
            self._rounds.log_slices(
                self._slices,
                model.feature_names,
                lambda features: _predict(model, features, goal),
                classifies=classifies,
            )
        if self._rounds is not None:
            round_counts = model.num_boosted_rounds(), int(model.attr("best_iteration") or -1) + 1
            self._training.origins = set(self._get_fingerprints(model, *round_counts))
        self._rounds = None
        self._training.end()
        return model

    def _begin_rounds(self, model: Any, history: History) -> Rounds:
        call = calls.find("xgboost", "train", "cv")
        callbacks = calls.get_variable(call, "callbacks") or ()
        stopping = next((each for each in callbacks if isinstance(each, xgboost.callback.EarlyStopping)), None)
        objectives = _monitored(history)
        if objectives:
            objectives.insert(0, _get_default_objective(history, stopping, calls.get_variable(call, "maximize")))
        rounds = Rounds(self._training, self._first, objectives, lambda: _settings(model, call), self._origins)
        self._training.end_with_call(call)
        self._sets_best_iteration = rounds.stops_early and stopping is None and _can_truncate(model)
        return rounds

    def _get_fingerprints(self, model: Any, *round_counts: int) -> frozenset[Hashable]:
        """What identifies the model when it had each number of rounds, also after saving and loading."""
        fingerprints = set()
        with self._training.guard:
            for count in round_counts:
                if isinstance(model, xgboost.Booster) and 0 < count <= model.num_boosted_rounds():
                    is_linear = _learner(model)["gradient_booster"]["name"] == "gblinear"
                    last_round = model if is_linear else model[count - 1 : count]
                    fingerprints.add((count, *last_round.get_dump()))
        return frozenset(fingerprints)


def _latest(history: History) -> dict[str, float]:
    values = {}
    for dataset, metrics in history.items():
        for metric, scores in metrics.items():
            if isinstance(scores[-1], tuple):
                values[f"{dataset}/{metric}"], values[f"{dataset}/{metric}/std"] = scores[-1]
            else:
                values[f"{dataset}/{metric}"] = scores[-1]
    return values


def _monitored(history: History) -> list[Objective]:
    return [
        Objective(f"{dataset}/{metric}", "max" if _is_maximized(metric) else "min")
        for dataset, metrics in history.items()
        for metric in metrics
    ]


def _is_maximized(metric: str) -> bool:
    return re.split("[@-]", metric)[0] in _HIGHER_IS_BETTER


def _get_default_objective(history: History, stopping: Any, maximize: bool | None) -> Objective:
    """What XGBoost's own early stopping judges: unless it was told otherwise, the last metric of the last set."""
    dataset = getattr(stopping, "data", None) or list(history)[-1]
    metric = getattr(stopping, "metric_name", None) or next(reversed(list(history.get(dataset, ()))), "loss")
    maximize = getattr(stopping, "maximize", maximize)
    return Objective(
        f"{dataset}/{metric}", "max" if (_is_maximized(metric) if maximize is None else maximize) else "min"
    )


def _can_truncate(model: Any) -> bool:
    """Whether the first n rounds are the model that round n evaluated. Dropout rescales trees, with any `booster`."""
    dropout = _learner(model)["gradient_booster"].get("dart_train_param")
    # A linear booster has no trees.
    return dropout is not None and not (_typed(dropout["rate_drop"]) or _typed(dropout["one_drop"]))


def _learner(model: Any) -> Any:
    booster = model.cvfolds[0].bst if hasattr(model, "cvfolds") else model
    return json.loads(booster.save_config())["learner"]


def _settings(model: Any, call: FrameType | None) -> dict[str, Any]:
    learner = _learner(model)
    booster = learner["gradient_booster"]
    settings = {"seed": learner["generic_param"]["seed"], **learner["learner_train_param"]}
    for name, section in booster.items():
        if name.endswith("train_param"):
            settings.update(section)
    if forest := booster.get("gbtree_model_param"):
        settings["num_parallel_tree"] = forest["num_parallel_tree"]
    if round_count := calls.get_variable(call, "num_boost_round"):
        settings["num_boost_round"] = round_count
    for section in learner["objective"].values():
        if isinstance(section, dict):
            settings.update(section)
    return {name: _typed(text) for name, text in settings.items()}


def _typed(text: Any) -> Any:
    """XGBoost keeps its settings as text, and its floats with 32 bits: 0.1 reads 0.100000001."""
    for parse in (int, lambda digits: float(f"{float(digits):.7g}")):
        try:
            return parse(text)
        except (TypeError, ValueError):
            continue
    return text


def _predict(model: Any, features: Any, goal: str) -> Any:
    best = model.attr("best_iteration")
    rounds = (0, 0 if best is None else int(best) + 1)
    data = xgboost.DMatrix(features, enable_categorical=True)
    scores = model.predict(
        data,
        iteration_range=rounds,
        output_margin=goal == "multi:softmax",
        validate_features=hasattr(features, "columns"),
    )
    return np.exp(scores - np.logaddexp.reduce(scores, axis=1, keepdims=True)) if goal == "multi:softmax" else scores
