"""Lightning's hyperparameters as they are in use. It logs those of the constructor, which a tuner has since changed."""

from collections.abc import Mapping
from typing import Any

from observer.config import plain_config
from observer.integrations.settings import settings_by_run
from observer.integrations.training import Training

_LEARNING_RATE_KEYS = ("lr", "learning_rate")


class Hyperparameters:
    def __init__(self, training: Training) -> None:
        self.pending: list[Any] = []
        """Arguments of `log_hyperparams` that wait for their run."""
        self._training = training
        self._in_use: dict[str, Any] = {}
        self._user_values: dict[str, Any] = {}
        self._restored_rates: dict[str, float] = {}

    def reset(self, restored_rates: Mapping[str, float]) -> None:
        """Begin a training or a run. `restored_rates` is a checkpoint's `get_learning_rates`."""
        self._in_use, self._user_values, self._restored_rates = {}, {}, dict(restored_rates)

    def get_learning_rates(self) -> dict[str, float]:
        return {key: float(rate) for key in _LEARNING_RATE_KEYS if isinstance(rate := self._in_use.get(key), float)}

    def record_pending(self) -> None:
        pending, self.pending = self.pending, []
        for params in pending:
            with self._training.guard:
                values = dict(params) if isinstance(params, Mapping) else plain_config(params)
                self._user_values.update(values)
                self._training.add_config(values.copy, from_user=True)

    def record_changes(self, trainer: Any) -> None:
        self.record_pending()
        training = self._training
        with training.guard:
            previous = _collect(trainer, "hparams_initial") | self._in_use if self._user_values else {}
            current = _collect(trainer, "hparams")
            current |= self._get_restored_rates(trainer, current)
            changed = {key: value for key, value in current.items() if self._in_use.get(key, self) is not value}
            self._in_use = current
            # A number given to `log_hyperparams` that merely repeated the hyperparameter follows it.
            for key in changed.keys() & self._user_values.keys():
                logged, old = self._user_values.pop(key), previous.get(key)
                if isinstance(logged, int | float) and isinstance(old, int | float) and logged == old:
                    settings_by_run[training.run].release(training.run, key)
            if changed:
                training.add_config(changed.copy)

    def _get_restored_rates(self, trainer: Any, current: Mapping[str, Any]) -> dict[str, float]:
        """A restored optimizer has the checkpoint's rate and ignores the module's, until the user applies that."""
        if self._restored_rates:
            groups = [group for optimizer in trainer.optimizers for group in optimizer.param_groups]
            applied = [group.get(name) for group in groups for name in ("lr", "initial_lr")]
            rates = self._restored_rates.items()
            self._restored_rates = {key: rate for key, rate in rates if key in current and current[key] not in applied}
        return self._restored_rates


def _collect(trainer: Any, attribute: str) -> dict[str, Any]:
    holders = (trainer.lightning_module, trainer.datamodule) if trainer.enable_autolog_hparams else ()
    logged = [getattr(holder, attribute) for holder in holders if getattr(holder, "_log_hyperparams", False)]
    return {key: value for values in logged for key, value in values.items() if key != "_class_path"}
