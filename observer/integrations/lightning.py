"""PyTorch Lightning: `Trainer(logger=ObserverLogger("project"))`."""

import atexit
import os
import sys
import weakref
from collections.abc import Hashable, Mapping
from typing import Any, Unpack

from observer.integrations import calls
from observer.integrations.libraries import require
from observer.integrations.lightning_config import Hyperparameters
from observer.integrations.lightning_monitor import Monitor, get_objectives
from observer.integrations.lightning_steps import PACKAGES, StepNumbering
from observer.integrations.loop import batch_size
from observer.integrations.options import RunOptions
from observer.integrations.training import Ranks, State, Training
from observer.run import Run

__all__ = ["ObserverLogger"]

pl = require("lightning", "lightning.pytorch", "pytorch_lightning")

_CHECKPOINT_KEY = "observer"
_TRAINER_SETTINGS = ("max_epochs", "max_steps", "accumulate_grad_batches", "gradient_clip_val", "precision")


class ObserverLogger(pl.loggers.Logger):  # type: ignore[misc, name-defined]
    """Records what the module logs, and adds its `callback` to the trainer for timing, resuming and stopping."""

    def __init__(self, project: str | Run = "default", **options: Unpack[RunOptions]) -> None:
        super().__init__()
        self._training = Training(project, options)
        self.callback = _Hooks(self._training)

    @property
    def run(self) -> Run:
        return self._training.run

    @property
    def name(self) -> str:
        return self._training.project

    @property
    def version(self) -> str:
        return self._training.id

    @property
    def save_dir(self) -> str | None:
        """The trainer takes this whole as its `log_dir`. Checkpoints add the name and version to it, or to the root."""
        root = getattr(sys._getframe(1).f_locals.get("self"), "default_root_dir", None)
        return None if root is None else os.path.join(root, self.name, self.version)

    def log_graph(self, model: Any, input_array: Any = None) -> None:
        # The one call in which Lightning shows a logger its trainer.
        if trainer := getattr(model, "_trainer", None):
            self.callback.join(trainer)

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        # Lightning's own call has the constructor's values. The callback reads those in use.
        if calls.find(PACKAGES, "_log_hyperparams") is None:
            self.callback.add_hyperparameters(params)

    def log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        self.callback.record(metrics, step)

    def finalize(self, status: str) -> None:
        # Slurm's requeue signal says "finished" while training goes on.
        if status != "finished":
            self.callback.leave()
            if calls.find(PACKAGES, "_call_teardown_hook", "_interrupt") is None:
                self.callback.flush_hyperparameters()
            self._training.end(status="failed" if status == "failed" else None)


