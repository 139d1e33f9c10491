"""Optuna: `study.optimize(observed(objective, "project"))`."""

import functools
import math
import os
from collections.abc import Callable, Sequence
from typing import Any, Unpack

from observer.best import Objective
from observer.guard import Guard
from observer.integrations.libraries import require
from observer.integrations.options import RunOptions, check_options, choose_objective, given_options
from observer.integrations.settings import TrainerSettings, settings_by_run
from observer.run import Run

__all__ = ["observed", "run_of"]

optuna = require("optuna", "optuna")


_RUN_ATTRIBUTE = "observer_run"


def observed[T](
    function: Callable[[Any], T], project: str = "default", **options: Unpack[RunOptions]
) -> Callable[[Any], T]:
    """Give each trial a run, in a group named for the study, with its parameters, reports and result."""
    check_options(project, options)
    if options.get("id") is not None:
        raise ValueError("each trial is a run of its own, so `id` cannot be given")

    @functools.wraps(function)
    def run_trial(trial: Any) -> T:
        # A finished or fixed trial, with which an objective is run again, has no study.
        study = getattr(trial, "study", None)
        objectives = [] if study is None else _objectives(study)
        settings: dict[str, Any] = {"group": study and study.study_name, "quiet": True, **given_options(options)}
        settings["objective"] = choose_objective(options.get("objective"), objectives)
        settings["name"] = f"{options.get('name') or 'trial'}-{trial.number}"
        # Under `OBSERVER_RUN_ID`, each process of a study would otherwise record its first trial in the same run.
        with Run(project, **settings, id=os.urandom(6).hex(), world_size=1) as run:
            if study is not None:
                trial.set_user_attr(_RUN_ATTRIBUTE, run.id)
            trial.report = mirror = _Mirror(trial, run)
            try:
                try:
                    result = function(trial)
                finally:
                    del trial.report
                    mirror.record_parameters()
            except optuna.TrialPruned:
                run.close(status="pruned")
                raise
            _record_result(run, [each.metric for each in objectives], result)
            return result

    return run_trial


def run_of(trial: Any) -> Run:
    """The trial's run, to log to or to hand to a trainer's callback."""
    if not isinstance(mirror := getattr(trial, "report", None), _Mirror):
        raise ValueError("this trial has no run: optimize `observed(objective)` in place of `objective`")
    return mirror.run


class _Mirror:
    """Stands in for a trial's `report` while the trial runs."""

    def __init__(self, trial: Any, run: Run) -> None:
        self.run = run
        self._trial, self._report, self._guard = trial, trial.report, Guard()
        self._reported: set[int] = set()
        self._defaults = dict(run.config)

    def __call__(self, value: float, step: int) -> None:
        self._report(value, step)
        if not self._reported:
            self.record_parameters()
        # Optuna keeps the first value of a step.
        if step not in self._reported:
            self._reported.add(step)
            self.run.log({"intermediate_value": float(value)}, int(step))

    def __reduce__(self) -> tuple[Any, ...]:
        # Pruning callbacks hold their trial, and get sent to workers and saved with models.
        return functools.partial, (type(self._trial).report, self._trial)

    def record_parameters(self) -> None:
        """They replace the `config` option and a trainer's settings, but no value that was set during the trial."""
        with self._guard:
            run, settings = self.run, settings_by_run.get(self.run, TrainerSettings())
            unchanged = {key for key, value in self._defaults.items() if run.config.get(key) is value}
            parameters = self._trial.params.items()
            run.config.update(
                {key: value for key, value in parameters if key in unchanged or not settings.is_user_value(run, key)}
            )


def _objectives(study: Any) -> list[Objective]:
    names, maximize = study.metric_names or _value_names(len(study.directions)), optuna.study.StudyDirection.MAXIMIZE
    return [
        Objective(name, "max" if way == maximize else "min") for name, way in zip(names, study.directions, strict=True)
    ]


def _value_names(count: int) -> list[str]:
    return [f"value_{index}" for index in range(count)] if count > 1 else ["value"]


def _record_result(run: Run, names: list[str], result: Any) -> None:
    try:
        values = [float(value) for value in (result if isinstance(result, Sequence) else [result])]
    except (TypeError, ValueError):
        values = []
    names = names or _value_names(len(values))
    if len(values) == len(names) and not any(map(math.isnan, values)):
        run.log(dict(zip(names, values, strict=True)), max(0, run.state_dict()["step"] - 1))
    else:
        # Optuna fails such a trial too.
        run.close(status="failed")
