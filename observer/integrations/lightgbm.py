"""LightGBM: `lightgbm.train(callbacks=[ObserverCallback("project")])`."""

import functools
from collections.abc import Hashable, Mapping
from typing import Any, Unpack

from observer.best import Objective
from observer.guard import warn
from observer.integrations import calls
from observer.integrations.boosting import Examples, Rounds, check_examples
from observer.integrations.libraries import require
from observer.integrations.options import RunOptions
from observer.integrations.training import Training
from observer.run import Run

__all__ = ["ObserverCallback"]

lightgbm = require("lightgbm", "lightgbm")

_PROBABILITY_OBJECTIVES = {"binary", "cross_entropy", "multiclass", "multiclassova"}
# The lines of a tree's text that DART does not rescale.
_TREE_STRUCTURE = ("split_feature=", "threshold=", "leaf_count=")


class ObserverCallback:
    """A step for each round, with its metrics as `<set>/<metric>`. `slices` is a validation set to find errors in."""

    def __init__(
        self, project: str | Run = "default", *, slices: Examples | None = None, **options: Unpack[RunOptions]
    ) -> None:
        # After `record_evaluation`, and before `early_stopping`, which raises.
        self.order = 25
        self._training, self._slices = Training(project, options), check_examples(slices)
        self._fit: _Fit | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_fit": None}

    @property
    def run(self) -> Run:
        return self._training.run

    def __call__(self, env: Any) -> None:
        training, results = self._training, [tuple(result) for result in env.evaluation_result_list or ()]
        if env.iteration == env.begin_iteration or self._fit is None:
            if self._fit is not None:
                self._fit.end_if_done()
            origins = _get_fingerprints(training, env.model, env.iteration)
            rounds = Rounds(training, env.iteration, _monitored(results), lambda: _get_settings(env.params), origins)
            if rounds.stops_early and _is_dart(env.model):
                rounds.stops_early = False
                warn("patience is ignored with boosting='dart', as LightGBM's own early stopping is")
            self._fit = _Fit(training, rounds, self._slices, env.model)
            # LightGBM tells no callback that another has stopped the training, or which round that one found best.
            training.end_with_call(calls.find("lightgbm", "train", "cv"), self._fit.end_if_done)
        fit, rounds = self._fit, self._fit.rounds
        stop = rounds.end_round(_named(results)) and (rounds.stops_early or rounds.run.pruned)
        fit.round_count = env.iteration + 1
        if rounds.stops_early and rounds.run.improved:
            fit.best = env.iteration, results
        if not stop and env.iteration + 1 < env.end_iteration:
            rounds.begin_round()
            return
        fit.ran_out = True
        if stop or fit.best:
            best = fit.best or (env.iteration, results)
            fit.end_if_done(best[0] + 1)
            raise lightgbm.callback.EarlyStopException(*best)
        if self._slices is None:
            fit.end_if_done()


class _Fit:
    """All that ending a training takes."""

    def __init__(self, training: Training, rounds: Rounds, slices: Examples | None, model: Any) -> None:
        self.rounds = rounds
        self.best: tuple[int, list[Any]] | None = None
        self.round_count = 0
        self.ran_out = False
        """Of rounds, or of our patience."""
        self._training, self._slices, self._model = training, slices, model

    def end_if_done(self, best_rounds: int | None = None) -> None:
        model, self._model = self._model, None
        if model is None or not (self.ran_out or model.best_iteration > 0):
            return
        self.rounds.take_back_round()
        round_counts = {self.round_count, best_rounds or model.best_iteration}
        self._training.origins = _get_fingerprints(self._training, model, *round_counts)
        if self._slices is not None and isinstance(model, lightgbm.Booster):
            goal = model.dump_model(num_iteration=1).get("objective", "").partition(" ")[0]
            predict = functools.partial(model.predict, num_iteration=best_rounds)
            self.rounds.log_slices(
                self._slices, model.feature_name(), predict, classifies=goal in _PROBABILITY_OBJECTIVES
            )
        self._training.end()


def _get_fingerprints(training: Training, model: Any, *round_counts: int) -> set[Hashable]:
    """What identifies the model when it had each number of rounds, also after saving and loading."""
    fingerprints: set[Hashable] = set()
    with training.guard:
        for count in round_counts:
            if isinstance(model, lightgbm.Booster) and 0 < count <= model.current_iteration():
                lines = model.model_to_string(start_iteration=count - 1, num_iteration=1).splitlines()
                fingerprints.add((count, *(line for line in lines if line.startswith(_TREE_STRUCTURE))))
    return fingerprints


def _is_dart(model: Any) -> bool:
    """DART rescales earlier trees in each round, so the first n trees are not the model that round n evaluated."""
    booster = model if isinstance(model, lightgbm.Booster) else model.boosters[0]
    # The model's text has the parameter as resolved, whatever its alias, case or type.
    return "\n[boosting: dart]\n" in booster.model_to_string(num_iteration=1)


def _get_settings(params: Mapping[str, Any]) -> dict[str, Any]:
    """Without the aliases that LightGBM ignores because another takes precedence, as an estimator's defaults."""
    ignored = {alias for aliases in _get_aliases() for alias in [each for each in aliases if each in params][1:]}
    return {name: value for name, value in params.items() if name not in ignored}


@functools.cache
def _get_aliases() -> list[list[str]]:
    """The names of each parameter, in order of precedence."""
    return list(lightgbm.basic._ConfigAliases._get_all_param_aliases().values())


def _named(results: list[tuple[Any, ...]]) -> dict[str, float]:
    values = {}
    for dataset, metric, value, _, *spread in results:
        values[f"{dataset}/{metric}"] = value
        if spread:
            values[f"{dataset}/{metric}/std"] = spread[0]
    return values


def _monitored(results: list[tuple[Any, ...]]) -> list[Objective]:
    """The first metric of the last set leads. In `results` the training set, if evaluated, comes first."""
    ordered = sorted(results, key=lambda result: result[0] != results[-1][0])
    return [Objective(f"{dataset}/{metric}", "max" if rises else "min") for dataset, metric, _, rises, *_ in ordered]
