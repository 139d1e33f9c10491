"""Ends each open run with the real outcome of its code: at `close`, once it is unreferenced, or at exit."""

import atexit
import contextlib
import gc
import os
import sys
import threading
import time
import weakref
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any, NamedTuple

from observer import call_monitoring, workers
from observer.guard import Guard, describe
from observer.journal.records import EndStatus
from observer.limits import printable

EXIT_TIMEOUT_S = 5.0
# In `sys.exit(main())`, the run is unreferenced a moment before its exit code is raised.
_UNREFERENCED_GRACE_S = 0.5
_MAX_ERROR_CHARS = 2000
# Stored on the exception: a reference would keep its frames' tensors alive, and built-in ones take no weak reference.
_HANDLED_BY_ATTRIBUTE = "_observer_handled_by"

Outcome = tuple[EndStatus | None, str | None]
_NO_OUTCOME: Outcome = None, None


def outcome(error: BaseException | None) -> Outcome:
    """The status and message that `error` ends a run with; None if it is an ordinary end."""
    if error is None or isinstance(error, GeneratorExit | StopIteration | StopAsyncIteration):
        return _NO_OUTCOME
    if isinstance(error, SystemExit) and (error.code is None or (isinstance(error.code, int) and error.code == 0)):
        return _NO_OUTCOME
    # By name, so that nothing is imported: Click's and Typer's exit, asyncio's cancellation, Optuna's pruning.
    type_name = type(error).__name__
    if type_name == "Exit" and getattr(error, "exit_code", None) == 0:
        return _NO_OUTCOME
    if isinstance(error, KeyboardInterrupt) or type_name == "CancelledError":
        return "interrupted", None
    if type_name == "TrialPruned":
        return "pruned", None
    return "failed", printable(describe(error), _MAX_ERROR_CHARS)


class Hooks(NamedTuple):
    end: Callable[[Outcome], object]
    """Journal the end of the run, without waiting for delivery."""
    close: Callable[[float], object]
    abandon: Callable[[], None]
    get_progress: Callable[[], object]
    """A value that changes whenever the run takes a step."""


class RunLifetime:
    """Follows the call that opened a run, and then its callers, to see whether an exception leaves one of them."""

    def __init__(self, hooks: Hooks, guard: Guard) -> None:
        self.hooks = hooks
        self.guard = guard
        self._key = os.urandom(8).hex()
        self._frame: FrameType | None = None
        self._handle: weakref.ref[object] | None = None
        self._returned_code: list[CodeType] = []
        self._failure = _NO_OUTCOME
        self._progress_at_failure: object = None
        self._progress_at_cell_end: object = None

    def start(self, handle: object, frame: FrameType) -> None:
        """`handle` is the object that the user holds, and `frame` the call that created it."""
        self.ignore_handled_exception()
        self._handle = weakref.ref(handle, self._on_unreferenced)
        with self.guard:
            _process.add(self)
            self._follow(frame)

    def stop(self) -> None:
        self._follow(None)
        self._handle = None
        _process.remove(self)

    def ignore_handled_exception(self) -> None:
        """Training that goes on inside an `except` block, as a retry does, has recovered from that exception."""
        if (error := sys.exception()) is not None:
            keys = vars(error).get(_HANDLED_BY_ATTRIBUTE, ())
            if self._key not in keys:
                vars(error)[_HANDLED_BY_ATTRIBUTE] = (*keys, self._key)

    def get_outcome_at_close(self) -> Outcome:
        """For an explicit `close`: in a `finally` or `except` block, or in an exit handler of the user's."""
        error = sys.exception()
        if error is not None and self._key not in vars(error).get(_HANDLED_BY_ATTRIBUTE, ()):
            return outcome(error)
        return _process.get_exit_outcome() if threading.current_thread() is threading.main_thread() else _NO_OUTCOME

    def end(self, default: Outcome = _NO_OUTCOME) -> None:
        """End a run that was never closed."""
        with self.guard:
            self.hooks.end(self._failure if self._has_failed() else default)

    def close_if_unreferenced(self) -> None:
        """Called periodically on a background thread."""
        if time.monotonic() - _process.unreferenced_since.get(self, float("inf")) >= _UNREFERENCED_GRACE_S:
            self.end(_process.get_exit_outcome())
            self.hooks.close(EXIT_TIMEOUT_S)

    def on_cell_end(self, error: BaseException | None) -> None:
        """A notebook catches each statement's exception. It concerns the runs that the cell opened or advanced."""
        with self.guard:
            previous, self._progress_at_cell_end = self._progress_at_cell_end, self.hooks.get_progress()
            if previous != self._progress_at_cell_end:
                self._record_failure(error)

    def is_from_another_trial(self, error: BaseException | None) -> bool:
        """Whether `error` left another call of a function that opened this run and returned."""
        import traceback

        frames = traceback.walk_tb(getattr(error, "__traceback__", None))
        return any(frame.f_code is code for frame, _ in frames for code in self._returned_code)

    def _has_failed(self) -> bool:
        return self._failure[0] is not None and self._progress_at_failure == self.hooks.get_progress()

    def _follow(self, frame: FrameType | None) -> None:
        previous, self._frame = self._frame, frame
        if previous is not None:
            call_monitoring.cancel_exit_callback(previous, self._on_frame_exit)
        if frame is not None:
            call_monitoring.call_on_exit(frame, self._on_frame_exit)

    def _on_frame_exit(self, frame: FrameType, error: BaseException | None) -> None:
        with self.guard:
            if self._handle is None:
                return
            if error is None:
                self._returned_code.append(frame.f_code)
            caller = frame.f_back
            self._follow(caller)
            is_pool_task = workers.is_pool_loop(caller)
            if caller is not None and is_pool_task:
                call_monitoring.call_before_next_call(caller, self._on_pool_task_end)
            # `SystemExit` gives the outcome of a process, and a program that catches it has not exited.
            if is_pool_task or not isinstance(error, SystemExit):
                self._record_failure(error)

    def _record_failure(self, error: BaseException | None) -> None:
        # The first exception is the cause. Launchers wrap it, or replace it with an exit code.
        if not self._has_failed() and (failure := outcome(error))[0]:
            _process.end_earlier_runs(error)
            self._failure, self._progress_at_failure = failure, self.hooks.get_progress()

    def _on_pool_task_end(self, frame: FrameType, error: BaseException | None) -> None:
        """Runs before the task's result is sent, after which the pool may terminate this worker."""
        with self.guard:
            if error is not None:
                import traceback

                # The worker sends only the traceback's text, and its frames would keep the run referenced.
                traceback.clear_frames(error.__traceback__)
            if self._handle is not None and self._handle() is not None:
                gc.collect()
            if self in _process.unreferenced_since:
                self.end()
                self.hooks.close(EXIT_TIMEOUT_S)

    def _on_unreferenced(self, handle: object) -> None:
        # The garbage collector may call this on any thread and under any lock, so it only takes note.
        _process.unreferenced_since[self] = time.monotonic()


