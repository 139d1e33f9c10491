"""The run behind a trainer's callbacks: which run it is, when it opens and closes, and when ranks stop."""

import functools
import os
from collections.abc import Callable, Hashable, Mapping, Sequence, Set
from types import FrameType
from typing import Any, NamedTuple

import msgspec

from observer import call_monitoring, lifecycle
from observer.best import BestState, BestTracker, Objective
from observer.config import plain_config
from observer.guard import Guard
from observer.identity import get_environment_run_id
from observer.integrations import calls
from observer.integrations.loop import Loop
from observer.integrations.options import RunOptions, check_options, choose_objective, given_options
from observer.integrations.settings import TrainerSettings, settings_by_run
from observer.journal.records import EndStatus, Role
from observer.run import Run

State = Mapping[str, Any]
Origins = Set[Hashable]
"""What identifies the subject of a training: weak references to its trainer or model, or fingerprints of the model."""


class Ranks(NamedTuple):
    rank: int
    world_size: int
    from_first: Callable[[Any], Any]
    """The trainer's own broadcast from rank 0. Every rank must call it."""


ALONE = Ranks(0, 1, lambda value: value)


class Training:
    """Opens a run for each training and closes it afterwards. A `Run` that the user gave is never closed."""

    def __init__(self, project: str | Run, options: RunOptions) -> None:
        if not isinstance(project, Run):
            check_options(project, options)
        elif options:
            raise TypeError(f"{', '.join(options)} cannot be given with an open Run: pass that to Run itself")
        self.project = project.project if isinstance(project, Run) else project
        self.guard = Guard()
        self.loop: Loop | None = None
        """Present while training goes on."""
        self.origins: set[Hashable] = set()
        """Those of the latest training. A later call adds to its run only if it shares one."""
        self._given = project if isinstance(project, Run) else None
        self._options = options
        self._run = self._given
        self._is_open = self._given is not None
        self._trained = False
        self._ranks = ALONE
        self._objective: Objective | str | None = None
        self._outcome: lifecycle.Outcome = None, None
        self._fresh_ids: dict[int, str] = {}
        self._after_logged = 0
        self._name: str | None = None
        self._first_step = 0
        self._judged_objective = False
        self._early_values: list[tuple[Mapping[str, Any], int]] = []
        """What was logged before training, to log again if the run restarts from step 0."""
        self._is_replay_due = False

    def __reduce__(self) -> tuple[type["Training"], tuple[str | Run, RunOptions]]:
        # Callbacks get cloned with estimators, saved with models and sent to workers. The copy has not begun.
        return Training, (self._given or self.project, self._options)

    @property
    def run(self) -> Run:
        if self._run is None:
            raise RuntimeError("there is no run until training begins; to have one earlier, pass in a Run of your own")
        return self._run

    @property
    def id(self) -> str:
        """Before training begins, the id that it will have unless it resumes."""
        if self._run is not None:
            return self._run.id
        return self._options.get("id") or get_environment_run_id() or self._fresh_id()

    @property
    def has_run(self) -> bool:
        return self._run is not None

    @property
    def is_run_given(self) -> bool:
        return self._given is not None

    @property
    def has_trained(self) -> bool:
        """False while the run has only evaluated."""
        return self._trained

    @property
    def is_evaluation_only(self) -> bool:
        """False if the run may have a training's config, also from another process, which an evaluation must keep."""
        return not (self._trained or self._options.get("id") or self.run._session._id_reused)

    def checkpoint(self) -> dict[str, Any]:
        return {**self.run.state_dict(), "project": self.project}

    def get_objective_state(self) -> dict[str, Any]:
        """A checkpoint's "objective". Unlike `checkpoint`, this writes nothing, so it suits every step."""
        state: dict[str, Any] = msgspec.to_builtins(self.run._session.metrics.settled_tracker().state())
        return state

    def get_config_changes(self) -> dict[str, list[Any]]:
        """For a checkpoint's "config": the user's values that a resume would revert, each after its `config` option."""
        if self._given is not None:
            return {}
        run, initial = self.run, plain_config(self._options.get("config"))
        settings = settings_by_run[run]
        keys = [key for key in run.config if key in initial or key in settings.known_keys]
        values = plain_config({key: run.config[key] for key in keys if settings.is_user_value(run, key)})
        return {key: [initial.get(key), value] for key, value in values.items() if value != initial.get(key)}

    def begin(
        self,
        step: int = 0,
        saved: State | None = None,
        objectives: Sequence[Objective] = (),
        ranks: Ranks = ALONE,
        *,
        name: str | None = None,
        origins: Origins = frozenset(),
        first_hidden_step: int = 0,
        is_step_known: bool = True,
    ) -> Loop:
        """The trainer goes on at `step`, from a `checkpoint` if any. The first of its `objectives` is the default.

        `name` is the default name. A resume hides nothing below `first_hidden_step`. Without `is_step_known`, a `step`
        of 0 does not mean that the training is new.
        """
        if self.loop is not None:
            self.end(RuntimeError("training began again before it had ended"))
        if self._run is not None and self._given is None:
            vars(self._run).pop("log", None)
        first_hidden_step = max(step, first_hidden_step)
        if saved is None and step and self._is_continued_by(step, origins):
            saved = self.run.state_dict()
            if (best := self.run.best) and best.step >= first_hidden_step:
                del saved["objective"]
        if saved is not None:
            saved = {**saved, "step": first_hidden_step}
        previous_id = self._run.id if self._run is not None and self._trained else None
        was_used = self._given is not None and self._given in settings_by_run
        is_from_start = saved is None and not step and is_step_known
        if is_from_start and self._early_values and not self._trained:
            # Logging these values again is a resume, after which the session would not warn.
            self.run._session.warn_if_id_reused()
        is_new = self._open(saved, objectives, ranks, name, for_training=True)
        if saved is not None and not is_new:
            self.run.load_state_dict(saved)
        elif saved is None and step:
            self.run.resume(first_hidden_step)
        elif saved is None and self._early_values and self._is_replay_due:
            self._restart_at(0, None)
        elif was_used:
            self.reset_patience(keep_best=True)
        if is_from_start:
            self._declare_role("new_training")
        if first_hidden_step > step:
            self.run._session.stepper.resume(step)
        if self.run.id != previous_id or not step:
            self._first_step, self._judged_objective = step, False
        self._is_replay_due = False
        self._trained, self._after_logged, self.origins = True, first_hidden_step, set(origins)
        settings_by_run.setdefault(self.run, TrainerSettings())
        if self.run.id != previous_id:
            self._restore_config_changes(saved)
        return self._create_loop()

    def retry(self, step: int, saved: State | None) -> Loop:
        """The trainer has caught an error and begins again. The new attempt replaces the failed one in the same run."""
        if self.loop is not None:
            self.loop.close()
        if self._after_logged > step or self._given is None:
            self._restart_at(step, saved)
        else:
            # There is no value to hide, and a resume could hide the user's own.
            self.run._session.stepper.resume(step)
        self._after_logged = step
        return self._create_loop()

    def reset_patience(self, *, keep_best: bool) -> None:
        metrics = self.run._session.metrics
        best = self.run.best if keep_best else None
        metrics.resume(metrics.next_step, BestState(best))

    def end_with_call(self, call: FrameType | None, finish: Callable[[], None] = lambda: None) -> None:
        """For trainers that can leave `call` without a hook. The training then ends, after `finish`."""

        def end_training(frame: FrameType, error: BaseException | None) -> None:
            with self.guard:
                finish()
            with self.guard:
                self.end(error)

        if call is not None and self.loop is not None:
            call_monitoring.call_on_exit(call, end_training)
            self.loop.on_close(functools.partial(call_monitoring.cancel_exit_callback, call, end_training))

    def for_evaluation(
        self,
        objectives: Sequence[Objective] = (),
        ranks: Ranks | None = None,
        *,
        name: str | None = None,
        origins: Origins | None = None,
    ) -> None:
        """Open the run for values outside training: that of the last training, else that of the next.

        With `origins` that the last training does not share, it is the next. With `ranks`, every rank must call it.
        """
        if self._trained and self._given is None and origins is not None and self.origins.isdisjoint(origins):
            self.end()
            self._trained = self._judged_objective = False
            self._outcome, self._after_logged = (None, None), 0
        if not self._trained:
            if ranks is not None or not self._is_open:
                self._open(None, objectives, ranks or ALONE, name, for_training=False)
            if not self.run._session.metrics.names:
                self._declare_role("evaluation")
        elif not self._is_open:
            self._reopen()

    def log(self, values: Mapping[str, Any], step: int) -> None:
        run = self.run
        self._after_logged = max(self._after_logged, step + 1)
        if self.loop is not None:
            self._judged_objective = self._judged_objective or run.objective.metric in values
        run.log(values, step)

    def log_evaluation(self, values: Mapping[str, Any], step: int) -> None:
        """A later evaluation may be on any data, so a value that would replace the training's best is renamed."""
        recorded, objective = values, self.run.objective
        metric = objective.metric
        if self.loop is None and self._judged_objective and metric in values:
            with self.guard:
                tracker = BestTracker(objective, self.run._session.metrics.settled_tracker().state())
                if tracker.judge(float(values[metric]), step):
                    recorded = {f"{key}/after_training" if key == metric else key: values[key] for key in values}
        self.log(recorded, step)
        if step and not self._trained and self._given is None:
            # If a training follows from step 0, the evaluated checkpoint is its starting point.
            self._early_values[-1], self._is_replay_due = (dict(values), 0), True

    def add_config(self, describe: Callable[[], object], *, from_user: bool = False) -> None:
        """Record the trainer's current settings, except where the user has set a value."""
        with self.guard:
            settings = settings_by_run.setdefault(self.run, TrainerSettings())
            settings.record(self.run, describe(), self.guard, from_user=from_user)

    def should_stop(self) -> bool:
        """Rank 0's verdict, as the run's best is rank 0's. Every rank must ask at the same point."""
        run = self.run
        if self.loop is None:
            return False
        if run.objective.patience is None:
            # Reading `should_stop` would wait for a value that is still on a device.
            return run.pruned
        return bool(self._ranks.from_first(run.should_stop))

    def end(self, error: BaseException | None = None, status: EndStatus | None = None) -> None:
        """A run that has only evaluated so far stays open for the training that may follow."""
        loop, self.loop = self.loop, None
        if loop is not None:
            loop.close()
        elif self._trained:
            # An evaluation that opens the run again leaves it with the outcome of its training.
            error = status = None
        if self._is_open and self._given is None and (self._trained or error or status):
            self._close(error, status)

    def _declare_role(self, role: Role) -> None:
        """A given `Run` that has resumed, opened steps or begun a training stays what it was."""
        session = self.run._session
        if not (session.resumed or session.stepper.iterations or session.pulse.role == "new_training"):
            session.pulse.declare_role(role)

    def _is_continued_by(self, step: int, origins: Origins) -> bool:
        """Whether a training that starts at `step` with no checkpoint of ours belongs to the run."""
        if self._given is not None:
            return True
        if not self._trained:
            return False
        was_cut_short = self._outcome[0] in ("failed", "interrupted")
        is_retry = was_cut_short and self._first_step < step <= self.run.state_dict()["step"]
        return is_retry or not self.origins.isdisjoint(origins)

    def _create_loop(self) -> Loop:
        self._outcome = None, None
        self.loop = Loop(self.run)
        if self._given is None:
            self.run._session.outcome_at_exit = "interrupted", None
            calls.end_at_prompt(self.run._session)
        return self.loop

    def _restart_at(self, step: int, saved: State | None) -> None:
        if saved is None:
            self.run.resume(step)
        else:
            self.run.load_state_dict({**saved, "step": step})
        for values, logged_step in self._early_values:
            if logged_step >= step:
                self.run.log(values, logged_step)

    def _restore_config_changes(self, saved: State | None) -> None:
        """A `config` option that has changed since the checkpoint is the user's later value, and stays."""
        if saved is not None and self._given is None and (changes := saved.get("config")):
            initial = plain_config(self._options.get("config"))
            self.add_config(
                lambda: {key: value for key, (earlier, value) in changes.items() if initial.get(key) == earlier},
                from_user=True,
            )

    def _open(
        self,
        saved: State | None,
        objectives: Sequence[Objective],
        ranks: Ranks,
        name: str | None,
        *,
        for_training: bool,
    ) -> bool:
        """False if the right run is open already. Each rank broadcasts once, whatever it has opened before."""
        self._ranks = ranks
        if self._given is not None:
            return False
        # Going on under another project would move the checkpoint's run there, and hide its later steps.
        resumed_id = saved["id"] if saved and self.project in ("default", saved.get("project", self.project)) else None
        is_waiting = self._is_open and not self._trained
        run_id = self._options.get("id") or resumed_id or (self.id if is_waiting else None)
        run_id = run_id or get_environment_run_id(ranks.world_size)
        is_id_given = self._options.get("id") or (run_id and not is_waiting)
        if is_id_given and not for_training and self._options.get("objective") is None:
            # The id may be that of a training, whose objective the evaluating trainer's default must not replace.
            objectives = ()
        if not run_id:
            run_id = self._fresh_id()
            self._fresh_ids.clear()
        if ranks.world_size > 1:
            # Trainers launch ranks in ways that leave `Run` nothing to derive a common id from.
            run_id = ranks.from_first(run_id)
        is_same_run = self._run is not None and self._run.id == run_id
        if not (is_waiting and is_same_run):
            self._early_values = []
        objective = choose_objective(self._options.get("objective"), objectives)
        name = self._options.get("name") or name
        if self._is_open:
            # A value that is logged before the trainer is known opens the run without its objective and name.
            is_outdated = for_training and (self._objective, self._name) != (objective, name)
            if is_same_run and self.run.world_size == ranks.world_size and not is_outdated:
                return False
            self.run._session.is_replaced = is_same_run
            self._close()
        self._objective, self._name, self._is_replay_due = objective, name, bool(self._early_values)
        waiting_run = self._run if is_same_run and is_waiting else None
        self._start(run_id, saved, keep_config=is_same_run and (is_waiting or saved is not None))
        if waiting_run is not None:
            # The user may hold this object from before the run was opened again.
            waiting_run._bind(self.run._session)
        if not for_training:
            vars(self.run)["log"] = functools.partial(self._log_before_training, self.run)
        return True

    def _log_before_training(self, run: Run, values: Mapping[str, Any], step: int | None = None) -> None:
        """Stands in for `run.log`, so that the user's own calls are logged again too."""
        Run.log(run, values, step)
        if not self._trained and isinstance(values, Mapping):
            with self.guard:
                if (logged_step := run._session.metrics.step_for(step)) is not None:
                    self._early_values.append((dict(values), logged_step))

    def _reopen(self) -> None:
        state = self.run.state_dict()
        step_count = state["step"]
        self._start(self.run.id, {**state, "step": max(step_count, self._after_logged)}, keep_config=True, quiet=True)
        self.run._session.outcome_at_exit = self._outcome
        if 0 < step_count < self._after_logged:
            # The server derives the step count from the logged steps, unless a heartbeat has an opened step's number.
            self.run._session.stepper.resume(step_count - 1)
            loop = Loop(self.run)
            loop.begin_batch()
            loop.close()

    def _start(self, run_id: str | None, state: State | None, *, keep_config: bool, **more: Any) -> None:
        options = {**given_options(self._options), "id": run_id, "objective": self._objective, "name": self._name}
        settings = TrainerSettings()
        if keep_config:
            options["config"], settings = dict(self.run.config), settings_by_run[self.run]
        rank, world_size, _ = self._ranks
        self._run = Run(self.project, state=state, rank=rank, world_size=world_size, **options | more)
        settings_by_run[self._run] = settings
        self._is_open = True

    def _close(self, error: BaseException | None = None, status: EndStatus | None = None) -> None:
        self._is_open = False
        if status is not None:
            self._outcome = status, None
        elif error is None and self.run.pruned:
            self._outcome = "pruned", None
        elif error is not None:
            status, message = lifecycle.outcome(error)
            self._outcome = status or "interrupted", message
        self.run._session.close(lifecycle.EXIT_TIMEOUT_S, *self._outcome)

    def _fresh_id(self) -> str:
        # By process, since workers that are forked for each training would else all use the same.
        return self._fresh_ids.setdefault(os.getpid(), os.urandom(6).hex())
