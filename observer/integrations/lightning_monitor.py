"""Records the metric that Lightning's callbacks monitor, where loggers never get it under that name.

They get `<name>_step` and `<name>_epoch` for one with both `on_step` and `on_epoch`, and nothing with `logger=False`.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

from observer.best import Objective
from observer.integrations.loop import Loop


class Monitor:
    def __init__(self, metric: str) -> None:
        self._metric = metric
        name, separator, index = metric.partition("/dataloader_idx_")
        self._epoch_name = f"{name}_epoch{separator}{index}"
        self._has_reader = False
        self._reaches_loggers = False
        self._last_value: Any = None
        self._last_step: int | None = None

    def attach(self, trainer: Any, loop: Loop, get_step: Callable[[], int], record: Callable[..., None]) -> None:
        """Pass `record` the values and their step whenever the first callback that monitors the metric reads it."""

        def read_metric(read: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            values = {} if self._reaches_loggers else trainer.callback_metrics
            # Between two validations, Lightning holds on to the same tensor.
            if (value := values.get(self._metric, self._last_value)) is not self._last_value:
                self._last_value = value
                self._last_step = int(values["step"]) if "step" in values else get_step()
                record({self._metric: value}, self._last_step)
            return read(*args, **kwargs)

        readers = [callback for callback in _get_readers(trainer) if callback.monitor == self._metric]
        for method in ("_save_topk_checkpoint", "_run_early_stopping_check"):
            if readers and hasattr(readers[0], method):
                loop.wrap(readers[0], method, read_metric)
                self._has_reader = True
        loop.on_close(functools.partial(setattr, self, "_has_reader", False))

    def complete_values(self, values: Mapping[str, Any], step: int) -> Mapping[str, Any]:
        """What a logger got, with the metric added where no callback reads it, or removed where one just has."""
        if self._metric in values:
            self._reaches_loggers = True
            if self._has_reader and step == self._last_step:
                self._last_step = None
                return {name: value for name, value in values.items() if name != self._metric}
        elif self._epoch_name in values and not self._has_reader and not self._reaches_loggers:
            return {**values, self._metric: values[self._epoch_name]}
        return values


def get_objectives(trainer: Any) -> list[Objective]:
    return [Objective(callback.monitor, callback.mode) for callback in _get_readers(trainer)]


def _get_readers(trainer: Any) -> list[Any]:
    return [
        callback
        for callback in (*trainer.checkpoint_callbacks, *trainer.early_stopping_callbacks)
        # Monitoring these is the usual way to keep the latest checkpoints.
        if getattr(callback, "monitor", None) not in (None, "step", "epoch", "global_step")
    ]
