"""What XGBoost and LightGBM share: a step for each round, and error slices at the end."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from observer.best import Objective
from observer.integrations.training import Origins, Training

Examples = tuple[Any, Any]
"""Features as the model takes them, and labels."""

_LEAST_PROBABILITY = 1e-15


def check_examples(slices: Examples | None) -> Examples | None:
    if slices is None:
        return None
    if not isinstance(slices, tuple | list) or len(slices) != 2 or len(getattr(slices[0], "shape", ())) != 2:
        raise TypeError("slices must be (features, labels), with a DataFrame or a two-dimensional array of features")
    if slices[0].shape[0] != len(slices[1]):
        raise ValueError(f"slices has {slices[0].shape[0]} rows of features and {len(slices[1])} labels")
    return slices


class Rounds:
    """One training. It starts after the first round, since only that shows what the metrics are called."""

    def __init__(
        self,
        training: Training,
        first: int,
        objectives: list[Objective],
        config: Callable[[], object],
        origins: Origins,
    ) -> None:
        self._training = training
        self._loop = training.begin(first, objectives=objectives, origins=origins)
        # Only the model that this training returns continues its run, and not the one that it started from.
        training.origins = set()
        # As in the libraries' own early stopping, `best_iteration` is one of this training's rounds.
        training.reset_patience(keep_best=False)
        training.add_config(config)
        self._last_step = self._loop.begin_batch().number
        self._loop.abandon_step()
        self.run = self._loop.run
        self.stops_early = self.run.objective.patience is not None

    def begin_round(self) -> None:
        self._loop.begin_batch()

    def end_round(self, values: Mapping[str, float]) -> bool:
        """Return whether to stop."""
        if self._loop.step is not None:
            self._last_step = self._loop.step.number
        self._loop.end_step()
        self._training.log(values, self._last_step)
        return self._training.should_stop()

    def take_back_round(self) -> None:
        """The round that was begun will not be run, and is not to be counted."""
        if self._loop.step is not None:
            self._loop.abandon_step()
            self.run.load_state_dict({**self.run.state_dict(), "step": self._last_step + 1})

    def log_slices(
        self, examples: Examples | None, names: list[str] | None, predict: Callable[[Any], Any], *, classifies: bool
    ) -> None:
        if examples is not None:
            with self._training.guard, self.run.timer("error slices"):
                features, labels = examples
                losses = _log_losses if classifies else _squared_errors
                errors = losses(np.asarray(predict(features), np.float64), np.asarray(labels))
                self.run.log_slices(_named_columns(features, names), errors, step=self._last_step)


def _squared_errors(predictions: np.ndarray, labels: np.ndarray) -> Any:
    return ((predictions.reshape(len(labels), -1) - labels.reshape(len(labels), -1)) ** 2).mean(axis=1)


def _log_losses(probabilities: np.ndarray, labels: np.ndarray) -> Any:
    probabilities = probabilities.reshape(len(labels), -1).clip(_LEAST_PROBABILITY, 1 - _LEAST_PROBABILITY)
    labels = _numbered(labels, max(2, probabilities.shape[1]))
    if probabilities.size != labels.size:
        return -np.log(probabilities[np.arange(len(labels)), labels.reshape(-1).astype(np.int64)])
    truth = labels.reshape(probabilities.shape).astype(np.float64)
    return -(truth * np.log(probabilities) + (1 - truth) * np.log1p(-probabilities)).mean(axis=1)


def _numbered(labels: np.ndarray, classes: int) -> np.ndarray:
    """A scikit-learn classifier takes any labels, and trains on their places in sorted order."""
    if labels.dtype.kind in "biuf" and labels.min() >= 0 and labels.max() <= classes - 1:
        return labels
    distinct, places = np.unique(labels, return_inverse=True)
    if len(distinct) != classes:
        raise ValueError(f"slices has {len(distinct)} distinct labels for {classes} classes: number them from 0")
    return places.reshape(labels.shape)


def _named_columns(features: Any, names: list[str] | None) -> dict[str, Any]:
    if hasattr(features, "columns"):
        return {str(name): features[name] for name in features.columns}
    columns = (features.toarray() if hasattr(features, "toarray") else np.asarray(features)).T
    return dict(zip(names or [f"f{index}" for index in range(len(columns))], columns, strict=True))