class _Hooks(pl.Callback):  # type: ignore[misc, name-defined]
    """The hooks of an `ObserverLogger`. Steps are numbered as Lightning numbers them for loggers."""

    def __init__(self, training: Training) -> None:
        self._training = training
        self._trainer: Any = None
        self._saved: State | None = None
        self._hyperparameters = Hyperparameters(training)
        self._monitor: Monitor | None = None
        self._steps = StepNumbering()
        self._checkpoint_steps: StepNumbering | None = None
        self._global_step = 0
        self._is_evaluating = False
        """True during `validate` and `test`, once their run is open."""

    def __reduce__(self) -> tuple[type["_Hooks"], tuple[Training]]:
        return _Hooks, (self._training,)

    def join(self, trainer: Any) -> None:
        if self not in trainer.callbacks:
            # After the others, whose work belongs to the step, and before checkpoints, whose work does not.
            trainer.callbacks.insert(len(trainer.callbacks) - len(trainer.checkpoint_callbacks), self)
            self.setup(trainer, trainer.lightning_module, "")
            if checkpoint := trainer._checkpoint_connector._loaded_checkpoint:
                self.on_load_checkpoint(trainer, trainer.lightning_module, checkpoint)

    def leave(self) -> None:
        self._trainer, self._is_evaluating = None, False

    def add_hyperparameters(self, params: Any) -> None:
        training = self._training
        self._hyperparameters.pending.append(dict(params) if isinstance(params, dict) else params)
        if training.loop is not None or training.is_run_given or self._is_evaluating:
            self._hyperparameters.record_pending()
        elif training.has_run and len(self._hyperparameters.pending) == 1:
            # They may be meant for the next training, so the last one's run gets them only if none follows.
            atexit.register(self._flush_at_exit)

    def flush_hyperparameters(self) -> None:
        if self._hyperparameters.pending and self._training.has_run:
            if self._training.loop is None:
                self._training.for_evaluation()
            self._hyperparameters.record_pending()

    def record(self, metrics: Mapping[str, Any], step: int | None) -> None:
        training, trainer = self._training, self._trainer
        if training.loop is None:
            if trainer is None and pl.utilities.rank_zero_only.rank:
                return
            training.for_evaluation()
            if not training.has_trained:
                self._hyperparameters.record_pending()
        step = self._steps.resolve_step(trainer, metrics, step, in_step=self._is_in_step())
        if self._monitor is not None:
            metrics = self._monitor.complete_values(metrics, step)
        (training.log_evaluation if self._is_evaluating else training.log)(metrics, step)
        if trainer is not None and trainer.world_size == 1:
            self._stop_if_due(trainer)

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        atexit.unregister(self._flush_at_exit)
        self._trainer, self._saved, self._checkpoint_steps = trainer, None, None

    def on_load_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        self._saved = checkpoint.get(_CHECKPOINT_KEY)
        automatic = pl_module.automatic_optimization
        self._checkpoint_steps = StepNumbering.from_checkpoint(checkpoint, self._saved, automatic=automatic)

    def on_save_checkpoint(self, trainer: Any, pl_module: Any, checkpoint: dict[str, Any]) -> None:
        training = self._training
        with training.guard:
            # A tuner saves and loads before training, when the run may still be that of another trainer.
            if training.has_trained and weakref.ref(trainer) in training.origins and self._steps.done_count:
                checkpoint[_CHECKPOINT_KEY] = {
                    **training.checkpoint(),
                    **self._steps.get_state(),
                    "config": training.get_config_changes(),
                    "learning_rates": self._hyperparameters.get_learning_rates(),
                }

    def on_sanity_check_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(trainer, pl_module)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        self._begin(trainer, pl_module)

    def on_train_epoch_start(self, trainer: Any, pl_module: Any) -> None:
        if loop := self._training.loop:
            self._hyperparameters.record_changes(trainer)
            loop.wait_for_input()

    def on_train_batch_start(self, trainer: Any, pl_module: Any, batch: Any, batch_idx: int) -> None:
        if loop := self._training.loop:
            self._global_step = trainer.global_step
            loop.begin_batch(batch_size(batch))

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        if loop := self._training.loop:
            self._steps.read_custom_step(trainer)
            if trainer.global_step != self._global_step or not pl_module.automatic_optimization:
                loop.end_step()
                self._steps.done_count += 1
                if trainer.log_every_n_steps and self._steps.done_count % trainer.log_every_n_steps == 0:
                    self._stop_if_due(trainer)
            loop.wait_for_input()

    def on_train_epoch_end(self, trainer: Any, pl_module: Any) -> None:
        self._stop_if_due(trainer)

    def on_validation_start(self, trainer: Any, pl_module: Any) -> None:
        if (loop := self._training.loop) is None:
            self.on_test_start(trainer, pl_module)
        else:
            loop.start_timer("sanity check" if trainer.sanity_checking else "validation")

    def on_validation_end(self, trainer: Any, pl_module: Any) -> None:
        if loop := self._training.loop:
            self._stop_if_due(trainer)
            loop.stop_timer("sanity check" if trainer.sanity_checking else "validation")

    def on_test_start(self, trainer: Any, pl_module: Any) -> None:
        training = self._training
        origins: set[Hashable] = {weakref.ref(trainer), self._saved and self._saved["id"]}
        if trainer.testing:
            # After training on several devices, Lightning advises a new trainer for the test.
            origins.add(weakref.ref(pl_module))
        previous_id = training.run.id if training.has_run else None
        training.for_evaluation(get_objectives(trainer), _ranks(trainer), origins=origins)
        self._is_evaluating = True
        if training.run.id != previous_id:
            self._steps = StepNumbering()
            self._hyperparameters.reset({})
        self._steps = self._checkpoint_steps or self._steps
        self._monitor = Monitor(training.run.objective.metric)
        if training.is_evaluation_only:
            self._hyperparameters.record_changes(trainer)
        else:
            self._hyperparameters.record_pending()

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        if type(exception).__name__ == "SIGTERMException":
            self._training.end(status="interrupted")
        else:
            self._training.end(exception)

    def _begin(self, trainer: Any, module: Any) -> None:
        training = self._training
        if training.loop is not None:
            return
        # Under manual optimization, `global_step` goes up once for each optimizer and loggers count batches.
        step = trainer.global_step if module.automatic_optimization else _batches_done(trainer)
        saved = self._saved if step else None
        is_continued = step and self._checkpoint_steps is None
        self._steps = StepNumbering(step, self._steps.get_state() if is_continued else saved)
        loop = training.begin(
            step,
            saved,
            get_objectives(trainer),
            _ranks(trainer),
            # With a checkpoint, only that says which run this is.
            origins={weakref.ref(trainer)} if is_continued else set(),
            first_hidden_step=self._steps.custom_step_limit,
        )
        training.origins = {weakref.ref(trainer), weakref.ref(module), loop.run.id}
        loop.time_calls(trainer, "save_checkpoint", "checkpoint")
        self._monitor = Monitor(loop.run.objective.metric)
        self._monitor.attach(trainer, loop, self._get_current_step, self._record_monitored)
        self._hyperparameters.reset(saved.get("learning_rates", {}) if saved else {})
        self._hyperparameters.record_changes(trainer)
        training.add_config(lambda: {"trainer": {name: getattr(trainer, name) for name in _TRAINER_SETTINGS}})
        with training.guard:
            loop.run.watch(module, trainer.optimizers, scaler=getattr(trainer.precision_plugin, "scaler", None))

    def _is_in_step(self) -> bool:
        return self._training.loop is not None and self._training.loop.step is not None

    def _get_current_step(self) -> int:
        return self._steps.get_current_step(in_step=self._is_in_step())

    def _record_monitored(self, values: Mapping[str, Any], step: int) -> None:
        self._training.log(values, step)
        if self._trainer.world_size == 1:
            self._stop_if_due(self._trainer)

    def _flush_at_exit(self) -> None:
        # After an uncaught error, they may be those of a training that never began.
        if hasattr(sys, "ps1") or not hasattr(sys, "last_exc"):
            with self._training.guard:
                self.flush_hyperparameters()

    def _stop_if_due(self, trainer: Any) -> None:
        if self._training.should_stop():
            trainer.should_stop = True


def _batches_done(trainer: Any) -> int:
    return int(trainer.fit_loop.total_batch_idx) + 1


def _ranks(trainer: Any) -> Ranks:
    return Ranks(trainer.global_rank, trainer.world_size, trainer.strategy.broadcast)