class _Process:
    """The open runs of this process, and how the process is ending."""

    def __init__(self) -> None:
        self.unreferenced_since: dict[RunLifetime, float] = {}
        self._open_runs: dict[RunLifetime, None] = {}
        self._exit_outcome = _NO_OUTCOME
        self._is_watched = False
        self._may_have_garbage = False

    def add(self, run: RunLifetime) -> None:
        self._open_runs[run] = None
        self._end_unreferenced_runs()
        self._may_have_garbage = len(self._open_runs) > 1
        if self._is_watched:
            return
        self._is_watched = True
        if root_frame := workers.find_root_frame():
            call_monitoring.call_on_exit(root_frame, self._on_root_exit)
        if (ipython := sys.modules.get("IPython")) and (shell := ipython.get_ipython()):
            shell.events.register("post_run_cell", self._on_cell_end)
        if workers.is_child_process():
            from multiprocessing.util import Finalize

            # A forked child clears the exit handlers that it inherited.
            Finalize(None, self.close_all, exitpriority=0)

    def remove(self, run: RunLifetime) -> None:
        self._open_runs.pop(run, None)
        self.unreferenced_since.pop(run, None)

    def get_exit_outcome(self) -> Outcome:
        # At a prompt, an uncaught exception does not end the process.
        return _NO_OUTCOME if hasattr(sys, "ps1") else self._exit_outcome

    def end_earlier_runs(self, error: BaseException | None) -> None:
        """Before a failure is recorded: a sweep's earlier trials have no part in it, even if cycles still hold them."""
        # The trial that raised may not have opened its run yet, or may have opened it first, on another thread.
        other_trials = [run for run in list(self._open_runs) if run.is_from_another_trial(error)]
        if self._may_have_garbage or any(run not in self.unreferenced_since for run in other_trials):
            self._may_have_garbage = False
            gc.collect()
        for run in other_trials:
            if run in self.unreferenced_since:
                run.end()
        self._end_unreferenced_runs()

    def close_all(self) -> None:
        deadline = time.monotonic() + EXIT_TIMEOUT_S
        runs = list(self._open_runs)
        for run in runs:
            run.end(self.get_exit_outcome())
        for run in runs:
            run.hooks.close(max(0.0, deadline - time.monotonic()))

    def reset_after_fork(self) -> None:
        """A child never acts for its parent's runs."""
        self._exit_outcome, self._is_watched = _NO_OUTCOME, False
        for run in list(self._open_runs):
            run.stop()
            run.hooks.abandon()

    def _on_cell_end(self, result: Any) -> None:
        for run in list(self._open_runs):
            run.on_cell_end(getattr(result, "error_in_exec", None))

    def _on_root_exit(self, frame: FrameType, error: BaseException | None) -> None:
        with Guard():
            if (exit_outcome := outcome(error))[0]:
                self.end_earlier_runs(error)
                self._exit_outcome = exit_outcome

    def _end_unreferenced_runs(self) -> None:
        """End, without the grace period, each unreferenced run that was opened before one that is still in use."""
        if not self.unreferenced_since:
            return
        has_later_run = False
        for run in reversed(list(self._open_runs)):
            if run not in self.unreferenced_since:
                has_later_run = True
            elif has_later_run:
                self.unreferenced_since.pop(run, None)
                run.end()
                closer = threading.Thread(
                    target=run.hooks.close, args=(EXIT_TIMEOUT_S,), name="observer-closer", daemon=True
                )
                # Without a thread, the exit handler delivers the run.
                with contextlib.suppress(RuntimeError):
                    closer.start()


_process = _Process()
atexit.register(_process.close_all)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=workers.filter_fork_warning, after_in_child=_process.reset_after_fork)
