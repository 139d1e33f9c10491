"""Keras 3: `model.fit(callbacks=[ObserverCallback("project")])`."""

import math
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, Unpack

from observer.best import Objective
from observer.integrations import calls
from observer.integrations.libraries import require
from observer.integrations.loop import Loop, batch_size
from observer.integrations.options import RunOptions
from observer.integrations.training import Training
from observer.run import Run

__all__ = ["ObserverCallback"]

keras = require("keras", "keras")

Logs = Mapping[str, Any]

_SAMPLE_SIZE = 16


class ObserverCallback(keras.callbacks.Callback):  # type: ignore[misc, name-defined]
    """A step for each batch. An epoch's values have the names of `History`, and the running means are in `batch/`.

    It has no `on_train_batch_end`: Keras would wait for the device before each call, or else call it late and on
    other threads. It goes round the model's `train_function` instead.
    """

    def __init__(self, project: str | Run = "default", **options: Unpack[RunOptions]) -> None:
        super().__init__()
        self._training = Training(project, options)
        self._backend = keras.backend.backend()
        self._first_epoch = True
        self._batch_begun = False
        self._last_step = 0
        self._next_epoch: int | None = None

    @property
    def run(self) -> Run:
        return self._training.run

    def on_train_begin(self, logs: Logs | None = None) -> None:
        # The callback may have been pickled under another backend.
        self._first_epoch, self._backend = True, keras.backend.backend()

    def on_epoch_begin(self, epoch: int, logs: Logs | None = None) -> None:
        # Only now is it known where `initial_epoch` or a backup makes the training start.
        if self._first_epoch:
            self._first_epoch = False
            self._begin(epoch)
        self._wait_for_input()

    def on_train_batch_begin(self, batch: int, logs: Logs | None = None) -> None:
        self._batch_begun = True

    def on_test_begin(self, logs: Logs | None = None) -> None:
        if loop := self._training.loop:
            loop.start_timer("validation")

    def on_test_end(self, logs: Logs | None = None) -> None:
        if loop := self._training.loop:
            loop.stop_timer("validation")
        elif calls.find("keras", "fit") is None:
            self._record_evaluation(logs or {})

    def on_epoch_end(self, epoch: int, logs: Logs | None = None) -> None:
        if self._training.loop is not None:
            self._training.log({**dict(_numbers(logs or {}, with_arrays=True)), "epoch": epoch}, self._last_step)
            self._next_epoch = epoch + 1
            if self._training.should_stop():
                self.model.stop_training = True

    def on_train_end(self, logs: Logs | None = None) -> None:
        if self._training.loop is not None:
            self._training.origins = self._get_origins()
        self._training.end()

    def _record_evaluation(self, logs: Logs) -> None:
        training = self._training
        training.for_evaluation(origins=self._get_origins())
        values = {f"test_{name}": value for name, value in _numbers(logs, with_arrays=True)}
        training.log_evaluation(values, self._last_step if training.has_trained else 0)
        training.end()

    def _get_origins(self) -> set[Hashable]:
        """The model, and a sample of its weights that identifies a copy after saving and loading."""
        model = self.model
        origins: set[Hashable] = {weakref.ref(model)}
        with self._training.guard:
            samples = [keras.ops.ravel(weight)[:_SAMPLE_SIZE] for weight in model.weights[-2:]]
            origins.add(b"".join(keras.ops.convert_to_numpy(sample).tobytes() for sample in samples))
        return origins

    def _begin(self, epoch: int) -> None:
        training, model, optimizer = self._training, self.model, self.model.optimizer
        fit = calls.find("keras", "fit")
        validates = calls.get_variable(fit, "validation_data") is not None
        callbacks = getattr(calls.get_variable(fit, "callbacks"), "callbacks", ())
        origins = self._get_origins() if epoch else {weakref.ref(model)}
        is_next_epoch = epoch == self._next_epoch and not training.origins.isdisjoint(origins)
        first_step = self._last_step + 1 if is_next_epoch else self._first_step(epoch)
        objectives = _monitored(model, callbacks, validates=validates)
        loop = training.begin(
            first_step, objectives=objectives, origins=origins, is_step_known=bool(first_step or not epoch)
        )
        training.origins, self._next_epoch = {weakref.ref(model)}, None
        training.end_with_call(fit)
        training.add_config(
            lambda: {
                "model": model.name,
                "backend": self._backend,
                "epochs": self.params.get("epochs"),
                "batch_size": calls.get_variable(fit, "batch_size"),
                "steps_per_epoch": self.params.get("steps"),
                "optimizer": optimizer and {**optimizer.get_config(), "name": type(optimizer).__name__},
            }
        )
        train = model.train_function
        if self._backend == "jax":
            from observer.integrations.jax import timed

            train = timed(loop.run, train)
        # While the exception of a failed fit is kept, this stays on the model, and lets other fits' batches through.
        loop.wrap(
            model, "train_function", lambda plain, *a: self._step(loop, train, a) if self._batch_begun else plain(*a)
        )

    def _first_step(self, epoch: int) -> int:
        model, batches_per_epoch = self.model, self.params.get("steps")
        if epoch and not batches_per_epoch:
            # With data of unknown length, only the optimizer has counted the batches so far.
            return math.ceil(int(getattr(model.optimizer, "_iterations", 0)) / int(model.steps_per_execution))
        return epoch * math.ceil((batches_per_epoch or 0) / int(model.steps_per_execution))

    def _step(self, loop: Loop, train: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
        self._batch_begun = False
        step = loop.begin_batch()
        try:
            results = train(*arguments)
        except BaseException as error:
            loop.abandon_step()
            # Data of unknown length ends an epoch with one of these.
            if type(error).__name__ not in ("StopIteration", "OutOfRangeError"):
                self._training.end(error)
            raise
        with self._training.guard:
            if self._backend == "torch":
                step.items = sum(batch_size(batch) or 0 for batch in arguments[0]) or None
            loop.end_step()
            self._last_step = step.number
            logs = results[0] if self._backend == "jax" else results
            self._training.log({f"batch/{name}": value for name, value in _numbers(logs)}, step.number)
            self._wait_for_input()
        return results

    def _wait_for_input(self) -> None:
        # The other backends load each batch inside `train_function`.
        if self._backend == "torch" and self._training.loop is not None:
            self._training.loop.wait_for_input()


def _monitored(model: Any, callbacks: Sequence[Any], *, validates: bool) -> list[Objective]:
    """First what `ModelCheckpoint`, or else `EarlyStopping`, takes for the best."""
    compiled = (metric for group in model.metrics for metric in getattr(group, "metrics", ()))
    rising = [metric.name for metric in compiled if getattr(metric, "_direction", None) == "up"]
    others = [Objective(prefix + name, "max") for name in rising for prefix in ("", "val_")]
    checkpoints = [
        each for each in callbacks if isinstance(each, keras.callbacks.ModelCheckpoint) and each.save_best_only
    ]
    stoppers = [each for each in callbacks if isinstance(each, keras.callbacks.EarlyStopping)]
    monitored = []
    for callback in (*checkpoints, *stoppers):
        if validates or not callback.monitor.startswith("val_"):
            is_rising = callback.mode == "max" or (
                callback.mode == "auto" and Objective(callback.monitor, "max") in others
            )
            monitored.append(Objective(callback.monitor, "max" if is_rising else "min"))
    return [*monitored, Objective("val_loss" if validates else "loss"), *others]


def _numbers(logs: Logs, *, with_arrays: bool = False) -> Iterator[tuple[str, Any]]:
    """A metric with a value for each class gives a series for each, or none where reading it would mean a wait."""
    for name, value in logs.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, with_arrays=with_arrays)
        elif not getattr(value, "ndim", 0):
            yield name, value
        elif with_arrays:
            yield from ((f"{name}/{index}", each) for index, each in enumerate(value.reshape(-1).tolist()))
