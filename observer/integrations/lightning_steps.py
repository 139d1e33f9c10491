"""The step at which each value that Lightning logs is recorded."""

from collections.abc import Mapping
from typing import Any

from observer.integrations import calls

PACKAGES = ("lightning", "pytorch_lightning")


class StepNumbering:
    """Lightning's numbering for loggers, unless the module sets its own with `self.log("step", ...)`."""

    def __init__(self, done_count: int = 0, saved: Mapping[str, Any] | None = None) -> None:
        self.done_count = done_count
        self._custom_step: Any = saved.get("custom_step") if saved else None
        """What the latest training batch logged as "step". A tensor is read only when a value needs it."""
        self._custom_step_limit: int = saved.get("custom_step_limit", 0) if saved else 0

    @classmethod
    def from_checkpoint(cls, checkpoint: Mapping[str, Any], saved: Any, *, automatic: bool) -> "StepNumbering":
        progress = checkpoint.get("loops", {}).get("fit_loop", {}).get("epoch_loop.batch_progress")
        is_by_batch = progress is not None and not automatic
        return cls(progress["total"]["ready"] if is_by_batch else checkpoint.get("global_step", 0), saved)

    @property
    def custom_step_limit(self) -> int:
        """One more than the highest custom step so far."""
        return max(self._custom_step_limit, 0 if self._custom_step is None else int(self._custom_step) + 1)

    def get_state(self) -> dict[str, Any]:
        custom_step = None if self._custom_step is None else int(self._custom_step)
        return {"custom_step": custom_step, "custom_step_limit": self.custom_step_limit}

    def read_custom_step(self, trainer: Any) -> None:
        result = trainer._results.get("training_step.step")
        # With `on_epoch` too, it is an ordinary metric under other names.
        if result is not None and result.meta.logger and not result.meta.on_epoch:
            self._custom_step = result.value

    def get_current_step(self, *, in_step: bool) -> int:
        if self._custom_step is not None:
            return int(self._custom_step)
        return self.done_count if in_step else max(0, self.done_count - 1)

    def resolve_step(self, trainer: Any, values: Mapping[str, Any], step: int | None, *, in_step: bool) -> int:
        """`values` and `step` are the arguments of `log_metrics`."""
        if step is None:
            return self.get_current_step(in_step=in_step)
        if trainer is None:
            return step
        if _is_custom_step(trainer, values):
            self._custom_step_limit = max(self._custom_step_limit, step + 1)
            return step
        is_replaced = self._custom_step is not None and step == trainer.fit_loop.epoch_loop._batches_that_stepped
        # Lightning numbers evaluation batches by a count of their own, which starts again in every process.
        return self.get_current_step(in_step=in_step) if is_replaced or trainer.evaluating else step


def _is_custom_step(trainer: Any, values: Mapping[str, Any]) -> bool:
    """Whether Lightning took the step out of these values before it passed them on."""
    if "step" not in trainer._logger_connector._logged_metrics or "step" in values:
        return False
    return "step" in (calls.get_variable(calls.find(PACKAGES, "log_metrics"), "metrics") or ())
