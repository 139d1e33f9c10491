"""The Hugging Face Trainer: `Trainer(callbacks=[ObserverCallback("project")])`."""

import functools
import sys
import traceback
import weakref
from collections.abc import Callable, Hashable, Mapping
from typing import Any, Unpack

from observer.best import Objective
from observer.integrations import calls
from observer.integrations.libraries import require
from observer.integrations.loop import Loop, batch_size
from observer.integrations.loss_filter import LossWindow
from observer.integrations.options import RunOptions
from observer.integrations.training import Ranks, Training
from observer.limits import MAX_NAME_BYTES, printable
from observer.run import Run

__all__ = ["ObserverCallback"]

transformers = require("huggingface", "transformers")
accelerate_utils = require("huggingface", "accelerate.utils")

_CHECKPOINT_KEY = "observer"


class ObserverCallback(transformers.TrainerCallback):  # type: ignore[misc, name-defined]
    """Values and timings both stand at the trainer's `global_step` of that moment, as in its `log_history`."""

    # Defaults on the class, for callbacks that were pickled without these attributes.
    _windows: Mapping[str, LossWindow] = {}
    """By the name under which the trainer logs their mean."""
    _was_preempted = False
    _batch_count = 1

    def __init__(self, project: str | Run = "default", **options: Unpack[RunOptions]) -> None:
        self._training = Training(project, options)
        self._items: int | None = None

    @property
    def run(self) -> Run:
        return self._training.run

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        training, trainer, model = self._training, _calling_trainer(), kwargs["model"]
        saved = state.stateful_callbacks.get(_CHECKPOINT_KEY)
        step, origins = state.global_step, _get_origins(trainer)
        # Any error that the trainer does not catch has ended the training.
        if args.auto_find_batch_size and training.loop is not None and training.origins == origins:
            loop = training.retry(step, saved)
        else:
            objectives, name = _monitored(args, trainer), _get_name(args, state)
            loop = training.begin(step, saved, objectives, _ranks(args), name=name, origins=origins)
        self._windows, self._was_preempted = {"loss": LossWindow(), "train_loss": LossWindow()}, False
        state.stateful_callbacks[_CHECKPOINT_KEY] = training.checkpoint() | {"step": step}
        # Resuming hides the checkpoint's own step, whose loss and evaluation the trainer does not repeat.
        for entry in state.log_history:
            if entry.get("step") == step:
                values = _numbers(entry)
                if "loss" in values and saved and "loss" in saved:
                    values["loss"] = float(saved["loss"])
                    state.stateful_callbacks[_CHECKPOINT_KEY]["loss"] = saved["loss"]
                training.log(values, step)
        training.add_config(lambda: _get_settings(args, state, model) | _get_overrides(args, state, trainer))
        with training.guard:
            scaler = trainer and trainer.accelerator.scaler
            # DeepSpeed's optimizer is no PyTorch one.
            loop.run.watch(model, None if args.deepspeed else kwargs["optimizer"], scaler=scaler)
        if trainer is not None:
            loop.time_calls(trainer, "evaluate", "validation")
            loop.wrap(trainer, "_save_checkpoint", functools.partial(self._save_checkpoint, trainer))
            loop.time_calls(trainer, "_save_checkpoint", "checkpoint")
            loop.wrap(trainer, "get_batch_samples", functools.partial(self._fetch, loop))
            if args.logging_nan_inf_filter and not transformers.is_torch_xla_available():
                loop.wrap(trainer, "training_step", functools.partial(self._measure_loss, state))
        training.end_with_call(calls.find("transformers", "train"))

    def on_step_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A trainer that is told to stop leaves after one batch, which may be short of an optimizer step.
        if (loop := self._training.loop) and not (control.should_training_stop and self._batch_count > 1):
            loop.begin_batch(self._items)

    def on_step_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if loop := self._training.loop:
            loop.end_step()
            self._advance_checkpoint(state)

    def on_log(self, args: Any, state: Any, control: Any, logs: Mapping[str, Any], **kwargs: Any) -> None:
        training = self._training
        values = _numbers(logs)
        # An evaluation is logged on every rank. What a user logs may not be.
        evaluated = any(name.endswith("_runtime") for name in logs)
        if training.loop is not None:
            self._correct_losses(values, state)
        elif evaluated or not args.process_index:
            self._open_for_evaluation(args, state, kwargs["model"], on_all_ranks=evaluated)
        else:
            return
        (training.log_evaluation if evaluated else training.log)(values, state.global_step)
        # The trainer's own training logs, too, come on every rank.
        if args.world_size == 1 or "learning_rate" in logs:
            control.should_training_stop |= training.should_stop()

    def on_evaluate(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        if self._training.loop is None:
            self._training.end()
        else:
            control.should_training_stop |= self._training.should_stop()

    def on_predict(self, args: Any, state: Any, control: Any, metrics: Mapping[str, Any], **kwargs: Any) -> None:
        training = self._training
        if training.loop is None:
            self._open_for_evaluation(args, state, kwargs["model"], on_all_ranks=True)
        training.log_evaluation(_numbers(metrics), state.global_step)
        if training.loop is None:
            training.end()

    def on_train_end(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        # A search ends the training from here just before it raises that the trial is pruned.
        if calls.find("transformers", "_report_to_hp_search"):
            self._training.end(status="pruned")
        else:
            is_unfinished = self._was_preempted and state.global_step < state.max_steps
            self._training.end(status="interrupted" if is_unfinished else None)

    def _open_for_evaluation(self, args: Any, state: Any, model: Any, *, on_all_ranks: bool) -> None:
        training, trainer = self._training, _calling_trainer()
        ranks, origins = (_ranks(args), _get_origins(trainer) or None) if on_all_ranks else (None, None)
        training.for_evaluation(_monitored(args, trainer), ranks, name=_get_name(args, state), origins=origins)
        if training.is_evaluation_only:
            training.add_config(lambda: _get_settings(args, state, model))

    def _advance_checkpoint(self, state: Any) -> None:
        """The best is taken before the values of `global_step`, which a resume logs and judges again."""
        saved = state.stateful_callbacks.setdefault(_CHECKPOINT_KEY, {})
        if saved.get("step") != state.global_step:
            saved.update(step=state.global_step, objective=self._training.get_objective_state())
            saved.pop("loss", None)

    def _save_checkpoint(self, trainer: Any, save: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        training, state = self._training, trainer.state
        with training.guard:
            # With `enable_jit_checkpoint`, SIGTERM makes the trainer save, and stop as if it had finished.
            self._was_preempted |= calls.find("transformers", "execute_jit_checkpoint") is not None
            # That save may come before this callback's `on_step_end`.
            self._advance_checkpoint(state)
            saved = state.stateful_callbacks[_CHECKPOINT_KEY]
            saved |= training.checkpoint() | {"step": saved["step"], "objective": saved["objective"]}
            saved["config"] = training.get_config_changes()
        return save(*args, **kwargs)

    def _measure_loss(self, state: Any, training_step: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        loss = training_step(*args, **kwargs)
        with self._training.guard:
            # This adds no wait for the device: the trainer's filter reads the same tensor next.
            value = loss.item()
            for window in self._windows.values():
                window.add_batch(value, state.global_step + 1)
        return loss

    def _correct_losses(self, values: dict[str, Any], state: Any) -> None:
        """Replace the means that `logging_nan_inf_filter` has made too low."""
        for name, companion in (("loss", "learning_rate"), ("train_loss", "train_runtime")):
            # Without its companion, the name is one that the user logs.
            if name in values and companion in values and (points := self._windows[name].take_points()):
                *earlier_points, (_, values[name]) = points
                for step, value in earlier_points:
                    self._training.log({name: value}, step)
                # As text, since JSON has no NaN.
                state.stateful_callbacks[_CHECKPOINT_KEY][name] = repr(values[name])

    def _fetch(self, loop: Loop, fetch: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """The trainer loads all the batches of an optimizer step before it begins."""
        loop.wait_for_input()
        fetched = fetch(*args, **kwargs)
        with self._training.guard:
            self._batch_count = len(fetched[0])
            self._items = sum(batch_size(batch) or 0 for batch in fetched[0]) or None
        return fetched


def _calling_trainer() -> Any:
    """Callbacks are not given their trainer, and have no hook for the start of a load, an evaluation or a save."""
    callers = (frame.f_locals.get("self") for frame, _ in traceback.walk_stack(sys._getframe(1)))
    return next((caller for caller in callers if isinstance(caller, transformers.Trainer)), None)


def _get_origins(trainer: Any) -> set[Hashable]:
    return set() if trainer is None else {weakref.ref(trainer)}


def _get_name(args: Any, state: Any) -> str | None:
    name = printable(str(state.trial_name or args.run_name or ""), MAX_NAME_BYTES)
    return name.encode()[:MAX_NAME_BYTES].decode(errors="ignore") or None


def _get_settings(args: Any, state: Any, model: Any) -> dict[str, Any]:
    settings = {"model": model.config} if hasattr(getattr(model, "config", None), "to_dict") else {}
    if adapters := getattr(model, "peft_config", None):
        settings["peft_config"] = adapters
    return {**settings, **(state.trial_params or {}), **args.to_dict()}


def _get_overrides(args: Any, state: Any, trainer: Any) -> dict[str, Any]:
    """The values that the trainer uses in place of its arguments."""
    if trainer is None:
        return {}
    # A resumed trainer keeps the checkpoint's intervals. Below 1, an argument is a share of all steps.
    intervals = ("logging_steps", "eval_steps", "save_steps")
    overrides = {name: getattr(state, name) for name in intervals if (getattr(args, name) or 0) >= 1}
    if args.auto_find_batch_size:
        overrides["per_device_train_batch_size"] = trainer._train_batch_size // max(1, args.n_gpu)
    # A checkpoint or the user's own optimizer has its own rate. Other schedulers' base rate need not be the peak.
    scheduler = getattr(trainer.lr_scheduler, "scheduler", trainer.lr_scheduler)
    if hasattr(scheduler, "lr_lambdas") and len(rates := set(scheduler.base_lrs)) == 1 and all(rates):
        overrides["learning_rate"] = rates.pop()
    return overrides


def _numbers(logs: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in logs.items() if name != "step" and not isinstance(value, str | None)}


def _ranks(args: Any) -> Ranks:
    return Ranks(args.process_index, args.world_size, lambda value: accelerate_utils.broadcast_object_list([value])[0])


def _monitored(args: Any, trainer: Any) -> list[Objective]:
    if metric := args.metric_for_best_model:
        return [Objective(f"eval_{metric.removeprefix('eval_')}", "max" if args.greater_is_better else "min")]
    if args.eval_strategy == "no":
        return []
    datasets = getattr(trainer, "eval_dataset", None)
    return [Objective(f"eval_{next(iter(datasets))}_loss" if isinstance(datasets, dict) and datasets else "eval_loss")]
